// What nvcc gives device code, for a host compiler. Each source is compiled after this.
#pragma once

#include <cuda_runtime.h>

#include <cmath>
#include <cstring>
#include <numeric>

#include "threads.h"

#undef __shared__
#define __shared__ static
#undef __launch_bounds__
#define __launch_bounds__(...)

using std::max;
using std::min;

namespace opreg {
using std::min;
inline unsigned min(unsigned a, int b) { return min(a, static_cast<unsigned>(b)); }
}  // namespace opreg

inline void __syncthreads() { emulator::sync_block(); }
inline void __syncwarp(unsigned mask = ~0u) { emulator::sync_warp(mask); }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane) {
  return emulator::exchange(value, mask)[lane % 32];
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, threadIdx.x ^ distance);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(mask, value, lane < distance ? lane : lane - distance);
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  const bool* votes = emulator::exchange(vote, mask);
  unsigned bits = 0;
  for (int lane = 0; lane < 32; ++lane) bits |= unsigned{votes[lane]} << lane;
  return bits & mask;
}

inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) == mask; }

// These take only whole warps.
template <class T>
T __reduce_min_sync(unsigned, T value) {
  const T* values = emulator::exchange(value);
  return *std::min_element(values, values + 32);
}

template <class T>
T __reduce_max_sync(unsigned, T value) {
  const T* values = emulator::exchange(value);
  return *std::max_element(values, values + 32);
}

template <class T>
T __reduce_add_sync(unsigned, T value) {
  const T* values = emulator::exchange(value);
  return std::accumulate(values, values + 32, T{});
}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t choices) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> (choices >> 4 * i & 7) * 8 & 0xff) << 8 * i;
  return result;
}

inline void __threadfence() {}
inline int atomicAdd(int* to, int value) { return (*to += value) - value; }
inline unsigned atomicAdd(unsigned* to, unsigned value) { return (*to += value) - value; }
inline unsigned atomicCAS(unsigned* to, unsigned expected, unsigned value) {
  const unsigned found = *to;
  if (found == expected) *to = value;
  return found;
}
inline void atomicMin(int* to, int value) { *to = min(*to, value); }
inline void atomicMax(int* to, int value) { *to = max(*to, value); }

inline bool __syncthreads_and(bool vote) {
  static bool votes[1024];
  votes[threadIdx.x] = vote;
  __syncthreads();
  const bool result = std::count(votes, votes + blockDim.x, false) == 0;
  __syncthreads();
  return result;
}

template <class T>
T __ldcs(const T* from) {
  return *from;
}

template <class T>
T __ldcg(const T* from) {
  return *from;
}

template <class T>
void __stwb(T* to, T value) {
  *to = value;
}

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(unsigned bits) { return __builtin_ffs(bits); }
inline void __nanosleep(unsigned) {}
inline int __float2int_rz(float x) { return x; }
inline int __float2int_rn(float x) { return std::lrint(x); }
inline uint32_t __vmaxu2(uint32_t a, uint32_t b) { return max(a >> 16, b >> 16) << 16 | max(a & 0xffff, b & 0xffff); }
inline int __clz(unsigned bits) { return bits ? __builtin_clz(bits) : 32; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fsub_rn(float a, float b) { return a - b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float __fmaf_rn(float a, float b, float c) { return std::fma(a, b, c); }
inline float __frcp_rn(float x) { return 1 / x; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
#define __expf std::exp
#define __log2f std::log2
