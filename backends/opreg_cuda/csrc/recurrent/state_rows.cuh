// The gated delta rule token by token, in float32, on the rows of a state that one warp keeps in registers.
//
// A state's rows do not depend on each other, so warps never meet. Eight lanes share a row. With d the decay, and q and
// k as they are given, a token needs only one round of sums: S d k, S d q, and the products of q and k with each other.
#pragma once

#include "arch/warp.cuh"
#include "pieces.cuh"
#include "recurrent/batch.cuh"
#include "recurrent/gates.cuh"

namespace opreg {

template <class T, bool kAligned>
class StateRows {
  using Element = typename T::Element;

 public:
  static constexpr int kLanes = 8;  // of a row
  static constexpr int kWidth = 4;  // elements that a lane moves at once
  static constexpr int kPieces = ceil_div(T::kKeySize, kLanes* kWidth);
  static constexpr int kOwned =
      sizeof(typename T::State) == 2 && kPieces <= 4 ? 4 : 2;  // rows, so that 128 bytes are in flight
  static constexpr int kFloats = kOwned * kPieces * kWidth;
  static constexpr int kRows = kOwned * 32 / kLanes;

  // A lane's part of a row of keys' length.
  template <class Number>
  using Pieces = Vector<Number, kWidth>[kPieces];

  // As it was loaded. Nothing waits for it until `advance`.
  struct Token {
    Pieces<Element> query, key;
    Element values[kOwned];
    std::conditional_t<T::kGatesChannels, Pieces<typename T::Decay>, typename T::Decay> decay;
    typename T::Beta beta;
  };

  // It only works out addresses, of which those of tokens count from `origin`. Rows beyond the state's last read that.
  __device__ StateRows(const Rule<T>& rule, int head, int first_row, int origin)
      : p_(rule),
        head_(head),
        first_row_(first_row + threadIdx.x % 32 / kLanes * kOwned),
        query_(computed_now(p_.query.at(0, origin, head / p_.group) + first_column())),
        key_(computed_now(p_.key.at(0, origin, head / p_.group) + first_column())),
        values_(computed_now(p_.value.at(0, origin, head))),
        decay_(computed_now(p_.given_decay.at(origin, head) + (T::kGatesChannels ? first_column() : 0))),
        beta_(computed_now(p_.given_beta.at(origin, head))),
        out_(computed_now(p_.out.at(0, origin, head) + (first_row_ + threadIdx.x % kLanes) * p_.out.element_stride)) {
#pragma unroll
    for (int row = 0; row < kOwned; ++row)
      in_slot_0_[row] = computed_now(p_.state.at(0, row_at(row), head) + first_column());
  }

  __device__ void prefetch_from(int64_t slot) const {
    constexpr int kLine = 128 / sizeof(typename T::State), kLines = ceil_div(T::kKeySize, kLine);  // of a row
    const int column = threadIdx.x % kLanes % kLines * kLine - first_column();
#pragma unroll
    for (int row = 0; row < kOwned; ++row) {
      if (threadIdx.x % kLanes < kLines) prefetch(in_slot(slot, row) + column);
    }
  }

  __device__ void prefetch_token() const {
    const void* starts[] = {query_, key_, values_ + first_row_ * p_.value.element_stride, decay_, beta_};
#pragma unroll
    for (const void* start : starts) prefetch(start);
  }

  __device__ void load_weights() {
    a_log_ = p_.a_log.number(0, head_);
    if constexpr (T::kHasBias && T::kGatesChannels) {
      load(p_.dt_bias.at(0, head_) + first_column(), p_.dt_bias.channel_stride, biases_);
    } else {
      bias_ = p_.dt_bias.number(0, head_);
    }
  }

  // Or zeros, if `slot` is negative.
  __device__ void load_state(int64_t slot) {
#pragma unroll
    for (int row = 0; row < kOwned; ++row) {
#pragma unroll
      for (auto& piece : loaded_[row]) piece = {};
      if (slot >= 0) load(in_slot(slot, row), p_.state.element_stride, loaded_[row]);
    }
  }

  __device__ void keep_loaded() {
#pragma unroll
    for (int i = 0; i < kOwned * kPieces; ++i) keep_load(loaded_[i / kPieces][i % kPieces]);
  }

  __device__ Token load_token(int64_t token) const {
    Token own;
    load(query_ + token * p_.query.inner_stride, p_.query.element_stride, own.query);
    load(key_ + token * p_.key.inner_stride, p_.key.element_stride, own.key);
#pragma unroll
    for (int row = 0; row < kOwned; ++row) {
      own.values[row] = values_[token * p_.value.inner_stride + row_at(row) * p_.value.element_stride];
    }
    if constexpr (T::kGatesChannels) {
      load(decay_ + token * p_.given_decay.token_stride, p_.given_decay.channel_stride, own.decay);
    } else {
      own.decay = decay_[token * p_.given_decay.token_stride];
    }
    own.beta = beta_[token * p_.given_beta.token_stride];
    return own;
  }

