// The element types under torch's names, vectors of them, and division by a number fixed at launch.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cfloat>
#include <cstdint>
#include <type_traits>

namespace opreg {

using float32 = float;
using float16 = __half;
using bfloat16 = __nv_bfloat16;
using float8_e4m3fn = __nv_fp8_e4m3;
using float8_e5m2 = __nv_fp8_e5m2;

// Two elements rounded to nearest, in the low bits of a word. float8 saturates.
template <class T>
__device__ uint32_t pack(float low, float high) {
  const auto bits = [](auto pair) { return *reinterpret_cast<const uint32_t*>(&pair); };
  if constexpr (std::is_same_v<T, float16>) return bits(__floats2half2_rn(low, high));
  if constexpr (std::is_same_v<T, bfloat16>) return bits(__floats2bfloat162_rn(low, high));
  if constexpr (std::is_same_v<T, float8_e4m3fn>) return __nv_fp8x2_e4m3(float2{low, high}).__x;
  if constexpr (std::is_same_v<T, float8_e5m2>) return __nv_fp8x2_e5m2(float2{low, high}).__x;
}

// Within T's finite range. NaN stays NaN.
template <class T>
__device__ float saturated(float x) {
  constexpr float kLargest = std::is_same_v<T, float16> ? 65504 : std::is_same_v<T, bfloat16> ? 0x1.fep127f : FLT_MAX;
  return x > kLargest ? kLargest : x < -kLargest ? -kLargest : x;
}

template <class T>
using BitsOf = std::conditional_t<sizeof(T) == 1, uint8_t, std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>>;

// N elements that move in one access. They are held as words: nvcc would unpack an array of 16-bit elements
// right after its load, and stall the loads behind it.
template <class T, int N>
struct alignas(N * sizeof(T) < 16 ? N * sizeof(T) : 16) Vector {
  static constexpr int kWords = N * sizeof(T) / 4;
  uint32_t words[kWords];

  __device__ static Vector load(const T* from) { return *reinterpret_cast<const Vector*>(from); }

  __device__ void store(T* to) const {
    if constexpr (kWords == 1) __stwb(reinterpret_cast<uint32_t*>(to), words[0]);
    if constexpr (kWords == 2) __stwb(reinterpret_cast<uint2*>(to), {words[0], words[1]});
    if constexpr (kWords == 4) __stwb(reinterpret_cast<uint4*>(to), {words[0], words[1], words[2], words[3]});
  }

  __device__ float operator[](int i) const {
    const uint32_t word = words[i * sizeof(T) / 4];
    if constexpr (std::is_same_v<T, float32>) return __uint_as_float(word);
    if constexpr (std::is_same_v<T, bfloat16>) return __uint_as_float(i % 2 ? word & 0xffff0000 : word << 16);
    if constexpr (std::is_same_v<T, float16>) return __half2float(__ushort_as_half(word >> i % 2 * 16));
    if constexpr (sizeof(T) == 1) {
      T element;
      element.__x = bits(i);
      return static_cast<float>(element);
    }
  }

  __device__ BitsOf<T> bits(int i) const { return words[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8; }

  // Of an element that is still 0.
  __device__ void set_bits(int i, uint32_t bits) { words[i * sizeof(T) / 4] |= bits << i * sizeof(T) % 4 * 8; }

  // Rounded once, as the sum in float32 would be.
  __device__ Vector plus(const Vector& other) const {
    using Pair = std::conditional_t<std::is_same_v<T, float16>, __half2, __nv_bfloat162>;
    using Word = std::conditional_t<sizeof(T) == 2, Pair, T>;
    Vector result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const Word sum = reinterpret_cast<const Word&>(words[i]) + reinterpret_cast<const Word&>(other.words[i]);
      result.words[i] = reinterpret_cast<const uint32_t&>(sum);
    }
    return result;
  }

  __device__ static Vector rounded(const float (&elements)[N]) {
    Vector result;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      const float* own = elements + i * 4 / sizeof(T);
      if constexpr (sizeof(T) == 4) result.words[i] = __float_as_uint(own[0]);
      if constexpr (sizeof(T) <= 2) result.words[i] = pack<T>(own[0], own[1]);
      if constexpr (sizeof(T) == 1) result.words[i] |= pack<T>(own[2], own[3]) << 16;
    }
    return result;
  }
};

// Elements 2i and 2i + 1 as Element, a 16-bit type, which holds every float8 exactly.
template <class Element, class Stored, int N>
__device__ uint32_t pair_of(const Vector<Stored, N>& vector, int i) {
  if constexpr (sizeof(Stored) == 1) {
    constexpr auto kKind = std::is_same_v<Stored, float8_e4m3fn> ? __NV_E4M3 : __NV_E5M2;
    const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(vector.words[i / 2] >> i % 2 * 16, kKind);
    if constexpr (std::is_same_v<Element, float16>) return *reinterpret_cast<const uint32_t*>(&pair);
    return pack<Element>(__low2float(pair), __high2float(pair));
  } else {
    return vector.words[i];
  }
}

template <class Element, class Stored, int N>
__device__ Vector<Element, N> to_16_bits(const Vector<Stored, N>& vector) {
  Vector<Element, N> wide;
#pragma unroll
  for (int i = 0; i < N / 2; ++i) wide.words[i] = pair_of<Element>(vector, i);
  return wide;
}

// Divides numbers below 2^31 with a multiplication and a shift.
struct Divisor {
  uint32_t value = 1, multiplier = 1, shift = 0;

  Divisor() = default;
  explicit Divisor(int64_t divisor) : value(divisor > 0 ? divisor : 1) {
    while ((uint64_t{1} << shift) < value) ++shift;
    multiplier = (((uint64_t{1} << shift) - value) << 32) / value + 1;
  }

  __device__ uint32_t quotient(uint32_t n) const { return (__umulhi(n, multiplier) + n) >> shift; }
  __device__ uint32_t remainder(uint32_t n) const { return n - quotient(n) * value; }
};

template <class A, class B>
__host__ __device__ constexpr A ceil_div(A a, B b) {
  return (a + b - 1) / b;
}

// The bytes that L2 is to fetch at a time, of heads with `size` elements. A line that two heads share is fetched twice
// if their blocks drift apart, which costs a large batch up to 17% on an H100. On float8, half lines cost more still.
template <class Element>
__host__ __device__ constexpr int l2_fetch_bytes(int size) {
  return sizeof(Element) == 2 && size % 64 != 0 ? 64 : 128;
}

__host__ __device__ constexpr int next_power_of_two(int n) { return n <= 1 ? 1 : 2 * next_power_of_two((n + 1) / 2); }

}  // namespace opreg
