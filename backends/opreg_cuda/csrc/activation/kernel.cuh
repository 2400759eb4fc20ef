// act_and_mul. A thread owns one piece of the result, and reads the same piece of the gate and of the other half.
#pragma once

#include "arch/launch.cuh"
#include "arch/sm80.cuh"
#include "kernel.h"
#include "pieces.cuh"

namespace opreg {

constexpr int kGateThreads = 256;  // on an H100, 128 take 5% longer on 64 tokens, and 512 a fifth longer on one

template <class Element>
struct GateParams {
  Rows<Element> x, out;
  RowGrid rows;
  Divisor pieces;  // of a row of the result
  int64_t size;
  uint32_t early_blocks;  // that may start before the previous kernel ends
};

// An exponential that overflows makes the quotient 0, as it should be.
template <Activation kActivation>
__device__ float activated(float gate) {
  if constexpr (kActivation == Activation::gelu) return 0.5f * gate * (1 + erff(gate * kInverseSqrt2));
  const float logit = kActivation == Activation::silu ? gate : gate * (kGeluLinear + kGeluCubic * gate * gate);
  return __fdividef(gate, 1 + __expf(-logit));
}

template <class Element, Activation kActivation, bool kAligned>
__global__ void __launch_bounds__(kGateThreads) act_and_mul(const __grid_constant__ GateParams<Element> p) {
  constexpr int kWidth = kPiece<Element>;
  admit_next_kernel();
  const uint32_t index = blockIdx.x * kGateThreads + threadIdx.x;
  if (p.pieces.quotient(index) >= p.rows.count) return;
  const RowIndex row = p.rows.index_of(p.pieces.quotient(index));
  const int64_t first = int64_t{p.pieces.remainder(index)} * kWidth;
  const Element* gates = p.x.at(row);
  const Element* ups = gates + p.size * p.x.element_stride;
  if (kHasPdl && kAligned && blockIdx.x < p.early_blocks) {
    prefetch(gates + first);
    prefetch(ups + first);
  }
  await_inputs();

  const auto gate = load_piece<kWidth, kAligned>(gates, p.x.element_stride, first, p.size);
  const auto up = load_piece<kWidth, kAligned>(ups, p.x.element_stride, first, p.size);
  float results[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) results[i] = activated<kActivation>(gate[i]) * up[i];
  store_piece<kAligned>(Vector<Element, kWidth>::rounded(results), p.out.at(row), p.out.element_stride, first, p.size);
}

template <class Element, Activation kActivation>
void launch_act_and_mul(const Arguments& arguments) {
  constexpr int kWidth = kPiece<Element>;
  const RowGrid rows{RowCounts(arguments.x)};
  if (rows.count == 0) return;
  const Device device(arguments.x);
  const int64_t size = arguments.out.size(-1);
  const GateParams<Element> p{Rows<Element>::of(arguments.x),
                              Rows<Element>::of(arguments.out),
                              rows,
                              Divisor(ceil_div(size, kWidth)),
                              size,
                              static_cast<uint32_t>(device.count_sms() * (kMostThreadsPerSm / kGateThreads))};
  const unsigned blocks = ceil_div(int64_t{rows.count} * p.pieces.value, kGateThreads);
  if (size % kWidth == 0 && p.x.has_vectors_of(kWidth) && p.out.has_vectors_of(kWidth)) {
    return device.launch<act_and_mul<Element, kActivation, true>>(blocks, kGateThreads, p);
  }
  device.launch<act_and_mul<Element, kActivation, false>>(blocks, kGateThreads, p);
}

}  // namespace opreg
