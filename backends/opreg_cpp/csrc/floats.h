// A register of floats, in the vector extension that GCC and Clang share, and the functions that softmax needs.
#pragma once

#include <utility>

#include "numbers.h"

namespace opreg {

#if defined(__AVX512F__)
constexpr int kWidth = 16;
#elif defined(__AVX__)
constexpr int kWidth = 8;
#else
constexpr int kWidth = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth), may_alias));
using Integers = int32_t __attribute__((vector_size(4 * kWidth)));

constexpr int registers_for(int elements) { return (elements + kWidth - 1) / kWidth; }

inline Floats all(float value) { return value - Floats{}; }

inline float sum_of(Floats values) {
  float sum = 0;
  for (int i = 0; i < kWidth; ++i) sum += values[i];
  return sum;
}

template <int kParity, size_t... I>
inline Floats every_other(Floats low, Floats high, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(low, high, (2 * I + kParity)...);
#else
  return __builtin_shuffle(low, high, Integers{(2 * I + kParity)...});
#endif
}

// Lane i of the result is the sum of the lanes of `terms[i]`.
template <int N = kWidth>
inline Floats sums_of(const Floats* terms) {
  if constexpr (N == 1) {
    return *terms;
  } else {
    const Floats low = sums_of<N / 2>(terms);
    const Floats high = sums_of<N / 2>(terms + N / 2);
    constexpr auto kLanes = std::make_index_sequence<kWidth>();
    return every_other<0>(low, high, kLanes) + every_other<1>(low, high, kLanes);
  }
}

// 2^x within 3e-7, for x below 127; 0 below -126.
inline Floats power_of_two(Floats x) {
  constexpr float kRounder = 3 << 22;  // a sum with it has no fraction
  constexpr float kLn2 = 0.6931471805599453f;
  const Floats shifted = x + kRounder;
  const Floats rest = (x - (shifted - kRounder)) * kLn2;
  Floats series = all(1 / 720.f);
  for (float term : {1 / 120.f, 1 / 24.f, 1 / 6.f, 1 / 2.f, 1.f, 1.f}) series = series * rest + term;
  const Integers exponent = (bit_cast<Integers>(shifted) + 127) << 23;
  return x < -126 ? Floats{} : series * bit_cast<Floats>(exponent);
}

// The quotient cancels near 0, where a large cap puts all scores.
inline Floats tanh_of(Floats x) {
  const Floats size = x < 0 ? -x : x;
  const Floats decay = power_of_two(size * -2.8853900817779268f);
  const Floats square = x * x;
  Floats series = all(62 / 2835.f);
  for (float term : {-17 / 315.f, 2 / 15.f, -1 / 3.f}) series = series * square + term;
  return size < 0.3f ? x + x * square * series : (x < 0 ? decay - 1 : 1 - decay) / (1 + decay);
}

}  // namespace opreg
