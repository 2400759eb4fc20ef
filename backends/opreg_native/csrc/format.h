// How a cache stores its keys and values. opreg_reference/formats.py defines the packed formats, to the last bit.
#pragma once

#include <cfloat>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "views.h"

// That of a build, from the macros of formats.py.
#define OPREG_FORMAT Format<OPREG_CACHE_DTYPE, OPREG_KEY_BITS, OPREG_VALUE_BITS, OPREG_CACHE_ALIGNMENT>

namespace opreg {

using uint8 = uint8_t;

constexpr int kHeaderBytes = 4;

// Of the keys, or of the values: floats or, if it is packed, integer codes and a header for each row.
template <class Stored_, int kBits_ = 8 * sizeof(Stored_), int kAlignment_ = 16>
struct Coding {
  using Stored = Stored_;
  static constexpr int kBits = kBits_;            // of an element
  static constexpr int kAlignment = kAlignment_;  // of a row, for kernels that ask for one
  static constexpr bool kPacked = std::is_same_v<Stored, uint8>;
  static constexpr bool kRotated = kBits == 4;

  // How many of Stored hold so many elements.
  OPREG_INLINE static constexpr int stored(int elements) { return kBits == 4 ? elements / 2 : elements; }

  // A row of `size` is rotated in parts of so many channels.
  OPREG_INLINE static constexpr int rotation_size(int size) { return !kRotated ? 1 : size % 128 ? size & -size : 128; }

  // In a packed cache, a block's head has all of its rows' codes, and then their headers.
  static Heads<Stored> heads_of(Tensor cache, bool heads_first) {
    auto heads = Heads<Stored>::of_cache(cache, heads_first || kPacked);
    if (kPacked) {
      heads.inner_stride = cache.size(3) * cache.size(4) - kHeaderBytes;
      heads.element_stride = 1;
    }
    return heads;
  }
};

template <class Stored_, int kKeyBits = 8 * sizeof(Stored_), int kValueBits = kKeyBits, int kAlignment = 16>
struct Format {
  using Stored = Stored_;
  using Keys = Coding<Stored, kKeyBits, kAlignment>;
  using Values = Coding<Stored, kValueBits, kAlignment>;
  static constexpr bool kPacked = Keys::kPacked;
  static constexpr bool kNarrow = sizeof(Stored) == 1;  // so it is widened before it is multiplied
  static constexpr bool kFloat8 = kNarrow && !kPacked;
};

// The header of `codes`, which is row `row` of its block.
template <class Byte, class Stored>
OPREG_INLINE Byte* header_of(const Heads<Stored>& cache, Byte* codes, int row) {
  const int width = cache.inner_stride;
  return codes + int64_t{static_cast<int>(cache.inners) - row} * width + int64_t{row} * kHeaderBytes;
}

// Bit i says whether a rotation negates channel `first + i`, up to the next multiple of 32.
OPREG_INLINE constexpr uint32_t signs_from(unsigned first) {
  return (first & 64 ? 0x243F6A8885A308D3 : 0x13198A2E03707344) >> first % 64;
}

// A row's header: an element is `offset + code * step`. Both are bfloat16.
struct Header {
  uint32_t word;

  OPREG_INLINE float step() const { return as_float(word << 16); }
  OPREG_INLINE float offset() const { return as_float(word & 0xffff0000); }
  OPREG_INLINE bool is_nan() const { return word == kNan; }

  // For a row from `low` to `high`. The caller counts a NaN as infinity.
  template <class C>
  OPREG_INLINE static Header of(float low, float high) {
    const Span span = C::kBits == 4 ? span_of_4_bits(low, high) : span_of_8_bits(low, high);
    const bool is_finite = low >= -FLT_MAX && high <= FLT_MAX && span.step <= FLT_MAX;
    return {is_finite ? bits_of(span.offset) | bits_of(span.step) >> 16 : kNan};
  }

  // The bits of the nearest code. `reciprocal` is the step's.
  template <class C>
  OPREG_INLINE uint32_t code_of(float element, float reciprocal) const {
    constexpr float kHalf = 1 << (C::kBits - 1);
    constexpr float kRounder = 3 << 22;  // a sum with it has no fraction, and ends in the code
    const float steps = product(element - offset(), reciprocal);
    const float clamped = steps < -kHalf ? -kHalf : steps > kHalf - 1 ? kHalf - 1 : steps;
    return is_nan() ? 0 : bits_of(clamped + kRounder) & ((1 << C::kBits) - 1);
  }

 private:
  static constexpr uint32_t kNan = 0x7fc07fc0;

  struct Span {
    float step, offset;
  };

  OPREG_INLINE static Span span_of_8_bits(float low, float high) {
    const float offset = rounded(product(high, 128.0 / 255) + product(low, 127.0 / 255) + 0.f);
    const float above = (high - offset) * static_cast<float>(1.0 / 127), below = (offset - low) * (1.f / 128);
    return {rounded(fmaxf(fmaxf(above, below), 0x1p-100f)), offset};
  }

  OPREG_INLINE static Span span_of_4_bits(float low, float high) {
    const uint32_t exponent = bits_of(fmaxf(fmaxf(high, -low) * (33.f / 4096), 0x1p-100f)) & 0x7f800000;
    const float unit = as_float(exponent), reciprocal = as_float(0x7f000000 - exponent);
    low = product(low, reciprocal), high = product(high, reciprocal);
    const float step = fmaxf(ceilf((high - low) * (1.f / 16)), 1);
    return {step * unit, (rintf((high + low + step) * 0.5f) + 0.f) * unit};
  }

  OPREG_INLINE static float as_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
  }

  OPREG_INLINE static uint32_t bits_of(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
  }

  // To the nearest bfloat16.
  OPREG_INLINE static float rounded(float value) {
    return as_float((bits_of(value) + 0x7fff + (bits_of(value) >> 16 & 1)) & 0xffff0000);
  }

  // Which nvcc may not fuse with a sum. The CPU's writers are built without fusing.
  OPREG_INLINE static float product(float a, float b) {
#ifdef __CUDA_ARCH__
    return __fmul_rn(a, b);
#else
    return a * b;
#endif
  }
};

}  // namespace opreg
