// The ends of an online softmax in base 2: from q.k to a score, and from a row max and row sum to the result.
#pragma once

#include "arch/sm80.cuh"
#include "attention/sequence.cuh"

namespace opreg {

// The score of a visible key, given q.k times `scale_of`.
template <class T>
__device__ float score_of(const Params<T>& p, float scaled) {
  return T::kCapped ? __fmul_rn(p.cap, T::kPrecise ? tanhf(scaled) : tanh_fast(scaled)) : scaled;
}

// An element of the result. Next to the end of its type's range, a packed value may stand for one beyond it.
template <class T>
__device__ float result_of(float sum, float factor) {
  return T::kPacked ? saturated<typename T::Element>(sum * factor) : sum * factor;
}

// Adds the sink, stores the lse if `stores`, and returns what to multiply the row's accumulator by.
template <class T>
__device__ float finish_row(const Params<T>& p, const Sequence& s, int token, int head, float row_max, float row_sum,
                            bool stores) {
  float factor = T::kScaled ? p.v_scale[p.by_group.quotient(head)] : 1;
  float given_sink = -INFINITY;
  if (p.sinks.data && s.index < p.sequences) {
    given_sink = p.sinks[head];
    const float sink = sink_in_base_2(given_sink);
    const float new_max = fmaxf(row_max, sink);
    const float rescale = exp2_fast(row_max - new_max);
    factor *= rescale;
    row_sum = fmaf(row_sum, rescale, exp2_fast(sink - new_max));
    row_max = new_max;
  }
  if (s.is_invalid) row_sum = NAN;
  if (p.lse && stores) {
    const int64_t row = (p.q_bounds.data ? s.q_start : int64_t{s.index} * p.queries) + token;
    const float lse = row_sum == 0 ? -INFINITY : (row_max + __log2f(row_sum)) * (1 / kLog2E);
    p.lse[row * p.query.count + head] = at_least_the_sink(lse, given_sink);
  }
  return row_sum == 0 ? 0 : __fdividef(factor, row_sum);
}

}  // namespace opreg
