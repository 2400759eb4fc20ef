// Decode for attention and paged_attention, reading the keys where they lie. A thread owns a span of one
// token's keys, for all heads, so it reads a block from end to end. It takes a register's worth of keys at a
// time, widened once for all the query heads of their KV head. The core has checked the indices.

#include <omp.h>

#include <vector>

#include "floats.h"
// After the types that it names:
#include "attention.h"

namespace opreg {

constexpr int kKeyRegisters = registers_for(kHeadSize), kValueRegisters = registers_for(kValueSize);
constexpr int kFewestKeys = 256, kWantedSpans = 64;  // not by the thread count, which must not change the bits
constexpr float kLowest = -3e38f;                    // the peak of a row that has seen no key

struct Token {
  int sequence, outer, inner;  // (outer, inner) index the query
  int k_start, first_key, stop_key;
  int first_span, spans;
};

struct Span {
  int token, first_key, stop_key;
};

// One query head's softmax over some keys, in base 2.
struct Row {
  Floats total[kValueRegisters] = {}, masses = {};
  float peak = kLowest;

  void raise_peak(float to) {
    const float kept = std::exp2(peak - to);
    for (Floats& lanes : total) lanes *= kept;
    masses *= kept, peak = to;
  }

  void take(Floats scores, const Floats (&values)[kWidth][kValueRegisters]) {
    float top = peak;
#pragma omp simd reduction(max : top)
    for (int i = 0; i < kWidth; ++i) top = std::max<float>(top, scores[i]);
    if (top > peak) raise_peak(top);
    const Floats weights = power_of_two(scores - peak);
    masses += weights;
    Floats sums[kValueRegisters];
    std::copy_n(total, kValueRegisters, sums);
    for (int i = 0; i < kWidth; ++i) {
#pragma GCC unroll 16
      for (int j = 0; j < kValueRegisters; ++j) sums[j] += weights[i] * values[i][j];
    }
    std::copy_n(sums, kValueRegisters, total);
  }

  void take(const Row& other) {
    raise_peak(std::max(peak, other.peak));
    const float weight = std::exp2(other.peak - peak);
    for (int j = 0; j < kValueRegisters; ++j) total[j] += weight * other.total[j];
    masses += weight * other.masses;
  }
};

struct Query {
  Floats lanes[kKeyRegisters] = {};

