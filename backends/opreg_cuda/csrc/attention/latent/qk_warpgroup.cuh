// The warpgroup that multiplies queries by keys and takes the softmax. It leaves the weights in shared memory.
#pragma once

#include "attention/latent/shared.cuh"

namespace opreg::latent {

constexpr int kKeysAreRead = 1;  // a named barrier

template <class T>
class QkWarpgroup {
  using Operand = typename T::Operand;
  using Softmax = TileSoftmax<T, T::kKeys>;
  using Scores = typename Softmax::Scores;
  // Fragments have 16 channels.
  static constexpr int kFragments = T::kChannels / 16;
  static constexpr int kHeld = T::kHeldChannels / 16;
  static constexpr int kInFront = kFrontChannels / 16;

 public:
  __device__ QkWarpgroup(const LatentBatch<T>& p, Shared<T>& shared) : p_(p), shared_(shared) {}

  __device__ void run() {
    for (uint32_t n = 0, strip = 0; shared_.jobs.await_rows(n) > 0; ++n) {
      const QueuedJob<T>& job = shared_.jobs[n];
      take_queries(job);
      hand_over(tile_++);
      int step = 0;
      do {
        step = score_strip(job, step, shared_.max_and_sum[(T::kStripSteps ? strip++ : n) % 2]);
      } while (T::kStripSteps && step < uniform(job.steps));
    }
  }

 private:
  // Returns the step after it.
  __device__ int score_strip(const QueuedJob<T>& job, int start, float2 (&max_and_sum)[T::kRows]) {
    const int stop = stop_of_strip(job, start);
    Softmax softmax;
    bool goes_first = false;
    for (int i = start; i < stop; ++i) {
      Scores scores;
      issue_scores(scores, goes_first);
      const bool is_masked = __any_sync(kAllLanes, job.mask.hides_any(job.first_key(i)));
      wgmma_wait<0>(scores);
      if (is_masked) job.mask.apply(p_, job, own_row() / 16 * 16, job.first_key(i), scores);
      float rescale[2];
      softmax.update(p_, scale_, nullptr, scores, rescale);
      goes_first =
          i + 1 < stop && !p_.has_own_values && __all_sync(kAllLanes, shared_.back_pipeline.is_full(tile_ + 1));
      barrier_sync<kWarpgroupThreads>(kKeysAreRead);
      store_weights(scores);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const bool stores = threadIdx.x % 4 == 0;
        if (stores) shared_.rescales[tile_ % T::kStages][own_row() + 8 * r] = rescale[r];
        if (i < stop - 1) continue;
        const float row_sum = sum_over<4>(softmax.row_sum[r]);
        if (stores) max_and_sum[own_row() + 8 * r] = {softmax.row_max[r], row_sum};
      }
      fence_async_proxy();
      hand_over(tile_++);
      pass_turn(!goes_first);
      if (!p_.has_own_values) continue;
      await_tile();
      hand_over(tile_++);
    }
    return stop;
  }

  __device__ void await_tile() const {
    shared_.back_pipeline.await_full(tile_);
    shared_.front_pipeline.await_full(tile_);
  }

  __device__ void hand_over(uint32_t tile) const { shared_.scored[tile % T::kStages].arrive(); }

  // Were the PV warpgroups to start with the next scores, the tensor cores would finish those last, and then idle
  // during their softmax. So the scores go first, unless their keys are late.
  __device__ void pass_turn(bool passes) {
    shared_.pv_turn[turn_ % T::kStages].arrive_if(passes && threadIdx.x % 32 == 0);
    turn_ += passes;
  }

  // A fragment's words are of the thread's first and second row in turn.
  __device__ void take_queries(const Job& job) {
    constexpr bool kNarrows = std::is_same_v<typename T::Query, bfloat16> && T::kFloat8;
    const auto read = [&](int f, uint32_t (&words)[4]) {
      ldmatrix(words,
               f < kInFront ? fragment_row(shared_.front(tile_), f) : fragment_row(shared_.back(tile_), f - kInFront));
    };
    await_tile();
    RowExponent exponents[2];
    if constexpr (kNarrows) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) {
        uint32_t words[4];
        read(f, words);
#pragma unroll
        for (int j = 0; j < 4; ++j) exponents[j % 2].include(words[j]);
      }
      for (RowExponent& exponent : exponents) exponent.settle<4>();
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      uint32_t passing[4];
      uint32_t (&words)[4] = f < kHeld ? queries_[f] : passing;
      read(f, words);
#pragma unroll
      for (int j = 0; j < 4; ++j) words[j] = kNarrows ? exponents[j % 2].to_float16(words[j]) : words[j];
      if (f >= kHeld) stmatrix(fragment_row(shared_.queries, f - kHeld), words);
    }
#pragma unroll
    for (int r = 0; r < 2; ++r) scale_[r] = row_scale(p_, job.kv_head, kNarrows ? exponents[r].power() : 1);
    fence_async_proxy();
  }

  // What this lane passes to ldmatrix or stmatrix, for its warp's 16 x 16 elements from column 16 f.
  template <class Tile>
  __device__ static uint4* fragment_row(Tile& tile, int f) {
    const unsigned thread = threadIdx.x % kWarpgroupThreads;
    return tile.at(f / 4, thread / 32 * 16 + thread % 16, f % 4 * 2 + thread % 32 / 16);
  }

  __device__ void issue_scores(Scores& scores, bool goes_first) {
    const uint64_t queries = shared_.queries.descriptor();
    const uint64_t back = shared_.back(tile_).descriptor();
    const uint64_t front = shared_.front(tile_).descriptor();
    if (!goes_first) shared_.back_pipeline.await_full(tile_);
    wgmma_fence();
#pragma unroll
    for (int f = kFragments - 1; f >= kInFront; --f) {
      const uint64_t keys = back + T::Back::column_offset(16 * (f - kInFront));
      if (f < kHeld) {
        wgmma_rs<Operand, kKMajor>(scores, queries_[f], keys, true);
      } else {
        wgmma_ss<Operand, kKMajor>(scores, queries + T::QueryTile::column_offset(16 * (f - kHeld)), keys,
                                   f < kFragments - 1);
      }
    }
    wgmma_commit();
    pass_turn(goes_first);
    shared_.front_pipeline.await_full(tile_);
    wgmma_fence();
#pragma unroll
    for (int f = 0; f < kInFront; ++f) {
      wgmma_rs<Operand, kKMajor>(scores, queries_[f], front + T::Front::column_offset(16 * f), true);
    }
    wgmma_commit();
  }

  __device__ void store_weights(const Scores& scores) const {
#pragma unroll
    for (int f = 0; f < T::kKeys / 16; ++f) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) words[j] = pack<Operand>(scores[8 * f + 2 * j], scores[8 * f + 2 * j + 1]);
      stmatrix(fragment_row(shared_.back(tile_), T::kWeightsAt / 16 + f), words);
    }
  }

  const LatentBatch<T>& p_;
  Shared<T>& shared_;
  uint32_t tile_ = 0;  // through all of the block's jobs
  uint32_t turn_ = 0;  // likewise
  uint32_t queries_[kHeld][4];
  float scale_[2];
};

}  // namespace opreg::latent
