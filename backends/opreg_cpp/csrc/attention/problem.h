// A call as the CPU's kernel sees it: its sequences, their rows, and the keys that each row may see.
#pragma once

#include "attention.h"
#include "token_masks.h"

namespace opreg {

constexpr int divide_up(int64_t count, int64_t step) { return (count + step - 1) / step; }
constexpr int round_up(int count, int step) { return divide_up(count, step) * step; }

struct Token {
  int outer, inner;  // in the query
};

// A row is a query head of a token. Those that share a KV head (GQA) are counted token by token.
// A run of runs.h is a sequence too, which has only some of the keys, and may have the queries of several.
struct Sequence {
  int index;           // the rows past the last sequence are one more, without keys
  int outer, q_start;  // token t of the query is (outer, q_start + t)
  int k_start;         // likewise for keys that are not paged
  int queries, keys;
  const Token* tokens = nullptr;  // of a shared run
  KeyRange own_keys = {0, INT32_MAX};
  int64_t first_slot = -1;  // of a run's rows

  Token token(int number) const { return tokens ? tokens[number] : Token{outer, q_start + number}; }
  int key_of(int token) const { return keys - queries + token; }
};

template <class T>
struct Problem : Attention<T> {
  TokenMasks masks;
  Weights<float> slopes;
  bool batch_invariant;

  explicit Problem(const Arguments& arguments)
      : Attention<T>(arguments),
        masks(arguments),
        slopes(Weights<float>::of(arguments.alibi_slopes)),
        batch_invariant(arguments.batch_invariant) {}

  bool is_packed() const { return this->q_bounds.inners > 0; }

  Sequence sequence(int index) const {
    const auto& a = *this;
    const bool is_real = index < a.sequences;
    const int bound = index - Attention<T>::kLeading;
    if (is_packed() && bound < 0) return {index, 0, 0, 0, static_cast<int>(a.q_bounds[0]), 0};
    const int q_start = is_packed() ? a.q_bounds[bound] : 0;
    const int k_start = a.k_bounds.data ? a.k_bounds[bound] : 0;
    const int queries = (is_packed() && is_real ? a.q_bounds[bound + 1] : a.queries) - q_start;
    const int keys = !is_real      ? 0
                     : T::kPaged   ? a.kv_lens[index]
                     : is_packed() ? a.k_bounds[bound + 1] - k_start
                                   : a.keys;
    return {index, is_packed() ? 0 : index, q_start, k_start, queries, keys};
  }

  // The token's place among those of all sequences.
  int64_t number_of(const Sequence& sequence, int token) const {
    return int64_t{sequence.outer} * this->queries + sequence.q_start + token;
  }

  // The range of which a tree may still hide new tokens. It is exact for the keys from `from` on.
  KeyRange keys_of(const Sequence& sequence, int token, int from = 0) const {
    if (sequence.tokens) return sequence.own_keys;
    const int inner = sequence.q_start + token;
    KeyRange range = this->mask().keys_of(sequence, token);
    if (masks.tree && range.first > from) {
      range.first = masks.window_start(sequence.outer, inner, token, sequence.key_of(0), range.first);
    }
    return masks.narrow(range, sequence.outer, inner, sequence.keys).within(sequence.own_keys);
  }

  // Of `key` in the chain of `token`, which has the earlier keys, the token itself, and what its tree allows.
  int position_of(const Sequence& sequence, int token, int key) const {
    if (!masks.tree || sequence.keys == 0) return key;  // padding may have more rows than the tree has columns
    const int inner = sequence.q_start + token;
    const int stop = key - sequence.key_of(0);
    return key - masks.count_hidden(sequence.outer, inner, 0, std::min(stop, token)) -
           masks.count_hidden(sequence.outer, inner, token + 1, stop);
  }

  // `key` is one of the sequence's new tokens.
  bool tree_allows(const Sequence& sequence, int token, int key) const {
    return masks.tree_allows(sequence.outer, sequence.q_start + token, key - sequence.key_of(0));
  }
};

}  // namespace opreg