  Floats score(const Floats (&keys)[kWidth][kKeyRegisters]) const {
    Floats terms[kWidth] = {};
    for (int j = 0; j < kKeyRegisters; ++j) {
#pragma GCC unroll 16
      for (int i = 0; i < kWidth; ++i) terms[i] += lanes[j] * keys[i][j];
    }
    return sums_of(terms);
  }
};

template <int N>
inline void prefetch(const Stored* lanes) {
  for (int at = 0; at < N; at += 64 / sizeof(Stored)) __builtin_prefetch(lanes + at, 0, 2);
}

// Rows past the last sequence are tokens without keys.
static std::vector<Token> tokens_of(const Attention& a) {
  std::vector<Token> tokens;
  for (int i = 0; i < a.sequences + (a.q_bounds.inners > 0); ++i) {
    const bool is_real = i < a.sequences, is_packed = a.q_bounds.inners > 0;
    const int q_start = is_packed ? a.q_bounds[i] : 0,
              queries = (is_packed && is_real ? a.q_bounds[i + 1] : a.queries) - q_start;
    const int k_start = a.k_bounds.data ? a.k_bounds[i] : 0;
    const int keys = !is_real ? 0 : kPaged ? a.kv_lens[i] : is_packed ? a.k_bounds[i + 1] - k_start : a.keys;
    for (int j = 0, position = keys - queries; j < queries; ++j, ++position) {
      const int stop = a.causal ? std::max(position + 1, 0) : keys;
      tokens.push_back({i, is_packed ? 0 : i, q_start + j, k_start, std::max(position - a.window + 1, 0), stop});
    }
  }
  return tokens;
}

static void attend(const Attention& a, const Token& token, const Span& span, Query* queries, Row* rows) {
  for (int head = 0; head < a.query.count; ++head) {
    widen<kHeadSize>(a.query.at(token.outer, token.inner, head), a.query.lane_stride,
                     reinterpret_cast<float*>(queries[head].lanes));
  }
  Floats keys[kWidth][kKeyRegisters] = {}, values[kWidth][kValueRegisters] = {}, lane;
  for (int i = 0; i < kWidth; ++i) lane[i] = i;

  struct Place {
    const Stored *key, *value;
  } places[2][kWidth];  // of this step's keys and the next's; past the end, of the last key
  const auto locate = [&](int first, Place* own) {
    for (int i = 0; i < kWidth; ++i) {
      const int at = std::min(first + i, span.stop_key - 1), size = a.key.inners;
      const int64_t outer = kPaged ? a.table.read(a.table.offset(token.sequence, at / size)) : token.outer;
      const int64_t inner = kPaged ? at % size : token.k_start + at;
      own[i] = {a.key.at(outer, inner, 0), a.value.at(outer, inner, 0)};
    }
  };
  if (span.first_key < span.stop_key) locate(span.first_key, places[0]);

  for (int first = span.first_key, turn = 0; first < span.stop_key; first += kWidth, turn ^= 1) {
    locate(first + kWidth, places[turn ^ 1]);
    // The next step's rows are asked for in the order of memory, a few before each product.
    int asked = 0, asked_key = 0, asked_head = 0;
    const auto ask = [&](int products) {
      for (; 2 * a.group * asked < products * kWidth; ++asked) {
        const Place& next = places[turn ^ 1][asked_key];
        prefetch<kHeadSize>(next.key + asked_head * a.key.head_stride);
        prefetch<kValueSize>(next.value + asked_head * a.value.head_stride);
        if (++asked_head == a.key.count) asked_head = 0, ++asked_key;
      }
    };
    for (int kv_head = 0; kv_head < a.key.count; ++kv_head) {
      for (int i = 0; i < kWidth; ++i) {
        const Place& place = places[turn][i];
        widen<kHeadSize>(place.key + kv_head * a.key.head_stride, a.key.lane_stride, reinterpret_cast<float*>(keys[i]));
        widen<kValueSize>(place.value + kv_head * a.value.head_stride, a.value.lane_stride,
                          reinterpret_cast<float*>(values[i]));
      }
      for (int head = kv_head * a.group; head < (kv_head + 1) * a.group; ++head) {
        ask(2 * head + 1);
        Floats scores = queries[head].score(keys) * (a.scale * a.k_scale[kv_head]);
        if (kCapped) scores = a.cap * tanh_of(scores);
        ask(2 * head + 2);
        rows[head].take(lane < static_cast<float>(span.stop_key - first) ? scores : all(-INFINITY), values);
      }
    }
  }
}

static void finish(const Attention& a, const Token& token, int head, Row& row) {
  if (a.sinks.data && token.sequence < a.sequences) {
    const float sink = a.sinks[head] * kLog2E;
    row.raise_peak(std::max(row.peak, sink));
    row.masses[0] += std::exp2(sink - row.peak);
  }
  const float mass = sum_of(row.masses);
  for (Floats& lanes : row.total) lanes *= mass == 0 ? 0 : a.v_scale[head / a.group] / mass;
  narrow<kValueSize>(reinterpret_cast<float*>(row.total), a.out.at(token.outer, token.inner, head), a.out.lane_stride);
  if (a.lse)
    a.lse[(int64_t{token.outer} * a.queries + token.inner) * a.query.count + head] =
        (row.peak + std::log2(mass)) / kLog2E;
}

static void run(const Arguments& arguments) {
  const Attention a = Attention::of(arguments);
  if (a.query.outers * a.query.inners == 0) return;
  const int64_t heads = a.query.count;
  std::vector<Token> tokens = tokens_of(a);
  int64_t keys = 0;
  for (const Token& token : tokens) keys += token.stop_key - token.first_key;
  const int64_t length = std::max<int64_t>(kFewestKeys, keys / kWantedSpans);
  std::vector<Span> spans;
  for (Token& token : tokens) {
    token.first_span = spans.size();
    for (int64_t first = token.first_key; first < token.stop_key || first == token.first_key;
         first += length, ++token.spans) {
      spans.push_back({static_cast<int>(&token - tokens.data()), static_cast<int>(first),
                       static_cast<int>(std::min<int64_t>(first + length, token.stop_key))});
    }
  }

  const int threads = threads_for(keys * heads * kHeadSize / 4, arguments.threads);
  std::vector<Row> rows(spans.size() * heads);
  std::vector<Query> queries(threads * heads);
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
#pragma omp for schedule(dynamic)
    for (size_t i = 0; i < spans.size(); ++i) {
      attend(a, tokens[spans[i].token], spans[i], &queries[omp_get_thread_num() * heads], &rows[i * heads]);
    }
#pragma omp for
    for (size_t i = 0; i < tokens.size() * heads; ++i) {
      const Token& token = tokens[i / heads];
      Row* own = &rows[token.first_span * heads + i % heads];
      for (int span = 1; span < token.spans; ++span) own->take(own[span * heads]);
      finish(a, token, i % heads, *own);
    }
  }
}

}  // namespace opreg
