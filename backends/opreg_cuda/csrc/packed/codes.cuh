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
    const float code = __uint_as_float(__byte_perm(0x4b000000, bytes, 0x3004 + i / kPerByte % 4)) - (0x1p23f + kHalf);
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

// Elements 2 i and 2 i + 1 of the codes at `words`, in half the instructions. bfloat16 holds every code and header.
template <class C>
__device__ uint32_t decode_bfloat16_pair(const uint32_t* words, int i, Header header) {
  constexpr uint32_t kOnes = 0x3f803f80, k128s = 0x43004300, kMinus136s = 0xc308c308;
  uint32_t codes;
  if constexpr (C::kBits == 4) {
    const uint32_t spread = __byte_perm(words[0], words[0] >> 4, 0x4400 + 0x1111 * i);
    codes = fma_pairs<bfloat16>(and_xor<0x000f000f, k128s | 0x00080008>(spread), kOnes, kMinus136s);
  } else {  // seven bits fit beside the 128. The eighth turns the -128 that is added into -256
    const uint32_t spread = __byte_perm(words[i / 2], 0, i % 2 ? 0x3322 : 0x1100);
    codes =
        fma_pairs<bfloat16>(and_xor<0x007f007f, k128s>(spread), kOnes, and_xor<0x00800080, k128s | 0x80008000>(spread));
  }
  return fma_pairs<bfloat16>(codes, __byte_perm(header.word, 0, 0x1010), __byte_perm(header.word, 0, 0x3232));
}

// Elements 8 i to 8 i + 7 of a piece of a row in float8 or in codes, as Element, a 16-bit type.
template <class Element, class C, class Stored, int N>
__device__ Vector<Element, 8> widened_octet(const Vector<Stored, N>& piece, int i, Header header) {
  Vector<Element, 8> octet;
  if constexpr (C::kPacked && std::is_same_v<Element, bfloat16>) {
#pragma unroll
    for (int j = 0; j < 4; ++j) octet.words[j] = decode_bfloat16_pair<C>(piece.words + C::stored(8 * i) / 4, j, header);
  } else if constexpr (C::kPacked) {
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
    return fma_pairs<float16>(and_xor<0xf0 * kBoth, (k1024 | 0x80) * kBoth>(word), kSixteenth * kBoth,
                              kMinus72 * kBoth);
  }
  const uint32_t biased = and_xor<kMask * kBoth, (k1024 | kHalf) * kBoth>(word);
  return fma_pairs<float16>(biased, kOne * kBoth, (0x8000 | k1024 | kHalf) * kBoth);
}

// The same in one instruction, as subnormal numbers: each is (code + 2^(bits - 1)) * 2^-24, times `gain_of<C>(i)`.
template <class C>
__device__ uint32_t raw_code_pair(uint32_t word, int i) {
  constexpr uint32_t kMask = 0x10001 * ((1 << C::kBits) - 1), kHalf = 0x10001 << (C::kBits - 1);
  word >>= i * C::kBits / 8 * 8;
  return C::kBits == 4 && i % 2 ? and_xor<16 * kMask, 16 * kHalf>(word) : and_xor<kMask, kHalf>(word);
}

template <class C>
__device__ constexpr float gain_of(int i) {
  return C::kBits == 4 && i % 2 ? 16 : 1;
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
