// The ring in shared memory through which a block's scheduler hands jobs to its other warps.
#pragma once

#include "arch/sm90.cuh"
#include "attention/job_mask.cuh"

namespace opreg::persistent {

// A job without rows ends the block's work.
template <class T>
struct QueuedJob : Job {
  JobMask<T> mask;
  int steps;  // at least one, so that the rows are always finished

  __device__ int first_key(int step) const { return mask.keys.first + step * T::kKeys; }
};

// The scheduler is one of the loaders, which are only a few steps ahead of the consumers. So a ring of T::kQueuedJobs
// never overwrites a job that is in use.
template <class T>
struct JobQueue {
  QueuedJob<T> ring[T::kQueuedJobs];
  Mbarrier published[T::kQueuedJobs];

  __device__ void init() {
    for (Mbarrier& barrier : published) barrier.init(1);
  }

  __device__ const QueuedJob<T>& operator[](uint32_t n) const { return ring[n % T::kQueuedJobs]; }

  __device__ int await_rows(uint32_t n) {
    published[n % T::kQueuedJobs].await(n / T::kQueuedJobs);
    return uniform((*this)[n].rows);
  }

  // By a whole warp.
  __device__ void publish(uint32_t n, const QueuedJob<T>& job) {
    if (threadIdx.x % 32 != 0) return;
    ring[n % T::kQueuedJobs] = job;
    published[n % T::kQueuedJobs].arrive();
  }
};

}  // namespace opreg::persistent
