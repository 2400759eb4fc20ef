// The element types under torch's names. Their conversions have no branches, so loops over them vectorise.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cstdint>
#include <cstring>
#include <type_traits>

namespace opreg {

template <class To, class From>
inline To bit_cast(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

using float32 = float;

struct bfloat16 {
  uint16_t bits;

  bfloat16() = default;
  explicit bfloat16(float value) {
    const auto wide = bit_cast<uint32_t>(value);
    bits = (value == value ? wide + 0x7fff + (wide >> 16 & 1) : 0x7fc00000) >> 16;
  }
  explicit operator float() const { return bit_cast<float>(uint32_t{bits} << 16); }
};

// A float with fewer exponent bits than float32. Codes above kLargest are infinity, if it has one, or NaN.
// It rounds to nearest even, and a value too large becomes the code kOverflow.
template <class Bits, int kFraction, int kBias, int kLargest, int kOverflow, bool kHasInfinity>
struct Small {
  static constexpr int kSignAt = 8 * sizeof(Bits) - 1, kNan = (1 << kSignAt) - 1, kDropped = 23 - kFraction;
  static constexpr int32_t kRebias = (127 - kBias) << 23, kSmallestNormal = kRebias + (1 << 23);
  Bits bits;

  Small() = default;
  explicit Small(float value) {
    const auto wide = bit_cast<uint32_t>(value);
    const int32_t size = std::min<int32_t>(wide & 0x7fffffff, 0x7f800000);
    const int32_t normal = (size - kRebias + (1 << (kDropped - 1)) - 1 + (size >> kDropped & 1)) >> kDropped;
    // Adding a number whose last place is the smallest subnormal makes the processor do the rounding.
    constexpr int32_t kAligner = kSmallestNormal + (kDropped << 23);
    const int32_t subnormal = bit_cast<int32_t>(bit_cast<float>(size) + bit_cast<float>(kAligner)) - kAligner;
    const int32_t code = size < kSmallestNormal ? subnormal : normal < kOverflow ? normal : kOverflow;
    bits = (value == value ? code : kNan) | wide >> 31 << kSignAt;
  }

  explicit operator float() const {
    const int32_t code = bits & kNan;
    const auto subnormal = bit_cast<int32_t>(code * bit_cast<float>(kSmallestNormal - (kFraction << 23)));
    const int32_t finite = code >> kFraction ? (code << kDropped) + kRebias : subnormal;
    const int32_t special = kHasInfinity && code == kLargest + 1 ? 0x7f800000 : 0x7fc00000;
    return bit_cast<float>((code > kLargest ? special : finite) | uint32_t{bits} >> kSignAt << 31);
  }
};

using float16 = Small<uint16_t, 10, 15, 0x7bff, 0x7c00, true>;
using float8_e5m2 = Small<uint8_t, 2, 15, 0x7b, 0x7b, true>;
using float8_e4m3fn = Small<uint8_t, 3, 7, 0x7e, 0x7e, false>;

// Within T's finite range. NaN stays NaN.
template <class T>
inline float saturated(float x) {
  constexpr float kLargest = std::is_same_v<T, float16> ? 65504 : std::is_same_v<T, bfloat16> ? 0x1.fep127f : FLT_MAX;
  return x > kLargest ? kLargest : x < -kLargest ? -kLargest : x;
}

template <int N, class T>
inline void widen(const T* from, int64_t stride, float* __restrict to) {
  if (stride == 1) {
#pragma omp simd
    for (int i = 0; i < N; ++i) to[i] = static_cast<float>(from[i]);
  } else {
    for (int i = 0; i < N; ++i) to[i] = static_cast<float>(from[i * stride]);
  }
}

// Member by member, since GCC does not vectorise the copy of a struct.
template <class T>
inline void assign(T& to, float value) {
  to.bits = T(value).bits;
}
inline void assign(float& to, float value) { to = value; }

template <int N, class T>
inline void narrow(const float* __restrict from, T* to, int64_t stride) {
  if (stride == 1) {
    for (int i = 0; i < N; ++i) assign(to[i], from[i]);
  } else {
    for (int i = 0; i < N; ++i) assign(to[i * stride], from[i]);
  }
}

// Waking a thread costs about as much as 32768 elements of work.
inline int threads_for(int64_t elements, int64_t most) { return std::clamp<int64_t>(elements >> 15, 1, most); }

}  // namespace opreg
