// Fills the tiles with each job's queries and keys. A loader warp has some channels of every tile, a Slice: the front,
// or a part of the back. With cp.async, it copies half of a tile's rows at a time.
#pragma once

#include "attention/latent/shared.cuh"
#include "attention/persistent/key_lookup.cuh"
#include "attention/persistent/tma_tiles.cuh"

namespace opreg::latent {

template <class T, class Slice, class Tile, int kStages>
class Loader {
 public:
  __device__ Loader(const LatentBatch<T>& p, Shared<T>& shared, Pipeline<kStages>& pipeline, Tile* tiles)
      : p_(p), shared_(shared), pipeline_(pipeline), tiles_(tiles) {}

  __device__ void run(const TensorMaps<T>& maps) {
    for (uint32_t n = 0; shared_.jobs.await_rows(n) > 0; ++n) {
      if constexpr (T::kUsesTma) {
        load_with_tma(n, maps);
      } else {
        load_with_copies(n);
      }
    }
    widen_all();
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  using Stored = typename T::Stored;
  template <class Element>
  using Copier = RowCopier<Coding<Element>, T::kKeys, Slice::kChannels, T::kReadsOnce, 1>;

  __device__ void note_progress(uint32_t n, int step, int steps) const {
    if (Slice::kFirstChannel == kFrontChannels) shared_.jobs.note_progress(n, step, steps, threadIdx.x % 32 == 0);
  }

  __device__ void load_with_tma(uint32_t n, const TensorMaps<T>& maps) {
    TmaTiles<T> tiles(p_, shared_.jobs[n]);
    load_queries(shared_.jobs[n]);
#pragma unroll 1
    for (int i = 0, steps = uniform(shared_.jobs[n].steps); i < steps; ++i) {
      note_progress(n, i, steps);
      tiles.advance();
#pragma unroll 1
      for (int is_value = 0; is_value <= p_.has_own_values; ++is_value, half_ += 2) {
        const Boxes<T>& boxes = is_value ? maps.values : maps.keys;
        tiles.template request<true, ceil_div(Slice::kChannels, 64)>(boxes, Slice::kFirstChannel, place(), pipeline_,
                                                                     half_ / 2);
      }
    }
  }

  __device__ void load_with_copies(uint32_t n) {
    QueuedJob<T>& job = shared_.jobs[n];
    KeyLookup<T> keys;
    keys.look_ahead(p_, job, job.first_key(0) + threadIdx.x % 32);
    widen_all();
    load_queries(job);
    const int steps = uniform(job.steps);
    const int shift = 1 + p_.has_own_values;  // a step has 2^shift halves
    const auto key_of = [&](int i) { return job.first_key(i >> shift) + (i & 1) * kGatheredRows + threadIdx.x % 32; };
#pragma unroll 1
    for (int i = 0; i < steps << shift; ++i) {
      if (i >> shift << shift == i) note_progress(n, i >> shift, steps);
      const bool is_value = p_.has_own_values && i & 2;
      const Stored* row = keys.find(p_, is_value ? p_.value : p_.key, job, key_of(i));
      keys.look_ahead(p_, job, key_of(i + 1));
      request(row, is_value ? T::kValueSize : T::kHeadSize);
    }
  }

  __device__ void load_queries(const Job& job) {
#pragma unroll 1
    for (int first = 0; first < T::kRows; first += kGatheredRows) {
      const int row = first + threadIdx.x % 32;
      const auto* query = row < job.rows ? p_.row_of(p_.query, job, row) : nullptr;
      if constexpr (sizeof(*query) == 1) {
        request(query, T::kHeadSize);
      } else {
        copy(query, T::kHeadSize);
      }
    }
  }

  template <class Element>
  __device__ static const Element* slice_of(const Element* row) {
    return row ? row + Slice::kFirstChannel : nullptr;
  }

  __device__ uint4* place() const {
    return tiles_[half_ / 2 % kStages].vectors[Slice::kFirstPanel][half_ % 2 * kGatheredRows];
  }

  __device__ uint4* await_place() const {
    pipeline_.await_empty(half_ / 2);
    return place();
  }

  __device__ Mbarrier& pass_half() { return pipeline_.full[half_++ / 2 % kStages]; }

  template <class Element>
  __device__ void copy(const Element* row, int size) {
    Copier<Element>::copy(slice_of(row), size - Slice::kFirstChannel, await_place());
    Mbarrier& full = pass_half();
    if (!T::kUsesTma) return full.arrive_after_copies();
    if (half_ % 2) return;
    full.expect_copies();
    __syncwarp();
    full.arrive_if(threadIdx.x % 32 == 0);
  }

  __device__ void request(const Stored* row, int size) {
    if constexpr (T::kFloat8) {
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
    if constexpr (T::kFloat8) {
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
__device__ void load(const LatentBatch<T>& p, const TensorMaps<T>& maps, Shared<T>& shared, int warp) {
  constexpr int kMiddle = T::Back::kPanels / 2 * 64;
  using Back = typename T::Back;
  using Lower = Slice<kFrontChannels, kMiddle>;
  using Upper = Slice<kFrontChannels + kMiddle, T::kBackChannels - kMiddle>;
  if (warp == 0) Loader<T, Upper, Back, T::kStages>(p, shared, shared.back_pipeline, shared.backs).run(maps);
  if (warp == 1) Loader<T, Lower, Back, T::kStages>(p, shared, shared.back_pipeline, shared.backs).run(maps);
  if (warp == 2) {
    Loader<T, Slice<0, kFrontChannels>, typename T::Front, kFrontStages>(p, shared, shared.front_pipeline,
                                                                         shared.fronts)
        .run(maps);
  }
}

}  // namespace opreg::latent
