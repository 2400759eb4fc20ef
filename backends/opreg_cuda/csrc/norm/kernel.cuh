// RMSNorm, with or without the residual's addition. A row belongs to a part of a warp or to a whole block, and each
// of its threads owns every kThreadsPerRow-th piece. That depends only on the size and type of the normalised row,
// and no operation is left for the compiler to fuse, so a row has the same bits in any batch and in both operators.
#pragma once

#include <algorithm>

#include "activation/sigmoid.cuh"
#include "arch/launch.cuh"
#include "arch/sm80.cuh"
#include "arch/warp.cuh"
#include "kernel.h"
#include "pieces.cuh"

namespace opreg {

template <class Element_, class Sum_, class Weight_, int kSize_, bool kHasWeight_, NormGate kGate_>
struct NormTraits {
  using Element = Element_;
  using Sum = Sum_;  // of the residual too: Element, or float32
  using Weight = Weight_;
  static constexpr bool kHasWeight = kHasWeight_;
  static constexpr NormGate kGate = kGate_;
  static constexpr bool kHasGate = kGate != NormGate::none;
  static constexpr bool kWidens = !std::is_same_v<Sum, Element>;
  static constexpr int kSize = kSize_;
  static constexpr int kWidth = kPiece<Sum>;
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
  float eps, weight_offset;
  Rows<typename T::Weight> weight;
  Rows<typename T::Element> x, gate, out;
  Rows<typename T::Sum> residual, summed;
  RowGrid rows;

  // Without an addition, x stands in for the residual and the sum.
  template <bool kAdds>
  __device__ const Rows<typename T::Sum>& or_x(const Rows<typename T::Sum>& sums) const {
    if constexpr (kAdds) {
      return sums;
    } else {
      return x;
    }
  }
};

template <class Sum, class Element, int N>
__device__ Vector<Sum, N> widened(const Vector<Element, N>& piece) {
  if constexpr (std::is_same_v<Sum, Element>) {
    return piece;
  } else {
    float elements[N];
#pragma unroll
    for (int i = 0; i < N; ++i) elements[i] = piece[i];
    return Vector<Sum, N>::rounded(elements);
  }
}

template <int N>
__device__ float sum_in_pairs(const float* terms) {
  if constexpr (N == 1) {
    return terms[0];
  } else {
    return __fadd_rn(sum_in_pairs<N / 2>(terms), sum_in_pairs<N - N / 2>(terms + N / 2));
  }
}

// A thread's pieces of one row.
template <class T, class Element, bool kAligned>
class OwnPieces {
 public:
  using Piece = Vector<Element, T::kWidth>;

  __device__ OwnPieces(const Rows<Element>& rows, RowIndex row, bool row_exists)
      : start_(computed_now(rows.at(row) + (kAligned ? first_of(0) : 0))),
        stride_(rows.element_stride),
        row_exists_(row_exists) {}

  __device__ Piece load(int owned) const {
    return exists(owned) ? load_piece<T::kWidth, kAligned>(start_, stride_, offset_of(owned), T::kSize) : Piece{};
  }

  __device__ Piece load_input(int owned) const {
    if (!kAligned || !T::kIsKept || !exists(owned)) return load(owned);
    return load_piece_once<Element, T::kWidth>(start_ + offset_of(owned));
  }

  __device__ void store(const Piece& piece, int owned) const {
    if (exists(owned)) store_piece<kAligned>(piece, start_, stride_, offset_of(owned), T::kSize);
  }

 private:
  static constexpr int kApart = T::kThreadsPerRow * T::kWidth;

  __device__ static int first_of(int owned) { return owned * kApart + threadIdx.x % T::kThreadsPerRow * T::kWidth; }
  __device__ static int offset_of(int owned) { return kAligned ? owned * kApart : first_of(owned); }
  __device__ bool exists(int owned) const { return row_exists_ && first_of(owned) < T::kSize; }

