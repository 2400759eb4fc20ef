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
    KeyLookup<T> keys(p_, job, FrontCopier<Stored>::own_row());
    widen();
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
    widen();
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  using Stored = typename T::Stored;
  template <class Element>
  using FrontCopier = typename T::template Copier<Element, kFrontChannels>;
  template <class Element>
  using BackCopier = typename T::template Copier<Element, T::kBackChannels>;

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
    const int row = FrontCopier<typename T::Element>::own_row();
    copy(row < job.rows ? p_.row_of(p_.query, job, row) : nullptr, T::kHeadSize);
  }

  // Which channels of the back a row of `size` has.
  __device__ static auto is_in_back(int size) {
    return [=](int channel) { return channel < T::kWeightsAt || channel < size - kFrontChannels; };
  }

  template <class Element>
  __device__ static const Element* back_of(const Element* row) {
    return row ? row + kFrontChannels : nullptr;
  }

  template <class Element>
  __device__ void copy(const Element* row, int size) {
    shared_.back_pipeline.await_empty(tile_);
    BackCopier<Element>::copy(back_of(row), is_in_back(size), shared_.back(tile_));
    shared_.back_pipeline.full[tile_ % T::kStages].arrive_after_copies();
    shared_.front_pipeline.await_empty(tile_);
    FrontCopier<Element>::copy(row, [](int) { return true; }, shared_.front(tile_));
    shared_.front_pipeline.full[tile_++ % kFrontStages].arrive_after_copies();
  }

  __device__ void request(const Stored* row, int size) {
    if constexpr (T::kQuantised) {
      widen();
      BackCopier<Stored>::stage(back_of(row), is_in_back(size), shared_.staging.back);
      FrontCopier<Stored>::stage(row, [](int) { return true; }, shared_.staging.front);
      cp_async_commit();
      has_staged_ = true;
    } else {
      copy(row, size);
    }
  }

  // Empties the staging area.
  __device__ void widen() {
    if constexpr (T::kQuantised) {
      if (!has_staged_) return;
      has_staged_ = false;
      cp_async_wait<0>();
      shared_.front_pipeline.await_empty(tile_);
      FrontCopier<Stored>::widen(shared_.staging.front, shared_.front(tile_));
      shared_.back_pipeline.await_empty(tile_);
      BackCopier<Stored>::widen(shared_.staging.back, shared_.back(tile_));
      fence_async_proxy();
      shared_.back_pipeline.full[tile_ % T::kStages].arrive();
      shared_.front_pipeline.full[tile_++ % kFrontStages].arrive();
    }
  }

  const LatentBatch<T>& p_;
  Shared<T>& shared_;
  uint32_t tile_ = 0;  // the next to enter the ring, through all of the block's jobs
  bool has_staged_ = false;
};

}  // namespace opreg::latent
