// act_and_mul. A thread owns one piece of the result.
#pragma once

#include "arch/launch.cuh"
#include "arch/sm80.cuh"
#include "kernel.h"
#include "pieces.cuh"

namespace opreg {

constexpr int kGateThreads = 256;  // on an H100, 128 take 5% longer on 64 tokens, and 512 a fifth longer on one

template <class Element_, Activation kActivation_, bool kAdjusted, bool kInterleaved_>
struct GateTraits {
  using Element = Element_;
  using Options = GateOptions<kAdjusted>;
  static constexpr Activation kActivation = kActivation_;
  static constexpr bool kInterleaved = kInterleaved_;
};

template <class T>
struct GateParams {
  Rows<typename T::Element> x, out;
  typename T::Options options;
  RowGrid rows;
  Divisor pieces;  // of a row of the result
  int64_t size;
  uint32_t early_blocks;  // that may start before the previous kernel ends
};

// An exponential that overflows makes the quotient 0, as it should be.
template <class T>
__device__ float activated(float gate, const typename T::Options& options) {
  if constexpr (T::kActivation == Activation::gelu) return 0.5f * gate * (1 + erff(gate * kInverseSqrt2));
  const float logit =
      T::kActivation == Activation::silu ? options.silu_logit(gate) : gate * (kGeluLinear + kGeluCubic * gate * gate);
  return __fdividef(gate, 1 + __expf(-logit));
}

template <class T, bool kAligned>
__global__ void __launch_bounds__(kGateThreads) act_and_mul(const __grid_constant__ GateParams<T> p) {
  using Element = typename T::Element;
  constexpr int kWidth = kPiece<Element>;
  admit_next_kernel();
  const uint32_t index = blockIdx.x * kGateThreads + threadIdx.x;
  if (p.pieces.quotient(index) >= p.rows.count) return;
  const RowIndex row = p.rows.index_of(p.pieces.quotient(index));
  const int64_t first = int64_t{p.pieces.remainder(index)} * kWidth;
  // Two pieces of the row: one of each half or, interleaved, two neighbours.
  const Element* x = p.x.at(row);
  const int64_t starts[] = {T::kInterleaved ? 2 * first : first, T::kInterleaved ? 2 * first + kWidth : p.size + first};
  if (kHasPdl && kAligned && blockIdx.x < p.early_blocks) {
    for (int64_t start : starts) prefetch(x + start);
  }
  await_inputs();

  const Vector<Element, kWidth> pieces[] = {load_piece<kWidth, kAligned>(x, p.x.element_stride, starts[0], 2 * p.size),
                                            load_piece<kWidth, kAligned>(x, p.x.element_stride, starts[1], 2 * p.size)};
  float results[kWidth];
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    const auto of_half = [&](int half) {
      return T::kInterleaved ? pieces[2 * i / kWidth][2 * i % kWidth + half] : pieces[half][i];
    };
    results[i] = activated<T>(p.options.gate(of_half(0)), p.options) * p.options.up(of_half(1));
  }
  store_piece<kAligned>(Vector<Element, kWidth>::rounded(results), p.out.at(row), p.out.element_stride, first, p.size);
}

template <class T>
void launch_act_and_mul(const Arguments& arguments) {
  using Element = typename T::Element;
  constexpr int kWidth = kPiece<Element>;
  const RowGrid rows{RowCounts(arguments.x)};
  if (rows.count == 0) return;
  const Device device(arguments.x);
  const int64_t size = arguments.out.size(-1);
  const GateParams<T> p{Rows<Element>::of(arguments.x),
                        Rows<Element>::of(arguments.out),
                        T::Options::of(arguments),
                        rows,
                        Divisor(ceil_div(size, kWidth)),
                        size,
                        static_cast<uint32_t>(device.count_sms() * (kMostThreadsPerSm / kGateThreads))};
  const unsigned blocks = ceil_div(int64_t{rows.count} * p.pieces.value, kGateThreads);
  if (size % kWidth == 0 && p.x.has_vectors_of(kWidth) && p.out.has_vectors_of(kWidth)) {
    return device.launch<act_and_mul<T, true>>(blocks, kGateThreads, p);
  }
  device.launch<act_and_mul<T, false>>(blocks, kGateThreads, p);
}

}  // namespace opreg
