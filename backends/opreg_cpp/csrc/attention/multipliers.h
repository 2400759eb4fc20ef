// The innermost matrix product, on each kind of arithmetic unit: C = A B, or C += A B.
//
// A and B are made of 32-bit words: floats, or pairs of bfloat16 that follow each other along the sum. A's rows are
// kAStride words apart, and C's kCStride floats. B is a panel: for each word of the sum, two registers of columns.
#pragma once

#include "loads.h"

#ifdef __AMX_BF16__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace opreg {

constexpr int kPanel = 2 * kWidth;  // columns

// Calls `function` with `count`, a multiple of kStep up to kMost, as a constant.
template <int kMost, int kStep, class Function>
__attribute__((always_inline)) inline void with_constant(int count, const Function& function) {
  if constexpr (kMost > kStep) {
    if (count <= kMost - kStep) return with_constant<kMost - kStep, kStep>(count, function);
  }
  function(std::integral_constant<int, kMost>());
}

// With 16 registers, GCC would rather read an operand from memory for each of its products, which is slower.
inline Floats in_register(Floats value) {
#if defined(__AVX__) && !defined(__AVX512F__)
  asm("" : "+x"(value));
#endif
  return value;
}

// Operands with one float in a word.
struct Singles {
  static constexpr int kPerWord = 1;

  // Stores what were registers `index` and `index + 1` of a row of floats.
  static void put(Floats* row, int index, Floats low, Floats high) {
    row[index] = low;
    row[index + 1] = high;
  }

  // Register `index` of a row's words.
  template <int kSize, class Element>
  static Floats along(const Element* row, int index) {
    return load_register<kSize>(row, index);
  }

  // A word for each element of register `index` of kPerWord rows.
  template <int kSize, class Element>
  static Floats across(const Element* const* rows, int index) {
    return load_register<kSize>(*rows, index);
  }

  static Floats spread(const float* word) { return all(*word); }
  static Floats multiply_add(Floats a, Floats b, Floats sum) { return a * b + sum; }
};

// C stays in registers, of which it takes three quarters.
template <class Operands_>
struct VectorMultiplier {
  using Operands = Operands_;
  static constexpr int kRows = kVectorRegisters * 3 / 8;
  static constexpr int kRowStep = 2;  // rows are rounded up to this

  template <int kAStride, int kCStride, bool kAdds>
  __attribute__((always_inline)) static void multiply(const float* a, const Floats* b, float* c, int rows, int words) {
    with_constant<kRows, kRowStep>(rows,
                                   [&](auto count) { block<count(), kAStride, kCStride, kAdds>(a, b, c, words); });
  }

 private:
  template <int kCount, int kAStride, int kCStride, bool kAdds>
  __attribute__((noinline)) static void block(const float* a, const Floats* b, float* c, int words) {
    Floats sums[kCount][2] = {};  // apart from C, which so takes one rounding for all of them
#ifdef __aarch64__
#pragma GCC unroll 1  // or GCC spills the sums
#else
#pragma GCC unroll 2
#endif
    for (const float* stop = a + words; a < stop; ++a, b += 2) {
      const Floats left = in_register(b[0]);
      const Floats right = in_register(b[1]);
#pragma GCC unroll 12
      for (int row = 0; row < kCount; ++row) {
        const Floats word = Operands::spread(a + row * kAStride);
        sums[row][0] = Operands::multiply_add(word, left, sums[row][0]);
        sums[row][1] = Operands::multiply_add(word, right, sums[row][1]);
      }
    }
#pragma GCC unroll 12
    for (int row = 0; row < kCount; ++row) {
      Floats* own = reinterpret_cast<Floats*>(c + row * kCStride);
      own[0] = kAdds ? own[0] + sums[row][0] : sums[row][0];
      own[1] = kAdds ? own[1] + sums[row][1] : sums[row][1];
    }
  }
};

#ifdef __AVX512BF16__
// Operands with two bfloat16 in a word. float8 is exact in bfloat16, so only the softmax's weights are rounded,
// and the rows of a packed cache.
struct Pairs {
  static constexpr int kPerWord = 2;

