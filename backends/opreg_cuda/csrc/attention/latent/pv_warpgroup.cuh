// A warpgroup that owns half of the accumulator's channels, and adds each step's weighted values to it.
#pragma once

#include "attention/latent/shared.cuh"
#include "attention/persistent/results.cuh"

namespace opreg::latent {

template <class T>
class PvWarpgroup {
  static constexpr int kChannels = T::kValueSize / kPvWarpgroups;
  static constexpr int kParts = kChannels / kFrontChannels;  // each has a wgmma of its own
  using Accumulator = float[T::kAccumulated];

 public:
  __device__ PvWarpgroup(const LatentBatch<T>& p, Shared<T>& shared, int index)
      : p_(p), shared_(shared), first_channel_(index * kChannels) {}

  __device__ void run() {
    for (uint32_t n = 0; shared_.jobs.await_rows(n) > 0; ++n) {
      await_scored(tile_);  // the queries
      shared_.front_pipeline.release(tile_);
      shared_.back_pipeline.release(tile_++);
      int step = 0;
      while (!add_strip(n, step)) continue;
    }
  }

 private:
  // From `step` of job `n`, which it moves on. Returns whether that was the job's last strip.
  __device__ bool add_strip(uint32_t n, int& step) {
    const QueuedJob<T>& job = shared_.jobs[n];
    const int stop = stop_of_strip(job, step);
    Accumulator accumulator = {};
#pragma unroll 1
    for (int left = stop - step; left > 0; --left) add_step(accumulator);
    step = stop;
    const bool ends_job = !T::kStripSteps || stop == uniform(job.steps);
    if (ends_job) shared_.jobs.await_rows(n + 1);  // by then, the scheduler has reported any missing block
    const float2* rows = shared_.max_and_sum[(T::kStripSteps ? strip_++ : n) % 2] + own_row();
    float2 max_and_sum[2] = {rows[0], rows[8]};
    finish_strip(p_, job, own_row(), first_channel_, accumulator, max_and_sum, job.first_step() + stop - 1, ends_job);
    return ends_job;
  }

  __device__ void await_scored(uint32_t tile) const { shared_.scored[tile % T::kStages].await(tile / T::kStages); }

  __device__ void add_step(Accumulator& accumulator) {
    const uint32_t values_tile = tile_ + p_.has_own_values;
    if (p_.has_own_values) {
      await_scored(tile_);
      shared_.front_pipeline.release(tile_);
    }
    await_scored(values_tile);
    const float* rescales = shared_.rescales[tile_ % T::kStages] + own_row();
    const float rescale[2] = {rescales[0], rescales[8]};
    if (__any_sync(kAllLanes, rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
      for (int j = 0; j < kChannels / 2; ++j) accumulator[j] *= rescale[j / 2 % 2];
    }
    const uint64_t weights = shared_.back(tile_).descriptor() + T::Back::column_offset(T::kWeightsAt);
    const auto part = [&](int i) -> auto& {
      return *reinterpret_cast<float (*)[kFrontChannels / 2]>(accumulator + i * kFrontChannels / 2);
    };
    shared_.pv_turn[turn_ % T::kStages].await(turn_ / T::kStages);
    ++turn_;
    wgmma_fence();
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const int channel = first_channel_ + i * kFrontChannels;
      const uint64_t in_back =
          shared_.back(values_tile).descriptor() + (channel - kFrontChannels) / 64 * T::Back::column_offset(64);
      const uint64_t values = i == 0 && channel == 0 ? shared_.front(values_tile).descriptor() : in_back;
#pragma unroll
      for (int key = 0; key < T::kKeys; key += 16) {
        wgmma_ss<typename T::Operand, kNMajor>(part(i), weights + key / 8, values + T::Back::row_offset(key), true);
      }
      wgmma_commit();
    }
    wgmma_wait<kParts - 1>(part(0));
    shared_.front_pipeline.release(values_tile);
    wgmma_wait<0>(part(kParts - 1));
    shared_.back_pipeline.release(tile_);
    if (p_.has_own_values) shared_.back_pipeline.release(values_tile);
    tile_ = values_tile + 1;
  }

  const LatentBatch<T>& p_;
  Shared<T>& shared_;
  const int first_channel_;
  uint32_t tile_ = 0;              // through all of the block's jobs
  uint32_t turn_ = 0, strip_ = 0;  // likewise
};

}  // namespace opreg::latent
