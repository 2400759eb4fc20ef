// The two products for a few rows, for which packing would not pay. Keys and values are read where they lie, a panel's
// worth of elements at a time, and widened in registers for up to four rows. Of a packed cache it multiplies the codes,
// and applies a token's step and offset to its score and its weight.
#pragma once

#include <numeric>

#include "multipliers.h"
#include "prefetcher.h"
#include "softmax.h"

namespace opreg {

// With `Pairs` as its operands, it multiplies bfloat16 keys without widening them.
template <class T, class Operands>
class Decode {
 public:
  using Multiplier = VectorMultiplier<Singles>;
  using Stored = typename T::Stored;
  static constexpr int kTileKeys = 64;
  static constexpr int kStripRows = 16;  // a sequence with more is a prefill; here the two take about as long
  static constexpr int kKeyPanels = divide_up(T::kHeadSize, kPanel);
  static constexpr int kPanelRegisters = 2 / Operands::kPerWord;
  using KeyPanel = Floats[kPanelRegisters];
  using Scores = Floats[kTileKeys / kWidth];
  using Keys = typename T::Keys;
  using Values = typename T::Values;

  struct Query {
    KeyPanel panels[kKeyPanels];
    float sum;  // of its elements, which is what a packed key's offset multiplies
  };

  template <class Element>
  static void read_query(const Element* from, Query& query) {
#pragma GCC unroll 8
    for (int j = 0; j < kKeyPanels; ++j) load_operands(from, j, query.panels[j]);
    if constexpr (T::kPacked) query.sum = std::accumulate(from, from + T::kHeadSize, 0.0);
  }

  // Undoes the dealing of the accumulator; see kDeals.
  static void put_in_order(Row<T>& row) {
    if (!kDeals<Values>) return;
    for (int j = 0; j < Row<T>::kRegisters; j += 2) {
      const Halves dealt{row.accumulator[j], row.accumulator[j + 1]};
      float* elements = reinterpret_cast<float*>(row.accumulator + j);
#pragma omp simd
      for (int i = 0; i < kWidth; ++i) {
        elements[2 * i] = dealt.low[i];
        elements[2 * i + 1] = dealt.high[i];
      }
    }
  }

  // One KV head of a tile, for the products that follow.
  void take(const KeysOfTile<T, kTileKeys>& keys, const ValuesOfTile<T, kTileKeys>& values, KeySpan) {
    keys_ = &keys;
    values_ = &values;
  }

  void multiply_keys(const Query* queries, Scores* scores, int count, KeySpan span,
                     const Prefetcher<T>& prefetcher) const {
    for (int row = 0; row < count; row += kMostRows) {
      with_constant<kMostRows, 1>(count - row,
                                  [&](auto own) { dot<own()>(queries + row, scores + row, span, prefetcher); });
    }
  }

  void multiply_values(Scores* weights, Row<T>* rows, int count, KeySpan span, const Prefetcher<T>& prefetcher) const {
    if constexpr (T::kPacked) {
      for (int row = 0; row < count; ++row) apply_headers(weights[row], rows[row], span);
    }
    for (int row = 0; row < count; row += kMostRows) {
      with_constant<kMostRows, 1>(count - row,
                                  [&](auto own) { add<own()>(weights + row, rows + row, span, prefetcher); });
    }
  }

 private:
  static constexpr int kMostRows = 4;
  // bfloat16 and 4-bit codes are widened fastest by dealing them into the even and the odd elements. The query and the
  // accumulator keep that order.
  template <class C>
  static constexpr bool kDeals = std::is_same_v<Stored, bfloat16> || C::kBits == 4;

  template <class C, int kSize, class Element>
  OPREG_INLINE static Halves load_panel(const Element* row, int index) {
    const auto floats = [](Integers codes) { return __builtin_convertvector(codes, Floats); };
    if constexpr (std::is_same_v<Element, uint8> && C::kBits == 4) {
      const Integers bytes = extend_codes(row + index * kWidth);
      return {floats(bit_cast<Integers>(bit_cast<Words>(bytes) << 28) >> 28), floats(bytes >> 4)};
    } else if constexpr (std::is_same_v<Element, uint8>) {
      return {floats(extend_codes(row + index * kPanel)), floats(extend_codes(row + index * kPanel + kWidth))};
    } else if constexpr (C::kBits == 4) {  // a query
      Halves dealt;
      for (int i = 0; i < kWidth; ++i) {
        dealt.low[i] = row[index * kPanel + 2 * i];
        dealt.high[i] = row[index * kPanel + 2 * i + 1];
      }
      return dealt;
    } else if constexpr (kDeals<C>) {
      const Words pairs = load_bits<kSize>(row, index);
      return {bit_cast<Floats>(pairs << 16), bit_cast<Floats>(pairs & 0xffff0000)};
    } else {
      return {load_register<kSize>(row, 2 * index), load_register<kSize>(row, 2 * index + 1)};
    }
  }

