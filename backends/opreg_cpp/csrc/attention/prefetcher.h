// While a thread multiplies one KV head of a tile, it prefetches the one that it will take next. The requests are
// spread over the products: in bursts, a long decode takes a fifth longer.
#pragma once

#include "tile.h"

namespace opreg {

template <class T>
class Prefetcher {
 public:
  using Stored = typename T::Stored;

  template <int kKeys>
  void aim_at(const Problem<T>& problem, const Job& job, const Tile<T, kKeys>& tile, int head) {
    const int64_t key_offset = head * problem.key.head_stride;
    const int64_t value_offset = head * problem.value.head_stride;
    for (int i = 0; i < job.tile_keys; ++i) {
      const bool exists = tile.span.first <= i && i < tile.span.stop && tile.keys[i];
      keys_[i] = exists ? tile.keys[i] + key_offset : kZeros<Stored, T::kLargerSize>;
      values_[i] = exists ? tile.values[i] + value_offset : kZeros<Stored, T::kLargerSize>;
    }
    if constexpr (T::kPacked) {
      for (int i = tile.span.first; i < tile.span.stop; ++i) {
        if (!tile.keys[i] || (tile.rows_in_block[i] % 8 && i > tile.span.first)) continue;
        __builtin_prefetch(header_of(problem.key, keys_[i], tile.rows_in_block[i]), 0, 2);
        __builtin_prefetch(header_of(problem.value, values_[i], tile.rows_in_block[i]), 0, 2);
      }
    }
    left_ = tile.span;
    price_ = 2 * job.rows;
    credit_ = 0;
  }

  // A decode asks for a panel of the next head wherever it loads one of the present head.
  OPREG_INLINE void key_panel(int key, int first) const { panel<typename T::Keys>(keys_[key], first); }
  OPREG_INLINE void value_panel(int key, int first) const { panel<typename T::Values>(values_[key], first); }

  // A prefill reports its progress instead. `products` counts pairs of a row and a key, or of a row and a value.
  OPREG_INLINE void advance(int products) {
    for (credit_ += products; credit_ > 0 && left_.first < left_.stop; credit_ -= price_, ++left_.first) {
      prefetch<T::Keys::stored(T::kHeadSize)>(keys_[left_.first]);
      prefetch<T::Values::stored(T::kValueSize)>(values_[left_.first]);
    }
  }

 private:
  template <class C>
  OPREG_INLINE static void panel(const Stored* row, int first) {
    prefetch<C::stored(kPanel)>(row + C::stored(first));
  }

  // Into the L2 cache. Into L1, where a tile's rows fall into the same few sets, a long decode takes 1.4 times as long.
  template <int kElements>
  OPREG_INLINE static void prefetch(const Stored* from) {
#pragma GCC unroll 16
    for (int at = 0; at < kElements; at += 64 / sizeof(Stored)) __builtin_prefetch(from + at, 0, 2);
  }

  const Stored* keys_[kMostTileKeys];
  const Stored* values_[kMostTileKeys];
  KeySpan left_;  // the keys that `advance` has yet to ask for
  int price_;     // of a key and its value, in products
  int credit_;
};

}  // namespace opreg
