// The barriers of a ring of buffers between a producer and its consumers.
#pragma once

#include "arch/sm90.cuh"

namespace opreg {

// Steps count on without end; step i uses buffer i % kStages.
template <int kStages>
struct Pipeline {
  Mbarrier full[kStages];
  Mbarrier empty[kStages];

  __device__ void init(int producer_arrivals, int consumer_warps) {
    for (int stage = 0; stage < kStages; ++stage) {
      full[stage].init(producer_arrivals);
      empty[stage].init(consumer_warps);
    }
  }
  __device__ void await_empty(uint32_t step) { empty[step % kStages].await(step / kStages - 1); }
  __device__ void await_full(uint32_t step) { full[step % kStages].await(step / kStages); }
  __device__ bool is_full(uint32_t step) { return full[step % kStages].has_completed(step / kStages); }

  // Each consumer warp calls this once it has read the buffer.
  __device__ void release(uint32_t step) {
    if (threadIdx.x % 32 == 0) empty[step % kStages].arrive();
  }

  // The same, where `init` counted each thread. That orders the threads' own reads, and not only their wgmmas'.
  __device__ void release_all(uint32_t step) { empty[step % kStages].arrive(); }
};

}  // namespace opreg
