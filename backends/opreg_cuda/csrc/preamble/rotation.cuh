// The arithmetic that both preamble kernels share, spelt so that nvcc fuses and approximates nothing.
#pragma once

#include "arch/numbers.cuh"
#include "preamble.h"

namespace opreg {

__device__ inline void rotate(float& x, float& y, float cos, float sin) {
  const float first = __fsub_rn(__fmul_rn(x, cos), __fmul_rn(y, sin));
  y = __fadd_rn(__fmul_rn(y, cos), __fmul_rn(x, sin));
  x = first;
}

__device__ inline float inverse_rms(float sum_of_squares, int size, float eps) {
  return rsqrtf(sum_of_squares / size + eps);
}

// A position or a slot, as two words. Widening an int32 would stall the thread until it arrives.
struct Index {
  uint32_t low = ~0u, high = ~0u;

  __device__ static const uint32_t* address(const Indices& indices, int64_t offset) {
    return static_cast<const uint32_t*>(indices.data) + (offset << indices.is_wide);
  }

  // kHint reads past L1, so that a look before `await_inputs` leaves no stale line behind.
  template <bool kHint>
  __device__ static Index read(const Indices& indices, const uint32_t* words) {
    const auto word = [&](int i) { return kHint ? __ldcg(words + i) : words[i]; };
    return {word(0), indices.is_wide ? word(1) : 0};
  }

  __device__ bool is_below(int64_t limit) const { return high == 0 && low <= INT32_MAX && low < limit; }
  __device__ bool is_negative(const Indices& indices) const { return (indices.is_wide ? high : low) >> 31; }
  __device__ bool operator==(const Index& other) const { return low == other.low & high == other.high; }
};

// The rows of the table that a token takes its angles from.
template <class T>
struct TableRows {
  Index positions[T::kAxes];

  // `first` is where the token's position on the first axis lies.
  template <bool kHint>
  __device__ static TableRows read(const Preamble<T>& p, const uint32_t* first) {
    TableRows rows;
#pragma unroll
    for (int axis = 0; axis < T::kAxes; ++axis) {
      rows.positions[axis] = Index::read<kHint>(p.positions, first + (axis * p.axis_stride << p.positions.is_wide));
    }
    return rows;
  }

  __device__ bool exist(const Preamble<T>& p) const {
    bool all = true;
#pragma unroll
    for (const Index& position : positions) all &= position.is_below(p.table_rows);
    return all;
  }

  __device__ bool operator==(const TableRows& other) const {
    bool all = true;
#pragma unroll
    for (int axis = 0; axis < T::kAxes; ++axis) all &= positions[axis] == other.positions[axis];
    return all;
  }

  __device__ const typename T::Angle* row_of(const Preamble<T>& p, int frequency) const {
    const int axis = axis_of<T>(frequency);  // selected, not indexed, to stay in registers
    const Index position = axis == 0 ? positions[0] : axis == 1 ? positions[T::kAxes / 2] : positions[T::kAxes - 1];
    return p.table + position.low * p.table_row_stride;
  }
};

}  // namespace opreg
