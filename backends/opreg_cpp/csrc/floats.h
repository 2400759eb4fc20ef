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

#if defined(__AVX512F__) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

using Floats = float __attribute__((vector_size(4 * kWidth), may_alias));
using Integers = int32_t __attribute__((vector_size(4 * kWidth)));
using Words = uint32_t __attribute__((vector_size(4 * kWidth)));

constexpr int registers_for(int elements) { return (elements + kWidth - 1) / kWidth; }

inline Floats all(float value) { return value - Floats{}; }

// 0, 1, 2 and so on.
inline Integers lane_numbers() {
  Integers numbers;
  for (int i = 0; i < kWidth; ++i) numbers[i] = i;
  return numbers;
}

inline float sum_of(Floats values) {
  float sum = 0;
  for (int i = 0; i < kWidth; ++i) sum += values[i];
  return sum;
}

// Lanes of `a` and, from kWidth on, of `b`. The two halves together hold each lane once. Spans of 1 and 2 take every
// other lane within 128 bits, and wider ones swap blocks of kSpan lanes: one instruction each, on x86 and on Arm.
template <int kSpan, int kHalf, size_t... I>
inline Floats half_of(Floats a, Floats b, std::index_sequence<I...>) {
  constexpr auto source = [](int i) {
    if (kSpan < 4) return (i & 2 ? kWidth : 0) + i / 4 * 4 + i % 2 * 2 + kHalf;
    return (i & kSpan ? kWidth - kSpan : 0) + i + kHalf * kSpan;
  };
#ifdef __clang__
  return __builtin_shufflevector(a, b, source(I)...);
#else
  return __builtin_shuffle(a, b, Integers{source(I)...});
#endif
}

struct Halves {
  Floats low, high;
};

template <int kSpan>
inline Halves halves_of(Floats a, Floats b) {
  constexpr auto kLanes = std::make_index_sequence<kWidth>();
  return {half_of<kSpan, 0>(a, b, kLanes), half_of<kSpan, 1>(a, b, kLanes)};
}

// Lane i of the result is the sum of the lanes of `terms[i]`.
template <int N = kWidth>
inline Floats sums_of(const Floats* terms) {
  if constexpr (N == 1) {
    return *terms;
  } else {
    const auto [low, high] = halves_of<N / 2>(sums_of<N / 2>(terms), sums_of<N / 2>(terms + N / 2));
    return low + high;
  }
}

// Lane j of `rows[i]` changes places with lane i of `rows[j]`.
template <int N = kWidth>
__attribute__((always_inline)) inline void transpose(Floats* rows) {
  if constexpr (N > 1) {
    transpose<N / 2>(rows);
    transpose<N / 2>(rows + N / 2);
#pragma GCC unroll 8
    for (int i = 0; i < N / 2; ++i) {
      const auto [low, high] = halves_of<N / 2>(rows[i], rows[i + N / 2]);
      rows[i] = low;
      rows[i + N / 2] = high;
    }
  }
}

// Where `b` is NaN, it gives `a`.
inline Floats larger_of(Floats a, Floats b) { return b > a ? b : a; }

template <int kSpan = kWidth / 2>
inline float largest_of(Floats values) {
  if constexpr (kSpan == 0) {
    return values[0];
  } else {
    const auto [low, high] = halves_of<kSpan>(values, values);
    return largest_of<kSpan / 2>(larger_of(low, high));
  }
}

// 2^x within 3e-7, for x below 127; 0 below kFloor.
template <int kFloor = -126>
inline Floats power_of_two(Floats x) {
  constexpr float kRounder = (3 << 22) + 127;  // a sum with it has no fraction, and ends in the biased exponent
  const Floats shifted = x + kRounder;
  const Floats rest = x - (shifted - kRounder);
  Floats series = all(0.0013264715f);  // the minimax polynomial that is 1 at 0
  for (float term : {0.009671513f, 0.05550734f, 0.24022242f, 0.693147f, 1.f}) series = series * rest + term;
  return x < float{kFloor} ? Floats{} : series * bit_cast<Floats>(bit_cast<Words>(shifted) << 23);
}

inline Floats exp_of_negative(Floats x) { return power_of_two(x * -1.4426950408889634f); }

inline Floats sigmoid_of(Floats x) {
  const Floats decay = exp_of_negative(x < 0 ? -x : x);
  return (x < 0 ? decay : all(1)) / (1 + decay);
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
