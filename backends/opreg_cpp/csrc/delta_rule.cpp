// gated_delta_rule, token by token: chunks would only add arithmetic on a processor without matrix units.
//
// A thread owns one head of one sequence. The state's rows do not depend on each other, so a band of kWidth rows runs
// through a tile of tokens while both stay in L1, and the band's sums fill one register.

#include <vector>

#include "delta_rule.h"
#include "floats.h"
#include "kernel.h"

namespace opreg {

using T = OPREG_RULE_TRAITS;
constexpr int kRegisters = registers_for(T::kKeySize);
constexpr int kTile = 12;  // tokens

struct Row {
  Floats registers[kRegisters] = {};

  float* elements() { return reinterpret_cast<float*>(registers); }
  const Floats& operator[](int i) const { return registers[i]; }
  Floats& operator[](int i) { return registers[i]; }
};

struct Band {
  Row rows[kWidth];
};

struct Token {
  Row query, key;
  Floats decays[registers_for(T::kDecays)] = {};
  float beta;

  const Floats& decay(int i) const { return decays[T::kGatesChannels ? i : 0]; }
};

class Head {
 public:
  Head(const Rule<T>& rule, const Sequence& sequence, int head) : p_(rule), sequence_(sequence), head_(head) {}

  // `bands` holds the state between two tiles.
  void run(std::vector<Band>& bands) const {
    Token tokens[kTile];
    for (int begin = sequence_.begin; begin < sequence_.end; begin += kTile) {
      const int end = std::min(begin + kTile, sequence_.end);
      for (int token = begin; token < end; ++token) prepare(token, tokens[token - begin]);
      for (int first = 0; first < p_.value_size; first += kWidth) {
        Band& band = bands[sequence_.length() > kTile ? first / kWidth : 0];
        if (begin == sequence_.begin) load(band, first);
        for (int token = begin; token < end; ++token) advance(band, first, token, tokens[token - begin]);
      }
    }
  }

  void fill() const {
    for (int token = sequence_.begin; token < sequence_.end; ++token) {
      for (int i = 0; i < p_.value_size; ++i) assign(element_of(p_.out, token, i), sequence_.filler());
    }
  }

 private:
  T::Element& element_of(const Heads<T::Element>& heads, int token, int channel) const {
    return heads.at(0, token, head_)[channel * heads.element_stride];
  }

  int rows_from(int first) const { return std::min(kWidth, p_.value_size - first); }

  void load_unit(const Heads<T::Element>& heads, int token, float scale, Row& row) const {
    widen<T::kKeySize>(heads.at(0, token, head_ / p_.group), heads.element_stride, row.elements());
    Floats squares = {};
    for (int i = 0; i < kRegisters; ++i) squares += row[i] * row[i];
    const float factor = p_.normalizes ? scale / std::sqrt(sum_of(squares) + kNormEps) : scale;
    for (int i = 0; i < kRegisters; ++i) row[i] *= factor;
  }

  float log_decay(int token, int channel) const {
    const float given = p_.given_decay.number(token, head_, channel);
    if (!T::kHasALog) return given;
    const float x = given + p_.dt_bias.number(0, head_, channel);
    return -std::exp(p_.a_log.number(0, head_)) * (x > 20 ? x : std::log1p(std::exp(x)));
  }

  void prepare(int token, Token& own) const {
    load_unit(p_.query, token, p_.scale, own.query);
    load_unit(p_.key, token, 1, own.key);
    const float beta = p_.given_beta.number(token, head_);
    own.beta = p_.has_raw_beta ? 1 / (1 + std::exp(-beta)) : beta;
    for (int i = 0; i < T::kDecays; ++i) own.decays[i / kWidth][i % kWidth] = std::exp(log_decay(token, i));
    if (!T::kGatesChannels) own.decays[0] = all(own.decays[0][0]);
  }

  void load(Band& band, int first) const {
    for (int r = 0; r < kWidth; ++r) {
      const bool exists = sequence_.resumes && r < rows_from(first);
      if (!exists || T::kKeySize % kWidth) band.rows[r] = {};
      if (!exists) continue;
      widen<T::kKeySize>(p_.state.at(sequence_.slot, first + r, head_), p_.state.element_stride,
                         band.rows[r].elements());
    }
  }

  void advance(Band& band, int first, int token, const Token& own) const {
    Floats sums[kWidth] = {}, updates = {};
    for (int i = 0; i < kRegisters; ++i) {
      const Floats decayed_key = own.key[i] * own.decay(i);
      for (int r = 0; r < kWidth; ++r) sums[r] += band.rows[r][i] * decayed_key;
    }
    for (int r = 0; r < rows_from(first); ++r) updates[r] = static_cast<float>(element_of(p_.value, token, first + r));
    updates = own.beta * (updates - sums_of(sums));

    for (int r = 0; r < kWidth; r += kAtOnce) update(band.rows + r, updates, r, own, sums + r);
    const Floats results = sums_of(sums);
    for (int r = 0; r < rows_from(first); ++r) assign(element_of(p_.out, token, first + r), results[r]);

    const int64_t target = p_.batch.target(sequence_, token);
    for (int r = 0; target >= 0 && r < rows_from(first); ++r) {
      narrow<T::kKeySize>(band.rows[r].elements(), p_.state.at(target, first + r, head_), p_.state.element_stride);
    }
  }

  static constexpr int kAtOnce = std::min(kWidth, kVectorRegisters / 4);  // rows, each with an update and a sum

  static void update(Row* rows, Floats updates, int first_lane, const Token& own, Floats* sums) {
    Floats factors[kAtOnce], products[kAtOnce] = {};
    for (int r = 0; r < kAtOnce; ++r) factors[r] = all(updates[first_lane + r]);
    for (int i = 0; i < kRegisters; ++i) {
      const Floats decay = own.decay(i), key = own.key[i], query = own.query[i];
      for (int r = 0; r < kAtOnce; ++r) {
        const Floats next = rows[r][i] * decay + factors[r] * key;
        rows[r][i] = next;
        products[r] += next * query;
      }
    }
    std::copy_n(products, kAtOnce, sums);
  }

  const Rule<T>& p_;
  const Sequence sequence_;
  const int head_;
};

static void run(const Arguments& arguments) {
  const Rule<T> rule(arguments);
  rule.batch.check(0, 1);
  const int64_t jobs = int64_t{rule.batch.count_with_padding()} * rule.heads;
  const int64_t elements = int64_t{rule.batch.tokens} * rule.heads * rule.value_size * T::kKeySize;
  const int threads = threads_for(elements, arguments.threads);

#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    std::vector<Band> bands(rule.batch.tokens > kTile && rule.batch.bounds.data ? registers_for(rule.value_size) : 1);
#pragma omp for schedule(dynamic)
    for (int64_t job = 0; job < jobs; ++job) {
      const Sequence sequence = rule.batch[job / rule.heads];
      const Head head(rule, sequence, job % rule.heads);
      sequence.is_live ? head.run(bands) : head.fill();
    }
  }
}

}  // namespace opreg
