// Attention for sequences with few queries, which is bound by memory. The warps of a block take a segment's
// pieces in turn. Each asks for its next keys as soon as it has scored the present ones, and likewise its
// values, so nearly all of its registers are always in flight.
#pragma once

#include "decode_merge.cuh"

#ifndef OPREG_WARPS
#define OPREG_WARPS 8
#endif
#ifndef OPREG_HINT
#define OPREG_HINT 1
#endif

namespace opreg {

// kPrefetches: fetch into L2 one piece further ahead, for a block whose L1 is too small to hide the latency.
template <int kWarps, bool kPrefetches>
struct Decoder : Merger<kWarps> {
  using Base = Merger<kWarps>;
  using Base::call, Base::grid, Base::kBarrier, Base::kThreads, Base::own_thread, Base::scratch;

  // Leaves `join_ranges` to the caller, who may have other work to do first.
  __device__ void run() const {
    for (int worker = blockIdx.x; worker < grid.ranges * grid.columns; worker += gridDim.x) {
      Segments segments(call, grid, worker);
      for (Segment segment; segments.next(segment);) attend(segment, worker);
    }
  }

  // Starts the first pieces on their way while the kernel before is still running.
  __device__ void hint() const {
    Segments<true> segments(call, grid, blockIdx.x);
    Segment segment;
    if (!segments.next(segment)) return;
    const Sequence& s = segment.tile.sequence;
    const int piece = segment.first_piece + uniform(own_thread() / 32);
    if (piece < 0 || piece >= segment.stop_piece || piece >= ceil_div(s.keys, kPiece)) return;
    Piece(call, segment.tile, piece, call.template block_of<true>(s, piece * kPiece)).prefetch_to_l2(call);
  }

  __device__ void attend(const Segment& segment, int worker) const {
    const Tile& tile = segment.tile;
    int piece = segment.first_piece + uniform(own_thread() / 32);
    Blocks<kWarps> blocks;
    int block = blocks.next(call, segment, piece), next_block = blocks.next(call, segment, piece + kWarps);
    Keys keys = {};  // left undefined, they would hold their registers throughout the caller's loop
    Values values = {};
    if (piece < segment.stop_piece) {
      keys.load(call, Piece(call, tile, piece, block)), values.load(call, Piece(call, tile, piece, block));
    }
    stage_queries(tile);

    WarpSoftmax softmax(call, grid, tile);
    for (; piece < segment.stop_piece; piece += kWarps) {
      if (block < 0) softmax.mass[0] = softmax.mass[kEights - 1] = NAN;
      block = next_block, next_block = blocks.next(call, segment, piece + 2 * kWarps);
      if (kPrefetches && piece + 2 * kWarps < segment.stop_piece) {
        Piece(call, tile, piece + 2 * kWarps, next_block).prefetch_to_l2(call);
      }
      const Piece next(call, tile, piece + kWarps, block);
      const bool has_next = piece + kWarps < segment.stop_piece;
      float scores[2][4] = {};
      softmax.score(scratch.queries, keys, scores);
      if (has_next) keys.load(call, next);
      softmax.take(call, piece, scores, values);
      if (has_next) values.load(call, next);
    }
    this->join_warps(softmax, segment, worker);
  }

  __device__ void stage_queries(const Tile& tile) const {
    for (unsigned i = own_thread(); i < kRows * kHeadSize / 8; i += kThreads) {
      const int lane = i % 32, j = i / 32 % (kHeadSize / 32), e = i / kHeadSize;
      const int row = min(8 * e + lane / 4, tile.rows - 1);
      const Element* from = call.at(call.query, tile.sequence, tile.token(grid, row), tile.head(grid, row));
      scratch.queries.octets[e][j][lane] = Octet::load(from + 32 * j + 8 * (lane % 4));
    }
    synchronise<kThreads>(kBarrier);
  }
};

// Two blocks fill an SM's registers, and each covers the other's merges.
constexpr int kDecodeBlocksPerSm = 2, kDecodeWarps = kHeadSize * kEights <= 128 ? OPREG_WARPS : 4;

template <int kWarps>
__global__ void __launch_bounds__(32 * kWarps, kDecodeBlocksPerSm)
    decode(const __grid_constant__ Call call, const __grid_constant__ DecodeGrid grid) {
  __shared__ DecodeScratch<kWarps> scratch;
  __shared__ DecodeNotes<kWarps> notes;
  const Decoder<kWarps, false> decoder{{call, grid, scratch, notes, 0}};
  admit_next_kernel();
  if (threadIdx.x == 0) notes.unfinished.earlier_ranges = 0;
  if (kOverlaps && OPREG_HINT) decoder.hint();
  await_inputs();
  decoder.run();
  decoder.join_ranges(blockIdx.x);
}

}  // namespace opreg
