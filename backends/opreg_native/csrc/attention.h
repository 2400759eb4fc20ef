// The arguments of `attention` and `paged_attention`. attention.py passes them and sets the macros.
// The includer defines the types that they name.
#pragma once

#include <algorithm>
#include <cmath>

#include "kernel.h"
#include "views.h"

namespace opreg {

using Element = OPREG_DTYPE;
using Stored = OPREG_CACHE_DTYPE;

constexpr int kHeadSize = OPREG_HEAD_SIZE, kValueSize = OPREG_VALUE_SIZE;
constexpr bool kPaged = OPREG_PAGED, kCapped = OPREG_CAPPED, kQuantised = sizeof(Stored) == 1;
constexpr float kLog2E = 1.4426950408889634f;

struct Attention {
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
    a.q_bounds = Indices::of(arguments.cu_seqlens_q), a.k_bounds = Indices::of(arguments.cu_seqlens_k);
    a.kv_lens = Indices::of(arguments.kv_lens), a.table = Indices::of(arguments.block_table);
    const bool is_packed = static_cast<bool>(arguments.cu_seqlens_q);
    const auto by_token = [&](Tensor tensor) {
      auto rows = Heads<Element>::of_tokens(tensor, tensor.rank() - 2, 0);
      if (kPaged && !is_packed) std::swap(rows.outers, rows.inners), std::swap(rows.outer_stride, rows.inner_stride);
      return rows;
    };
    const auto stored = [&](Tensor rows) {
      return kPaged ? Heads<Stored>::of_cache(rows, arguments.heads_first)
                    : Heads<Stored>::of_tokens(rows, rows.rank() - 2, 0);
    };
    a.query = by_token(arguments.query), a.out = by_token(arguments.out);
    a.key = stored(arguments.key), a.value = stored(arguments.value);
    a.lse = arguments.lse.data<float>();
    a.sequences = is_packed ? a.q_bounds.inners - 1 : a.query.outers;
    a.group = a.query.count / a.key.count;
    a.queries = a.query.inners, a.keys = a.key.inners * (kPaged ? a.table.inners : 1);
    a.window = arguments.window, a.causal = arguments.causal;
    const double scale = arguments.scale.value_or(1 / std::sqrt(kHeadSize)), cap = arguments.soft_cap.value_or(0);
    a.scale = kCapped ? scale / cap : scale * kLog2E, a.cap = cap * kLog2E;
    a.sinks = Weights<Element>::of(arguments.sinks);
    a.k_scale = Scale::of(arguments.k_scale), a.v_scale = Scale::of(arguments.v_scale);
    return a;
  }
};

}  // namespace opreg
