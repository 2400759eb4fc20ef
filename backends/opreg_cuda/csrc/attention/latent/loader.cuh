// Fills the tiles with each job's queries and keys. A loader warp has some channels of every tile, a Slice: the front,
// or a part of the back. It copies half of a tile's rows at a time.
#pragma once

#include "attention/latent/shared.cuh"
#include "attention/persistent/key_lookup.cuh"

namespace opreg::latent {

template <class T, class Slice, class Tile, int kStages>
class Loader {
 public:
  __device__ Loader(const LatentBatch<T>& p, Shared<T>& shared, Pipeline<kStages>& pipeline, Tile* tiles)
      : p_(p), shared_(shared), pipeline_(pipeline), tiles_(tiles) {}

  __device__ void run() {
    for (uint32_t n = 0; shared_.jobs.await_rows(n) > 0; ++n) {
      QueuedJob<T>& job = shared_.jobs[n];
      KeyLookup<T> keys;
      keys.look_ahead(p_, job, job.first_key(0) + threadIdx.x % 32);
      widen_all();
      load_queries(job);
      const int steps = uniform(job.steps);
      const int shift = 1 + p_.has_own_values;  // a step has 2^shift halves
#pragma unroll 1
      for (int i = 0; i < steps << shift; ++i) {
        const auto key_of = [&](int i) { return job.first_key(i >> shift) + (i & 1) * kGatheredRows + fresh_thread_index() % 32; };
        if (i >> shift << shift == i) shared_.jobs.note_progress(n, i >> shift, steps);
        const bool is_value = p_.has_own_values && i & 2;
        const Stored* row = keys.find(p_, is_value ? p_.value : p_.key, job, key_of(i));
        keys.look_ahead(p_, job, key_of(i + 1));
        request(row, is_value ? T::kValueSize : T::kHeadSize);
      }
    }
    widen_all();
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  using Stored = typename T::Stored;
  template <class Element>
  using Copier = RowCopier<Element, T::kKeys, Slice::kChannels>;

  __device__ void load_queries(const Job& job) {
#pragma unroll 1
    for (int row = threadIdx.x % 32; row < T::kRows; row += kGatheredRows) {
      copy(row < job.rows ? p_.row_of(p_.query, job, row) : nullptr, T::kHeadSize);
    }
  }

  template <class Element>
  __device__ static const Element* slice_of(const Element* row) {
    return row ? row + Slice::kFirstChannel : nullptr;
  }

  // Waits until the next half's place is free.
  __device__ uint4* await_place() const {
    pipeline_.await_empty(half_ / 2);
    return tiles_[half_ / 2 % kStages].vectors[Slice::kFirstPanel][half_ % 2 * kGatheredRows];
  }

  __device__ Mbarrier& pass_half() { return pipeline_.full[half_++ / 2 % kStages]; }

  template <class Element>
  __device__ void copy(const Element* row, int size) {
    Copier<Element>::copy(slice_of(row), size - Slice::kFirstChannel, await_place());
    pass_half().arrive_after_copies();
  }

  __device__ void request(const Stored* row, int size) {
    if constexpr (T::kQuantised) {
      if (staged_ == T::kStagedHalves) widen<T::kStagedHalves - 1>();
      Copier<Stored>::stage(slice_of(row), size - Slice::kFirstChannel, staging_of(half_ + staged_++));
      cp_async_commit();
    } else {
      copy(row, size);
    }
  }

  __device__ uint4* staging_of(uint32_t half) const {
    return shared_.staging.halves[half % T::kStagedHalves][Slice::kFirstChannel / 64];
  }

  // The oldest staged half, after which at least kLater were requested.
  template <int kLater>
  __device__ void widen() {
    cp_async_wait<kLater>();
    Copier<Stored>::widen(staging_of(half_), await_place());
    fence_async_proxy();
    pass_half().arrive();
    --staged_;
  }

  __device__ void widen_all() {
    if constexpr (T::kQuantised) {
#pragma unroll 1
      while (staged_ > 0) widen<0>();
    }
  }

  const LatentBatch<T>& p_;
  Shared<T>& shared_;
  Pipeline<kStages>& pipeline_;
  Tile* tiles_;
  uint32_t half_ = 0;  // the next to enter a tile, through all of the block's jobs
  int staged_ = 0;
};

template <int kFirstChannel_, int kChannels_>
struct Slice {
  static constexpr int kFirstChannel = kFirstChannel_;
  static constexpr int kChannels = kChannels_;
  static constexpr int kFirstPanel = std::max(kFirstChannel - kFrontChannels, 0) / 64;  // in its part of the tile
};

template <class T>
__device__ void load(const LatentBatch<T>& p, Shared<T>& shared, int warp) {
  constexpr int kMiddle = T::Back::kPanels / 2 * 64;
  using Back = typename T::Back;
  using Lower = Slice<kFrontChannels, kMiddle>;
  using Upper = Slice<kFrontChannels + kMiddle, T::kBackChannels - kMiddle>;
  if (warp == 0) Loader<T, Upper, Back, T::kStages>(p, shared, shared.back_pipeline, shared.backs).run();
  if (warp == 1) Loader<T, Lower, Back, T::kStages>(p, shared, shared.back_pipeline, shared.backs).run();
  if (warp == 2) {
    Loader<T, Slice<0, kFrontChannels>, typename T::Front, kFrontStages>(p, shared, shared.front_pipeline, shared.fronts).run();
  }
}

}  // namespace opreg::latent
