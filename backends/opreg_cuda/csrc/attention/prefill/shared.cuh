// The shared memory of a block that prefills.
#pragma once

#include "attention/prefill/scheduler.cuh"

namespace opreg::prefill {

// Overlay and Extra belong to the enclosing kernel. It may use Overlay while neither consumer has a job.
template <class T, class Overlay, class Extra>
struct Shared {
  union {
    QueryTile<T> queries[kConsumers];
    Overlay overlay;
  };
  KeyTile<T> keys[kStages<T>];
  ValueTile<T> values[kStages<T>];
  Pipeline<kStages<T>> key_pipeline;
  Pipeline<kStages<T>> value_pipeline;
  JobQueue jobs;
  Extra extra;

  // By one thread. `await_copies_and_fence` and `__syncthreads` must follow.
  __device__ void init() {
    key_pipeline.init(kConsumerWarps);
    value_pipeline.init(kConsumerWarps);
    jobs.init();
  }
};

}  // namespace opreg::prefill
