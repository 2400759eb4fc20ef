// The ring in shared memory through which a block's scheduler hands jobs to its other warps.
#pragma once

#include "arch/sm90.cuh"
#include "attention/job_mask.cuh"

namespace opreg::persistent {

// A job without rows ends the block's work.
template <class T>
struct QueuedJob : Job {
  JobMask<T> mask;
  int steps;

  __device__ int first_key(int step) const { return mask.keys.first + step * T::kKeys; }

  // Counted from key 0. Only strips need it.
  __device__ unsigned first_step() const { return T::kStripSteps ? uniform(mask.keys.first) / T::kKeys : 0; }

  // By a loader before it delivers the job's last step, or by the scheduler before it publishes the next job.
  __device__ void report_missing_block() { sequence.is_invalid = true; }
};

// The scheduler is at most two jobs ahead of the loaders, and they are a few steps ahead of the consumers. So a ring
// of T::kQueuedJobs never overwrites a job that is in use.
template <class T>
struct JobQueue {
  static constexpr int kMostSplitJobs = 6;  // of a block
  static constexpr int kStepsOfNotice = 3;

  QueuedJob<T> ring[T::kQueuedJobs];
  Mbarrier is_planned;  // for a guess, and then in earnest
  Mbarrier published[T::kQueuedJobs];
  Mbarrier nearly_loaded[2];  // of even and odd jobs

  // For the end, once `is_settled` has completed.
  Mbarrier is_settled;
  Job split_jobs[kMostSplitJobs];
  int split_count;
  bool combines_for_others;

  __device__ void init() {
    for (Mbarrier& barrier : published) barrier.init(32);
    for (Mbarrier& barrier : nearly_loaded) barrier.init(1);
    is_planned.init(32);
    is_settled.init(1);
  }

  __device__ QueuedJob<T>& operator[](uint32_t n) { return ring[n % T::kQueuedJobs]; }

  // By a whole warp.
  __device__ bool is_published(uint32_t n) {
    return __any_sync(kAllLanes, published[n % T::kQueuedJobs].has_completed(n / T::kQueuedJobs));
  }

  __device__ int await_rows(uint32_t n) {
    published[n % T::kQueuedJobs].await(n / T::kQueuedJobs);
    return uniform((*this)[n].rows);
  }

  // By a whole warp.
  __device__ void publish(uint32_t n, const QueuedJob<T>& job) {
    if (threadIdx.x % 32 == 0) (*this)[n] = job;
    __syncwarp();
    published[n % T::kQueuedJobs].arrive();
  }

  // The same, where lane i has word i of the job. That takes no registers, of which the producer has few.
  __device__ void publish_words(uint32_t n, uint32_t own) {
    if (threadIdx.x % 32 < sizeof(QueuedJob<T>) / 4) reinterpret_cast<uint32_t*>(&(*this)[n])[threadIdx.x % 32] = own;
    __syncwarp();
    published[n % T::kQueuedJobs].arrive();
  }

  // As the loaders turn to each step of job `n`. For each, `speaks` must be true in one thread.
  __device__ void note_progress(uint32_t n, int step, int steps, bool speaks) {
    nearly_loaded[n % 2].arrive_if(speaks && step == max(steps - kStepsOfNotice, 0));
  }

  __device__ void await_nearly_loaded(uint32_t n) { nearly_loaded[n % 2].await(n / 2); }
};

}  // namespace opreg::persistent
