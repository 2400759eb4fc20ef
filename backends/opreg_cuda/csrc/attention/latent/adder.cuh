// A warpgroup that owns half of the accumulator's channels, and adds each step's weighted values to it.
#pragma once

#include "attention/latent/shared.cuh"
#include "attention/persistent/results.cuh"

namespace opreg::latent {

template <class T>
class Adder {
  static constexpr int kChannels = T::kValueSize / kAdders;
  // ptxas takes no wgmma whose sums exceed the registers that a thread starts with, so a wide one goes in halves.
  static constexpr int kParts = kChannels > 192 ? 2 : 1;
  static constexpr int kPartChannels = kChannels / kParts;
  using Accumulator = float[kChannels / 2];

 public:
  __device__ Adder(const LatentBatch<T>& p, Shared<T>& shared, int index)
      : p_(p), shared_(shared), first_channel_(index * kChannels) {}

  __device__ void run() {
    for (uint32_t n = 0; shared_.jobs.await_rows(n) > 0; ++n) {
      await_scored(tile_);  // the queries
      shared_.pipeline.release(tile_++);
      Accumulator accumulator = {};
#pragma unroll 1
      for (int left = uniform(shared_.jobs[n].steps); left > 0; --left) add_step(accumulator);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float2 row = shared_.max_and_sum[n % 2][own_row() + 8 * r];
        RowSums<T, kChannels / 2>{accumulator, r, first_channel_, row.x, row.y}.store(p_, shared_.jobs[n], own_row() + 8 * r);
      }
    }
  }

 private:
  __device__ void await_scored(uint32_t tile) const { shared_.scored[tile % T::kStages].await(tile / T::kStages); }

  __device__ void add_step(Accumulator& accumulator) {
    const uint32_t values_tile = tile_ + p_.has_own_values;
    await_scored(values_tile);
    const float* rescales = shared_.rescales[tile_ % T::kStages] + own_row();
    const float rescale[2] = {rescales[0], rescales[8]};
    if (__any_sync(kAllLanes, rescale[0] != 1 || rescale[1] != 1)) {
#pragma unroll
      for (int j = 0; j < kChannels / 2; ++j) accumulator[j] *= rescale[j / 2 % 2];
    }
    const uint64_t weights = shared_[tile_].descriptor() + T::Tile::column_offset(T::kValueSize);
    const uint64_t values = shared_[values_tile].descriptor() + first_channel_ / 64 * T::Tile::column_offset(64);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < T::kKeys; key += 16) {
#pragma unroll
      for (int channel = 0; channel < kChannels; channel += kPartChannels) {
        auto& part = *reinterpret_cast<float (*)[kPartChannels / 2]>(accumulator + channel / 2);
        const uint64_t own_values = values + T::Tile::row_offset(key) + T::Tile::column_offset(channel);
        wgmma_ss<typename T::Operand, kNMajor>(part, weights + key / 8, own_values, true);
      }
    }
    wgmma_commit();
    wgmma_wait<0>(accumulator);
    if (p_.has_own_values) shared_.pipeline.release(tile_++);
    shared_.pipeline.release(tile_++);
  }

  const LatentBatch<T>& p_;
  Shared<T>& shared_;
  const int first_channel_;
  uint32_t tile_ = 0;  // through all of the block's jobs
};

}  // namespace opreg::latent
