// A layer's preamble: norm, rotation and cache write. `rope`, `mrope` and `kv_cache_write` are parts of it.
// preamble.py passes the arguments and sets the macros. The includer defines the types that they name.
#pragma once

#include "views.h"

namespace opreg {

using Element = OPREG_DTYPE;
using Stored = OPREG_CACHE_DTYPE;  // of the key's and the value's destination
using Angle = OPREG_TABLE_DTYPE;

constexpr int kHeadSize = OPREG_HEAD_SIZE, kValueSize = OPREG_VALUE_SIZE;
constexpr int kRotaryDim = OPREG_ROTARY_DIM, kPairs = kRotaryDim / 2;
constexpr bool kNeox = OPREG_NEOX, kInplace = OPREG_INPLACE, kNorm = OPREG_NORM;
constexpr bool kCached = kValueSize > 0, kQuantised = sizeof(Stored) == 1;

// MRoPE: how many frequencies take their position from height and from width. The rest take time's.
constexpr int kHeight = OPREG_HEIGHT, kWidth = OPREG_WIDTH, kAxes = OPREG_AXES;
constexpr bool kInterleaved = OPREG_INTERLEAVED;

OPREG_INLINE constexpr int axis_of(int frequency) {
  if (kAxes == 1) return 0;
  if (!kInterleaved) return (frequency >= kPairs - kHeight - kWidth) + (frequency >= kPairs - kWidth);
  const int axis = frequency % 3;
  return frequency < 3 * (axis == 1 ? kHeight : kWidth) ? axis : 0;
}

enum Role { kQuery, kKey, kValue };

// The query, the key or the value: where it comes from, what is done to it, and where it goes.
struct Part {
  Heads<Element> from;
  Heads<Element> to;  // unless it goes to a cache
  Heads<Stored> cache;
  Weights<Element> norm;
  Scale scale;
};

struct Preamble {
  Part parts[3];
  int64_t tokens, inners;  // token t is (t / inners, t % inners)
  Indices positions, slots;
  int64_t axis_stride;
  const Angle* table;
  int64_t table_rows, table_row_stride, table_lane_stride;
  int64_t block_size, capacity;
  float eps;

  static Preamble of(const Arguments& arguments) {
    enum {
      kPositions,
      kTable,
      kQueryIn,
      kKeyIn,
      kQueryOut,
      kKeyOut,
      kValueIn,
      kValueOut,
      kSlots,
      kHeadsFirst,
      kKeyScale,
      kValueScale,
      kQueryNorm,
      kKeyNorm,
      kEps
    };
    const Tensor positions = arguments.tensor(kPositions), table = arguments.tensor(kTable);
    const int token_dims = positions ? positions.rank() - (kAxes > 1) : 1;
    const auto heads = [&](int i) {
      return Heads<Element>::of_tokens(arguments.tensor(i), token_dims, i == kValueIn ? kValueSize : kHeadSize);
    };

    Preamble p{};
    auto& [query, key, value] = p.parts;
    query.from = heads(kQueryIn), key.from = heads(kKeyIn), value.from = heads(kValueIn);
    query.to = kInplace ? query.from : heads(kQueryOut);
    if (kCached) {
      key.cache = Heads<Stored>::of_cache(arguments.tensor(kKeyOut), arguments.integer(kHeadsFirst));
      value.cache = Heads<Stored>::of_cache(arguments.tensor(kValueOut), arguments.integer(kHeadsFirst));
      key.scale = Scale::of(arguments, kKeyScale), value.scale = Scale::of(arguments, kValueScale);
      p.slots = Indices::of(arguments.tensor(kSlots));
      p.block_size = key.cache.inners, p.capacity = key.cache.outers * p.block_size;
    } else {
      key.to = kInplace ? key.from : heads(kKeyOut);
    }
    query.norm = Weights<Element>::of(arguments.tensor(kQueryNorm));
    key.norm = Weights<Element>::of(arguments.tensor(kKeyNorm));
    p.eps = arguments.real(kEps);
    p.inners = positions ? query.from.inners : p.slots.inners;
    p.tokens = positions ? query.from.outers * p.inners : p.inners;
    if (positions) {
      p.positions = Indices::of(positions), p.axis_stride = positions.stride(0);
      p.table = table.data<Angle>(), p.table_rows = table.size(0);
      p.table_row_stride = table.stride(0), p.table_lane_stride = table.stride(1);
    }
    return p;
  }

  // The token's slot, or -1 if it is not to be stored.
  OPREG_INLINE int64_t slot_of(int64_t token) const {
    const int64_t slot = token < slots.inners ? slots[token] : -1;
    return slot >= 0 && slot < capacity ? slot : -1;
  }
};

}  // namespace opreg