  // Between `load_state` and the first token.
  __device__ void begin() {
    for_elements([&](int piece, int i) {
#pragma unroll
      for (int row = 0; row < kOwned; ++row) state_[row][piece][i] = loaded_[row][piece][i];
    });
  }

  // Saves the new state to `target` unless that is negative, and returns what `store_result` takes.
  __device__ float advance(const Token& own, int64_t target) {
    float of_keys[kOwned] = {}, of_queries[kOwned] = {}, key_squares = 0, query_squares = 0, overlap = 0;
    float decay = 0;
    if constexpr (!T::kGatesChannels) decay = decay_of(own.decay, bias_);
    for_elements([&](int piece, int i) {
      if constexpr (T::kGatesChannels) decay = decay_of(own.decay[piece][i], T::kHasBias ? biases_[piece][i] : 0.f);
      const float key = own.key[piece][i], query = own.query[piece][i];
      key_squares += key * key;
      query_squares += query * query;
      overlap += key * query;
#pragma unroll
      for (int row = 0; row < kOwned; ++row) {
        state_[row][piece][i] *= decay;
        of_keys[row] += state_[row][piece][i] * key;
        of_queries[row] += state_[row][piece][i] * query;
      }
    });
    const float key_factor = inverse_norm(p_, sum_over<kLanes>(key_squares));
    const float beta = beta_of(p_, own.beta) * key_factor;
    float result = 0;
#pragma unroll
    for (int row = 0; row < kOwned; ++row) {
      const float update = beta * (float(own.values[row]) - key_factor * sum_over<kLanes>(of_keys[row]));
      for_elements([&](int piece, int i) { state_[row][piece][i] += update * own.key[piece][i]; });
      const float sum = sum_over<kLanes>(of_queries[row] + update * overlap);
      if (threadIdx.x % kLanes == row) result = sum;
    }
    result *= p_.scale * inverse_norm(p_, sum_over<kLanes>(query_squares));
#pragma unroll
    for (int row = 0; row < kOwned; ++row) {
      if (target >= 0 && first_row_ + row < p_.value_size) save(row, target);
    }
    return result;
  }

  // A row's first lanes each store one of its rows'.
  __device__ void store_result(int64_t token, float result) const {
    const int row = threadIdx.x % kLanes;
    if (row < kOwned && first_row_ + row < p_.value_size) out_[token * p_.out.inner_stride] = result;
  }

 private:
  // With kAligned, pointers hold a lane's own column, and the pieces are a constant away.
  __device__ static int first_column() { return kAligned ? threadIdx.x % kLanes * kWidth : 0; }
  __device__ static int column_of(int piece) { return (piece * kLanes + threadIdx.x % kLanes) * kWidth; }
  __device__ static int offset_of(int piece) { return kAligned ? piece * kLanes * kWidth : column_of(piece); }
  __device__ static bool exists(int piece) {
    return (piece + 1) * kLanes * kWidth <= T::kKeySize || column_of(piece) < T::kKeySize;
  }

  __device__ int row_at(int row) const { return min(first_row_ + row, p_.value_size - 1); }
  __device__ auto* in_slot(int64_t slot, int row) const { return in_slot_0_[row] + slot * p_.state.outer_stride; }
  __device__ float decay_of(float given, float bias) const { return exp2_fast(log2_decay_of<T>(given, a_log_, bias)); }

  template <class Visit>
  __device__ static void for_elements(Visit visit) {
#pragma unroll
    for (int i = 0; i < kPieces * kWidth; ++i) visit(i / kWidth, i % kWidth);
  }

  template <class Number>
  __device__ static void load(const Number* from, int64_t stride, Pieces<Number>& pieces) {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      pieces[piece] = {};
      if (exists(piece)) pieces[piece] = load_piece<kWidth, kAligned>(from, stride, offset_of(piece), T::kKeySize);
    }
  }

  __device__ void save(int row, int64_t slot) const {
#pragma unroll
    for (int piece = 0; piece < kPieces; ++piece) {
      const auto rounded = Vector<typename T::State, kWidth>::rounded(state_[row][piece]);
      if (exists(piece))
        store_piece<kAligned>(rounded, in_slot(slot, row), p_.state.element_stride, offset_of(piece), T::kKeySize);
    }
  }

  const Rule<T>& p_;
  const int head_, first_row_;
  const Element *query_, *key_, *values_;
  const typename T::Decay* decay_;
  const typename T::Beta* beta_;
  Element* out_;
  typename T::State* in_slot_0_[kOwned];
  float a_log_, bias_;
  Pieces<typename T::Bias> biases_;
  Pieces<typename T::State> loaded_[kOwned];
  float state_[kOwned][kPieces][kWidth];
};

}  // namespace opreg
