// The arguments of `attention` and `paged_attention`. attention.py passes them and sets the macros.
// The includer defines the types that they name.
#pragma once

#include <algorithm>
#include <cmath>

#include "views.h"

namespace opreg {

using Element = OPREG_DTYPE;
using Stored = OPREG_CACHE_DTYPE;

constexpr int kHeadSize = OPREG_HEAD_SIZE, kValueSize = OPREG_VALUE_SIZE;
constexpr bool kPaged = OPREG_PAGED, kCapped = OPREG_CAPPED, kQuantised = sizeof(Stored) == 1;
constexpr float kLog2E = 1.4426950408889634f;

struct Attention {
  enum Argument {
    kQuery,
    kKey,
    kValue,
    kOut,
    kLse,
    kQBounds,
    kKBounds,
    kKvLens,
    kTable,
    kHeadsFirst,
    kScale,
    kSoftCap,
    kCausal,
    kWindow,
    kSinks,
    kKeyScale,
    kValueScale,
    kOthers
  };

  Heads<Element> query, out;  // by (sequence, token) or, with q_bounds, by (0, token)
  Heads<Stored> key, value;   // by (block, row); if not paged, like the query
  float* lse;
  Indices q_bounds, k_bounds, kv_lens, table;
  int sequences, group;
  int queries, keys;  // of each sequence or, where there are bounds or lengths, how many there is room for
  int window;
  bool causal;
  // A score in base 2 is `q.k * scale` or, with a cap, `cap * tanh(q.k * scale)`.
  float scale, cap;
  Weights<Element> sinks;
  Scale k_scale, v_scale;

  static Attention of(const Arguments& arguments) {
    Attention a{};
    a.q_bounds = Indices::of(arguments.tensor(kQBounds)), a.k_bounds = Indices::of(arguments.tensor(kKBounds));
    a.kv_lens = Indices::of(arguments.tensor(kKvLens)), a.table = Indices::of(arguments.tensor(kTable));
    const bool is_packed = static_cast<bool>(arguments.tensor(kQBounds));
    const auto by_token = [&](int i) {
      auto rows = Heads<Element>::of_tokens(arguments.tensor(i), arguments.tensor(i).rank() - 2, 0);
      if (kPaged && !is_packed) std::swap(rows.outers, rows.inners), std::swap(rows.outer_stride, rows.inner_stride);
      return rows;
    };
    const auto stored = [&](int i) {
      const Tensor rows = arguments.tensor(i);
      return kPaged ? Heads<Stored>::of_cache(rows, arguments.integer(kHeadsFirst))
                    : Heads<Stored>::of_tokens(rows, rows.rank() - 2, 0);
    };
    a.query = by_token(kQuery), a.out = by_token(kOut), a.key = stored(kKey), a.value = stored(kValue);
    a.lse = arguments.tensor(kLse).data<float>();
    a.sequences = is_packed ? a.q_bounds.inners - 1 : a.query.outers;
    a.group = a.query.count / a.key.count;
    a.queries = a.query.inners, a.keys = a.key.inners * (kPaged ? a.table.inners : 1);
    a.window = arguments.integer(kWindow), a.causal = arguments.integer(kCausal);
    const double scale = arguments.real(kScale, 1 / std::sqrt(kHeadSize)), cap = arguments.real(kSoftCap);
    a.scale = kCapped ? scale / cap : scale * kLog2E, a.cap = cap * kLog2E;
    a.sinks = Weights<Element>::of(arguments.tensor(kSinks));
    a.k_scale = Scale::of(arguments, kKeyScale), a.v_scale = Scale::of(arguments, kValueScale);
    return a;
  }
};

}  // namespace opreg
