// A few registers' worth of a row, for kernels whose rows have any length and stride.
#pragma once

#include "floats.h"

namespace opreg {

struct Span {
  static constexpr int kRegisters = 4;
  static constexpr int kSize = kRegisters * kWidth;
  Floats registers[kRegisters];

  // The elements of `row` from `first` on. Those from `size` on are 0.
  template <class T>
  static Span of(const T* row, int64_t stride, int64_t first, int64_t size) {
    Span span;
    const T* from = row + first * stride;
    if (first + kSize <= size) {
      widen<kSize>(from, stride, span.elements());
    } else {
      for (int i = 0; i < kSize; ++i) span.elements()[i] = first + i < size ? static_cast<float>(from[i * stride]) : 0;
    }
    return span;
  }

  template <class T>
  void store(T* row, int64_t stride, int64_t first, int64_t size) {
    T* to = row + first * stride;
    if (first + kSize <= size) return narrow<kSize>(elements(), to, stride);
    for (int i = 0; i < size - first; ++i) assign(to[i * stride], elements()[i]);
  }

  Floats& operator[](int i) { return registers[i]; }
  float* elements() { return reinterpret_cast<float*>(registers); }
};

}  // namespace opreg
