// Attention for sequences with few queries, which is bound by memory. The warps of a block take a segment's
// pieces in turn. Each asks for its next keys as soon as it has scored the present ones, and likewise its
// values, so nearly all of its registers are always in flight.
#pragma once

#include "decode_merge.cuh"

namespace opreg {

// kIsGuest: it runs in the prefill kernel, whose shared memory leaves too little L1 to hide the latency. So it
// also fetches ahead into L2 and, at the largest head size, only there, which spares registers too.
template <int kWarps, bool kIsGuest>
struct Decoder : Merger<kWarps> {
  static constexpr bool kLoadsAhead = !kIsGuest || kHeadSize <= 128;
  using Base = Merger<kWarps>;
  using Base::call, Base::grid, Base::kBarrier, Base::kThreads, Base::own_thread, Base::scratch;

  // Leaves `join_ranges` to the caller, who may have other work to do first.
  __device__ void run() const {
    const auto look = [&](int i) { return call.sequence(i); };
    for (int worker = blockIdx.x; worker < grid.ranges * grid.columns; worker += gridDim.x) {
      Segments segments(call, grid, worker, look);
      for (Segment segment; segments.next(call, grid, look, segment);) attend(segment, worker);
    }
  }

  // For a block with one range, which also calls `await_inputs`. A small batch is planned, and its first
  // pieces are sent for, while the kernel before still runs. The plan stands if no length has changed by then.
  __device__ void run_early() const {
    const bool is_small = kOverlaps && call.sequences < 31;
    const Sequence guess = call.template sequence<true>(is_small ? threadIdx.x % 32 : INT32_MAX);
    const auto guessed = [&](int i) { return guess.from_thread(i); };
    const auto look = [&](int i) { return call.sequence(i); };
    Segments segments;
    Segment segment = {};
    bool exists = false;
    if (is_small) {
      segments = Segments(call, grid, blockIdx.x, guessed);
      if ((exists = segments.next(call, grid, guessed, segment))) send_for(segment);
    }
    await_inputs();
    if (!is_small || !__all_sync(~0u, guess == look(threadIdx.x % 32))) {
      segments = Segments(call, grid, blockIdx.x, look), exists = segments.next(call, grid, look, segment);
    }
    for (; exists; exists = segments.next(call, grid, look, segment)) attend(segment, blockIdx.x);
  }

  __device__ void send_for(const Segment& segment) const {
    const Tile& tile = segment.tile;
    const unsigned thread = own_thread(), row = thread / (kHeadSize / 16);
    if (row < tile.rows) prefetch(query(tile, row) + thread % (kHeadSize / 16) * 16);
    const int piece = segment.first_piece + thread / 32;
    if (piece >= segment.stop_piece) return;
    Piece(call, tile, piece, call.template block_of<true>(tile.sequence, piece * kPiece)).prefetch_to_l2(call);
  }

  __device__ const Element* query(const Tile& tile, int row) const {
    return call.at(call.query, tile.sequence, tile.token(grid, row), tile.head(grid, row));
  }

  __device__ void attend(const Segment& segment, int worker) const {
    const Tile& tile = segment.tile;
    int piece = segment.first_piece + uniform(own_thread() / 32);
    Blocks<kWarps> blocks;
    int block = blocks.next(call, segment, piece), next_block = blocks.next(call, segment, piece + kWarps);
    Keys keys = {};  // left undefined, they would hold their registers throughout the caller's loop
    Values values = {};
    if (kLoadsAhead && piece < segment.stop_piece) {
      keys.load(call, Piece(call, tile, piece, block)), values.load(call, Piece(call, tile, piece, block));
    }
    stage_queries(tile);

    WarpSoftmax softmax(call, grid, tile);
    for (; piece < segment.stop_piece; piece += kWarps) {
      if (block < 0) softmax.mass[0] = softmax.mass[kEights - 1] = NAN;
      const Piece present(call, tile, piece, block);
      if (!kLoadsAhead) keys.load(call, present);
      block = next_block, next_block = blocks.next(call, segment, piece + 2 * kWarps);
      if (kIsGuest && piece + 2 * kWarps < segment.stop_piece) {
        Piece(call, tile, piece + 2 * kWarps, next_block).prefetch_to_l2(call);
      }
      const Piece next(call, tile, piece + kWarps, block);
      const bool has_next = kLoadsAhead && piece + kWarps < segment.stop_piece;
      float scores[2][4] = {};
      softmax.score(scratch.queries, keys, scores);
      if (!kLoadsAhead) values.load(call, present);
      if (has_next) keys.load(call, next);
      softmax.take(call, piece, scores, values);
      if (has_next) values.load(call, next);
    }
    this->join_warps(softmax, segment, worker);
  }

  __device__ void stage_queries(const Tile& tile) const {
    for (unsigned i = own_thread(); i < kRows * kHeadSize / 8; i += kThreads) {
      const int lane = i % 32, j = i / 32 % (kHeadSize / 32), e = i / kHeadSize;
      const Element* from = query(tile, min(8 * e + lane / 4, tile.rows - 1));
      scratch.queries.octets[e][j][lane] = Octet::load(from + 32 * j + 8 * (lane % 4));
    }
    synchronise<kThreads>(kBarrier);
  }
};

// Two blocks fill an SM's registers, and each covers the other's merges. With 8 warps, registers would spill.
constexpr int kDecodeBlocksPerSm = 2, kDecodeWarps = kHeadSize * kEights <= 128 ? 6 : 4;

template <int kWarps>
__global__ void __launch_bounds__(32 * kWarps, kDecodeBlocksPerSm)
    decode(const __grid_constant__ Call call, const __grid_constant__ DecodeGrid grid) {
  __shared__ DecodeScratch<kWarps> scratch;
  __shared__ DecodeNotes<kWarps> notes;
  const Decoder<kWarps, false> decoder{{call, grid, scratch, notes, 0}};
  admit_next_kernel();
  if (threadIdx.x == 0) notes.unfinished.earlier_ranges = 0;
  decoder.run_early();
  decoder.join_ranges(blockIdx.x);
}

}  // namespace opreg
