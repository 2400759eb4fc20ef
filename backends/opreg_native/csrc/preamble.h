// A layer's preamble: norm, rotation and cache write. `rope`, `mrope` and `kv_cache_write` are parts of it.
// rope.py and kv_cache.py name the arguments.
#pragma once

#include <cfloat>

#include "format.h"
#include "kernel.h"
#include "views.h"

namespace opreg {

// MRoPE: how many frequencies take their position from height and from width. The rest take time's.
template <int kAxes_, int kHeight_, int kWidth_, bool kInterleaved_>
struct Sections {
  static constexpr int kAxes = kAxes_;  // 1 for plain RoPE
  static constexpr int kHeight = kHeight_;
  static constexpr int kWidth = kWidth_;
  static constexpr bool kInterleaved = kInterleaved_;
};

// What a build is specialised on. Without a rotation kRotaryDim is 0, and without a cache kValueSize.
template <class Element_, class Format, class Angle_, int kHeadSize_, int kValueSize_, int kRotaryDim_, bool kNeox_,
          bool kInplace_, bool kNorm_, class Sections_>
struct PreambleTraits : Format, Sections_ {
  using Element = Element_;
  using Angle = Angle_;  // of the table
  static constexpr int kHeadSize = kHeadSize_;
  static constexpr int kValueSize = kValueSize_;
  static constexpr int kRotaryDim = kRotaryDim_;
  static constexpr int kPairs = kRotaryDim / 2;
  static constexpr bool kNeox = kNeox_;
  static constexpr bool kInplace = kInplace_;
  static constexpr bool kNorm = kNorm_;
  static constexpr bool kCached = kValueSize > 0;
};

template <class T>
OPREG_INLINE constexpr int axis_of(int frequency) {
  if (T::kAxes == 1) return 0;
  if (!T::kInterleaved) return (frequency >= T::kPairs - T::kHeight - T::kWidth) + (frequency >= T::kPairs - T::kWidth);
  const int axis = frequency % 3;
  return frequency < 3 * (axis == 1 ? T::kHeight : T::kWidth) ? axis : 0;
}

enum Role { kQuery, kKey, kValue };

// The query, the key or the value: where it comes from, what is done to it, and where it goes.
template <class T>
struct Part {
  Heads<typename T::Element> from;
  Heads<typename T::Element> to;  // unless it goes to a cache
  Heads<typename T::Stored> cache;
  Weights<typename T::Element> norm;
  Scale scale;
};

template <class T>
struct Preamble {
  using Element = typename T::Element;
  using Angle = typename T::Angle;

  Part<T> parts[3];
  int64_t tokens, inners;  // token t is (t / inners, t % inners)
  Indices positions, slots;
  int64_t axis_stride;
  const Angle* table;
  int64_t table_rows, table_row_stride, table_element_stride;
  int64_t block_size, capacity;
  float eps, weight_offset;
  uint8_t* mark;  // set when a write is lost; the host reads it

  // Of all tokens and parts.
  int64_t count_heads() const {
    return tokens * (parts[kQuery].from.count + parts[kKey].from.count + parts[kValue].from.count);
  }

  // A template, since each operator has arguments of its own.
  template <class Given>
  static Preamble of(const Given& arguments) {
    Preamble p{};
    Part<T>& query = p.parts[kQuery];
    Part<T>& key = p.parts[kKey];
    Part<T>& value = p.parts[kValue];
    int token_dims = 1;
    if constexpr (T::kRotaryDim > 0) token_dims = count_token_dims(arguments.positions);
    const auto heads = [&](Tensor rows, int size) { return Heads<Element>::of_tokens(rows, token_dims, size); };
    key.from = heads(arguments.key, T::kHeadSize);
    if constexpr (T::kCached) {
      value.from = heads(arguments.value, T::kValueSize);
      key.cache = T::Keys::heads_of(arguments.key_cache, arguments.heads_first);
      value.cache = T::Values::heads_of(arguments.value_cache, arguments.heads_first);
      key.scale = Scale::of(arguments.k_scale);
      value.scale = Scale::of(arguments.v_scale);
      p.set_slots(arguments.slot_mapping, arguments.mark);
    }
    if constexpr (T::kRotaryDim > 0) p.set_rotation(arguments.positions, arguments.query, arguments.cos_sin_cache);
    if constexpr (!T::kCached) {
      if constexpr (T::kInplace) {
        key.to = key.from;
      } else {
        query.to = heads(arguments.query_out, T::kHeadSize);
        key.to = heads(arguments.key_out, T::kHeadSize);
      }
    }
    if constexpr (T::kNorm) {
      query.norm = Weights<Element>::of(arguments.q_norm);
      key.norm = Weights<Element>::of(arguments.k_norm);
      p.eps = arguments.eps;
      p.weight_offset = arguments.weight_offset;
    }
    return p;
  }

  static int count_token_dims(Tensor positions) { return positions.rank() - (T::kAxes > 1); }

  // After the key's cache. Without a rotation, the tokens are those that have a slot.
  void set_slots(Tensor slot_mapping, int64_t mark_address) {
    mark = reinterpret_cast<uint8_t*>(mark_address);
    slots = Indices::of(slot_mapping);
    block_size = parts[kKey].cache.inners;
    capacity = parts[kKey].cache.outers * block_size;
    if (T::kRotaryDim == 0) tokens = inners = slots.inners;
  }

  // The query is rotated in place.
  void set_rotation(Tensor given_positions, Tensor given_query, Tensor cos_sin_cache) {
    Part<T>& query = parts[kQuery];
    query.from = Heads<Element>::of_tokens(given_query, count_token_dims(given_positions), T::kHeadSize);
    query.to = query.from;
    inners = query.from.inners;
    tokens = query.from.outers * inners;
    positions = Indices::of(given_positions);
    axis_stride = given_positions.stride(0);
    table = cos_sin_cache.data<Angle>();
    table_rows = cos_sin_cache.size(0);
    table_row_stride = cos_sin_cache.stride(0);
    table_element_stride = cos_sin_cache.stride(1);
  }

  // The token's slot, or -1 if it is not to be stored.
  OPREG_INLINE int64_t slot_of(int64_t token) const {
    const int64_t slot = token < slots.inners ? slots[token] : -1;
    if (slot >= capacity) *mark = 1;
    return slot >= 0 && slot < capacity ? slot : -1;
  }

  // A scale in a tensor is known only here. What is divided by a bad one cannot be read back.
  OPREG_INLINE void check_scale(float scale) const {
    if (!(scale >= FLT_MIN && scale <= FLT_MAX)) *mark = 1;
  }
};

}  // namespace opreg
