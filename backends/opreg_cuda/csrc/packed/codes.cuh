// From a packed row's codes to numbers, for every kernel that reads a cache. Converting an integer takes the GPU eight
// times as long as a logical operation, so a code is instead placed in the last bits of a float.
#pragma once

#include "arch/sm80.cuh"
#include "format.h"

namespace opreg {

// N codes, in whole words.
template <class C, int N>
using Codes = Vector<uint8, ceil_div(C::stored(N), 4) * 4>;

// The N elements whose codes begin at `words`, exactly, and still rotated.
template <class C, int N>
__device__ void decode_codes(const uint32_t* words, Header header, float (&elements)[N]) {
  constexpr int kPerByte = 8 / C::kBits;
  constexpr uint32_t kMask = 0x01010101u * ((1 << C::kBits) - 1), kHalf = 1 << (C::kBits - 1);
#pragma unroll
  for (int i = 0; i < N; ++i) {
    const uint32_t bytes = and_xor<kMask, 0x01010101u * kHalf>(words[i / kPerByte / 4] >> i % kPerByte * 4);
    const float code = __uint_as_float(__byte_perm(bytes, 0x4b000000, 0x7440 + i / kPerByte % 4)) - (0x1p23f + kHalf);
    elements[i] = fmaf(code, header.step(), header.offset());
  }
}

template <class Element>
__device__ Vector<Element, 8> saturated_octet(const float (&elements)[8]) {
  Vector<Element, 8> octet;
#pragma unroll
  for (int i = 0; i < 4; ++i) octet.words[i] = pack_finite<Element>(elements[2 * i], elements[2 * i + 1]);
  return octet;
}

// Elements 8 i to 8 i + 7 of a piece of a row in float8 or in codes, as Element, a 16-bit type.
template <class Element, class C, class Stored, int N>
__device__ Vector<Element, 8> widened_octet(const Vector<Stored, N>& piece, int i, Header header) {
  Vector<Element, 8> octet;
  if constexpr (C::kPacked) {
    float elements[8];
    decode_codes<C>(piece.words + C::stored(8 * i) / 4, header, elements);
    octet = saturated_octet<Element>(elements);
  } else {
#pragma unroll
    for (int j = 0; j < 4; ++j) octet.words[j] = pair_of<Element>(piece, 4 * i + j);
  }
  return octet;
}

// Code `i` of each half of a word, as two float16.
template <class C>
__device__ uint32_t code_pair(uint32_t word, int i) {
  constexpr uint32_t kBoth = 0x10001, kMask = (1 << C::kBits) - 1, kHalf = 1 << (C::kBits - 1);
  constexpr uint32_t k1024 = 0x6400, kOne = 0x3c00, kSixteenth = 0x2c00, kMinus72 = 0xd480;
  word >>= i * C::kBits / 8 * 8;
  if (C::kBits == 4 && i % 2) {  // it stays where it is, and so counts 16 times
    return fma_halves(and_xor<0xf0 * kBoth, (k1024 | 0x80) * kBoth>(word), kSixteenth * kBoth, kMinus72 * kBoth);
  }
  const uint32_t biased = and_xor<kMask * kBoth, (k1024 | kHalf) * kBoth>(word);
  return fma_halves(biased, kOne * kBoth, (0x8000 | k1024 | kHalf) * kBoth);
}

// `cp_async_or_zero` of a row's 16 bytes, which are a word at a time if that is all that its alignment allows.
template <class C, auto copy_vector>
__device__ void copy_piece(void* to, const void* from, bool reads) {
  if constexpr (C::kAlignment == 16) return copy_vector(to, from, reads);
#pragma unroll
  for (int i = 0; i < 16; i += 4)
    cp_async_word_or_zero(static_cast<char*>(to) + i, static_cast<const char*>(from) + i, reads);
}

}  // namespace opreg
