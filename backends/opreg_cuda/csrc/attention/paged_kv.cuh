// Where a sequence's keys and values lie. Dense ones are a cache with one block for each sequence, or for all.
#pragma once

#include "arch/sm80.cuh"
#include "attention/sequence.cuh"

namespace opreg {

constexpr int kChunkKeys = 16;  // a chunk's keys lie in one block, and are looked up together
constexpr int kNoBlock = -1;

// The block that holds a key, or kNoBlock if the table names one that the cache lacks.
template <bool kHint = false, class T>
__device__ int block_of(const Params<T>& p, const Sequence& s, int key) {
  if (!T::kPaged) return p.k_bounds.data ? 0 : s.index;
  const int64_t block = read_index<kHint>(p.table, p.table.offset(s.index, p.by_block_size.quotient(key)));
  return block >= 0 && block < p.key.outers ? block : kNoBlock;
}

template <class T>
__device__ int row_in_block(const Params<T>& p, const Sequence& s, int key) {
  return T::kPaged ? p.by_block_size.remainder(key) : s.k_start + key;
}

// `block_of` in two halves, so that the table can be read a step ahead.
class TableEntry {
 public:
  template <class T>
  __device__ void read(const Params<T>& p, const Sequence& s, int key) {
    if (!T::kPaged) return;
    const uint64_t row = uint64_t{static_cast<uint32_t>(s.index)} * p.table.outer_stride;
    entry_.read(p.table, row + uint64_t{p.by_block_size.quotient(key)} * p.table.inner_stride);
  }

  template <class T>
  __device__ int block(const Params<T>& p, const Sequence& s) const {
    if (!T::kPaged) return block_of(p, s, 0);
    const int block = entry_.value();
    return block >= 0 && block < p.key.outers ? block : kNoBlock;
  }

 private:
  PendingIndex entry_;
};

// Whether this lane's share of the blocks of `keys` includes one that the cache lacks.
template <class T>
__device__ bool finds_missing_block(const Params<T>& p, const Sequence& s, KeyRange keys) {
  constexpr int kAtOnce = 4;
  const int size = p.by_block_size.value;
  const int last = keys.is_empty() ? -1 : p.by_block_size.quotient(keys.last);
  bool is_missing = false;
  for (int first = p.by_block_size.quotient(keys.first) + threadIdx.x % 32; first <= last; first += 32 * kAtOnce) {
    TableEntry entries[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) entries[i].read(p, s, min(first + 32 * i, last) * size);
#pragma unroll
    for (const TableEntry& entry : entries) is_missing |= entry.block(p, s) == kNoBlock;
  }
  return is_missing;
}

// The blocks of every kStep-th chunk, in turn. The warp looks up 32 at a time.
template <int kStep>
class BlockLookup {
 public:
  template <class T>
  __device__ int next(const Params<T>& p, const Sequence& s, int chunk, int stop_chunk) {
    if (!T::kPaged) return block_of(p, s, 0);
    if (taken_ % 32 == 0) {
      const int own = chunk + threadIdx.x % 32 * kStep;
      held_ = own < stop_chunk ? block_of(p, s, own * kChunkKeys) : 0;
    }
    return __shfl_sync(kAllLanes, held_, taken_++ % 32);
  }

 private:
  int held_ = 0;
  unsigned taken_ = 0;
};

// The rows of one chunk of one KV head. A row that no query sees may hold NaN, so the nearest seen row stands in.
template <class T>
class Chunk {
 public:
  using Stored = typename T::Stored;

  __device__ Chunk(const Params<T>& p, const Sequence& s, int kv_head, int index, int block)
      : block_(max(block, 0)),
        row_(row_in_block(p, s, index * kChunkKeys)),
        head_(kv_head),
        seen_(p.mask().keys_of_all(s).relative_to(index * kChunkKeys)) {}

  __device__ const Stored* row(const Heads<Stored>& cache, int i) const {
    const int row = row_ + min(max(i, seen_.first), seen_.last);
    return cache.at(block_, 0, head_) + int64_t{row} * static_cast<int>(cache.inner_stride);
  }

  // By a whole warp, two lanes to a row.
  __device__ void prefetch_to_l2(const Params<T>& p) const {
    const int lane = threadIdx.x % 32;
    constexpr int kLine = 128 / sizeof(Stored);  // elements of a cache line; prefetches closer together gain nothing
    const Stored* key = row(p.key, lane / 2);
    const Stored* value = row(p.value, lane / 2);
#pragma unroll
    for (int at = lane % 2 * kLine; at < T::kLargerSize; at += 2 * kLine) {
      if (T::kHeadSize == T::kLargerSize || at < T::kHeadSize) prefetch(key + at);
      if (T::kValueSize == T::kLargerSize || at < T::kValueSize) prefetch(value + at);
    }
  }

 private:
  int block_;
  int row_;
  int head_;
  KeyRange seen_;
};

}  // namespace opreg
