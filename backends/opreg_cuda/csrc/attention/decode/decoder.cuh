// Attention for sequences with few queries, which is bound by memory. The warps of a block take a segment's
// chunks in turn. Each asks for its next keys as soon as it has scored the present ones, and likewise its
// values, so nearly all of its registers are always in flight.
#pragma once

#include "arch/pdl.cuh"
#include "attention/decode/combiner.cuh"

namespace opreg::decode {

template <class T, int kRows, int kWarps>
struct Decoder : Combiner<T, kRows, kWarps> {
  using Schedule = Segments<T, kRows, kWarps>;
  using Base = Combiner<T, kRows, kWarps>;
  using Base::grid, Base::kThreads, Base::own_thread, Base::p, Base::scratch, Base::sync;

  // Calls `await_inputs`. A small batch is planned, and its first chunks are prefetched, while the kernel before still
  // runs. The plan stands if no length has changed by then.
  __device__ void run() const {
    const bool is_small = kHasPdl && p.sequences < 31;
    const Sequence guess = read_sequence<true>(p, is_small ? threadIdx.x % 32 : INT32_MAX);
    const auto guessed = [&](int i) { return guess.from_lane(i); };
    const auto look = [&](int i) { return read_sequence(p, i); };
    Schedule segments;
    Segment segment = {};
    bool exists = false;
    if (is_small) {
      segments = Schedule(p, grid, blockIdx.x, guessed);
      exists = segments.next(p, grid, guessed, segment);
      if (exists) prefetch_start(segment);
    }
    await_inputs();
    if (!is_small || !__all_sync(kAllLanes, guess == look(threadIdx.x % 32))) {
      segments = Schedule(p, grid, blockIdx.x, look, p.sequences < 32 ? nullptr : this->state.totals);
      exists = segments.next(p, grid, look, segment);
    }
    for (; exists; exists = segments.next(p, grid, look, segment)) attend(segment, blockIdx.x);
    this->combine_splits(blockIdx.x);
  }

  __device__ void prefetch_start(const Segment& segment) const {
    const Tile& tile = segment.tile;
    const unsigned thread = own_thread();
    const unsigned row = thread / (T::kHeadSize / 16);
    if (row < tile.rows) prefetch(query(tile, row) + thread % (T::kHeadSize / 16) * 16);
    const int chunk = segment.first_chunk + thread / 32;
    if (chunk >= segment.stop_chunk) return;
    chunk_of(tile, chunk, block_of<true>(p, tile.sequence, key_to_look_up(p, tile.sequence, chunk))).prefetch_to_l2(p);
  }

  __device__ const typename T::Query* query(const Tile& tile, int row) const {
    return head_of(p, p.query, tile.sequence, tile.token(grid, row), tile.head(grid, row));
  }

  __device__ Chunk<T> chunk_of(const Tile& tile, int index, int block) const {
    return Chunk<T>(p, tile.sequence, tile.kv_head, index, block);
  }

  __device__ void attend(const Segment& segment, int worker) const {
    const Tile& tile = segment.tile;
    int chunk = segment.first_chunk + uniform(own_thread() / 32);
    BlockLookup<T, kWarps> blocks(p, tile.sequence, chunk, segment.stop_chunk);
    const typename KeyFragments<T>::Source key_source(p, tile.kv_head);
    const typename ValueFragments<T>::Source value_source(p, tile.kv_head);
    int held[T::kDepth];  // the blocks of the chunks in flight
    KeyFragments<T> keys[T::kDepth] =
        {};  // left undefined, they would hold their registers throughout the caller's loop
    ValueFragments<T> values[T::kDepth] = {};
#pragma unroll
    for (int d = 0, own = chunk; d < T::kDepth; ++d, own += kWarps) {
      held[d] = blocks.next(p, tile.sequence, own, segment.stop_chunk);
      keys[d].load(key_source, chunk_of(tile, own, held[d]), own < segment.stop_chunk);
      values[d].load(value_source, chunk_of(tile, own, held[d]), own < segment.stop_chunk);
    }
    constexpr int kAhead = T::kDepth * kWarps;
    int next_block = blocks.next(p, tile.sequence, chunk + kAhead, segment.stop_chunk);
    for (unsigned task = own_thread(); task < QueryFragments<T, kRows>::kTasks; task += kThreads) {
      scratch.queries.stage(task, [&](int row) { return query(tile, min(row, tile.rows - 1)); });
    }
    sync();

    WarpAttention<T, kRows> attention(p, grid, tile, scratch.queries);
    while (chunk < segment.stop_chunk) {
#pragma unroll
      for (int d = 0; d < T::kDepth; ++d, chunk += kWarps) {
        if (d > 0 && chunk >= segment.stop_chunk) break;
        if (T::kHasSmallBlocks ? __any_sync(kAllLanes, held[d] < 0) : held[d] < 0) attention.invalidate();
        held[d] = next_block;
        next_block = blocks.next(p, tile.sequence, chunk + kAhead + kWarps, segment.stop_chunk);
        const Chunk<T> next = chunk_of(tile, chunk + kAhead, held[d]);
        const bool has_next = chunk + kAhead < segment.stop_chunk;
        float products[2][4] = {};
        attention.multiply(scratch.queries, keys[d], products);
        keys[d].load(key_source, next, has_next);
        attention.accumulate(p, chunk, products, values[d]);
        values[d].load(value_source, next, has_next);
      }
    }
    attention.add_offsets();
    this->combine_warps(attention, segment, worker);
  }
};

}  // namespace opreg::decode
