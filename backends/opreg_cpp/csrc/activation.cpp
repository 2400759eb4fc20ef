// act_and_mul. A thread owns whole rows.

#include "kernel.h"
#include "rows.h"
#include "span.h"

namespace opreg {

static Floats exp_of_negative(Floats x) { return power_of_two(x * -1.4426950408889634f); }

static Floats sigmoid_of(Floats x) {
  const Floats decay = exp_of_negative(x < 0 ? -x : x);
  return (x < 0 ? decay : all(1)) / (1 + decay);
}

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

template <Activation kActivation>
static Floats activated(Floats gate) {
  if (kActivation == Activation::gelu) return gate * normal_below(gate);
  return gate * sigmoid_of(kActivation == Activation::silu ? gate : gate * (kGeluLinear + kGeluCubic * gate * gate));
}

static void run(const Arguments& arguments) {
  const auto x = Rows<OPREG_DTYPE>::of(arguments.x);
  const auto out = Rows<OPREG_DTYPE>::of(arguments.out);
  const RowCounts rows(arguments.x);
  const int64_t size = arguments.out.size(-1);
  const int threads = threads_for(2 * rows.all * size, arguments.threads);

#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t number = 0; number < rows.all; ++number) {
    const RowIndex row = rows.index_of(number);
    for (int64_t first = 0; first < size; first += Span::kSize) {
      Span gate = Span::of(x.at(row), x.element_stride, first, size);
      Span up = Span::of(x.at(row) + size * x.element_stride, x.element_stride, first, size);
      for (int i = 0; i < Span::kRegisters; ++i) up[i] *= activated<Activation::OPREG_ACTIVATION>(gate[i]);
      up.store(out.at(row), out.element_stride, first, size);
    }
  }
}

}  // namespace opreg
