// The arithmetic that both preamble kernels share, spelt so that nvcc fuses and approximates nothing.
#pragma once

#include "numbers.cuh"
// After the types that it names:
#include "preamble.h"

namespace opreg {

__device__ inline void rotate(float& x, float& y, float cos, float sin) {
  const float first = __fsub_rn(__fmul_rn(x, cos), __fmul_rn(y, sin));
  y = __fadd_rn(__fmul_rn(y, cos), __fmul_rn(x, sin));
  x = first;
}

__device__ inline float inverse_rms(float sum_of_squares, float eps) {
  return rsqrtf(sum_of_squares / kHeadSize + eps);
}

// A position or a slot, as two words. Widening an int32 would stall the thread until it arrives.
struct Index {
  uint32_t low = ~0u, high = 0;

  // Reads past L1, so that a look before `await_inputs` leaves no stale line behind.
  __device__ static Index read(const Indices& indices, int64_t offset) {
    const uint32_t* words = static_cast<const uint32_t*>(indices.data) + (offset << indices.is_wide);
    return {__ldcg(words), indices.is_wide ? __ldcg(words + 1) : 0};
  }

  __device__ bool is_below(int64_t limit) const { return high == 0 && low <= INT32_MAX && low < limit; }
};

// The rows of the table that a token takes its angles from.
struct TableRows {
  Index positions[kAxes];

  __device__ static TableRows of(const Preamble& p, int64_t outer, int64_t inner) {
    TableRows rows;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      rows.positions[axis] = Index::read(p.positions, p.positions.offset(outer, inner) + axis * p.axis_stride);
    }
    return rows;
  }

  __device__ bool exist(const Preamble& p) const {
    bool all = true;
#pragma unroll
    for (const Index& position : positions) all &= position.is_below(p.table_rows);
    return all;
  }

  __device__ bool operator==(const TableRows& other) const {
    bool all = true;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) {
      all &= positions[axis].low == other.positions[axis].low && positions[axis].high == other.positions[axis].high;
    }
    return all;
  }

  __device__ const Angle* row_of(const Preamble& p, int frequency) const {
    const int axis = axis_of(frequency);  // selected, not indexed, to stay in registers
    const Index position = axis == 0 ? positions[0] : axis == 1 ? positions[kAxes / 2] : positions[kAxes - 1];
    return p.table + position.low * p.table_row_stride;
  }
};

}  // namespace opreg
