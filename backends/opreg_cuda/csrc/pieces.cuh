// Rows in pieces of one vector. A thread owns the same piece whether or not the row's address lets it move in one
// access, so a result's bits do not depend on strides or alignment.
#pragma once

#include "arch/numbers.cuh"
#include "rows.h"

namespace opreg {

template <class Element>
constexpr int kPiece = 16 / sizeof(Element);

// The piece of `row` that begins at element `first`. Elements from `size` on are 0; with kAligned there are none.
template <int N, bool kAligned, class T>
__device__ Vector<T, N> load_piece(const T* row, int64_t stride, int64_t first, int64_t size) {
  if constexpr (kAligned) return Vector<T, N>::load(row + first);
  Vector<T, N> piece{};
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (first + i < size) piece.set_bits(i, reinterpret_cast<const BitsOf<T>*>(row)[(first + i) * stride]);
  }
  return piece;
}

// An aligned piece that is not read again, so the caches drop it first.
template <class T, int N = kPiece<T>>
__device__ Vector<T, N> load_piece_once(const T* from) {
  if constexpr (N == kPiece<T>) {
    const uint4 words = __ldcs(reinterpret_cast<const uint4*>(from));
    return {{words.x, words.y, words.z, words.w}};
  } else {
    static_assert(2 * N == kPiece<T>);
    const uint2 words = __ldcs(reinterpret_cast<const uint2*>(from));
    return {{words.x, words.y}};
  }
}

template <bool kAligned, class T, int N>
__device__ void store_piece(const Vector<T, N>& piece, T* row, int64_t stride, int64_t first, int64_t size) {
  if constexpr (kAligned) return piece.store(row + first);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    if (first + i < size) reinterpret_cast<BitsOf<T>*>(row)[(first + i) * stride] = piece.bits(i);
  }
}

// From a row's number, which is below 2^31, to its place.
struct RowGrid {
  uint32_t count;
  Divisor middles, inners;

  explicit RowGrid(const RowCounts& rows) : count(rows.all), middles(rows.middles), inners(rows.inners) {}

  __device__ RowIndex index_of(uint32_t row) const {
    const uint32_t upper = inners.quotient(row);
    return {middles.quotient(upper), middles.remainder(upper), inners.remainder(row)};
  }
};

}  // namespace opreg
