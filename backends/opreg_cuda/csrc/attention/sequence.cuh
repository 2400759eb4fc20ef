// The sequences of a batch, read from its bounds and lengths on the device, where nobody has checked them.
#pragma once

#include "arch/warp.cuh"
#include "attention/params.cuh"

namespace opreg {

// kHint reads past L1, for a look before `await_inputs`.
template <bool kHint = false>
__device__ int64_t read_index(const Indices& indices, int64_t offset) {
  if (!kHint) return indices.read(offset);
  return indices.is_wide ? __ldcg(static_cast<const int64_t*>(indices.data) + offset)
                         : __ldcg(static_cast<const int32_t*>(indices.data) + offset);
}

struct Sequence {
  int index;
  int q_start, queries, k_start, keys;
  bool has_valid_bounds;  // if any sequence lacks them, the whole result is NaN
  bool is_invalid;        // its length or a block is out of range, so its own rows are NaN

  __device__ bool operator==(const Sequence& other) const {
    return q_start == other.q_start && queries == other.queries && k_start == other.k_start && keys == other.keys &&
           has_valid_bounds == other.has_valid_bounds && is_invalid == other.is_invalid;
  }

  // Sequence i, in a warp whose lane i holds it. Lane 31 holds one past the end.
  __device__ Sequence from_lane(int i) const {
    const auto fetch = [&](int own) { return __shfl_sync(kAllLanes, own, min(i, 31)); };
    return {i,
            fetch(q_start),
            fetch(queries),
            fetch(k_start),
            fetch(keys),
            fetch(has_valid_bounds) != 0,
            fetch(is_invalid) != 0};
  }
};

// Query rows past the last sequence count as one more, which has no keys. Any later sequence is empty.
template <bool kHint = false, class T>
__device__ Sequence read_sequence(const Params<T>& p, int i) {
  const bool is_real = i < p.sequences;
  Sequence s{i, 0, is_real ? p.queries : 0, 0, is_real ? p.keys : 0, true, false};
  const auto read_bounds = [&](const Indices& bounds, int rows, int& first, int& count) {
    const int64_t start = read_index<kHint>(bounds, i * bounds.inner_stride);
    const int64_t stop = is_real ? read_index<kHint>(bounds, (i + 1) * bounds.inner_stride) : rows;
    const bool rises = start >= 0 && start <= stop && stop <= rows && (i > 0 || start == 0);
    first = start;
    count = rises ? stop - start : 0;
    s.has_valid_bounds &= rises;
  };
  if (i > p.sequences) return s;
  if (T::kPaged && is_real) {
    const int64_t length = read_index<kHint>(p.kv_lens, i * p.kv_lens.inner_stride);
    s.is_invalid = length < 0 || length > p.keys;
    s.keys = s.is_invalid ? 0 : length;
  }
  if (p.q_bounds.data) read_bounds(p.q_bounds, p.queries, s.q_start, s.queries);
  if (!T::kPaged && p.k_bounds.data) read_bounds(p.k_bounds, p.keys, s.k_start, s.keys);
  if (!is_real) s.keys = 0;
  return s;
}

// A sequence's tokens are (outer, q_start + token) in the query and the result.
template <class T>
__device__ int outer_of(const Params<T>& p, const Sequence& s) {
  return p.q_bounds.data ? 0 : s.index;
}

// One head of one token in `rows`, which is the query or the result.
template <class T, class Element>
__device__ Element* head_of(const Params<T>& p, const Heads<Element>& rows, const Sequence& s, int token, int head) {
  return rows.at(outer_of(p, s), s.q_start + token, head);
}

// A whole warp walks along the sequences, 32 at a time, to the one that holds a given unit of work.
struct Cursor {
  int sequence = 0;
  int start = 0;  // the units before it

  template <class Units>
  __device__ void advance_to(int unit, Units units_of) {
    const int lane = threadIdx.x % 32;
    for (int passed = 32; passed == 32; sequence += passed) {
      int end = units_of(sequence + lane);
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int before = __shfl_up_sync(kAllLanes, end, distance);
        if (lane >= distance) end += before;
      }
      passed = __popc(__ballot_sync(kAllLanes, start + end <= unit));
      start += __reduce_max_sync(kAllLanes, lane < passed ? end : 0);
    }
  }
};

}  // namespace opreg
