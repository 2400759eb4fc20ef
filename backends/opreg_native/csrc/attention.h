// A call of `attention` or `paged_attention` as native kernels see it. attention.py names the arguments.
#pragma once

#include <algorithm>
#include <cfloat>
#include <cmath>

#include "format.h"
#include "kernel.h"
#include "mask.h"
#include "views.h"

namespace opreg {

// Scores are kept in base 2. This is the row max of a row that has seen no key.
constexpr float kLowest = -3e38f;

// The largest sinks overflow in base 2. They take all the weight either way. NaN stays NaN.
OPREG_INLINE float sink_in_base_2(float sink) { return sink * kLog2E > FLT_MAX ? FLT_MAX : sink * kLog2E; }

// Restores the lse of a row whose sink, at either end of float32's range, did not survive base 2.
OPREG_INLINE float at_least_the_sink(float lse, float sink) { return sink > lse ? sink : lse; }

// What a build is specialised on.
template <class Element_, class Format, int kHeadSize_, int kValueSize_, bool kPaged_, bool kCapped_, bool kPrecise_,
          class Query_ = Element_>
struct AttentionTraits : Format {
  using Element = Element_;                     // of the result
  using Query = Query_;                         // that, or float8
  static constexpr int kHeadSize = kHeadSize_;  // of the query and the keys
  static constexpr int kValueSize = kValueSize_;
  static constexpr int kLargerSize = std::max(kHeadSize, kValueSize);
  static constexpr bool kPaged = kPaged_;
  static constexpr bool kCapped = kCapped_;
  // Scores may be large: take no approximate tanh, and round a score before the row max is taken from it.
  static constexpr bool kPrecise = kPrecise_;
  static constexpr bool kScaled = Format::kFloat8;  // the scales of a float8 cache apply
};

template <class T>
struct Attention {
  using Element = typename T::Element;
  using Stored = typename T::Stored;

  // Without pages, bounds may start above 0. The rows before them are then sequence 0, which has no keys.
  static constexpr int kLeading = !T::kPaged;

  Heads<typename T::Query> query;  // by (sequence, token) or, with q_bounds, by (0, token)
  Heads<Element> out;              // likewise
  Heads<Stored> key, value;        // by (block, row); if not paged, like the query
  float* lse;
  Indices q_bounds, k_bounds, kv_lens, table;
  int sequences;
  int group;          // query heads for each KV head (GQA)
  int queries, keys;  // of each sequence or, where there are bounds or lengths, how many there is room for
  int window;
  bool causal;
  float scale, cap;  // a score in base 2 is `q.k * scale` or, with a cap, `cap * tanh(q.k * scale)`
  Weights<Element> sinks;
  Scale q_scale, k_scale, v_scale;

  explicit Attention(const Arguments& arguments) {
    const bool is_packed = static_cast<bool>(arguments.cu_seqlens_q);
    query = by_token<typename T::Query>(arguments.query, is_packed);
    out = by_token<Element>(arguments.out, is_packed);
    key = by_row(arguments.key, arguments.heads_first);
    value = by_row(arguments.value, arguments.heads_first);
    lse = arguments.lse.data<float>();
    q_bounds = Indices::of(arguments.cu_seqlens_q);
    k_bounds = Indices::of(arguments.cu_seqlens_k);
    kv_lens = Indices::of(arguments.kv_lens);
    table = Indices::of(arguments.block_table);
    sequences = is_packed ? q_bounds.inners - 1 + kLeading : query.outers;
    group = query.count / key.count;
    queries = query.inners;
    keys = key.inners * (T::kPaged ? table.inners : 1);
    window = arguments.window;
    causal = arguments.causal;
    constexpr int kShrunk = T::Keys::rotation_size(T::kHeadSize);  // by which rotating both divides q.k
    set_scale_and_cap(kShrunk * arguments.scale.value_or(1 / std::sqrt(T::kHeadSize)), arguments.soft_cap.value_or(0));
    sinks = Weights<Element>::of(arguments.sinks);
    q_scale = Scale::of(arguments.q_scale);
    k_scale = Scale::of(arguments.k_scale);
    v_scale = Scale::of(arguments.v_scale);
  }

  // Not a member: with one, nvcc 13.0 makes the dense prefill 170 instructions longer, and spills more.
  OPREG_INLINE Mask mask() const { return {window, causal}; }

  // What q.k is multiplied by. Only with a float8 cache are there scales.
  OPREG_INLINE float scale_of(int kv_head) const {
    return T::kScaled ? scale * (q_scale[kv_head] * k_scale[kv_head]) : scale;
  }

  bool is_empty() const { return query.outers == 0 || query.inners == 0; }

 private:
  // A cap is moved, without effect, to where float32 holds both it and scale / cap. Under 2^-24 it makes every
  // weight 1, and over both 2^24 and scale * 2^100 it bends no score. attention.py keeps the scale under 2^100.
  void set_scale_and_cap(double given_scale, double given_cap) {
    const double highest = std::clamp(std::abs(given_scale) * 0x1p100, 0x1p24, 0x1p127);
    const double moved_cap = T::kCapped ? std::clamp(given_cap, 0x1p-24, highest) : 0;
    cap = moved_cap * kLog2E;
    scale = T::kCapped ? given_scale / moved_cap : given_scale * kLog2E;
    if (scale == 0 && given_scale > 0) scale = FLT_TRUE_MIN;  // so that a masked -inf stays -inf
  }

  // A paged batch without bounds has one token for each sequence.
  template <class Held>
  static Heads<Held> by_token(Tensor tensor, bool is_packed) {
    auto rows = Heads<Held>::of_tokens(tensor, tensor.rank() - 2, 0);
    if (T::kPaged && !is_packed) {
      std::swap(rows.outers, rows.inners);
      std::swap(rows.outer_stride, rows.inner_stride);
    }
    return rows;
  }

  static Heads<Stored> by_row(Tensor tensor, bool heads_first) {
    if (T::kPaged) return T::Keys::heads_of(tensor, heads_first);
    return Heads<Stored>::of_tokens(tensor, tensor.rank() - 2, 0);
  }
};

}  // namespace opreg
