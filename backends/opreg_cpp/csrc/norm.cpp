// rms_norm and add_rms_norm. A thread owns whole rows, and reads each a second time from its cache. The fused
// operator first stores the sum, so both normalise the same values in the same order, whatever the strides.

#include <cmath>

#include "kernel.h"
#include "rows.h"
#include "span.h"

namespace opreg {

using Element = OPREG_DTYPE;
using Sum = OPREG_SUM_DTYPE;  // of the residual too; without one, it is Element
using Weight = OPREG_WEIGHT_DTYPE;
constexpr NormGate kGate = NormGate::OPREG_GATE;

static float sum_of_squares(const Sum* row, int64_t stride, int64_t size) {
  constexpr int64_t kRun = 64 * Span::kSize;  // summed apart, so that the error does not grow with a row's length
  double sum = 0;
  for (int64_t start = 0; start < size; start += kRun) {
    Span squares = {};
    for (int64_t first = start; first < std::min(start + kRun, size); first += Span::kSize) {
      Span x = Span::of(row, stride, first, size);
      for (int i = 0; i < Span::kRegisters; ++i) squares[i] += x[i] * x[i];
    }
    sum += sum_of((squares[0] + squares[1]) + (squares[2] + squares[3]));
  }
  return sum;
}

static void run(const Arguments& arguments) {
  const auto x = Rows<Element>::of(arguments.x);
  const auto residual = Rows<Sum>::of(arguments.residual);
  const auto weight = Rows<Weight>::of(arguments.weight);
  const auto gate = Rows<Element>::of(arguments.gate);
  const auto out = Rows<Element>::of(arguments.out);
  const auto summed = Rows<Sum>::of(arguments.summed);
  const auto source = arguments.residual ? summed : Rows<Sum>::of(arguments.x);
  const RowCounts rows(arguments.x);
  const int64_t size = arguments.x.size(-1);
  const float eps = arguments.eps;
  const float offset = arguments.weight_offset;
  const int threads = threads_for(rows.all * size, arguments.threads);

#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t number = 0; number < rows.all; ++number) {
    const RowIndex row = rows.index_of(number);
    for (int64_t first = 0; arguments.residual && first < size; first += Span::kSize) {
      Span sum = Span::of(x.at(row), x.element_stride, first, size);
      Span addend = Span::of(residual.at(row), residual.element_stride, first, size);
      for (int i = 0; i < Span::kRegisters; ++i) sum[i] += addend[i];
      sum.store(summed.at(row), summed.element_stride, first, size);
    }
    const float factor = 1 / std::sqrt(sum_of_squares(source.at(row), source.element_stride, size) / size + eps);
    for (int64_t first = 0; first < size; first += Span::kSize) {
      Span normed = Span::of(source.at(row), source.element_stride, first, size);
      Span weights = OPREG_HAS_WEIGHT ? Span::of(weight.data, weight.element_stride, first, size) : Span{};
      for (int i = 0; i < Span::kRegisters; ++i) normed[i] = normed[i] * factor * (offset + weights[i]);
      if constexpr (kGate != NormGate::none) {
        Span gates = Span::of(gate.at(row), gate.element_stride, first, size);
        for (int i = 0; i < Span::kRegisters; ++i) {
          normed[i] *= kGate == NormGate::silu ? gates[i] * sigmoid_of(gates[i]) : sigmoid_of(gates[i]);
        }
      }
      normed.store(out.at(row), out.element_stride, first, size);
    }
  }
}

}  // namespace opreg
