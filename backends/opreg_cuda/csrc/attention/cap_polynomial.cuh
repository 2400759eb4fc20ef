// A polynomial for the soft cap's tanh, since tanh and exp share one slow unit. It is set up on the host.
//
// With x = score / cap, it is exact enough for |x| up to a reach. A tile with a larger x takes the real tanh. Below
// -reach it falls faster than tanh, so such keys weigh too little. That is allowed only where the row max is so
// high that all the keys that a row may see, together, lose less than 2^-kNegligibleBits of its sum.
#pragma once

#include <cmath>

#include "attention.h"

namespace opreg {

// x + cubic x^3 + quintic x^5.
struct TanhFit {
  static constexpr double kScoreError = 2.7e-4;  // allowed within the reach: about a quarter of float16's eps
  double cubic, quintic, reach;
  double lost_bits;  // log2 of the most weight that one key beyond the reach can lose

  static TanhFit for_cap(double cap) {
    constexpr double kMinimaxError = 2.1e-6;  // up to a reach of 0.4
    return cap * kMinimaxError <= kScoreError ? minimax(cap) : taylor(cap);
  }

 private:
  // The loss is smooth in x, so samples find its peak. Past the last of them, a key may lose all of its weight.
  static TanhFit minimax(double cap) {
    constexpr double kLastSample = 2;
    TanhFit fit{-0.33269156, 0.12141109, 0.4};
    double lost = std::exp(-cap * std::tanh(kLastSample));
    for (double x = fit.reach; x < kLastSample; x += 0.01) {
      const double fitted = x + x * x * x * (fit.cubic + x * x * fit.quintic);
      lost = std::max(lost, std::abs(std::exp(-cap * std::tanh(x)) - std::exp(-cap * fitted)));
    }
    fit.lost_bits = std::log2(lost);
    return fit;
  }

  // Its error is below the next term, 17 x^7 / 315. It is kept to scores whose rounding is small, too.
  static TanhFit taylor(double cap) {
    constexpr double kLargestScore = 1024;
    const double reach = std::min(std::pow(kScoreError / cap * 315 / 17, 1 / 7.0), kLargestScore / cap);
    return {-1 / 3.0, 2 / 15.0, reach, -cap * std::tanh(reach) * kLog2E};
  }
};

struct CapPolynomial {
  static constexpr int kNegligibleBits = 13;  // an eighth of float16's eps
  float linear = 0, cubic = 0, quintic = 0;   // from q.k to a score in base 2
  float largest_product = 0;                  // of q.k, in a tile that uses it
  float lowest_max = INFINITY;                // of a row that uses it

  // `scale` and `cap` are those of `Attention`, and a row sees at most `keys`.
  CapPolynomial(double scale, double cap, int keys) {
    if (cap == 0) return;
    static thread_local double fitted_cap = 0;
    static thread_local TanhFit fit;
    if (cap != fitted_cap) fit = TanhFit::for_cap(cap / kLog2E);
    fitted_cap = cap;
    const double square = scale * scale;
    linear = cap * scale;
    cubic = cap * scale * square * fit.cubic;
    quintic = cap * scale * square * square * fit.quintic;
    largest_product = fit.reach / scale;
    const bool fits_float32 = std::isnormal(linear) && std::isnormal(cubic) && std::isnormal(quintic);
    if (fits_float32) lowest_max = fit.lost_bits + std::log2(std::max(keys, 1)) + kNegligibleBits;
  }

  __host__ __device__ float score(float product, float minus) const {
    const float square = product * product;
    return fmaf(product, fmaf(square, fmaf(square, quintic, cubic), linear), -minus);
  }
};

}  // namespace opreg
