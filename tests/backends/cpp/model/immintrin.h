// Stands in for the compiler's header: the AVX-512 and AMX instructions that the kernels name, in plain C++, so that
// their paths run on any processor. Misusing a tile aborts, as it would fault.
#pragma once

#include <sys/syscall.h>
#include <unistd.h>

#include <cstdlib>

#include "numbers.h"

using __m128i = int8_t __attribute__((vector_size(16)));
using __m256i = int16_t __attribute__((vector_size(32)));
using __m512i = int32_t __attribute__((vector_size(64)));
using __m512 = float __attribute__((vector_size(64)));
struct __m512bh {
  opreg::bfloat16 elements[32];
};

#define MODEL __attribute__((noinline)) inline

MODEL __m512i _mm512_cvtepi16_epi32(__m256i from) { return __builtin_convertvector(from, __m512i); }
MODEL __m256i _mm256_cvtepi8_epi16(__m128i from) { return __builtin_convertvector(from, __m256i); }
MODEL __m512i _mm512_cvtepi8_epi32(__m128i from) { return __builtin_convertvector(from, __m512i); }

MODEL __m512 _mm512_cvtph_ps(__m256i from) {
  __m512 to;
  for (int i = 0; i < 16; ++i) to[i] = static_cast<float>(opreg::bit_cast<opreg::float16>(int16_t{from[i]}));
  return to;
}

MODEL __m512bh _mm512_cvtne2ps_pbh(__m512 high, __m512 low) {
  __m512bh to;
  for (int i = 0; i < 32; ++i) to.elements[i] = opreg::bfloat16(i < 16 ? low[i] : high[i - 16]);
  return to;
}

MODEL __m512 _mm512_dpbf16_ps(__m512 sum, __m512bh a, __m512bh b) {
  for (int i = 31; i >= 0; --i) sum[i / 2] += static_cast<float>(a.elements[i]) * static_cast<float>(b.elements[i]);
  return sum;
}

#undef SYS_arch_prctl
#define SYS_arch_prctl 0
#define syscall(...) 0

inline thread_local uint8_t tile_config[64];
inline thread_local __m512bh tile_rows[8][16];

MODEL void _tile_loadconfig(const void* from) { std::memcpy(tile_config, from, 64); }
MODEL void _tile_storeconfig(void* to) { std::memcpy(to, tile_config, 64); }

// Only tiles of 16 rows of 64 bytes are modelled.
MODEL __m512bh* rows_of_tile(int tile) {
  if (tile_config[0] != 1 || tile_config[16 + 2 * tile] != 64 || tile_config[48 + tile] != 16) abort();
  return tile_rows[tile];
}

MODEL void _tile_zero(int tile) { std::memset(rows_of_tile(tile), 0, 16 * 64); }

MODEL void _tile_loadd(int tile, const void* from, int64_t stride) {
  for (int i = 0; i < 16; ++i) std::memcpy(rows_of_tile(tile) + i, static_cast<const char*>(from) + i * stride, 64);
}

MODEL void _tile_stored(int tile, void* to, int64_t stride) {
  for (int i = 0; i < 16; ++i) std::memcpy(static_cast<char*>(to) + i * stride, rows_of_tile(tile) + i, 64);
}

MODEL void _tile_dpbf16ps(int c, int a, int b) {
  for (int row = 0; row < 16; ++row) {
    __m512 sum = opreg::bit_cast<__m512>(rows_of_tile(c)[row]);
    for (int word = 0; word < 16; ++word) {
      __m512bh pair;
      for (int i = 0; i < 32; ++i) pair.elements[i] = rows_of_tile(a)[row].elements[2 * word + i % 2];
      sum = _mm512_dpbf16_ps(sum, pair, rows_of_tile(b)[word]);
    }
    rows_of_tile(c)[row] = opreg::bit_cast<__m512bh>(sum);
  }
}
