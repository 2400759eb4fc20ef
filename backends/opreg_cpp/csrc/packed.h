// The rows of a packed cache, from floats and back.
#pragma once

#include "format.h"
#include "numbers.h"

namespace opreg {

template <int kPart, int kSize, int kDistance = 1>
inline void hadamard(float* __restrict x) {
  if constexpr (kDistance < kPart) {
    for (int first = 0; first < kSize; first += 2 * kDistance) {
      for (int i = first; i < first + kDistance; ++i) {
        const float near = x[i], far = x[i + kDistance];
        x[i] = near + far;
        x[i + kDistance] = near - far;
      }
    }
    hadamard<kPart, kSize, 2 * kDistance>(x);
  }
}

template <int kSize>
inline void apply_signs(float* x, float factor) {
  for (int first = 0; first < kSize; first += 32) {
    const uint32_t signs = signs_from(first);
    for (int i = 0; i < 32; ++i) x[first + i] *= signs >> i & 1 ? -factor : factor;
  }
}

template <class C, int kSize>
inline void rotate_row(float* x) {
  if constexpr (C::kRotated) {
    apply_signs<kSize>(x, 1.f / C::rotation_size(kSize));
    hadamard<C::rotation_size(kSize), kSize>(x);
  }
}

template <class C, int kSize>
inline void unrotate_row(float* x) {
  if constexpr (C::kRotated) {
    hadamard<C::rotation_size(kSize), kSize>(x);
    apply_signs<kSize>(x, 1);
  }
}

inline Header read_header(const uint8* from) {
  Header header;
  std::memcpy(&header, from, kHeaderBytes);
  return header;
}

// `x` is overwritten.
template <class C, int kSize>
inline void encode_row(float* __restrict x, uint8* __restrict codes, uint8* header_at) {
  rotate_row<C, kSize>(x);
  float low = INFINITY, high = -INFINITY;
#pragma omp simd reduction(min : low) reduction(max : high)
  for (int i = 0; i < kSize; ++i) {
    const float element = x[i] == x[i] ? x[i] : INFINITY;
    low = element < low ? element : low;
    high = element > high ? element : high;
  }
  const Header header = Header::of<C>(low, high);
  const float reciprocal = 1 / header.step();
  const auto code = [&](int i) { return header.code_of<C>(x[i], reciprocal); };
  for (int i = 0; i < C::stored(kSize); ++i) codes[i] = C::kBits == 8 ? code(i) : code(2 * i) | code(2 * i + 1) << 4;
  std::memcpy(header_at, &header, kHeaderBytes);
}

// The result is still rotated.
template <class C, int kSize>
inline void decode_row(const uint8* __restrict codes, Header header, float* __restrict x) {
  const float step = header.step(), offset = header.offset();
  for (int i = 0; i < C::stored(kSize); ++i) {
    const int32_t byte = static_cast<int8_t>(codes[i]);
    if constexpr (C::kBits == 8) {
      x[i] = offset + byte * step;
    } else {
      x[2 * i] = offset + (((byte & 15) ^ 8) - 8) * step;
      x[2 * i + 1] = offset + (byte >> 4) * step;
    }
  }
}

}  // namespace opreg
