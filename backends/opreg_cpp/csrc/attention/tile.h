// A tile of a job's keys: which rows see which of them, and where they lie. A key that no row sees is never read,
// since it may hold NaN, or lie in a block that does not exist.
#pragma once

#include <climits>

#include "loads.h"
#include "packed.h"
#include "schedule.h"

namespace opreg {

using KeySet = unsigned __int128;  // a bit for each key of a tile
constexpr int kMostTileKeys = 128;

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

  KeySet keys() const { return first < stop ? ~KeySet{} >> (kMostTileKeys - (stop - first)) << first : 0; }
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
  int rows_in_block[T::kPacked ? kKeys : 1];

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
      const KeyRange range = problem.keys_of(sequence, token, start);
      const KeySpan span{static_cast<int>(within(range.first)), static_cast<int>(within(range.last + 1))};
      KeySet own = span.keys();
      if (problem.masks.tree) {
        for (int i = std::max<int>(span.first, within(sequence.key_of(0))); i < span.stop; ++i) {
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
        if constexpr (T::kPacked) rows_in_block[i] = row + i - run.first;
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

template <class Stored, int kSize>
const Stored kZeros[kSize] = {};

// One KV head's keys or values in a tile, each as kSize consecutive elements. Those that no row sees are 0.
template <class C, int kSize, int kKeys, bool kPacked = C::kPacked>
struct HeadOfTile {
  using Stored = typename C::Stored;
  const Stored* rows[kKeys];
  Stored gathered[kKeys][kSize];  // for elements that are not consecutive

  void point_at(const Stored* const* places, const int*, KeySpan span, const Heads<Stored>& heads, int head) {
    const int64_t offset = head * heads.head_stride;
    for (int i = span.first; i < span.stop; ++i) rows[i] = places[i] ? places[i] + offset : kZeros<Stored, kSize>;
    if (heads.element_stride == 1) return;
    for (int i = span.first; i < span.stop; ++i) {
      if (places[i]) rows[i] = consecutive(rows[i], heads.element_stride, gathered[i]);
    }
  }

  // The rows as numbers.
  const Stored* const* elements(KeySpan) const { return rows; }
};

// The same as codes.
template <class C, int kSize, int kKeys>
struct HeadOfTile<C, kSize, kKeys, true> {
  const uint8* rows[kKeys];
  Floats steps[kKeys / kWidth], offsets[kKeys / kWidth];

  void point_at(const uint8* const* places, const int* rows_in_block, KeySpan span, const Heads<uint8>& heads,
                int head) {
    for (int i = span.first; i < span.stop; ++i) {
      rows[i] = places[i] ? places[i] + head * heads.head_stride : kZeros<uint8, kSize>;
      headers_[i] = places[i] ? read_header(header_of(heads, rows[i], rows_in_block[i])) : Header{};
    }
    for (int i = span.first; i < span.stop; i += kWidth) {
      const auto words = read<Words>(headers_ + i);
      steps[i / kWidth] = bit_cast<Floats>(words << 16);
      offsets[i / kWidth] = bit_cast<Floats>(words & 0xffff0000);
    }
  }

  const float* const* elements(KeySpan span) {
    for (int i = span.first; i < span.stop; ++i) {
      decode_row<C, kSize>(rows[i], headers_[i], decoded_[i]);
      decoded_rows_[i] = decoded_[i];
    }
    return decoded_rows_;
  }

 private:
  Header headers_[kKeys];
  float decoded_[kKeys][kSize];
  const float* decoded_rows_[kKeys];
};

template <class T, int kKeys>
using KeysOfTile = HeadOfTile<typename T::Keys, T::kHeadSize, kKeys>;
template <class T, int kKeys>
using ValuesOfTile = HeadOfTile<typename T::Values, T::kValueSize, kKeys>;

}  // namespace opreg
