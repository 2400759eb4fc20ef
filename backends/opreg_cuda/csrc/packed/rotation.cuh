// The rotation of 4-bit rows: fixed signs, and a Walsh-Hadamard transform of each part of a row.
//
// Attention never undoes it on a key or a value. It rotates the query instead, and unrotates the sum of the values.
#pragma once

#include "arch/sm80.cuh"
#include "arch/warp.cuh"
#include "format.h"

namespace opreg {

// Of the N * kLanes elements that an aligned team of lanes holds. `members` are the lanes that come.
template <int kLanes, int N>
__device__ void hadamard(float (&x)[N], unsigned members) {
#pragma unroll
  for (int distance = 1; distance < N; distance *= 2) {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      if (i & distance) continue;
      const float first = x[i], second = x[i + distance];
      x[i] = __fadd_rn(first, second);
      x[i + distance] = __fsub_rn(first, second);
    }
  }
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const float sign = threadIdx.x & distance ? -1 : 1;
#pragma unroll
    for (float& own : x) own = __fmaf_rn(own, sign, __shfl_xor_sync(members, own, distance));
  }
}

__device__ inline float negated_if(uint32_t signs, int bit, float x) {
  return __uint_as_float(__float_as_uint(x) ^ (signs << (31 - bit) & 0x80000000));
}

// In these two, a lane holds the N channels from `first` of a row of kSize, and its neighbours the next ones.
template <class C, int kSize, int N>
__device__ void rotate_row(float (&x)[N], int first, unsigned members = kAllLanes) {
  if constexpr (C::kRotated) {
    constexpr int kPart = C::rotation_size(kSize);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = negated_if(signs_from(first), i, __fmul_rn(x[i], 1.f / kPart));
    hadamard<kPart / N>(x, members);
  }
}

template <class C, int kSize, int N>
__device__ void unrotate_row(float (&x)[N], int first, unsigned members = kAllLanes) {
  if constexpr (C::kRotated) {
    hadamard<C::rotation_size(kSize) / N>(x, members);
#pragma unroll
    for (int i = 0; i < N; ++i) x[i] = negated_if(signs_from(first), i, x[i]);
  }
}

// By a whole warp, in place, of kRows queries in shared memory. `octet_at(row, i)` points to the i-th 8 channels.
template <class T, int kRows, class OctetAt>
__device__ void rotate_queries(OctetAt octet_at) {
  if constexpr (T::Keys::kRotated) {
    using Octet = Vector<typename T::Element, 8>;
    constexpr unsigned kLanesPerRow = T::kHeadSize / 16;
    __syncwarp();
#pragma unroll 1
    for (unsigned done = 0; done < kRows * kLanesPerRow; done += 32) {
      const unsigned row = (done + threadIdx.x % 32) / kLanesPerRow,
                     octet = (done + threadIdx.x % 32) % kLanesPerRow * 2;
      Octet* octets[] = {reinterpret_cast<Octet*>(octet_at(row, octet)),
                         reinterpret_cast<Octet*>(octet_at(row, octet + 1))};
      const Octet loaded[] = {*octets[0], *octets[1]};
      float x[16];
#pragma unroll
      for (int i = 0; i < 16; ++i) x[i] = loaded[i / 8][i % 8];
      rotate_row<typename T::Keys, T::kHeadSize>(x, 8 * octet);
#pragma unroll
      for (int i = 0; i < 2; ++i) *octets[i] = Octet::rounded(reinterpret_cast<float (&)[8]>(x[8 * i]));
    }
    __syncwarp();
  }
}

// By a whole warp, of a row of an MMA's accumulator: element 2 j + c of lane t is channel 8 j + 2 t + c of its quad's
// row. The transform does not mind in which order it meets the bits of a channel's number.
template <class T, int N>
__device__ void unrotate_sums(float (&row)[N]) {
  if constexpr (T::Values::kRotated) {
    constexpr int kPart = T::Values::rotation_size(T::kValueSize);
    const int shift = fresh_thread_index() % 4 * 2;
#pragma unroll
    for (int first = 0; first < T::kValueSize; first += kPart) {
      auto& x = reinterpret_cast<float (&)[kPart / 4]>(row[first / 4]);
      hadamard<4>(x, kAllLanes);
#pragma unroll
      for (int i = 0; i < kPart / 4; ++i)
        x[i] = negated_if(signs_from(first + i / 8 * 32) >> shift, i % 8 / 2 * 8 + i % 2, x[i]);
    }
  }
}

}  // namespace opreg
