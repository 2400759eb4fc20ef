// The arguments of the gated delta rule, for its kernels on both devices.
#pragma once

#include <type_traits>

#include "state_batch.h"

#define OPREG_RULE_TRAITS                                                                                \
  RuleTraits<OPREG_DTYPE, OPREG_STATE_DTYPE, OPREG_LOG_DECAY_DTYPE, OPREG_BETA_DTYPE, OPREG_A_LOG_DTYPE, \
             OPREG_DT_BIAS_DTYPE, OPREG_KEY_SIZE, OPREG_GATES_CHANNELS>

namespace opreg {

constexpr float kNormEps = 1e-6f;  // added to a query's or a key's sum of squares

// An argument that is None has the type void.
template <class Element_, class State_, class Decay_, class Beta_, class ALog_, class Bias_, int kKeySize_,
          bool kGatesChannels_>
struct RuleTraits {
  static constexpr bool kHasALog = !std::is_void_v<ALog_>;
  static constexpr bool kHasBias = !std::is_void_v<Bias_>;
  using Element = Element_;
  using State = State_;
  using Decay = Decay_;
  using Beta = Beta_;
  using ALog = std::conditional_t<kHasALog, ALog_, float>;
  using Bias = std::conditional_t<kHasBias, Bias_, float>;
  static constexpr int kKeySize = kKeySize_;
  static constexpr bool kGatesChannels = kGatesChannels_;
  static constexpr int kDecays = kGatesChannels ? kKeySize : 1;  // of a token's head
};

// A gate's numbers by token, head and channel. A missing dimension is broadcast.
template <class Number, bool kExists = true>
struct Gate {
  const Number* data = nullptr;
  int64_t token_stride = 0, head_stride = 0, channel_stride = 0;

  Gate(Tensor gate, bool has_tokens) {
    if (!gate) return;
    const auto stride = [&](int dim) { return dim >= 0 && dim < gate.rank() ? gate.stride(dim) : 0; };
    data = gate.data<Number>();
    token_stride = stride(has_tokens - 1);
    head_stride = stride(has_tokens);
    channel_stride = stride(has_tokens + 1);
  }

  bool has_vectors_of(int width) const {
    return Heads<const Number>{data, 0, 0, 0, 0, token_stride, head_stride, channel_stride}.has_vectors_of(width);
  }

  OPREG_INLINE const Number* at(int64_t token, int head, int channel = 0) const {
    return data + token * token_stride + head * head_stride + channel * channel_stride;
  }
  OPREG_INLINE float number(int64_t token, int head, int channel = 0) const {
    return kExists ? static_cast<float>(*at(token, head, channel)) : 0.f;
  }
};

template <class T>
struct Rule {
  using Element = typename T::Element;

  StateBatch batch;
  Heads<Element> query, key, value, out;  // by (0, token, head)
  Heads<typename T::State> state;         // by (slot, value channel, head)
  Gate<typename T::Decay> given_decay;
  Gate<typename T::Beta> given_beta;
  Gate<typename T::ALog, T::kHasALog> a_log;
  Gate<typename T::Bias, T::kHasBias> dt_bias;
  int heads, group, value_size;
  float scale;
  bool normalizes, has_raw_beta;

  explicit Rule(const Arguments& arguments)
      : batch(arguments),
        query(Heads<Element>::of_tokens(arguments.query, 1, 0)),
        key(Heads<Element>::of_tokens(arguments.key, 1, 0)),
        value(Heads<Element>::of_tokens(arguments.value, 1, 0)),
        out(Heads<Element>::of_tokens(arguments.out, 1, 0)),
        state(Heads<typename T::State>::of_cache(arguments.state, true)),
        given_decay(arguments.log_decay, true),
        given_beta(arguments.beta, true),
        a_log(arguments.a_log, false),
        dt_bias(arguments.dt_bias, false),
        heads(value.count),
        group(value.count / key.count),
        value_size(arguments.value.size(2)),
        scale(arguments.scale.value_or(1 / std::sqrt(double{T::kKeySize}))),
        normalizes(arguments.normalize),
        has_raw_beta(arguments.sigmoid_beta) {}
};

}  // namespace opreg
