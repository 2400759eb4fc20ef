// Keys and values reach shared memory through cp.async. Each key's address is looked up by itself, so a block may have
// any size, and a key that no row sees is not read. float8 is widened T::kStagedSteps after it was requested.
#pragma once

#include "attention/hopper/shared.cuh"

namespace opreg::hopper {

template <class T>
class CopyLoader {
 public:
  static constexpr int kWarps = 4;
  static constexpr int kArrivals = T::kQuantised ? kWarps : 32 * kWarps;

  struct Maps {
    explicit Maps(const Params<T>&) {}
    __device__ void prefetch() const {}
  };

  __device__ CopyLoader(const Batch<T>& p, const Maps&, Shared<T>& shared) : p_(p), shared_(shared) {}

  __device__ void load(const QueuedJob<T>& job) {
    KeyLookup<T> keys(p_, job, KeyCopier::own_row());
#pragma unroll 1
    for (int left = uniform(job.steps); left > 0; --left, ++step_) {
      const KeyPlace place = keys.next(p_, job);
      const auto is_key = [](int channel) { return T::kHeadSize == T::kKeyChannels || channel < T::kHeadSize; };
      const auto is_value = [](int) { return true; };
      const auto* key = place.in(p_.key, job);
      if constexpr (T::kQuantised) {
        widen_keys();
        KeyCopier::stage(key, is_key, shared_.staging.keys[step_ % T::kStagedSteps]);
        cp_async_commit();
        widen_values();
        ValueCopier::stage(place.in(p_.value, job), is_value, shared_.staging.values[step_ % T::kStagedSteps]);
        cp_async_commit();
      } else {
        shared_.key_pipeline.await_empty(step_);
        KeyCopier::copy(key, is_key, shared_.keys[step_ % T::kStages]);
        shared_.key_pipeline.full[step_ % T::kStages].arrive_after_copies();
        shared_.value_pipeline.await_empty(step_);
        ValueCopier::copy(place.in(p_.value, job), is_value, shared_.values[step_ % T::kStages]);
        shared_.value_pipeline.full[step_ % T::kStages].arrive_after_copies();
      }
    }
  }

  __device__ void finish() {
    if constexpr (T::kQuantised) {
#pragma unroll 1
      for (int i = 0; i < T::kStagedSteps; ++i, ++step_) {
        widen_keys();
        cp_async_commit();
        widen_values();
        cp_async_commit();
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  using KeyCopier = typename T::KeyCopier;
  using ValueCopier = typename T::ValueCopier;

  __device__ void widen_keys() { widen<KeyCopier>(shared_.staging.keys, shared_.key_pipeline, shared_.keys); }
  __device__ void widen_values() { widen<ValueCopier>(shared_.staging.values, shared_.value_pipeline, shared_.values); }

  // Empties the present step's place in the staging area.
  template <class Copier, class Tile>
  __device__ void widen(const typename Copier::Staged* staged, Pipeline<T::kStages>& pipeline, Tile* tiles) {
    if (step_ < T::kStagedSteps) return;
    const uint32_t step = step_ - T::kStagedSteps;
    cp_async_wait<2 * T::kStagedSteps - 1>();
    pipeline.await_empty(step);
    Copier::widen(staged[step % T::kStagedSteps], tiles[step % T::kStages]);
    if (TUNE_FENCE) fence_async_proxy();
    __syncwarp();
    if (threadIdx.x % 32 == 0) pipeline.full[step % T::kStages].arrive();
  }

  const Batch<T>& p_;
  Shared<T>& shared_;
  uint32_t step_ = 0;  // the next to request, through all of the block's jobs
};

}  // namespace opreg::hopper
