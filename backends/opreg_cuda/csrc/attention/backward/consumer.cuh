// A consumer warpgroup owns 64 rows of every job, and holds their gradients in registers. Scores are [owned, streamed]
// in both passes, so that P and dS stay in registers as the left operand of the next wgmma.
//
// Lane 4g + t holds rows g and g + 8 of its warp's 16: of every 8 columns, number 2t and 2t + 1.
#pragma once

#include "attention/backward/pass.cuh"
#include "attention/store_row.cuh"

namespace opreg::backward {

template <class T>
class Consumer {
  using Element = typename T::Element;
  using Scores = float[T::kStep / 2];
  using Rounded = uint32_t[T::kStep / 4];

  struct Gradients {
    float factors[T::kFactorChannels / 2] = {};
    float mates[T::kOwnsKeys ? T::kMateChannels / 2 : 1] = {};  // dO has none
  };

 public:
  // `index` is 0 or 1.
  __device__ Consumer(const Call<typename T::Base>& p, const Pass<T>& pass, Shared<T>& shared, int index)
      : p_(p), pass_(pass), shared_(shared), first_row_(index * kConsumerRows) {}

  __device__ void run() {
    for (;; ++n_) {
      shared_.owned_pipeline.await_full(n_);
      const Job& job = shared_.job(n_);
      if (uniform(job.steps) < 0) return;
      Gradients gradients;
      sum(job, gradients);
      shared_.owned_pipeline.release_all(n_);
      store<T::kHeadSize>(job, gradients.factors, p_.natural_scale, pass_.grad_factors);
      if constexpr (T::kOwnsKeys) store<T::kValueSize>(job, gradients.mates, 1, pass_.grad_mates);
    }
  }

 private:
  __device__ static int count_owned(const Job& job) { return span_of<T::kSide>(job.sequence).count; }
  __device__ static int row_of_lane(const Job& job, int r) {
    const unsigned thread = fresh_thread_index() - kWarpgroupThreads;
    return job.first + thread / 32 * 16 + thread % 32 / 4 + 8 * r;
  }

  // Rows past the sequence's last repeat it. They hold anything, which stays in their own rows of each product.
  __device__ KeyRange partners(const Job& job, int row) const {
    return partners_of<T::kSide>(p_.mask(), job.sequence, min(row, count_owned(job) - 1));
  }

  __device__ void sum(const Job& job, Gradients& gradients) {
#pragma unroll
    for (int r = 0; r < 2 && !T::kOwnsKeys; ++r) {
      own_terms_[r] = p_.terms_of(job.sequence, job.head)[min(row_of_lane(job, r), count_owned(job) - 1)];
    }
#pragma unroll 1
    for (int i = 0; i < uniform(job.steps); ++i) {
      const int first = job.streamed_at<T>(i);
      const int last = first + T::kStep - 1;
      const KeyRange top = partners(job, job.first + first_row_);
      const KeyRange bottom = partners(job, job.first + first_row_ + kConsumerRows - 1);
      const bool is_idle =
          uniform(job.first + first_row_ >= count_owned(job) || last < top.first || first > bottom.last);
      const bool is_masked = uniform(first < bottom.first || last > top.last);
#pragma unroll 1
      for (int left = T::kOwnsKeys ? p_.group : 1; left > 0; --left) {
        shared_.streamed_pipeline.await_full(step_);
        if (!is_idle) add_step(job, first, is_masked, gradients);
        shared_.streamed_pipeline.release_all(step_++);
      }
    }
  }

  __device__ void add_step(const Job& job, int first, bool is_masked, Gradients& gradients) const {
    const auto& owned = shared_.owned[n_ % T::kOwnedStages];
    const auto& streamed = shared_.streamed[step_ % T::kStages];
    Scores gains, grad_weights;
    Rounded weights, grad_scores;
    issue_products<T::kHeadSize>(gains, owned.factors, streamed.factors);
    issue_products<T::kValueSize>(grad_weights, owned.mates, streamed.mates);
    wgmma_wait<1>(gains);
    is_masked ? weigh<true>(job, first, gains, weights) : weigh<false>(job, first, gains, weights);
    if constexpr (T::kOwnsKeys) issue_sum(gradients.mates, weights, streamed.mates);
    wgmma_wait<T::kOwnsKeys>(grad_weights);
#pragma unroll
    for (int j = 0; j < T::kStep / 4; ++j) {
      const float2 delta = terms_of_pair<false>(j);
      grad_scores[j] = pack<Element>(gains[2 * j] * (grad_weights[2 * j] - delta.x),
                                     gains[2 * j + 1] * (grad_weights[2 * j + 1] - delta.y));
    }
    issue_sum(gradients.factors, grad_scores, streamed.factors);
    wgmma_wait<0>(gradients.factors);
    if constexpr (T::kOwnsKeys) wgmma_wait<0>(gradients.mates);
  }

