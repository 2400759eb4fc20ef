// Decode for attention and paged_attention, reading the keys where they lie. A thread owns a split of one
// token's keys, for all heads, so it reads a block from end to end. It takes a register's worth of keys at a
// time, widened once for all the query heads of their KV head (GQA). The core has checked the indices.

#include <omp.h>

#include <vector>

#include "softmax.h"

namespace opreg {

// The splits do not depend on the thread count, which must not change the bits.
constexpr int kFewestKeys = 256;
constexpr int kWantedSplits = 64;
constexpr int kMostKeys = 4096;  // bounds the chain of roundings in a sum, whose errors add up on equal values

struct Lengths {
  int queries, keys;
};

struct Token {
  int sequence, outer, inner;  // (outer, inner) index the query
  int k_start, first_key, stop_key;
  int first_split, splits;
};

struct Split {
  int token, first_key, stop_key;
};

template <int N, class Stored>
inline void prefetch(const Stored* elements) {
  for (int at = 0; at < N; at += 64 / sizeof(Stored)) __builtin_prefetch(elements + at, 0, 2);
}

// Rows past the last sequence are tokens without keys.
template <class T>
static std::vector<Token> tokens_of(const Attention<T>& a) {
  std::vector<Token> tokens;
  const bool is_packed = a.q_bounds.inners > 0;
  for (int i = 0; i < a.sequences + is_packed; ++i) {
    const bool is_real = i < a.sequences;
    const int q_start = is_packed ? a.q_bounds[i] : 0;
    const int k_start = a.k_bounds.data ? a.k_bounds[i] : 0;
    Lengths lengths;
    lengths.queries = (is_packed && is_real ? a.q_bounds[i + 1] : a.queries) - q_start;
    lengths.keys = !is_real ? 0 : T::kPaged ? a.kv_lens[i] : is_packed ? a.k_bounds[i + 1] - k_start : a.keys;
    for (int j = 0; j < lengths.queries; ++j) {
      const KeyRange keys = a.mask().keys_of(lengths, j);
      tokens.push_back({i, is_packed ? 0 : i, q_start + j, k_start, keys.first, std::max(keys.last + 1, 0)});
    }
  }
  return tokens;
}

// Every token gets at least one, even without keys.
static std::vector<Split> splits_of(std::vector<Token>& tokens, int64_t length) {
  std::vector<Split> splits;
  for (Token& token : tokens) {
    const int index = &token - tokens.data();
    token.first_split = splits.size();
    for (int64_t first = token.first_key; first < token.stop_key || first == token.first_key; first += length) {
      const int stop = std::min<int64_t>(first + length, token.stop_key);
      splits.push_back({index, static_cast<int>(first), stop});
      ++token.splits;
    }
  }
  return splits;
}

template <class T>
static void attend(const Attention<T>& a, const Token& token, const Split& split, Query<T>* queries, Row<T>* rows) {
  const auto floats = [](Floats* registers) { return reinterpret_cast<float*>(registers); };
  for (int head = 0; head < a.query.count; ++head) {
    const auto* from = a.query.at(token.outer, token.inner, head);
    widen<T::kHeadSize>(from, a.query.element_stride, floats(queries[head].elements));
  }
  Floats keys[kWidth][Query<T>::kRegisters] = {};
  Floats values[kWidth][Row<T>::kRegisters] = {};
  Floats lane;
  for (int i = 0; i < kWidth; ++i) lane[i] = i;

  struct Place {
    const typename T::Stored *key, *value;
  } places[2][kWidth];  // of this step's keys and the next's; past the end, of the last key
  const auto locate = [&](int first, Place* own) {
    const int size = a.key.inners;
    for (int i = 0; i < kWidth; ++i) {
      const int at = std::min(first + i, split.stop_key - 1);
      const int64_t outer = T::kPaged ? a.table.read(a.table.offset(token.sequence, at / size)) : token.outer;
      const int64_t inner = T::kPaged ? at % size : token.k_start + at;
      own[i] = {a.key.at(outer, inner, 0), a.value.at(outer, inner, 0)};
    }
  };
  if (split.first_key < split.stop_key) locate(split.first_key, places[0]);

  for (int first = split.first_key, turn = 0; first < split.stop_key; first += kWidth, turn ^= 1) {
    locate(first + kWidth, places[turn ^ 1]);
    // The next step's rows are prefetched in the order of memory, a few before each multiplication.
    int fetched = 0;
    int next_key = 0;
    int next_head = 0;
    const auto prefetch_share = [&](int multiplications) {
      for (; 2 * a.group * fetched < multiplications * kWidth; ++fetched) {
        const Place& next = places[turn ^ 1][next_key];
        prefetch<T::kHeadSize>(next.key + next_head * a.key.head_stride);
        prefetch<T::kValueSize>(next.value + next_head * a.value.head_stride);
        if (++next_head == a.key.count) {
          next_head = 0;
          ++next_key;
        }
      }
    };
    for (int kv_head = 0; kv_head < a.key.count; ++kv_head) {
      for (int i = 0; i < kWidth; ++i) {
        const Place& place = places[turn][i];
        widen<T::kHeadSize>(place.key + kv_head * a.key.head_stride, a.key.element_stride, floats(keys[i]));
        widen<T::kValueSize>(place.value + kv_head * a.value.head_stride, a.value.element_stride, floats(values[i]));
      }
      for (int head = kv_head * a.group; head < (kv_head + 1) * a.group; ++head) {
        prefetch_share(2 * head + 1);
        Floats scores = queries[head].multiply(keys) * (a.scale * a.k_scale[kv_head]);
        if (T::kCapped) scores = a.cap * tanh_of(scores);
        prefetch_share(2 * head + 2);
        rows[head].add(lane < static_cast<float>(split.stop_key - first) ? scores : all(-INFINITY), values);
      }
    }
  }
}

template <class T>
static void finish(const Attention<T>& a, const Token& token, int head, Row<T>& row) {
  float given_sink = -INFINITY;
  if (a.sinks.data && token.sequence < a.sequences) {
    given_sink = a.sinks[head];
    const float sink = sink_in_base_2(given_sink);
    row.raise_max(std::max(row.row_max, sink));
    row.row_sums[0] += std::exp2(sink - row.row_max);
  }
  const float row_sum = sum_of(row.row_sums);
  for (Floats& elements : row.accumulator) elements *= row_sum == 0 ? 0 : a.v_scale[head / a.group] / row_sum;
  auto* to = a.out.at(token.outer, token.inner, head);
  narrow<T::kValueSize>(reinterpret_cast<float*>(row.accumulator), to, a.out.element_stride);
  if (a.lse) {
    const int64_t index = (int64_t{token.outer} * a.queries + token.inner) * a.query.count + head;
    a.lse[index] = at_least_the_sink((row.row_max + std::log2(row_sum)) / kLog2E, given_sink);
  }
}

template <class T>
static void run_attention(const Attention<T>& a, int most_threads) {
  if (a.is_empty()) return;
  const int64_t heads = a.query.count;
  std::vector<Token> tokens = tokens_of(a);
  int64_t keys = 0;
  for (const Token& token : tokens) keys += token.stop_key - token.first_key;
  const std::vector<Split> splits =
      splits_of(tokens, std::clamp<int64_t>(keys / kWantedSplits, kFewestKeys, kMostKeys));

  const int threads = threads_for(keys * heads * T::kHeadSize / 4, most_threads);
  std::vector<Row<T>> rows(splits.size() * heads);
  std::vector<Query<T>> queries(threads * heads);
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
#pragma omp for schedule(dynamic)
    for (size_t i = 0; i < splits.size(); ++i) {
      attend(a, tokens[splits[i].token], splits[i], &queries[omp_get_thread_num() * heads], &rows[i * heads]);
    }
#pragma omp for
    for (size_t i = 0; i < tokens.size() * heads; ++i) {
      const Token& token = tokens[i / heads];
      Row<T>* own = &rows[token.first_split * heads + i % heads];
      for (int apart = 1; apart < token.splits; apart *= 2) {  // in pairs, so that no chain of roundings grows long
        for (int split = 0; split + apart < token.splits; split += 2 * apart) {
          own[split * heads].combine(own[(split + apart) * heads]);
        }
      }
      finish(a, token, i % heads, *own);
    }
  }
}

static void run(const Arguments& arguments) {
  using Traits = AttentionTraits<OPREG_DTYPE, OPREG_CACHE_DTYPE, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE, OPREG_PAGED,
                                 OPREG_CAPPED, /*kPrecise=*/true>;
  run_attention(Attention<Traits>(arguments), arguments.threads);
}

}  // namespace opreg
