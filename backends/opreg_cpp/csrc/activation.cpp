// act_and_mul. A thread owns whole rows.

#include "kernel.h"
#include "rows.h"
#include "span.h"

namespace opreg {

// The normal distribution's function. Its tail, erfc(z) / 2, is exp(-z^2) times a polynomial in 1 / (1 + 0.46 z),
// fitted by least squares to within 1e-8.
static Floats normal_below(Floats x) {
  const Floats z = (x < 0 ? -x : x) * kInverseSqrt2;
  const Floats t = 1 / (1 + 0.46f * z);
  Floats series = all(0.0464553062f);
  for (float term : {-0.233686874f, 0.373406492f, -0.130529904f, 0.201173754f, 0.111818797f, 0.131362435f}) {
    series = series * t + term;
  }
  const Floats tail = series * t * exp_of_negative(z * z);
  return x < 0 ? tail : 1 - tail;
}

using Options = GateOptions<OPREG_ADJUSTED>;

template <Activation kActivation>
static Floats activated(Floats gate, const Options& options) {
  if (kActivation == Activation::gelu) return gate * normal_below(gate);
  return gate * sigmoid_of(kActivation == Activation::silu ? options.silu_logit(gate)
                                                           : gate * (kGeluLinear + kGeluCubic * gate * gate));
}

static void run(const Arguments& arguments) {
  const auto x = Rows<OPREG_DTYPE>::of(arguments.x);
  const auto out = Rows<OPREG_DTYPE>::of(arguments.out);
  const RowCounts rows(arguments.x);
  const int64_t size = arguments.out.size(-1);
  const Options options = Options::of(arguments);
  const int64_t stride = (1 + OPREG_INTERLEAVED) * x.element_stride;
  const int64_t to_up = (OPREG_INTERLEAVED ? 1 : size) * x.element_stride;
  const int threads = threads_for(2 * rows.all * size, arguments.threads);

#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t number = 0; number < rows.all; ++number) {
    const RowIndex row = rows.index_of(number);
    for (int64_t first = 0; first < size; first += Span::kSize) {
      Span gate = Span::of(x.at(row), stride, first, size);
      Span up = Span::of(x.at(row) + to_up, stride, first, size);
      for (int i = 0; i < Span::kRegisters; ++i) {
        up[i] = options.up(up[i]) * activated<Activation::OPREG_ACTIVATION>(options.gate(gate[i]), options);
      }
      up.store(out.at(row), out.element_stride, first, size);
    }
  }
}

}  // namespace opreg
