// A block's shared memory.
#pragma once

#include "arch/pipeline.cuh"
#include "attention/hopper/traits.cuh"

namespace opreg::hopper {

// float8 tiles as they arrive.
template <class T, bool kQuantised = T::kQuantised>
struct Staging {};

template <class T>
struct Staging<T, true> {
  typename T::KeyCopier::Staged keys[T::kStagedSteps];
  typename T::ValueCopier::Staged values[T::kStagedSteps];
};

template <class T>
struct Shared {
  typename T::QueryTile queries[kConsumers];
  typename T::KeyTile keys[T::kStages];
  typename T::ValueTile values[T::kStages];
  Staging<T> staging;
  Pipeline<T::kStages> key_pipeline;
  Pipeline<T::kStages> value_pipeline;
  JobQueue<T> jobs;
  Survey surveys[T::kWarps];

  // By one thread.
  __device__ void init(int loader_arrivals) {
    key_pipeline.init(loader_arrivals, kConsumerWarps);
    value_pipeline.init(loader_arrivals, kConsumerWarps);
    jobs.init();
    fence_async_proxy();
  }
};

}  // namespace opreg::hopper
