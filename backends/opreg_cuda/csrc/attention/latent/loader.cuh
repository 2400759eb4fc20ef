// Fills the ring with each job's queries and keys. A tile is so large that few can be on their way, so the next is
// prefetched into L2 meanwhile.
#pragma once

#include "attention/latent/shared.cuh"

namespace opreg::latent {

template <class T>
class Loader {
 public:
  static constexpr int kWarps = 4;

  __device__ Loader(const LatentBatch<T>& p, Shared<T>& shared) : p_(p), shared_(shared) {}

  __device__ void load(const QueuedJob<T>& job) {
    KeyLookup<T> keys(p_, job, KeyCopier::own_row());
    widen_all();
    load_queries(job);
#pragma unroll 1
    for (int left = uniform(job.steps); left > 0; --left) {
      const KeyPlace place = keys.next(p_, job);
      const Stored* row = place.in(p_.key, job);
      if (TUNE_PREFETCH && row) prefetch_to_l2(row);
#pragma unroll 1
      for (int is_value = 0; is_value <= p_.has_own_values; ++is_value) {
        request(row, is_value ? T::kValueSize : T::kHeadSize);
        row = place.in(p_.value, job);
      }
    }
  }

  __device__ void finish() {
    widen_all();
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  using Stored = typename T::Stored;
  using KeyCopier = typename T::KeyCopier;

  // Two lanes have each row.
  __device__ static void prefetch_to_l2(const Stored* row) {
    constexpr int kLine = 128 / sizeof(Stored);
    const int first = threadIdx.x % 32 / 16 * kLine;
#pragma unroll
    for (int channel = 0; channel < T::kHeadSize; channel += 2 * kLine) {
      if (channel + kLine < T::kHeadSize || first == 0) prefetch(row + first + channel);
    }
  }

  __device__ void load_queries(const Job& job) {
    using Copier = TileCopier<typename T::Element, T::kRows, T::kChannels>;
    const auto* row = Copier::own_row() < job.rows ? p_.row_of(p_.query, job, Copier::own_row()) : nullptr;
    copy<Copier>(row, T::kHeadSize);
  }

  __device__ void request(const Stored* row, int size) {
    if constexpr (T::kQuantised) {
      if (staged_ == T::kStagedSteps) widen<T::kStagedSteps - 1>();
      KeyCopier::stage(row, channels_below(size), shared_.staging.tiles[(tile_ + staged_++) % T::kStagedSteps]);
      cp_async_commit();
    } else {
      copy<KeyCopier>(row, size);
    }
  }

  __device__ static auto channels_below(int size) {
    return [=](int channel) { return channel < T::kValueSize || channel < size; };
  }

  template <class Copier, class Element>
  __device__ void copy(const Element* row, int size) {
    shared_.pipeline.await_empty(tile_);
    Copier::copy(row, channels_below(size), shared_[tile_]);
    shared_.pipeline.full[tile_++ % T::kStages].arrive_after_copies();
  }

  // The oldest staged tile, after which at least kLater were requested.
  template <int kLater>
  __device__ void widen() {
    cp_async_wait<kLater>();
    shared_.pipeline.await_empty(tile_);
    KeyCopier::widen(shared_.staging.tiles[tile_ % T::kStagedSteps], shared_[tile_]);
    if (TUNE_FENCE) fence_async_proxy();
    shared_.pipeline.full[tile_++ % T::kStages].arrive();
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
  uint32_t tile_ = 0;  // the next to enter the ring, through all of the block's jobs
  int staged_ = 0;
};

}  // namespace opreg::latent
