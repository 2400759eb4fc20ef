// The gates of the delta rule, in the GPU's fast arithmetic.
#pragma once

#include "activation/sigmoid.cuh"
#include "delta_rule.h"

namespace opreg {

// Within 2e-5 of itself. Adding a small power to 1 would lose it, so that takes the logarithm's series.
__device__ inline float softplus(float x) {
  const float power = exp2_fast(x * kLog2E);
  const float series = power * (1 + power * (power * (1.f / 3) - 0.5f));
  const float logarithm = log2_fast(1 + power) * (1 / kLog2E);
  return x < -4 ? series : x > 20 ? x : logarithm;
}

// What a query or a key with this sum of squares is multiplied by.
template <class T>
__device__ float inverse_norm(const Rule<T>& rule, float squares) {
  return rule.normalizes ? rsqrtf(squares + kNormEps) : 1.f;
}

template <class T>
__device__ float beta_of(const Rule<T>& rule, float given) {
  return rule.has_raw_beta ? sigmoid_fast(given) : given;
}

// The last two are 0 where the call has none.
template <class T>
__device__ float log2_decay_of(float given, float a_log, float dt_bias) {
  if constexpr (!T::kHasALog) return kLog2E * given;
  return -kLog2E * exp2_fast(kLog2E * a_log) * softplus(given + dt_bias);
}

}  // namespace opreg
