// A block's shared memory.
#pragma once

#include "arch/pipeline.cuh"
#include "attention/hopper/traits.cuh"
#include "attention/persistent/epilogue.cuh"
#include "attention/persistent/run_block.cuh"

namespace opreg::hopper {

// Rows of float8 or of codes, as they arrive.
template <class T, bool kNarrow = T::kNarrow>
struct Staging {};

template <class T>
struct Staging<T, true> {
  static constexpr int kPieces = std::max(T::KeyCopier::kStagedVectors, T::ValueCopier::kStagedVectors);
  uint4 units[(T::kProducerWarps - 1) * T::kStagedUnits][kPieces];
};

template <class T>
struct Shared {
  typename T::QueryTile queries[kConsumers];
  union {
    BatchSummary<T> summary;  // before the first job
    typename T::KeyTile keys[T::kStages];
  };
  typename T::ValueTile values[T::kStages];
  Staging<T> staging;
  Pipeline<T::kStages> key_pipeline;
  Pipeline<T::kStages> value_pipeline;
  JobQueue<T> jobs;
  PlannedBatch planned;

  // By one thread.
  __device__ void init(int loader_arrivals) {
    key_pipeline.init(loader_arrivals, kConsumerWarps);
    value_pipeline.init(loader_arrivals, kConsumerWarps);
    jobs.init();
    fence_async_proxy();
  }
};

}  // namespace opreg::hopper
