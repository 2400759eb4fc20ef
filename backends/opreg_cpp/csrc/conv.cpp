// causal_conv1d. A thread owns a span of channels in every sequence, and slides a window along the tokens. So it has
// read a slot's channels before it writes them.

#include <vector>

#include "kernel.h"
#include "span.h"
#include "state_batch.h"

namespace opreg {

using Element = OPREG_DTYPE;
using State = OPREG_STATE_DTYPE;
using Weight = OPREG_WEIGHT_DTYPE;
constexpr int kTaps = OPREG_WIDTH;
constexpr int kTile = 32;  // tokens. Their rows' pages and lines serve a thread's next span too

class Convolution {
 public:
  explicit Convolution(const Arguments& arguments) : a_(arguments), batch_(arguments), channels_(a_.x.size(1)) {}

  // The channels from `first` to `last`.
  void run(int64_t first, int64_t last) const {
    std::vector<Window> windows((last - first + Span::kSize - 1) / Span::kSize);
    for (size_t i = 0; i < windows.size(); ++i) load_weights(first + i * Span::kSize, windows[i]);
    for (int number = 0; number < batch_.count_with_padding(); ++number) {
      const Sequence sequence = batch_[number];
      for (int begin = sequence.begin; begin < sequence.end; begin += kTile) {
        for (Window& window : windows) slide(window, sequence, begin, std::min(begin + kTile, sequence.end));
      }
    }
  }

 private:
  struct Window {
    int64_t channel;
    Span weights[kTaps], bias;
    Span inputs[kTaps];  // the oldest first
  };

  void load_weights(int64_t channel, Window& window) const {
    window.channel = channel;
    for (int tap = 0; tap < kTaps; ++tap) {
      const Weight* column = a_.weight.data<Weight>() + tap * a_.weight.stride(1);
      window.weights[tap] = Span::of(column, a_.weight.stride(0), channel, channels_);
    }
    const auto bias = Weights<Element>::of(a_.bias);
    for (int i = 0; bias.data && i < Span::kSize && channel + i < channels_; ++i) {
      window.bias.elements()[i] = bias[channel + i];
    }
  }

  State* state_of(int64_t slot, int tap) const {
    return a_.state.data<State>() + slot * a_.state.stride(0) + tap * a_.state.stride(2);
  }

  void slide(Window& window, const Sequence& sequence, int begin, int end) const {
    for (int tap = 1; begin == sequence.begin && tap < kTaps; ++tap) {
      const State* from = state_of(sequence.resumes ? sequence.slot : 0, tap - 1);
      window.inputs[tap] = sequence.resumes ? Span::of(from, a_.state.stride(1), window.channel, channels_) : Span{};
    }
    for (int token = begin; token < end; ++token) {
      for (int tap = 1; tap < kTaps; ++tap) window.inputs[tap - 1] = window.inputs[tap];
      const Element* x = a_.x.data<Element>() + token * a_.x.stride(0);
      window.inputs[kTaps - 1] = Span::of(x, a_.x.stride(1), window.channel, channels_);
      Span y = window.bias;
      for (int i = 0; i < Span::kRegisters; ++i) {
        for (int tap = 0; tap < kTaps; ++tap) y[i] += window.weights[tap][i] * window.inputs[tap][i];
        if (OPREG_SILU) y[i] *= sigmoid_of(y[i]);
        if (!sequence.is_live) y[i] = all(sequence.filler());
      }
      y.store(a_.out.data<Element>() + token * a_.out.stride(0), a_.out.stride(1), window.channel, channels_);
      const int64_t target = sequence.is_live ? batch_.target(sequence, token) : -1;
      for (int tap = 1; target >= 0 && tap < kTaps; ++tap) {
        window.inputs[tap].store(state_of(target, tap - 1), a_.state.stride(1), window.channel, channels_);
      }
    }
  }

  const Arguments& a_;
  const StateBatch batch_;
  const int64_t channels_;
};

static void run(const Arguments& arguments) {
  constexpr int64_t kMostSpans = 16;  // of a job
  StateBatch(arguments).check(0, 1);
  const Convolution convolution(arguments);
  const int64_t channels = arguments.x.size(1);
  const int threads = threads_for(kTaps * (arguments.x.size(0) + kTaps) * channels, arguments.threads);
  const int64_t width = std::clamp<int64_t>(channels / Span::kSize / threads, 1, kMostSpans) * Span::kSize;

#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t first = 0; first < channels; first += width) convolution.run(first, std::min(first + width, channels));
}

}  // namespace opreg
