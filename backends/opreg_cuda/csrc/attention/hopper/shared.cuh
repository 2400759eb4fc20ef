// A block's shared memory: its tiles, and the queue through which its scheduler hands out jobs.
#pragma once

#include "arch/pipeline.cuh"
#include "attention/hopper/plan.cuh"
#include "attention/hopper/traits.cuh"
#include "attention/job_mask.cuh"

namespace opreg::hopper {

// A job without rows ends the block's work.
template <class T>
struct QueuedJob : Job {
  JobMask<T> mask;
  int steps;  // at least one, so that the rows are always finished
};

// The loader that schedules is only a few steps ahead of the consumers, so no job is overwritten while in use.
template <class T>
struct JobQueue {
  static constexpr int kRing = 16;
  static_assert(T::kStages + T::kStagedSteps + 4 < kRing);
  QueuedJob<T> ring[kRing];
  Mbarrier published[kRing];

  __device__ const QueuedJob<T>& operator[](uint32_t n) const { return ring[n % kRing]; }

  __device__ int await_rows(uint32_t n) {
    published[n % kRing].await(n / kRing);
    return uniform((*this)[n].rows);
  }

  // By a whole warp.
  __device__ void publish(uint32_t n, const QueuedJob<T>& job) {
    if (threadIdx.x % 32 != 0) return;
    ring[n % kRing] = job;
    published[n % kRing].arrive();
  }
};

// The keys, or the values, on their way from the loader to the consumers.
template <class T, class Tile>
struct Tiles {
  Tile stages[T::kStages];

  __device__ Tile& operator[](uint32_t step) { return stages[step % T::kStages]; }
};

// float8 tiles as they arrive. Each thread of the producer has 16-byte pieces of its own.
template <class T, class Tile>
using StagedTiles = uint4[T::kStagedSteps][Tile::kPanels * T::kKeys * 4 / kWarpgroupThreads][kWarpgroupThreads];

template <class T, bool kQuantised = T::kQuantised>
struct Staging {};

template <class T>
struct Staging<T, true> {
  StagedTiles<T, typename T::KeyTile> keys;
  StagedTiles<T, typename T::ValueTile> values;
};

template <class T>
struct Shared {
  typename T::QueryTile queries[kConsumers];
  Tiles<T, typename T::KeyTile> keys;
  Tiles<T, typename T::ValueTile> values;
  Staging<T> staging;
  Pipeline<T::kStages> key_pipeline;
  Pipeline<T::kStages> value_pipeline;
  JobQueue<T> jobs;
  Survey surveys[kWarps];

  // By one thread. `__syncthreads` must follow.
  __device__ void init(int loader_arrivals) {
    key_pipeline.init(loader_arrivals, kConsumerWarps);
    value_pipeline.init(loader_arrivals, kConsumerWarps);
    for (Mbarrier& barrier : jobs.published) barrier.init(1);
    fence_async_proxy();
  }
};

}  // namespace opreg::hopper
