// Reading a register of any element type as floats, with the processor's own conversions where it has them.
#pragma once

#include "floats.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

namespace opreg {

using Shorts = int16_t __attribute__((vector_size(2 * kWidth)));

template <class Vector>
inline Vector read(const void* from) {
  Vector vector;
  std::memcpy(&vector, from, sizeof vector);
  return vector;
}

// These three are spelt out for x86, where GCC 12 would convert each half of a register by itself.
inline Integers extend_shorts(const void* from) {
#if defined(__AVX512F__)
  return bit_cast<Integers>(_mm512_cvtepi16_epi32(read<__m256i>(from)));
#elif defined(__AVX2__)
  return bit_cast<Integers>(_mm256_cvtepi16_epi32(read<__m128i>(from)));
#else
  return __builtin_convertvector(read<Shorts>(from), Integers);
#endif
}

inline Shorts extend_bytes(const void* from) {
#if defined(__AVX512F__)
  return bit_cast<Shorts>(_mm256_cvtepi8_epi16(read<__m128i>(from)));
#elif defined(__AVX2__)
  return bit_cast<Shorts>(_mm_cvtepi8_epi16(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  using Bytes = int8_t __attribute__((vector_size(kWidth)));
  return __builtin_convertvector(read<Bytes>(from), Shorts);
#endif
}

inline Integers extend_codes(const void* from) {
#if defined(__AVX512F__)
  return bit_cast<Integers>(_mm512_cvtepi8_epi32(read<__m128i>(from)));
#elif defined(__AVX2__)
  return bit_cast<Integers>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  return __builtin_convertvector(extend_bytes(from), Integers);
#endif
}

inline Floats from_float16(Shorts bits) {
#if defined(__AVX512F__)
  return _mm512_cvtph_ps(bit_cast<__m256i>(bits));
#elif defined(__AVX2__) && defined(__F16C__)
  return _mm256_cvtph_ps(bit_cast<__m128i>(bits));
#else
#ifdef __aarch64__
  using Half = __fp16;
#else
  using Half = float16;
#endif
  Floats floats;
  for (int i = 0; i < kWidth; ++i) floats[i] = static_cast<float>(bit_cast<Half>(int16_t{bits[i]}));
  return floats;
#endif
}

inline Floats load(const float* from) { return read<Floats>(from); }
inline Floats load(const bfloat16* from) { return bit_cast<Floats>(extend_shorts(from) << 16); }
inline Floats load(const float16* from) { return from_float16(read<Shorts>(from)); }
inline Floats load(const float8_e5m2* from) { return from_float16(extend_bytes(from) << 8); }

// With a leading zero in its exponent, it is a float16 of 1/256 of the value. Adding 1 to NaN's code sets that bit.
inline Floats load(const float8_e4m3fn* from) {
  const Shorts shifted = extend_bytes(from) << 7;  // with the sign in the top two bits
  return from_float16(shifted ^ ((shifted + 0x80) & 0x4000)) * 256;
}

// Applies `read_part` to part `index` of a row of kSize elements. What lies past the row's end is not read, and is 0.
template <int kSize, int kPart, class Element, class Read>
__attribute__((always_inline)) inline auto part_of(const Element* row, int index, Read read_part) {
  constexpr int kWhole = kSize / kPart;
  if (index < kWhole) return read_part(row + index * kPart);
  if (kSize % kPart == 0 || index > kWhole) return decltype(read_part(row)){};
  Element rest[kPart] = {};
  std::memcpy(rest, row + kWhole * kPart, kSize % kPart * sizeof(Element));
  return read_part(rest);
}

template <int kSize, class Element>
__attribute__((always_inline)) inline Floats load_register(const Element* row, int index) {
  return part_of<kSize, kWidth>(row, index, [](const Element* from) { return load(from); });
}

// A register of elements as they are stored.
template <int kSize, class Element>
__attribute__((always_inline)) inline Words load_bits(const Element* row, int index) {
  return part_of<kSize, sizeof(Words) / sizeof(Element)>(row, index,
                                                         [](const Element* from) { return read<Words>(from); });
}

}  // namespace opreg
