// Split-KV: combining results over disjoint sets of keys. A thread combines four elements of one row.
#pragma once

#include "attention/softmax.cuh"

namespace opreg {

template <class T, int kRows>
struct Accumulators {
  static constexpr int kQuads = T::kValueSize / 4;
  float4 quads[kRows][kQuads];
};

// The result of kRows rows over one split's keys, as it lies in the workspace.
template <class T, int kRows>
struct SplitResult {
  Accumulators<T, kRows> accumulators;
  float2 max_and_sum[kRows];
};

// Adds two results of a row, given their maxima. The bits do not depend on which comes first, or on the compiler.
struct Pairing {
  float max, weights[2];

  __device__ Pairing(float a, float b) : max(fmaxf(a, b)), weights{exp2_fast(a - max), exp2_fast(b - max)} {}
  __device__ float operator()(float a, float b) const {
    return __fadd_rn(__fmul_rn(a, weights[0]), __fmul_rn(b, weights[1]));
  }
};

// Four elements of a row, summed over some of its keys.
struct Partial {
  float2 max_and_sum = {kLowest, 0};
  float4 accumulator = {};

  // Past L1, since another block wrote it.
  template <class T, int kRows>
  __device__ static Partial read(const SplitResult<T, kRows>& result, int row, int quad) {
    return {__ldcg(&result.max_and_sum[row]), __ldcg(&result.accumulators.quads[row][quad])};
  }

  template <class T, int kRows>
  __device__ void write(SplitResult<T, kRows>& result, int row, int quad) const {
    result.accumulators.quads[row][quad] = accumulator;
    if (quad == 0) result.max_and_sum[row] = max_and_sum;
  }

  template <int N>
  __device__ void add(const Partial (&parts)[N]) {
    float row_max = max_and_sum.x;
#pragma unroll
    for (const Partial& part : parts) row_max = fmaxf(row_max, part.max_and_sum.x);
    Partial sum{{row_max, 0}};
    sum.add_lower(*this);
#pragma unroll
    for (const Partial& part : parts) sum.add_lower(part);
    *this = sum;
  }

  __device__ Partial paired_with(const Partial& other) const {
    const Pairing add(max_and_sum.x, other.max_and_sum.x);
    const float4 &a = accumulator, &b = other.accumulator;
    return {{add.max, add(max_and_sum.y, other.max_and_sum.y)},
            {add(a.x, b.x), add(a.y, b.y), add(a.z, b.z), add(a.w, b.w)}};
  }

  // `part` has no higher row max.
  __device__ void add_lower(const Partial& part) {
    const float weight = exp2_fast(part.max_and_sum.x - max_and_sum.x);
    max_and_sum.y += weight * part.max_and_sum.y;
    accumulator.x += weight * part.accumulator.x;
    accumulator.y += weight * part.accumulator.y;
    accumulator.z += weight * part.accumulator.z;
    accumulator.w += weight * part.accumulator.w;
  }

  // Once it covers all of the row's keys.
  template <class T>
  __device__ void finish(const Params<T>& p, const Sequence& s, int token, int head, int quad) const {
    const float factor = finish_row(p, s, token, head, max_and_sum.x, max_and_sum.y, quad == 0);
    const float4& sum = accumulator;
    const float elements[4] = {result_of<T>(sum.x, factor), result_of<T>(sum.y, factor), result_of<T>(sum.z, factor),
                               result_of<T>(sum.w, factor)};
    Vector<typename T::Element, 4>::rounded(elements).store(head_of(p, p.out, s, token, head) + 4 * quad);
  }
};

}  // namespace opreg