  // Turns q.k into the gains, which make dS of dP - delta: the weights, times the cap's derivative.
  template <bool kIsMasked>
  __device__ void weigh(const Job& job, int first, Scores& scores, Rounded& weights) const {
    KeyRange visible[2];
#pragma unroll
    for (int r = 0; r < 2 && kIsMasked; ++r) {
      visible[r] = partners(job, row_of_lane(job, r)).relative_to(first + fresh_thread_index() % 4 * 2);
    }
#pragma unroll
    for (int j = 0; j < T::kStep / 4; ++j) {
      const float2 log_sums = terms_of_pair<true>(j);
      float pair[2];
#pragma unroll
      for (int c = 0; c < 2; ++c) {
        const float log_sum = c ? log_sums.y : log_sums.x;
        const float tanh = T::kCapped ? tanh_fast(scores[2 * j + c] * p_.scale) : 0;
        pair[c] = exp2_fast(T::kCapped ? fmaf(tanh, p_.cap, -log_sum) : fmaf(scores[2 * j + c], p_.scale, -log_sum));
        if (kIsMasked && !visible[j % 2].contains(j / 2 * 8 + c)) pair[c] = 0;
        scores[2 * j + c] = T::kCapped ? pair[c] * fmaf(-tanh, tanh, 1) : pair[c];
      }
      if (T::kOwnsKeys) weights[j] = pack<Element>(pair[0], pair[1]);
    }
  }

  // The lse or the delta for scores 2j and 2j + 1.
  template <bool kLogSums>
  __device__ float2 terms_of_pair(int j) const {
    if constexpr (T::kOwnsKeys) {
      const auto& terms = shared_.terms[step_ % T::kStages];
      return reinterpret_cast<const float2*>(kLogSums ? terms.log_sums : terms.deltas)[j / 2 * 4 + threadIdx.x % 4];
    } else {
      const float term = kLogSums ? own_terms_[j % 2].x : own_terms_[j % 2].y;
      return {term, term};
    }
  }

  template <int kSize, class Owned, class Streamed>
  __device__ void issue_products(Scores& products, const Owned& owned, const Streamed& streamed) const {
    const uint64_t left = owned.descriptor() + Owned::row_offset(first_row_);
    const uint64_t right = streamed.descriptor();
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < kSize; at += 16) {
      wgmma_ss<Element, kKMajor>(products, left + Owned::column_offset(at), right + Streamed::column_offset(at),
                                 at > 0);
    }
    wgmma_commit();
  }

  template <int N, class Streamed>
  __device__ static void issue_sum(float (&sums)[N], const Rounded& left, const Streamed& streamed) {
    const uint64_t right = streamed.descriptor();
    wgmma_fence();
#pragma unroll
    for (int row = 0; row < T::kStep; row += 16) {
      wgmma_rs<Element, kNMajor>(sums, left + row / 4, right + Streamed::row_offset(row), true);
    }
    wgmma_commit();
  }

  template <int kSize, int N>
  __device__ void store(const Job& job, const float (&sums)[N], float factor, void* gradient) const {
    const Sequence& s = job.sequence;
    const int64_t first = int64_t{outer_of(p_, s)} * (T::kOwnsKeys ? p_.keys : p_.queries) + span_of<T::kSide>(s).start;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int row = row_of_lane(job, r);
      const bool exists = row < count_owned(job);
      const bool is_alone = partners(job, row).is_empty();  // so it may hold NaN, and its gradient is 0
      const float instead = s.is_invalid ? NAN : 0;
      const auto value_of = [&](int i) { return is_alone ? instead : sums[i + 2 * r] * factor; };
      const int64_t at = (((first + row) * pass_.heads + job.head) * pass_.parts + job.part) * kSize;
      if (!T::kOwnsKeys || pass_.parts == 1) {
        store_row<kSize>(exists, static_cast<Element*>(gradient) + at, value_of);
      } else if (exists) {
        float2* to = reinterpret_cast<float2*>(static_cast<float*>(gradient) + at) + threadIdx.x % 4;
#pragma unroll
        for (int j = 0; 8 * j < kSize; ++j) to[4 * j] = {value_of(4 * j), value_of(4 * j + 1)};
      }
    }
  }

  const Call<typename T::Base>& p_;
  const Pass<T>& pass_;
  Shared<T>& shared_;
  const int first_row_;
  uint32_t n_ = 0;     // jobs so far
  uint32_t step_ = 0;  // through all of them
  float2 own_terms_[2];
};

}  // namespace opreg::backward