  Element* start_;
  int64_t stride_;
  bool row_exists_;
};

// The sum over a row's threads, in all of them.
template <class T>
__device__ float sum_over_row(float value) {
  value = sum_over<(T::kThreadsPerRow < 32 ? T::kThreadsPerRow : 32)>(value);
  if constexpr (T::kThreadsPerRow > 32) {
    constexpr int kWarps = T::kThreadsPerRow / 32;
    __shared__ __align__(16) float sums[kWarps];
    const int lane = threadIdx.x % 32;
    if (lane == 0) sums[threadIdx.x / 32] = value;
    __syncthreads();
    // Adding them all in each thread is quicker, but takes a register for each.
    value = kWarps <= 16 ? sum_in_pairs<kWarps>(sums) : sum_over<32>(lane < kWarps ? sums[lane] : 0.f);
  }
  return value;
}

// Blocks that an SM must have room for. With 1, ptxas spends registers on issuing all loads at once. A large block that
// reads only one row needs neighbours more, to keep the memory busy.
template <class T, bool kAdds>
constexpr int kNormBlocks = kAdds || T::kHasGate || T::kThreads <= 256 ? 1 : std::max(1536 / T::kThreads, 2);

// With kFlat, the rows lie along one dimension, which spares a short launch 7% of its time on an H100.
template <class T, bool kAdds, bool kAligned, bool kFlat = false>
__global__ void __launch_bounds__(T::kThreads, kNormBlocks<T, kAdds>) norm(const __grid_constant__ NormParams<T> p) {
  constexpr int kWidth = T::kWidth;
  constexpr int kAtOnce = T::kIsKept ? T::kOwned : 2;
  constexpr bool kKeepsWeights = T::kIsKept && T::kThreads * kNormBlocks<T, kAdds> <= 1536;  // registers allowing
  constexpr int kRowsPerBlock = T::kThreads / T::kThreadsPerRow;
  using Elements = OwnPieces<T, typename T::Element, kAligned>;
  using Sums = OwnPieces<T, typename T::Sum, kAligned>;
  using Weights = OwnPieces<T, typename T::Weight, kAligned>;
  admit_next_kernel();
  const uint32_t number = blockIdx.x * kRowsPerBlock + (kRowsPerBlock > 1 ? threadIdx.x / T::kThreadsPerRow : 0);
  const RowIndex row = kFlat ? RowIndex{0, 0, number} : p.rows.index_of(number);
  const bool exists = kRowsPerBlock == 1 || number < p.rows.count;
  const Elements input(p.x, row, exists), gate(p.gate, row, exists), out(p.out, row, exists);
  const Sums residual(p.template or_x<kAdds>(p.residual), row, exists);
  const Sums summed(p.template or_x<kAdds>(p.summed), row, exists);
  const Weights weight(p.weight, {}, T::kHasWeight);

  // On an H100, a prefetch here gains up to a fifth after another norm, but loses a little after a product, as in a
  // model.
  await_inputs();

  typename Sums::Piece x[kAtOnce];
  typename Weights::Piece weights[kAtOnce];
  typename Elements::Piece gates[kAtOnce];
  float squares[2] = {};
  for (int start = 0; start < T::kOwned; start += kAtOnce) {
    typename Elements::Piece given[kAtOnce];
    typename Sums::Piece added[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      given[i] = input.load_input(start + i);
      if constexpr (kAdds) added[i] = residual.load_input(start + i);
      if constexpr (T::kHasGate && T::kIsKept) gates[i] = gate.load_input(i);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce && kKeepsWeights; ++i) weights[i] = weight.load(i);
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      x[i] = widened<typename T::Sum>(given[i]);
      if constexpr (kAdds) {
        x[i] = x[i].plus(added[i]);
        summed.store(x[i], start + i);
      }
#pragma unroll
      for (int j = 0; j < kWidth; ++j) squares[j % 2] = __fmaf_rn(x[i][j], x[i][j], squares[j % 2]);
    }
  }
  const float factor = rsqrtf(__fmaf_rn(sum_over_row<T>(sum_in_pairs<2>(squares)), 1.f / T::kSize, p.eps));

  for (int start = 0; start < T::kOwned; start += kAtOnce) {
#pragma unroll
    for (int i = 0; i < kAtOnce && !T::kIsKept; ++i) {
      x[i] = summed.load(start + i);
      weights[i] = weight.load(start + i);
      if constexpr (T::kHasGate) gates[i] = gate.load(start + i);
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (T::kIsKept && !kKeepsWeights) weights[i] = weight.load(i);  // both at once would spill
      float normed[kWidth];
#pragma unroll
      for (int j = 0; j < kWidth; ++j) {
        normed[j] = __fmul_rn(__fmul_rn(x[i][j], factor), __fadd_rn(p.weight_offset, weights[i][j]));
        if constexpr (T::kGate == NormGate::silu) normed[j] *= gates[i][j] * sigmoid_fast(gates[i][j]);
        if constexpr (T::kGate == NormGate::sigmoid) normed[j] *= sigmoid_fast(gates[i][j]);
      }
      out.store(Elements::Piece::rounded(normed), start + i);
    }
  }
}

template <class T, bool kAdds>
void launch_norm(const Arguments& arguments) {
  using Data = Rows<typename T::Element>;
  using Sums = Rows<typename T::Sum>;
  const RowGrid rows{RowCounts(arguments.x)};
  if (rows.count == 0) return;
  const Device device(arguments.x);
  const NormParams<T> p{static_cast<float>(arguments.eps),
                        static_cast<float>(arguments.weight_offset),
                        Rows<typename T::Weight>::of(arguments.weight),
                        Data::of(arguments.x),
                        Data::of(arguments.gate),
                        Data::of(arguments.out),
                        Sums::of(arguments.residual),
                        Sums::of(arguments.summed),
                        rows};
  const unsigned blocks = ceil_div(rows.count, T::kThreads / T::kThreadsPerRow);
  if constexpr (T::kSize % T::kWidth == 0) {
    const auto have_pieces = [](const auto&... each) { return (each.has_vectors_of(T::kWidth) && ...); };
    const bool is_aligned =
        p.weight.has_vectors_of(kPiece<typename T::Weight>) && have_pieces(p.x, p.gate, p.residual, p.out, p.summed);
    const bool is_flat = rows.inners.value == rows.count;
    if (is_aligned && is_flat) return device.launch<norm<T, kAdds, true, true>>(blocks, T::kThreads, p);
    if (is_aligned) return device.launch<norm<T, kAdds, true>>(blocks, T::kThreads, p);
  }
  device.launch<norm<T, kAdds, false>>(blocks, T::kThreads, p);
}

}  // namespace opreg
