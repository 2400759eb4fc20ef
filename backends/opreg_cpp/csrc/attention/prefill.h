// The two products for many rows. A tile's keys and values are first packed into panels, the keys transposed, so
// that both are plain matrix products. A strip of rows then passes each panel while it is in the L1 cache.
#pragma once

#include "multipliers.h"
#include "prefetcher.h"
#include "softmax.h"

namespace opreg {

template <class T, class Multiplier_>
class Prefill {
 public:
  using Multiplier = Multiplier_;
  using Operands = typename Multiplier::Operands;
  static constexpr int kTileKeys = T::kHeadSize + T::kValueSize > 256 * Operands::kPerWord ? 64 : kMostTileKeys;
  static constexpr int kStripRows = round_up(24, Multiplier::kRows);
  static constexpr int kQueryRegisters = registers_for(divide_up(T::kHeadSize, Operands::kPerWord));
  using Query = Floats[kQueryRegisters];
  using Scores = Floats[kTileKeys / kWidth];

  template <class Element>
  static void read_query(const Element* from, Query& query) {
#pragma GCC unroll 16
    for (int j = 0; j < kQueryRegisters; ++j) query[j] = Operands::template along<T::kHeadSize>(from, j);
  }

  static void put_in_order(Row<T>&) {}

  // Packs one KV head of a tile, for the products that follow.
  void take(KeysOfTile<T, kTileKeys>& key_head, ValuesOfTile<T, kTileKeys>& value_head, KeySpan span) {
    const auto* keys = key_head.elements(span);
    for (int key = span.first; key < span.stop; key += kWidth) {
      for (int j = 0; j < kQueryRegisters; ++j) {
        Floats square[kWidth];
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) square[i] = Operands::template along<T::kHeadSize>(keys[key + i], j);
        transpose(square);
#pragma GCC unroll 16
        for (int i = 0; i < kWidth; ++i) keys_[key / kPanel][j * kWidth + i][key / kWidth % 2] = square[i];
      }
    }
    const auto* values = value_head.elements(span);
    for (int word = span.first / kPerWord; word < span.stop / kPerWord; ++word) {
      std::decay_t<decltype(*values)> rows[kPerWord];
      std::copy_n(values + word * kPerWord, kPerWord, rows);
#pragma GCC unroll 16
      for (int j = 0; j < 2 * kValuePanels; ++j) {
        values_[j / 2][word][j % 2] = Operands::template across<T::kValueSize>(rows, j);
      }
    }
  }

  void multiply_keys(const Query* queries, Scores* scores, int count, KeySpan span, Prefetcher<T>& prefetcher) const {
    for (int key = span.first; key < span.stop; key += kPanel) {
      for (int row = 0; row < count; row += Multiplier::kRows) {
        prefetcher.advance(std::min(count - row, Multiplier::kRows) * kPanel);
        Multiplier::template multiply<kQueryWords, kTileKeys, false>(
            words(queries[row]), *keys_[key / kPanel], words(scores[row]) + key, count - row, kQueryWords);
      }
    }
  }

  void multiply_values(const Scores* weights, Row<T>* rows, int count, KeySpan span, Prefetcher<T>& prefetcher) const {
    const int first = span.first / kPerWord;
    const int keys = span.stop - span.first;
    for (int panel = 0; panel < kValuePanels; ++panel) {
      for (int row = 0; row < count; row += Multiplier::kRows) {
        prefetcher.advance(std::min(count - row, Multiplier::kRows) * keys / kValuePanels);
        Multiplier::template multiply<kTileKeys, sizeof(Row<T>) / 4, true>(
            words(weights[row]) + first, values_[panel][first], words(rows[row].accumulator) + panel * kPanel,
            count - row, keys / kPerWord);
      }
    }
  }

 private:
  static constexpr int kPerWord = Operands::kPerWord;
  static constexpr int kQueryWords = kQueryRegisters * kWidth;
  static constexpr int kValuePanels = Row<T>::kRegisters / 2;

  static float* words(Floats* registers) { return reinterpret_cast<float*>(registers); }
  static const float* words(const Floats* registers) { return reinterpret_cast<const float*>(registers); }

  Floats keys_[kTileKeys / kPanel][kQueryWords][2];
  // One more, so that a value's parts do not all fall into the same set of the cache.
  Floats values_[kValuePanels][kTileKeys / kPerWord + 1][2];
};

}  // namespace opreg
