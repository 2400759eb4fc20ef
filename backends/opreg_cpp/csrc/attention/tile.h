// A tile of a job's keys: which rows see which of them, and where they lie. A key that no row sees is never read,
// since it may hold NaN, or lie in a block that does not exist.
#pragma once

#include <climits>

#include "schedule.h"

namespace opreg {

using KeySet = unsigned __int128;  // a bit for each key of a tile

inline int first_of(KeySet keys) {
  return static_cast<uint64_t>(keys) ? __builtin_ctzll(keys) : 64 + __builtin_ctzll(keys >> 64);
}

// The keys `first` to before `stop` of a tile.
struct KeySpan {
  int first, stop;

  // The shortest that holds `keys`, which is not empty, in whole panels.
  static KeySpan around(KeySet keys) {
    const int last = keys >> 64 ? 127 - __builtin_clzll(keys >> 64) : 63 - __builtin_clzll(keys);
    return {first_of(keys) / kPanel * kPanel, round_up(last + 1, kPanel)};
  }

  KeySet keys() const { return first < stop ? ~KeySet{} >> (128 - (stop - first)) << first : 0; }
};

inline KeySet union_of(const KeySet* sets, int count) {
  KeySet keys = 0;
  for (int i = 0; i < count; ++i) keys |= sets[i];
  return keys;
}

template <class T, int kKeys>
struct Tile {
  using Stored = typename T::Stored;

  int start;
  KeySet seen;   // by any row
  KeySpan span;  // of those, in whole panels. The keys outside it are not located.
  KeySet visible[kJobRows];
  const Stored* keys[kKeys];  // of KV head 0, or null
  const Stored* values[kKeys];

  // Becomes the first tile from the key `from` on of which a row sees anything. Without one, `seen` is empty.
  __attribute__((noinline)) void find(const Problem<T>& problem, const Job& job, int from) {
    seen = 0;
    span = {};
    for (start = from; start < job.stop_key; start += job.tile_keys) {
      apply_masks(problem, job);
      if (seen) return locate(problem, job.sequence);
    }
  }

 private:
  void apply_masks(const Problem<T>& problem, const Job& job) {
    const Sequence& sequence = job.sequence;
    const int count = std::min(job.tile_keys, job.stop_key - start);
    const auto within = [&](int key) { return std::clamp<int64_t>(int64_t{key} - start, 0, count); };
    for (int row = 0, token = job.first_row / problem.group; row < job.rows; ++token) {
      const KeyRange range = problem.keys_of(sequence, token);
      const KeySpan span{static_cast<int>(within(range.first)), static_cast<int>(within(range.last + 1))};
      KeySet own = span.keys();
      if (problem.masks.tree) {
        for (int i = std::max<int>(span.first, within(sequence.position_of(0))); i < span.stop; ++i) {
          own &= ~(KeySet{!problem.tree_allows(sequence, token, start + i)} << i);
        }
      }
      seen |= own;
      for (const int stop = std::min(job.rows, (token + 1) * problem.group - job.first_row); row < stop; ++row) {
        visible[row] = own;
      }
    }
  }

  // Run by run, each within a block.
  void locate(const Problem<T>& problem, const Sequence& sequence) {
    span = KeySpan::around(seen);
    const int block_size = T::kPaged ? problem.key.inners : INT_MAX;
    const int64_t key_stride = problem.key.inner_stride;
    const int64_t value_stride = problem.value.inner_stride;
    int column = (start + span.first) / block_size;
    int row = (start + span.first) % block_size;
    for (KeySpan run{span.first, span.first}; run.stop < span.stop; ++column, row = 0) {
      run = {run.stop, run.stop + std::min(block_size - row, span.stop - run.stop)};
      if (!(seen & run.keys())) continue;
      const auto& table = problem.table;
      const int64_t outer = T::kPaged ? table.read(table.offset(sequence.index, column)) : sequence.outer;
      const Stored* key = problem.key.at(outer, int64_t{sequence.k_start} + row, 0);
      const Stored* value = problem.value.at(outer, int64_t{sequence.k_start} + row, 0);
      for (int i = run.first; i < run.stop; ++i, key += key_stride, value += value_stride) {
        keys[i] = key;
        values[i] = value;
      }
    }
    for (KeySet unseen = span.keys() & ~seen; unseen; unseen &= unseen - 1) {
      keys[first_of(unseen)] = values[first_of(unseen)] = nullptr;
    }
  }
};

// `row` itself or, if its elements lie apart, a copy in `buffer`.
template <class Element, int kSize>
inline const Element* consecutive(const Element* row, int64_t stride, Element (&buffer)[kSize]) {
  if (stride == 1) return row;
#pragma GCC unroll 1
  for (int i = 0; i < kSize; ++i) buffer[i] = row[i * stride];
  return buffer;
}

// One KV head's keys or values in a tile, each as kSize consecutive elements. Those that no row sees are 0.
template <class Stored, int kSize, int kKeys>
struct HeadOfTile {
  const Stored* rows[kKeys];
  Stored gathered[kKeys][kSize];  // for elements that are not consecutive

  void point_at(const Stored* const* places, KeySpan span, const Heads<Stored>& heads, int head) {
    static const Stored kZeros[kSize] = {};
    const int64_t offset = head * heads.head_stride;
    for (int i = span.first; i < span.stop; ++i) rows[i] = places[i] ? places[i] + offset : kZeros;
    if (heads.element_stride == 1) return;
    for (int i = span.first; i < span.stop; ++i) {
      if (places[i]) rows[i] = consecutive(rows[i], heads.element_stride, gathered[i]);
    }
  }
};

// Prefetches the next tile in the order of memory, at the pace at which the present one is multiplied.
template <class T>
class Prefetcher {
 public:
  using Stored = typename T::Stored;

  template <int kKeys>
  Prefetcher(const Problem<T>& problem, const Job& job, const Tile<T, kKeys>& next)
      : keys_(next.keys + next.span.first),
        values_(next.values + next.span.first),
        keys_left_(next.span.stop - next.span.first),
        key_stride_(problem.key.head_stride),
        value_stride_(problem.value.head_stride),
        first_head_(job.first_head),
        stop_head_(job.first_head + job.heads),
        head_(first_head_),
        price_(2 * job.rows) {}

  // `products` counts pairs of a row and a key, or of a row and a value.
  OPREG_INLINE void advance(int products) {
    for (credit_ += products; credit_ > 0 && keys_left_; credit_ -= price_) {
      if (*keys_) {
        prefetch<T::kHeadSize>(*keys_ + head_ * key_stride_);
        prefetch<T::kValueSize>(*values_ + head_ * value_stride_);
      }
      if (++head_ < stop_head_) continue;
      head_ = first_head_;
      ++keys_;
      ++values_;
      --keys_left_;
    }
  }

 private:
  template <int kSize>
  OPREG_INLINE static void prefetch(const Stored* row) {
#pragma GCC unroll 16
    for (int at = 0; at < kSize; at += 64 / sizeof(Stored)) __builtin_prefetch(row + at, 0, 2);
  }

  const Stored* const* keys_;
  const Stored* const* values_;
  int keys_left_;
  int64_t key_stride_, value_stride_;
  int first_head_, stop_head_, head_;
  int price_;
  int credit_ = 0;
};

}  // namespace opreg
