// Staging: copying the keys and values of a batch's prefills into a 16-bit scratch, which the TMA can load. Otherwise
// every tile of queries would gather and widen them again.
//
// The scratch is a paged cache whose blocks are one step of the attention kernel, with a table of its own. The kernel
// also writes the lengths twice: for a call on the scratch, and for one on the cache. Each leaves out the other's
// sequences. Those calls check the batch, so here a bad length or bound only decides where a sequence goes.
#pragma once

#include "arch/launch.cuh"
#include "arch/numbers.cuh"
#include "attention/lengths.cuh"
#include "kernel.h"
#include "packed/codes.cuh"
#include "packed/rotation.cuh"
#include "prefixes.h"

namespace opreg::staging {

constexpr int kThreads = 256;
constexpr int kBlocksPerSm = 4;
constexpr int kFewestRows = 1024;  // that repay the copy of a long context

template <class Element_, class Format, int kHeadSize_, int kValueSize_, int kKeys_>
struct Traits : Format {
  using Element = Element_;
  static constexpr int kHeadSize = kHeadSize_;
  static constexpr int kValueSize = kValueSize_;
  static constexpr int kKeys = kKeys_;  // of a block of the scratch
  static_assert(kKeys <= kThreads);
};

template <class T>
struct Params {
  Heads<typename T::Stored> keys, values;
  Heads<typename T::Element> staged_keys, staged_values;
  Indices q_bounds, kv_lens, table;
  int* staged_table;
  int64_t staged_width;
  int *staged_lens, *other_lens;
  int group;
  Mask mask;
  Divisor by_block_size;
};

// What a sequence wants of the scratch.
struct Wish {
  int length;     // -1 if it is out of range
  int first_key;  // that a query sees
  int blocks;

  template <class T>
  __device__ static Wish of(const Params<T>& p, int i) {
    if (i >= p.kv_lens.inners) return {};
    const int64_t keys = p.kv_lens[i];
    const int64_t queries = static_cast<uint64_t>(p.q_bounds[i + 1]) - p.q_bounds[i];
    if (keys < 0 || keys > p.table.inners * p.keys.inners) return {-1};
    Wish wish{static_cast<int>(keys)};
    if (keys == 0 || queries <= prefix::kMostQueries || queries > 1 << 30) return wish;
    const Sequence s{i, 0, static_cast<int>(queries), 0, wish.length};
    wish.first_key = p.mask.keys_of_all(s).first;
    const int blocks = (s.keys - 1) / T::kKeys - wish.first_key / T::kKeys + 1;
    const bool pays = queries * p.group >= kFewestRows || keys - wish.first_key <= 2 * queries;
    if (pays && blocks <= p.staged_keys.outers) wish.blocks = blocks;
    return wish;
  }

  __device__ Wish from_lane(int lane) const {
    const auto fetch = [&](int own) { return __shfl_sync(kAllLanes, own, lane); };
    return {fetch(length), fetch(first_key), fetch(blocks)};
  }
};

// The keys or the values of one KV head of a block of the scratch. A null row is not copied.
template <class T, class C, int kSize>
struct Rows {
  using Stored = typename T::Stored;
  const Stored* rows[kThreads];
  Header headers[C::kPacked ? kThreads : 1];

  // Each thread finds one.
  __device__ void find(const Heads<Stored>& cache, bool exists, int64_t block, int row, int head) {
    const Stored* own = exists ? cache.at(block, row, head) : nullptr;
    rows[threadIdx.x] = own;
    if (C::kPacked && exists) headers[threadIdx.x] = *reinterpret_cast<const Header*>(header_of(cache, own, row));
  }

  // By the whole block. float8 stays exact, and codes become what `kv_cache_read` gives.
  __device__ void copy(typename T::Element* to) const {
    constexpr int kVectors = T::kKeys * kSize / 8;
    constexpr int kAtOnce = T::kFloat8 ? 10 : 5;
#pragma unroll 1
    for (int first = threadIdx.x; first < kVectors; first += kAtOnce * kThreads) {
      const auto row_of = [&](int at) { return at < kVectors ? rows[at / (kSize / 8)] : nullptr; };
      Octet loaded[kAtOnce];
#pragma unroll
      for (int i = 0, at = first; i < kAtOnce; ++i, at += kThreads) {
        if (const auto* row = row_of(at)) loaded[i] = load(row + at % (kSize / 8) * C::stored(8));
      }
#pragma unroll
      for (int i = 0, at = first; i < kAtOnce; ++i, at += kThreads) {
        if (row_of(at)) widened(loaded[i], at).store(to + 8 * at);
      }
    }
  }

 private:
  using Octet = Vector<Stored, C::stored(8)>;

