// The rows of a tensor [..., size], as the norms and the gate see them. Strides count elements.
#pragma once

#include <cmath>

#include "views.h"

namespace opreg {

// A row's place in the three dimensions before the last. A tensor with more is contiguous, and `outer` spans them.
struct RowIndex {
  int64_t outer, middle, inner;
};

struct RowCounts {
  int64_t all = 1, middles = 1, inners = 1;

  explicit RowCounts(Tensor rows) {
    for (int dim = 0; dim < rows.rank() - 1; ++dim) all *= rows.size(dim);
    if (rows.rank() > 2) middles = rows.size(-3);
    if (rows.rank() > 1) inners = rows.size(-2);
  }

  RowIndex index_of(int64_t row) const { return {row / inners / middles, row / inners % middles, row % inners}; }
};

template <class T>
struct Rows {
  T* data = nullptr;
  int64_t outer_stride = 0, middle_stride = 0, inner_stride = 0, element_stride = 0;

  static Rows of(Tensor rows) {
    if (!rows) return {};
    const auto stride = [&](int dim) { return rows.rank() >= -dim ? rows.stride(dim) : 0; };
    const int64_t outer_stride = rows.rank() > 4 ? rows.size(-3) * rows.size(-2) * rows.size(-1) : stride(-4);
    return {rows.data<T>(), outer_stride, stride(-3), stride(-2), stride(-1)};
  }

  OPREG_INLINE T* at(const RowIndex& row) const {
    return data + row.outer * outer_stride + row.middle * middle_stride + row.inner * inner_stride;
  }

  // Whether every row can be accessed in aligned vectors of `width` elements.
  bool has_vectors_of(int width) const {
    return Heads<T>{data, 0, 0, 0, outer_stride, middle_stride, inner_stride, element_stride}.has_vectors_of(width);
  }
};

// Under Python's names.
enum class Activation { silu, gelu, gelu_tanh };
enum class NormGate { none, silu, sigmoid };

// act_and_mul's options. They take floats or vectors of them, and NaN stays NaN.
template <bool kAdjusted>
struct GateOptions {
  float limit, alpha, up_offset;

  template <class Arguments>
  static GateOptions of(const Arguments& arguments) {
    return {float(arguments.limit.value_or(INFINITY)), float(arguments.alpha), float(arguments.up_offset)};
  }

  template <class X>
  OPREG_INLINE X gate(X x) const {
    return kAdjusted ? (x > limit ? X{} + limit : x) : x;
  }
  template <class X>
  OPREG_INLINE X up(X x) const {
    return kAdjusted ? (x < -limit ? X{} - limit : gate(x)) + up_offset : x;
  }
  template <class X>
  OPREG_INLINE X silu_logit(X gate) const {
    return kAdjusted ? alpha * gate : gate;
  }
};

// gelu_tanh is gate * sigmoid(kGeluLinear * gate + kGeluCubic * gate^3).
constexpr float kGeluLinear = 1.5957691216057308f;
constexpr float kGeluCubic = 0.044715f * kGeluLinear;
constexpr float kInverseSqrt2 = 0.7071067811865476f;

}  // namespace opreg
