// The sequences of a batch, read from its bounds and lengths on the device, where nobody has checked them.
#pragma once

#include "arch/sm80.cuh"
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

// An index on its way from memory. It is kept as words, since widening an int32 would wait for the load.
class PendingIndex {
 public:
  template <bool kHint = false>
  __device__ void read(const Indices& indices, int64_t offset) {
    const auto* words = static_cast<const int32_t*>(indices.data) + (offset << indices.is_wide);
    low_ = kHint ? __ldcg(words) : words[0];
    if (indices.is_wide) high_ = kHint ? __ldcg(words + 1) : words[1];
  }

  // Negative if it is negative, or does not fit.
  __device__ int value() const { return used_now(high_) == 0 ? used_now(low_) : -1; }

 private:
  int32_t low_ = 0, high_ = 0;
};

// Query rows past the last sequence count as one more, which has no keys. Any later sequence is empty.
template <bool kHint = false, class T>
__device__ Sequence read_sequence(const Params<T>& p, int i) {
  const bool is_real = i < p.sequences;
  Sequence s{i, 0, is_real ? p.queries : 0, 0, is_real ? p.keys : 0, true, false};
  if (i > p.sequences) return s;
  constexpr int kLeading = Params<T>::kLeading;
  const bool is_leading = kLeading && i == 0 && p.q_bounds.data;
  PendingIndex length, q_ends[2], k_ends[2];
  const auto request = [&](const Indices& bounds, PendingIndex(&ends)[2]) {
    if (!is_leading) ends[0].read<kHint>(bounds, (i - kLeading) * bounds.inner_stride);  // otherwise it is 0
    ends[1].read<kHint>(bounds, (i - kLeading + is_real) * bounds.inner_stride);
  };
  const auto take = [&](const PendingIndex(&ends)[2], int rows, int& first, int& count) {
    const int stop = is_real ? ends[1].value() : rows;
    first = ends[0].value();
    const bool rises = first >= 0 && first <= stop && stop <= rows && (i > 0 || first == 0);
    count = rises ? stop - first : 0;
    s.has_valid_bounds &= rises;
  };
  const bool has_k_bounds = !T::kPaged && p.k_bounds.data;
  if (T::kPaged && is_real) length.read<kHint>(p.kv_lens, i * p.kv_lens.inner_stride);
  if (p.q_bounds.data) request(p.q_bounds, q_ends);
  if (has_k_bounds) request(p.k_bounds, k_ends);
  if (T::kPaged) {
    s.is_invalid = length.value() < 0 || length.value() > p.keys;
    s.keys = s.is_invalid ? 0 : length.value();
  }
  if (p.q_bounds.data) take(q_ends, p.queries, s.q_start, s.queries);
  if (has_k_bounds) take(k_ends, p.keys, s.k_start, s.keys);
  if (!is_real || is_leading) s.keys = 0;
  if (T::kRole != kAlone && p.leaves_out && length.value() == kLeftOut) s.queries = 0;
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
      const int end = sum_up_to_lane(units_of(sequence + lane));
      passed = __popc(__ballot_sync(kAllLanes, start + end <= unit));
      start += __reduce_max_sync(kAllLanes, lane < passed ? end : 0);
    }
  }
};

}  // namespace opreg
