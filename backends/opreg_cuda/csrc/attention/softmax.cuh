// The ends of an online softmax in base 2: from q.k to a score, and from a row max and row sum to the result.
#pragma once

#include "arch/sm80.cuh"
#include "attention/sequence.cuh"

namespace opreg {

// What q.k is multiplied by.
template <class T>
__device__ float scale_of(const Params<T>& p, int kv_head) {
  return T::kQuantised ? p.scale * p.k_scale[kv_head] : p.scale;
}

// The score of a visible key, given q.k times `scale_of`.
template <class T>
__device__ float score_of(const Params<T>& p, float scaled) {
  return T::kCapped ? p.cap * tanh_fast(scaled) : scaled;
}

// Adds the sink, stores the lse if `stores`, and returns what to multiply the row's accumulator by.
template <class T>
__device__ float finish_row(const Params<T>& p, const Sequence& s, int token, int head, float row_max, float row_sum,
                            bool stores) {
  float factor = T::kQuantised ? p.v_scale[p.by_group.quotient(head)] : 1;
  if (p.sinks.data && s.index < p.sequences) {
    const float sink = p.sinks[head] * kLog2E;
    const float new_max = fmaxf(row_max, sink);
    const float rescale = exp2_fast(row_max - new_max);
    factor *= rescale;
    row_sum = row_sum * rescale + exp2_fast(sink - new_max);
    row_max = new_max;
  }
  if (s.is_invalid) row_sum = NAN;
  if (p.lse && stores) {
    const int64_t row = (p.q_bounds.data ? s.q_start : int64_t{s.index} * p.queries) + token;
    p.lse[row * p.query.count + head] = row_sum == 0 ? -INFINITY : (row_max + __log2f(row_sum)) * (1 / kLog2E);
  }
  return row_sum == 0 ? 0 : __fdividef(factor, row_sum);
}

}  // namespace opreg
