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
  const int last = keys.is_empty() ? -1 : static_cast<int>(p.by_block_size.quotient(keys.last));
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

}  // namespace opreg
