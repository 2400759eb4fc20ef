// The warpgroup that multiplies queries by keys and takes the softmax. It leaves the weights in shared memory.
#pragma once

#include "attention/latent/shared.cuh"

namespace opreg::latent {

constexpr int kKeysAreRead = 1;  // a named barrier

template <class T>
class Scorer {
  using Operand = typename T::Operand;
  using Softmax = TileSoftmax<T, T::kKeys>;
  using Scores = typename Softmax::Scores;
  static constexpr int kFragments = T::kValueSize / 16;  // of the queries, in registers
  static constexpr int kRotaryFragments = T::kChannels / 16 - kFragments;

 public:
  __device__ Scorer(const LatentBatch<T>& p, Shared<T>& shared) : p_(p), shared_(shared) {}

  __device__ void run() {
    for (uint32_t n = 0; shared_.jobs.await_rows(n) > 0; ++n) attend(shared_.jobs[n], shared_.max_and_sum[n % 2]);
  }

 private:
  __device__ void attend(const QueuedJob<T>& job, float2 (&max_and_sum)[T::kRows]) {
    take_queries(job);
    hand_over(tile_++);
    Softmax softmax;
    bool owes = false;  // the tile before is weighed, and not yet handed over
    for (int i = 0, steps = uniform(job.steps); i < steps; ++i) {
      Scores scores;
      shared_.pipeline.await_full(tile_);
      issue_scores(scores, owes);
      const bool is_masked = __any_sync(kAllLanes, job.mask.hides_any(job.first_key(i)));
      wgmma_wait<0>(scores);
      if (is_masked) job.mask.apply(p_, job, own_row() / 16 * 16, job.first_key(i), scores);
      float rescale[2];
      softmax.update(p_, scale_, nullptr, scores, rescale);
      barrier_sync<kWarpgroupThreads>(kKeysAreRead);
      store_weights(scores);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const bool stores = threadIdx.x % 4 == 0;
        if (stores) shared_.rescales[tile_ % T::kStages][own_row() + 8 * r] = rescale[r];
        if (i < steps - 1) continue;
        const float row_sum = sum_over<4>(softmax.row_sum[r]);
        if (stores) max_and_sum[own_row() + 8 * r] = {softmax.row_max[r], row_sum};
      }
      fence_async_proxy();
      // If the next keys are here, their wgmma goes first, so that the adders' runs during the next softmax.
      owes = TUNE_SIGNAL && i < steps - 1 && !p_.has_own_values && __all_sync(kAllLanes, shared_.pipeline.is_full(tile_ + 1));
      if (!owes) hand_over(tile_);
      ++tile_;
      if (!p_.has_own_values) continue;
      shared_.pipeline.await_full(tile_);
      hand_over(tile_++);
    }
  }

  __device__ void hand_over(uint32_t tile) const {
    __syncwarp();
    if (threadIdx.x % 32 == 0) shared_.scored[tile % T::kStages].arrive();
  }

  // A fragment's words are of the thread's first and second row in turn.
  __device__ void take_queries(const Job& job) {
    uint32_t rotary[kRotaryFragments][4];
    const auto for_fragments = [&](auto visit) {
#pragma unroll
      for (int f = 0; f < kFragments; ++f) visit(f, queries_[f]);
#pragma unroll
      for (int f = 0; f < kRotaryFragments; ++f) visit(kFragments + f, rotary[f]);
    };
    shared_.pipeline.await_full(tile_);
    for_fragments([&](int f, uint32_t (&words)[4]) { ldmatrix(words, fragment_row(shared_[tile_], f)); });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if constexpr (std::is_same_v<typename T::Element, Operand>) {
        scale_[r] = row_scale(p_, job.kv_head);
      } else {
        RowExponent exponent;
        for_fragments([&](int, uint32_t (&words)[4]) {
          exponent.include(words[r]);
          exponent.include(words[r + 2]);
        });
        exponent.settle<4>();
        for_fragments([&](int, uint32_t (&words)[4]) {
          words[r] = exponent.to_float16(words[r]);
          words[r + 2] = exponent.to_float16(words[r + 2]);
        });
        scale_[r] = row_scale(p_, job.kv_head, exponent.power());
      }
    }
#pragma unroll
    for (int f = 0; f < kRotaryFragments; ++f) stmatrix(fragment_row(shared_.rotary_queries, f), rotary[f]);
    fence_async_proxy();
  }

  // What this lane passes to ldmatrix or stmatrix, for its warp's 16 x 16 elements from column 16 f.
  template <class Tile>
  __device__ static uint4* fragment_row(Tile& tile, int f) {
    const unsigned thread = threadIdx.x % kWarpgroupThreads;
    return tile.at(f / 4, thread / 32 * 16 + thread % 16, f % 4 * 2 + thread % 32 / 16);
  }

  __device__ void issue_scores(Scores& scores, bool owes) const {
    const uint64_t keys = shared_[tile_].descriptor();
    const uint64_t rotary = shared_.rotary_queries.descriptor();
    wgmma_fence();
#pragma unroll
    for (int f = 0; f < kRotaryFragments; ++f) {
      wgmma_ss<Operand, kKMajor>(scores, rotary + 2 * f, keys + T::Tile::column_offset(T::kValueSize + 16 * f), f > 0);
    }
#pragma unroll
    for (int f = 0; f < kFragments; ++f) {
      wgmma_rs<Operand, kKMajor>(scores, queries_[f], keys + T::Tile::column_offset(16 * f), true);
      if (f + 1 == kFragments * TUNE_SIGNAL / 4) shared_.scored[(tile_ - 1) % T::kStages].arrive_if(owes && threadIdx.x % 32 == 0);
    }
    wgmma_commit();
  }

  __device__ void store_weights(const Scores& scores) const {
#pragma unroll
    for (int f = 0; f < T::kKeys / 16; ++f) {
      uint32_t words[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) words[j] = pack<Operand>(scores[8 * f + 2 * j], scores[8 * f + 2 * j + 1]);
      stmatrix(fragment_row(shared_[tile_], 4 * T::kRotaryPanel + f), words);
    }
  }

  const LatentBatch<T>& p_;
  Shared<T>& shared_;
  uint32_t tile_ = 0;  // through all of the block's jobs
  uint32_t queries_[kFragments][4];
  float scale_[2];
};

}  // namespace opreg::latent