  __device__ static Octet load(const Stored* from) {
    if constexpr (C::kPacked) {
      return load_words<Octet::kWords, C::kAlignment>(from);
    } else {
      return Octet::load(from);
    }
  }

  __device__ Vector<typename T::Element, 8> widened(const Octet& octet, int at) const {
    if constexpr (C::kPacked) {
      float elements[8];
      decode_codes<C>(octet.words, headers[at / (kSize / 8)], elements);
      unrotate_row<C, kSize>(elements, at % (kSize / 8) * 8, team_of<ceil_div(C::rotation_size(kSize), 8)>());
      return saturated_octet<typename T::Element>(elements);
    } else {
      return to_16_bits<typename T::Element>(octet);
    }
  }
};

// By the whole block: one KV head of the sequence's `number`-th block, to `place` in the scratch.
template <class T>
__device__ void copy_block(const Params<T>& p, int sequence, const Wish& wish, int number, int head, int place) {
  __shared__ Rows<T, typename T::Keys, T::kHeadSize> keys;
  __shared__ Rows<T, typename T::Values, T::kValueSize> values;
  const int column = wish.first_key / T::kKeys + number;
  const int key = column * T::kKeys + threadIdx.x;
  const bool is_seen = threadIdx.x < T::kKeys && key >= wish.first_key && key < wish.length;
  const int64_t block = is_seen ? p.table.read(p.table.offset(sequence, p.by_block_size.quotient(key))) : -1;
  const bool exists = block >= 0 && block < p.keys.outers;
  const bool is_whole = __syncthreads_and(exists || !is_seen);  // and the last copy has ended
  keys.find(p.keys, exists, block, p.by_block_size.remainder(key), head);
  values.find(p.values, exists, block, p.by_block_size.remainder(key), head);
  if (head == 0 && threadIdx.x == 0) p.staged_table[sequence * p.staged_width + column] = is_whole ? place : -1;
  __syncthreads();
  keys.copy(p.staged_keys.at(place, 0, head));
  values.copy(p.staged_values.at(place, 0, head));
}

// Sequences get their blocks in order, for as long as the scratch has room. Every warp works that out for itself.
template <class T>
__global__ void __launch_bounds__(kThreads, kBlocksPerSm) stage(const __grid_constant__ Params<T> p) {
  admit_next_kernel();
  await_inputs();
  const int room = p.staged_keys.outers;
  const int heads = p.keys.count;
  for (int first = 0, taken = 0; first < p.kv_lens.inners; first += 32) {
    const int own = first + threadIdx.x % 32;
    const Wish wish = Wish::of(p, own);
    const int stop = taken + sum_up_to_lane(wish.blocks);
    const bool is_staged = wish.blocks && stop <= room;
    if (blockIdx.x == 0 && threadIdx.x < 32 && own < p.kv_lens.inners) {
      p.staged_lens[own] = is_staged ? wish.length : kLeftOut;
      p.other_lens[own] = is_staged ? kLeftOut : wish.length;
    }
    for (unsigned staged = __ballot_sync(kAllLanes, is_staged); staged; staged &= staged - 1) {
      const int lane = __ffs(staged) - 1;
      const Wish its = wish.from_lane(lane);
      const int start = __shfl_sync(kAllLanes, stop, lane) - its.blocks;
      const int turn = (blockIdx.x + gridDim.x - start * heads % gridDim.x) % gridDim.x;
      for (int i = turn; i < its.blocks * heads; i += gridDim.x) {
        copy_block(p, first + lane, its, i / heads, i % heads, start + i / heads);
      }
    }
    taken = min(__shfl_sync(kAllLanes, stop, 31), room);
  }
}

template <class T>
void launch(const Arguments& arguments) {
  Params<T> p;
  p.keys = T::Keys::heads_of(arguments.key_cache, arguments.heads_first);
  p.values = T::Values::heads_of(arguments.value_cache, arguments.heads_first);
  p.staged_keys = Heads<typename T::Element>::of_cache(arguments.staged_keys, true);
  p.staged_values = Heads<typename T::Element>::of_cache(arguments.staged_values, true);
  p.q_bounds = Indices::of(arguments.cu_seqlens_q);
  p.kv_lens = Indices::of(arguments.kv_lens);
  p.table = Indices::of(arguments.block_table);
  p.staged_table = arguments.staged_table.data<int>();
  p.staged_width = arguments.staged_table.size(1);
  p.staged_lens = arguments.staged_lens.data<int>();
  p.other_lens = arguments.other_lens.data<int>();
  p.group = arguments.group;
  p.mask = {static_cast<int>(arguments.window), /*causal=*/true};
  p.by_block_size = Divisor(p.keys.inners);
  const Device device(arguments.key_cache);
  device.launch<stage<T>>(kBlocksPerSm * device.count_sms(), kThreads, p);
}

}  // namespace opreg::staging
