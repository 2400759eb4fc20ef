// Where a warp's chunks of keys lie. With T::kHasSmallBlocks a chunk may span blocks, and lane i holds the block of
// key i % 16.
#pragma once

#include "attention/paged_kv.cuh"

namespace opreg::decode {

template <class Base, bool kHasSmallBlocks_, int kWarps_, int kDepth_>
struct Traits : Base {
  static constexpr int kWarps = kWarps_;  // of a block
  static constexpr int kDepth = kDepth_;  // chunks that each warp has in flight
  static constexpr bool kHasSmallBlocks = kHasSmallBlocks_;
};

// The key by which this lane looks a chunk up: one that a query sees.
template <class T>
__device__ int key_to_look_up(const Params<T>& p, const Sequence& s, int chunk) {
  if (!T::kHasSmallBlocks) return chunk * kChunkKeys;
  const KeyRange seen = p.mask().keys_of_all(s);
  return min(max(chunk * kChunkKeys + static_cast<int>(threadIdx.x % kChunkKeys), seen.first), seen.last);
}

// The blocks of every kStep-th chunk, in turn. The warp looks up 32 chunks at a time, or small blocks a chunk ahead.
template <class T, int kStep>
class BlockLookup {
 public:
  __device__ BlockLookup(const Params<T>& p, const Sequence& s, int chunk, int stop_chunk) {
    if (T::kHasSmallBlocks && chunk < stop_chunk) entry_.read(p, s, key_to_look_up(p, s, chunk));
  }

  __device__ int next(const Params<T>& p, const Sequence& s, int chunk, int stop_chunk) {
    if (!T::kPaged) return block_of(p, s, 0);
    if (T::kHasSmallBlocks) {
      const int block = entry_.block(p, s);
      if (chunk + kStep < stop_chunk) entry_.read(p, s, key_to_look_up(p, s, chunk + kStep));
      return block;
    }
    if (taken_ % 32 == 0) {
      const int own = chunk + threadIdx.x % 32 * kStep;
      held_ = own < stop_chunk ? block_of(p, s, own * kChunkKeys) : 0;
    }
    return __shfl_sync(kAllLanes, held_, taken_++ % 32);
  }

 private:
  int held_ = 0;
  unsigned taken_ = 0;
  TableEntry entry_;
};

struct Place {
  int block, row;
};

// The rows of one chunk of one KV head. A row that no query sees may hold NaN, so the nearest seen row stands in.
template <class T>
class Chunk {
 public:
  using Stored = typename T::Stored;

  __device__ Chunk(const Params<T>& p, const Sequence& s, int kv_head, int index, int block)
      : block_(max(block, 0)),
        row_(row_in_block(p, s, key_to_look_up(p, s, index))),
        head_(kv_head),
        seen_(p.mask().keys_of_all(s).relative_to(index * kChunkKeys)) {}

  // By a whole warp.
  __device__ const Stored* row(const Heads<Stored>& cache, int i) const {
    const int block = T::kHasSmallBlocks ? __shfl_sync(kAllLanes, block_, i) : block_;
    const int row = T::kHasSmallBlocks ? __shfl_sync(kAllLanes, row_, i) : row_ + min(max(i, seen_.first), seen_.last);
    return cache.at(block, 0, head_) + int64_t{row} * static_cast<int>(cache.inner_stride);
  }

  // By a whole warp. In a packed cache any code is finite, so an unseen row needs no stand-in, and the rows of a whole
  // chunk follow its first.
  __device__ Place place_of(int i) const {
    if (!T::kHasSmallBlocks) return own_place();
    return {__shfl_sync(kAllLanes, block_, i), __shfl_sync(kAllLanes, row_, i)};
  }

  __device__ Place own_place() const { return {block_, row_}; }

  // By a whole warp, two lanes to a row.
  __device__ void prefetch_to_l2(const Params<T>& p) const {
    constexpr int kKey = T::Keys::stored(T::kHeadSize), kValue = T::Values::stored(T::kValueSize);
    constexpr int kLarger = kKey > kValue ? kKey : kValue;
    const int lane = threadIdx.x % 32;
    constexpr int kLine = 128 / sizeof(Stored);  // elements of a cache line; prefetches closer together gain nothing
    const Stored* key = row(p.key, lane / 2);
    const Stored* value = row(p.value, lane / 2);
#pragma unroll
    for (int at = lane % 2 * kLine; at < kLarger; at += 2 * kLine) {
      if (kKey == kLarger || at < kKey) prefetch(key + at);
      if (kValue == kLarger || at < kValue) prefetch(value + at);
    }
    if constexpr (T::kPacked) {
      const Heads<Stored>& cache = lane < kChunkKeys ? p.key : p.value;
      prefetch(header_of(cache, cache.at(block_, row_, head_), row_));
    }
  }

 private:
  int block_;
  int row_;
  int head_;
  KeyRange seen_;
};

}  // namespace opreg::decode