  static Floats joined(Floats low, Floats high) { return bit_cast<Floats>(_mm512_cvtne2ps_pbh(high, low)); }

  static void put(Floats* row, int index, Floats low, Floats high) { row[index / 2] = joined(low, high); }

  template <int kSize, class Element>
  static Floats along(const Element* row, int index) {
    if (std::is_same_v<Element, bfloat16>) return bit_cast<Floats>(load_bits<kSize>(row, index));
    return joined(load_register<kSize>(row, 2 * index), load_register<kSize>(row, 2 * index + 1));
  }

  template <int kSize, class Element>
  static Floats across(const Element* const* rows, int index) {
    const auto bits = [&](int row) {
      const auto wide = bit_cast<Words>(load_register<kSize>(rows[row], index));
      const auto is_rounded = std::is_same_v<Element, float>;  // decoded from a packed cache
      return is_rounded ? (wide + 0x8000) & 0xffff0000 : wide;
    };
    return bit_cast<Floats>(bits(0) >> 16 | bits(1));
  }

  static Floats spread(const float* word) { return bit_cast<Floats>(read<uint32_t>(word) + Words{}); }

  static Floats multiply_add(Floats a, Floats b, Floats sum) {
    return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
  }
};
#endif

#if defined(__AMX_BF16__) && defined(__AVX512BF16__)
// Intel's AMX. Tiles 0 to 3 hold C, 4 and 5 hold A, and 6 and 7 hold B; each is 16 rows of 16 words.
// A thread may multiply while it has one of these. Afterwards, the tiles are configured as torch left them.
class TileMultiplier {
 public:
  using Operands = Pairs;
  static constexpr int kRows = 32;
  static constexpr int kRowStep = 32;

  // Linux gives a process the tiles only if it asks.
  static bool is_permitted() {
    constexpr int kRequestPermission = 0x1023, kTileData = 18;
    static const bool permitted = syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
    return permitted;
  }

  TileMultiplier() {
    Configuration own{/*palette=*/1};
    std::fill_n(own.row_bytes, 8, 64);
    std::fill_n(own.rows, 8, 16);
    expose(&own);
    _tile_storeconfig(&before_);
    expose(&before_);
    _tile_loadconfig(&own);
    expose(&own);
  }

  ~TileMultiplier() {
    _tile_loadconfig(&before_);
    expose(&before_);
  }

  // `words` is a multiple of 16.
  template <int kAStride, int kCStride, bool kAdds>
  static void multiply(const float* a, const Floats* b, float* c, int, int words) {
    constexpr int64_t kABytes = 4 * kAStride, kBBytes = 4 * kPanel, kCBytes = 4 * kCStride;
    float* lower = c + 16 * kCStride;
    expose(c);
    if (kAdds) {
      _tile_loadd(0, c, kCBytes);
      _tile_loadd(1, c + 16, kCBytes);
      _tile_loadd(2, lower, kCBytes);
      _tile_loadd(3, lower + 16, kCBytes);
    } else {
      _tile_zero(0);
      _tile_zero(1);
      _tile_zero(2);
      _tile_zero(3);
    }
    for (const float* stop = a + words; a < stop; a += 16, b += 32) {
      _tile_loadd(4, a, kABytes);
      _tile_loadd(6, b, kBBytes);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, b + 1, kBBytes);
      _tile_dpbf16ps(1, 4, 7);
      _tile_loadd(5, a + 16 * kAStride, kABytes);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, c, kCBytes);
    _tile_stored(1, c + 16, kCBytes);
    _tile_stored(2, lower, kCBytes);
    _tile_stored(3, lower + 16, kCBytes);
    expose(c);
  }

 private:
  struct alignas(64) Configuration {
    uint8_t palette, reserved[15];
    uint16_t row_bytes[16];
    uint8_t rows[16];
  };

  // GCC's intrinsics do not tell it which memory they touch.
  static void expose(const void* memory) { asm volatile("" : : "r"(memory) : "memory"); }

  Configuration before_;
};
#endif

}  // namespace opreg
