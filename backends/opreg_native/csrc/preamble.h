// A layer's preamble: norm, rotation and cache write. `rope`, `mrope` and `kv_cache_write` are parts of it.
// rope.py and kv_cache.py name the arguments, and preamble.py the macros.
// The includer defines the types that they name.
#pragma once

#include "kernel.h"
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

  // A template, since each operator has arguments of its own.
  template <class Given>
  static Preamble of(const Given& arguments) {
    Preamble p{};
    Part& query = p.parts[kQuery];
    Part& key = p.parts[kKey];
    Part& value = p.parts[kValue];
    int token_dims = 1;
    const auto heads = [&](Tensor rows, int size) { return Heads<Element>::of_tokens(rows, token_dims, size); };
    if constexpr (kRotaryDim > 0) {
      token_dims = arguments.positions.rank() - (kAxes > 1);
      query.from = heads(arguments.query, kHeadSize);
      query.to = query.from;
      p.inners = query.from.inners;
      p.tokens = query.from.outers * p.inners;
      p.positions = Indices::of(arguments.positions);
      p.axis_stride = arguments.positions.stride(0);
      const Tensor table = arguments.cos_sin_cache;
      p.table = table.data<Angle>();
      p.table_rows = table.size(0);
      p.table_row_stride = table.stride(0);
      p.table_lane_stride = table.stride(1);
    }
    key.from = heads(arguments.key, kHeadSize);
    if constexpr (kCached) {
      value.from = heads(arguments.value, kValueSize);
      key.cache = Heads<Stored>::of_cache(arguments.key_cache, arguments.heads_first);
      value.cache = Heads<Stored>::of_cache(arguments.value_cache, arguments.heads_first);
      key.scale = Scale::of(arguments.k_scale);
      value.scale = Scale::of(arguments.v_scale);
      p.slots = Indices::of(arguments.slot_mapping);
      p.block_size = key.cache.inners;
      p.capacity = key.cache.outers * p.block_size;
      if (kRotaryDim == 0) p.tokens = p.inners = p.slots.inners;
    } else if constexpr (kInplace) {
      key.to = key.from;
    } else {
      query.to = heads(arguments.query_out, kHeadSize);
      key.to = heads(arguments.key_out, kHeadSize);
    }
    if constexpr (kNorm) {
      query.norm = Weights<Element>::of(arguments.q_norm);
      key.norm = Weights<Element>::of(arguments.k_norm);
      p.eps = arguments.eps;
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
