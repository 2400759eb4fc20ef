// A call as the CPU's kernel sees it: its sequences, their rows, and the keys that each row may see.
#pragma once

#include "attention.h"

namespace opreg {

constexpr int divide_up(int64_t count, int64_t step) { return (count + step - 1) / step; }
constexpr int round_up(int count, int step) { return divide_up(count, step) * step; }

// A row is a query head of a token. Those that share a KV head (GQA) are counted token by token.
struct Sequence {
  int index;           // the rows past the last sequence are one more, without keys
  int outer, q_start;  // token t of the query is (outer, q_start + t)
  int k_start;         // likewise for keys that are not paged
  int queries, keys;

  int position_of(int token) const { return keys - queries + token; }
};

template <class T>
struct Problem : Attention<T> {
  Indices ranges;
  int64_t range_sequence_stride = 0;
  const bool* tree;
  int64_t tree_token_stride = 0, tree_key_stride = 0;
  Weights<float> slopes;
  bool batch_invariant;

  explicit Problem(const Arguments& arguments)
      : Attention<T>(arguments),
        ranges(Indices::of(arguments.key_range)),
        tree(arguments.tree_mask.data<bool>()),
        slopes(Weights<float>::of(arguments.alibi_slopes)),
        batch_invariant(arguments.batch_invariant) {
    if (ranges.data) {
      range_sequence_stride = arguments.key_range.rank() == 3 ? arguments.key_range.stride(0) : ranges.outer_stride;
    }
    if (tree) {
      tree_token_stride = arguments.tree_mask.stride(0);
      tree_key_stride = arguments.tree_mask.stride(1);
    }
  }

  bool is_packed() const { return this->q_bounds.inners > 0; }

  Sequence sequence(int index) const {
    const auto& a = *this;
    const bool is_real = index < a.sequences;
    const int q_start = is_packed() ? a.q_bounds[index] : 0;
    const int k_start = a.k_bounds.data ? a.k_bounds[index] : 0;
    const int queries = (is_packed() && is_real ? a.q_bounds[index + 1] : a.queries) - q_start;
    const int keys = !is_real      ? 0
                     : T::kPaged   ? a.kv_lens[index]
                     : is_packed() ? a.k_bounds[index + 1] - k_start
                                   : a.keys;
    return {index, is_packed() ? 0 : index, q_start, k_start, queries, keys};
  }

  // The token's place among those of all sequences.
  int64_t number_of(const Sequence& sequence, int token) const {
    return int64_t{sequence.outer} * this->queries + sequence.q_start + token;
  }

  // By all masks but the tree's.
  KeyRange keys_of(const Sequence& sequence, int token) const {
    const KeyRange keys = this->mask().keys_of(sequence, token);
    if (!ranges.data) return keys;
    const auto bound = [&](int side) -> int {
      const int64_t at = sequence.outer * range_sequence_stride + ranges.offset(sequence.q_start + token, side);
      return std::clamp<int64_t>(ranges.read(at), 0, sequence.keys);
    };
    return {std::max(keys.first, bound(0)), std::min(keys.last, bound(1) - 1)};
  }

  // `key` is one of the sequence's new tokens.
  bool tree_allows(const Sequence& sequence, int token, int key) const {
    return tree[number_of(sequence, token) * tree_token_stride + (key - sequence.position_of(0)) * tree_key_stride];
  }
};

}  // namespace opreg
