// RMSNorm, with or without the residual's addition. A row belongs to a part of a warp or to a whole block, and each
// of its threads owns every kThreadsPerRow-th piece. That depends on the row's size alone, and no operation is left
// for the compiler to fuse, so a row has the same bits in any batch and in both operators.
#pragma once

#include <algorithm>

#include "arch/launch.cuh"
#include "arch/sm80.cuh"
#include "arch/warp.cuh"
#include "kernel.h"
#include "pieces.cuh"

namespace opreg {

template <class Element_, class Weight_, int kSize_>
struct NormTraits {
  using Element = Element_;
  using Weight = Weight_;
  static constexpr int kSize = kSize_;
  static constexpr int kWidth = kPiece<Element>;
  static constexpr int kPieces = ceil_div(kSize, kWidth);
  static constexpr int kPairs = ceil_div(kPieces, 2);  // a thread keeps two pieces in flight
  static constexpr int kThreadsPerRow =
      kPairs <= 32 ? next_power_of_two(kPairs) : std::min(ceil_div(kPairs, 32) * 32, 1024);
  static constexpr int kThreads = kThreadsPerRow <= 32 ? 128 : kThreadsPerRow;
  static constexpr int kOwned = ceil_div(kPieces, kThreadsPerRow);
  static constexpr bool kIsKept = kOwned <= 2;  // in registers. A longer row is read twice, the second time from L2.
};

template <class T>
struct NormParams {
  Rows<typename T::Element> x, residual, out, summed;
  Rows<typename T::Weight> weight;
  RowGrid rows;
  float eps, weight_offset;
};

// The sum over a row's threads, in all of them.
template <class T>
__device__ float sum_over_row(float value) {
  value = sum_over<(T::kThreadsPerRow < 32 ? T::kThreadsPerRow : 32)>(value);
  if constexpr (T::kThreadsPerRow > 32) {
    constexpr int kWarps = T::kThreadsPerRow / 32;
    __shared__ float sums[kWarps];
    const int lane = threadIdx.x % 32;
    if (lane == 0) sums[threadIdx.x / 32] = value;
    __syncthreads();
    constexpr int kGroup = next_power_of_two(kWarps);
    value = sum_over<kGroup>(lane % kGroup < kWarps ? sums[lane % kGroup] : 0.f);
  }
  return value;
}

// With kFlat, the rows lie along one dimension, which spares a short launch 7% of its time on an H100.
template <class T, bool kAdds, bool kAligned, bool kFlat = false>
__global__ void __launch_bounds__(T::kThreads) norm(const __grid_constant__ NormParams<T> p) {
  constexpr int kWidth = T::kWidth;
  constexpr int kAtOnce = T::kIsKept ? T::kOwned : 2;
  using Elements = Vector<typename T::Element, kWidth>;
  using Weights = Vector<typename T::Weight, kWidth>;
  admit_next_kernel();
  const uint32_t number = blockIdx.x * (T::kThreads / T::kThreadsPerRow) + threadIdx.x / T::kThreadsPerRow;
  const RowIndex row = kFlat ? RowIndex{0, 0, number} : p.rows.index_of(number);
  const auto first_of = [&](int owned) {
    return (owned * T::kThreadsPerRow + threadIdx.x % T::kThreadsPerRow) * kWidth;
  };
  const auto exists = [&](int owned) { return number < p.rows.count && first_of(owned) < T::kSize; };
  const auto load = [&](const auto& rows, int owned) {
    using Piece = decltype(load_piece<kWidth, kAligned>(rows.data, 0, 0, 0));
    if (!exists(owned)) return Piece{};
    return load_piece<kWidth, kAligned>(rows.at(row), rows.element_stride, first_of(owned), T::kSize);
  };
  const auto load_input = [&](const auto& rows, int owned) {
    if (!kAligned || !T::kIsKept || !exists(owned)) return load(rows, owned);
    return load_piece_once(rows.at(row) + first_of(owned));
  };
  const auto store = [&](const Elements& piece, const auto& rows, int owned) {
    if (exists(owned)) store_piece<kAligned>(piece, rows.at(row), rows.element_stride, first_of(owned), T::kSize);
  };

  // On an H100, a prefetch here gains 17% after another norm, but loses 7% after a product, as in a model.
  await_inputs();

  Elements x[kAtOnce];
  Weights weights[kAtOnce];
  float squares = 0;
  for (int start = 0; start < T::kOwned; start += kAtOnce) {
    Elements residual[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      x[i] = load_input(p.x, start + i);
      if constexpr (kAdds) residual[i] = load_input(p.residual, start + i);
      if constexpr (T::kIsKept) weights[i] = load(p.weight, i);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if constexpr (kAdds) {
        float sums[kWidth];
#pragma unroll
        for (int j = 0; j < kWidth; ++j) sums[j] = __fadd_rn(x[i][j], residual[i][j]);
        x[i] = Elements::rounded(sums);
        store(x[i], p.summed, start + i);
      }
#pragma unroll
      for (int j = 0; j < kWidth; ++j) squares = __fmaf_rn(x[i][j], x[i][j], squares);
    }
  }
  const float factor = rsqrtf(__fmaf_rn(sum_over_row<T>(squares), 1.f / T::kSize, p.eps));

  for (int start = 0; start < T::kOwned; start += kAtOnce) {
#pragma unroll
    for (int i = 0; i < kAtOnce && !T::kIsKept; ++i) {
      x[i] = load(kAdds ? p.summed : p.x, start + i);
      weights[i] = load(p.weight, start + i);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      float normed[kWidth];
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        normed[j] = __fmul_rn(__fmul_rn(x[i][j], factor), __fadd_rn(p.weight_offset, weights[i][j]));
      }
      store(Elements::rounded(normed), p.out, start + i);
    }
  }
}

template <class T, bool kAdds>
void launch_norm(const Arguments& arguments) {
  using Data = Rows<typename T::Element>;
  const RowGrid rows{RowCounts(arguments.x)};
  if (rows.count == 0) return;
  const Device device(arguments.x);
  const NormParams<T> p{Data::of(arguments.x),
                        Data::of(arguments.residual),
                        Data::of(arguments.out),
                        Data::of(arguments.summed),
                        Rows<typename T::Weight>::of(arguments.weight),
                        rows,
                        static_cast<float>(arguments.eps),
                        static_cast<float>(arguments.weight_offset)};
  const unsigned blocks = ceil_div(rows.count, T::kThreads / T::kThreadsPerRow);
  if constexpr (T::kSize % T::kWidth == 0) {
    bool is_aligned = p.weight.has_vectors_of(kPiece<typename T::Weight>);
    const Data* const all[] = {&p.x, &p.residual, &p.out, &p.summed};
    for (const Data* each : all) is_aligned &= each->has_vectors_of(T::kWidth);
    const bool is_flat = rows.inners.value == rows.count;
    if (is_aligned && is_flat) return device.launch<norm<T, kAdds, true, true>>(blocks, T::kThreads, p);
    if (is_aligned) return device.launch<norm<T, kAdds, true>>(blocks, T::kThreads, p);
  }
  device.launch<norm<T, kAdds, false>>(blocks, T::kThreads, p);
}

}  // namespace opreg
