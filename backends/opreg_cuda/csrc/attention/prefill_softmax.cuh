// The online softmax of a warp's 16 rows. Thread 4g + t holds rows g and g + 8: of every 8 columns, number
// 2t and 2t + 1. So element i is of row i / 2 % 2.
#pragma once

#include "prefill_schedule.cuh"

namespace opreg {

using Scores = float[kStepKeys / 2];

// A row's peak is raised only when a score passes it by this many bits, so the totals are seldom rescaled.
constexpr float kSlack = 8;

// tanh and exp share one slow unit. Up to kReach, tanh(x) is within 2.1e-6 of x + kCubic x^3 + kQuintic x^5.
// Below -kReach the polynomial keeps falling, and does no harm where those weights are negligible anyway.
struct CapPolynomial {
  static constexpr float kReach = 0.4f, kCubic = -0.33269156f, kQuintic = 0.12141109f, kNegligibleBits = 14;
  float linear, cubic, quintic;  // of the unscaled score
  float largest_score, lowest_peak;

  explicit CapPolynomial(const Call& call) {
    const float square = call.scale * call.scale;
    linear = call.cap * call.scale, cubic = linear * square * kCubic, quintic = linear * square * square * kQuintic;
    largest_score = kReach / call.scale;
    lowest_peak = std::isnormal(quintic) ? kNegligibleBits - call.cap * std::tanh(kReach) : INFINITY;
  }
};

struct RowSoftmax {
  float peak[2] = {kLowest, kLowest};
  float mass[2] = {};  // this thread's share

  __device__ static void mask(const Call& call, const Job& job, int first_row, int first_key, Scores& scores) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      Sight sight = call.sight(job.sequence, job.locate(call, first_row + 8 * r).x);
      const int origin = first_key + fresh_thread_index() % 4 * 2;
      sight = {sight.first - origin, sight.last - origin};
#pragma unroll
      for (int i = 0; i < kStepKeys / 4; ++i) {
        if (!sight.has(i / 2 * 8 + i % 2)) scores[i / 2 * 4 + 2 * r + i % 2] = -INFINITY;
      }
    }
  }

  // Turns scores into weights. Returns whether the totals so far must be multiplied by `kept`.
  __device__ bool weigh(const Call& call, const CapPolynomial& polynomial, Scores& scores, float (&kept)[2]) {
    float largest[2], top[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = scores[2 * r], odd = scores[2 * r + 1];
#pragma unroll
      for (int i = 4 + 2 * r; i < kStepKeys / 2; i += 4) even = fmaxf(even, scores[i]), odd = fmaxf(odd, scores[i + 1]);
      largest[r] = row_max(fmaxf(even, odd));
      top[r] = kCapped ? capped(call, largest[r]) : largest[r] * call.scale;
    }
    const bool rises = __any_sync(~0u, top[0] > peak[0] + kSlack || top[1] > peak[1] + kSlack);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float new_peak = rises ? fmaxf(peak[r], top[r]) : peak[r];
      kept[r] = exp2_fast(peak[r] - new_peak), peak[r] = new_peak, mass[r] *= kept[r];
    }

    if constexpr (!kCapped) {
      exponentiate(scores, [&](float score, float peak) { return fmaf(score, call.scale, -peak); });
    } else if (__all_sync(~0u, fmaxf(largest[0], largest[1]) <= polynomial.largest_score &&
                                   fminf(peak[0], peak[1]) >= polynomial.lowest_peak)) {
      exponentiate(scores, [&](float score, float peak) {
        const float square = score * score;
        return fmaf(score, fmaf(square, fmaf(square, polynomial.quintic, polynomial.cubic), polynomial.linear), -peak);
      });
    } else {
      exponentiate(scores, [&](float score, float peak) { return capped(call, score, -peak); });
    }
    return rises;
  }

 private:
  __device__ static float capped(const Call& call, float score, float plus = 0) {
    return fmaf(call.cap, tanh_fast(score * call.scale), score == -INFINITY ? score : plus);
  }

  template <class Exponent>
  __device__ void exponentiate(Scores& scores, Exponent exponent) {
#pragma unroll
    for (int i = 0; i < kStepKeys / 2; ++i) {
      scores[i] = exp2_fast(exponent(scores[i], peak[i / 2 % 2])), mass[i / 2 % 2] += scores[i];
    }
  }
};

}  // namespace opreg
