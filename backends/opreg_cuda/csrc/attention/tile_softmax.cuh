// The online softmax of a warp's 16 rows, on scores in the layout that mma.sync and wgmma share. Lane 4g + t
// holds rows g and g + 8: of every 8 keys, number 2t and 2t + 1. So element i is of row i / 2 % 2.
#pragma once

#include "attention/cap_polynomial.cuh"
#include "attention/softmax.cuh"

namespace opreg {

template <class T, int kKeys>
struct TileSoftmax {
  using Scores = float[kKeys / 2];

  float row_max[2] = {kLowest, kLowest};
  float row_sum[2] = {};  // this lane's share

  // `keys_of(r)` is what this lane's row r sees.
  template <class KeysOf>
  __device__ static void mask(KeysOf keys_of, int first_key, Scores& scores) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const KeyRange keys = keys_of(r);
      const KeyRange visible = keys.relative_to(first_key + fresh_thread_index() % 4 * 2);
#pragma unroll
      for (int i = 0; i < kKeys / 4; ++i) {
        if (!visible.contains(i / 2 * 8 + i % 2)) scores[i / 2 * 4 + 2 * r + i % 2] = -INFINITY;
      }
    }
  }

  // Turns q.k into weights. Returns whether the accumulator so far must be multiplied by `rescale`.
  // Each row's `scale` is positive. `polynomial` is a CapPolynomial for it, or nullptr.
  template <class Polynomial>
  __device__ bool update(const Params<T>& p, const float (&scale)[2], const Polynomial& polynomial, Scores& scores,
                         float (&rescale)[2]) {
    float largest[2];   // of q.k
    float tile_max[2];  // of the scores
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float even = scores[2 * r];
      float odd = scores[2 * r + 1];
#pragma unroll
      for (int i = 4 + 2 * r; i < kKeys / 2; i += 4) {
        even = fmaxf(even, scores[i]);
        odd = fmaxf(odd, scores[i + 1]);
      }
      largest[r] = quad_max(fmaxf(even, odd));
      tile_max[r] = T::kCapped ? capped(p, scale[r], largest[r]) : __fmul_rn(largest[r], scale[r]);
    }
    // Raising it only for much larger scores would save 2% of a prefill. But the largest weight would not be exactly 1,
    // and its rounding doubles the error of a row in which it dominates.
    const bool rises = __any_sync(kAllLanes, tile_max[0] > row_max[0] || tile_max[1] > row_max[1]);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float new_max = fmaxf(row_max[r], tile_max[r]);
      rescale[r] = exp2_fast(row_max[r] - new_max);
      row_max[r] = new_max;
      row_sum[r] *= rescale[r];
    }

    const auto exactly_capped = [&](float score, int r) { return capped(p, scale[r], score, -row_max[r]); };
    if constexpr (!T::kCapped) {
      exponentiate(scores, [&](float score, int r) {
        return T::kPrecise ? __fmul_rn(score, scale[r]) - row_max[r] : fmaf(score, scale[r], -row_max[r]);
      });
    } else if constexpr (std::is_null_pointer_v<Polynomial>) {
      exponentiate(scores, exactly_capped);
    } else if (__all_sync(kAllLanes, fmaxf(largest[0], largest[1]) <= polynomial.largest_product &&
                                         fminf(row_max[0], row_max[1]) >= polynomial.lowest_max)) {
      exponentiate(scores, [&](float score, int r) { return polynomial.score(score, row_max[r]); });
    } else {
      exponentiate(scores, exactly_capped);
    }
    return rises;
  }

 private:
  __device__ static float capped(const Params<T>& p, float scale, float score, float plus = 0) {
    if (T::kPrecise) return score == -INFINITY ? score : score_of(p, __fmul_rn(score, scale)) + plus;
    return fmaf(p.cap, tanh_fast(score * scale), score == -INFINITY ? score : plus);
  }

  template <class Exponent>
  __device__ void exponentiate(Scores& scores, Exponent exponent) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      scores[i] = exp2_fast(exponent(scores[i], i / 2 % 2));
      row_sum[i / 2 % 2] += scores[i];
    }
  }
};

}  // namespace opreg
