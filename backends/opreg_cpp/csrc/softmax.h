// One query head against a register's worth of keys at a time: its scores, and its online softmax in base 2.
#pragma once

#include "attention.h"
#include "floats.h"

namespace opreg {

template <class T>
struct Query {
  static constexpr int kRegisters = registers_for(T::kHeadSize);
  Floats elements[kRegisters] = {};

  // Lane i of the result is q.k for key i.
  Floats multiply(const Floats (&keys)[kWidth][kRegisters]) const {
    Floats terms[kWidth] = {};
    for (int j = 0; j < kRegisters; ++j) {
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) terms[i] += elements[j] * keys[i][j];
    }
    return sums_of(terms);
  }
};

// The state of one query head after some of its keys.
template <class T>
struct Row {
  static constexpr int kRegisters = registers_for(T::kValueSize);
  Floats accumulator[kRegisters] = {};
  Floats row_sums = {};  // the row sum is that of the lanes
  float row_max = kLowest;

  void raise_max(float new_max) {
    const float rescale = std::exp2(row_max - new_max);
    for (Floats& elements : accumulator) elements *= rescale;
    row_sums *= rescale;
    row_max = new_max;
  }

  void add(Floats scores, const Floats (&values)[kWidth][kRegisters]) {
    float largest = row_max;
#pragma omp simd reduction(max : largest)
    for (int i = 0; i < kWidth; ++i) largest = std::max<float>(largest, scores[i]);
    if (largest > row_max) raise_max(largest);
    const Floats weights = power_of_two(scores - row_max);
    row_sums += weights;
    Floats sums[kRegisters] = {};  // apart from the accumulator, which so takes one rounding for all these keys
    for (int i = 0; i < kWidth; ++i) {
#pragma GCC unroll 16
      for (int j = 0; j < kRegisters; ++j) sums[j] += weights[i] * values[i][j];
    }
    for (int j = 0; j < kRegisters; ++j) accumulator[j] += sums[j];
  }

  // `other` covers other keys.
  void combine(const Row& other) {
    raise_max(std::max(row_max, other.row_max));
    const float weight = std::exp2(other.row_max - row_max);
    for (int j = 0; j < kRegisters; ++j) accumulator[j] += weight * other.accumulator[j];
    row_sums += weight * other.row_sums;
  }
};

}  // namespace opreg