  template <class Element>
  OPREG_INLINE static void load_operands(const Element* row, int index, KeyPanel& to) {
    if constexpr (Operands::kPerWord == 2) {
      to[0] = Operands::template along<T::kHeadSize>(row, index);
    } else {
      const Halves elements = load_panel<Keys, T::kHeadSize>(row, index);
      to[0] = elements.low;
      to[1] = elements.high;
    }
  }

  // Afterwards the weights are those of the codes.
  void apply_headers(Scores& weights, Row<T>& row, KeySpan span) const {
    Floats offsets = {};
    for (int j = span.first / kWidth; j < span.stop / kWidth; ++j) {
      const auto counts = weights[j] != 0;  // a value that the row does not see may be NaN
      offsets += counts ? weights[j] * values_->offsets[j] : 0;
      weights[j] = counts ? weights[j] * values_->steps[j] : 0;
    }
    const float offset = sum_of(offsets);
    for (Floats& elements : row.accumulator) elements += offset;
  }

  // How many sums each of `rows` rows keeps in registers.
  static constexpr int sums_for(int rows) { return kVectorRegisters / (rows > 2 ? 8 : rows > 1 ? 4 : 2); }

  template <int kRows>
  __attribute__((noinline)) void dot(const Query* queries, Scores* scores, KeySpan span,
                                     const Prefetcher<T>& prefetcher) const {
    constexpr int kKeys = std::min(sums_for(kRows), 4);
    for (int key = span.first; key < span.stop; key += kWidth) {
      Floats terms[kRows][kWidth];
#pragma GCC unroll 1
      for (int first = 0; first < kWidth; first += kKeys) {
        const Stored* const* keys = keys_->rows + key + first;
        Floats sums[kRows][kKeys] = {};
#pragma GCC unroll 1
        for (int j = 0; j < kKeyPanels; ++j) {
          KeyPanel elements[kKeys];
#pragma GCC unroll 4
          for (int i = 0; i < kKeys; ++i) {
            load_operands(keys[i], j, elements[i]);
            prefetcher.key_panel(key + first + i, j * kPanel);
          }
#pragma GCC unroll 2
          for (int half = 0; half < kPanelRegisters; ++half) {
#pragma GCC unroll 4
            for (int row = 0; row < kRows; ++row) {
              const Floats query = in_register(queries[row].panels[j][half]);
#pragma GCC unroll 4
              for (int i = 0; i < kKeys; ++i) {
                sums[row][i] = Operands::multiply_add(query, elements[i][half], sums[row][i]);
              }
            }
          }
        }
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 4
          for (int i = 0; i < kKeys; ++i) terms[row][first + i] = sums[row][i];
        }
      }
#pragma GCC unroll 1
      for (int row = 0, j = key / kWidth; row < kRows; ++row) {
        scores[row][j] = sums_of(terms[row]);
        if constexpr (T::kPacked)
          scores[row][j] = scores[row][j] * keys_->steps[j] + queries[row].sum * keys_->offsets[j];
      }
    }
  }

  template <int kRows>
  __attribute__((noinline)) void add(const Scores* weights, Row<T>* rows, KeySpan span,
                                     const Prefetcher<T>& prefetcher) const {
    constexpr int kStep = std::min(sums_for(kRows), 8) * kWidth;
    constexpr int kWhole = T::kValueSize / kStep * kStep;
#pragma GCC unroll 1
    for (int first = 0; first < kWhole; first += kStep) {
      add_elements<kRows, kStep>(weights, rows, first, span, prefetcher);
    }
    if constexpr (kWhole < T::kValueSize) {
      add_elements<kRows, T::kValueSize - kWhole>(weights, rows, kWhole, span, prefetcher);
    }
  }

  template <int kRows, int kElements>
  OPREG_INLINE void add_elements(const Scores* weights, Row<T>* rows, int first, KeySpan span,
                                 const Prefetcher<T>& prefetcher) const {
    constexpr int kPanels = divide_up(kElements, kPanel);
    const Stored* const* values = values_->rows;
    Floats sums[kRows][2 * kPanels] = {};  // apart from the accumulator, which so takes one rounding for all these keys
#pragma GCC unroll 1
    for (int64_t key = span.first; key < span.stop; ++key) {
#pragma GCC unroll 4
      for (int j = 0; j < kPanels; ++j) {
        const Halves elements = load_panel<Values, kElements>(values[key] + Values::stored(first), j);
        prefetcher.value_panel(key, first + j * kPanel);
#pragma GCC unroll 4
        for (int row = 0; row < kRows; ++row) {
          const float weight = reinterpret_cast<const float*>(weights[row])[key];
          sums[row][2 * j] += weight * elements.low;
          sums[row][2 * j + 1] += weight * elements.high;
        }
      }
    }
#pragma GCC unroll 4
    for (int row = 0; row < kRows; ++row) {
#pragma GCC unroll 8
      for (int j = 0; j < 2 * kPanels; ++j) rows[row].accumulator[first / kWidth + j] += sums[row][j];
    }
  }

  const KeysOfTile<T, kTileKeys>* keys_;
  const ValuesOfTile<T, kTileKeys>* values_;
};

}  // namespace opreg
