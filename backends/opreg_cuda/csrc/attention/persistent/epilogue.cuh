// The end of a block: each block that computed a split of a tile combines a share of that tile.
//
// For that it waits for the tile's other splits, which is safe only once every block has started. Beside another
// kernel, some may be unable to start until others end. So a block that has waited a while, and finds that not all have
// started, leaves its shares to the block that starts last.
#pragma once

#include "attention/combine_splits.cuh"
#include "attention/persistent/plan.cuh"
#include "attention/persistent/queue.cuh"

namespace opreg::persistent {

template <class T>
class Epilogue {
 public:
  using Combiner = SplitCombiner<T>;

  __device__ Epilogue(const Batch<T>& p, JobQueue<T>& jobs, int thread) : p_(p), jobs_(jobs), thread_(thread) {}

  // By kCombiningThreads threads, among them all that stored partial results, once they are done with all jobs.
  // `scratch` is shared memory for the combiner.
  __device__ void run(void* scratch) const {
    if (T::kAttendsToRuns) return;
    jobs_.is_settled.await(0);
    const int count = jobs_.split_count;
    const int others = jobs_.combines_for_others ? p_.capacity : 0;
    if (count + others == 0) return;
    agree(true);
    if (others) __threadfence();
    if (thread_ % 32 == 0 && thread_ / 32 < count) {
      Job& job = jobs_.split_jobs[thread_ / 32];
      add_release(&p_.counters->splits_done[job.last_partial], 1);
      if (!await_splits(job, true)) job.rows = 0;
    }
    agree(true);
    const int paired = count & ~1;  // of these jobs, each crew has its own
#pragma unroll 1
    for (int i = 0; i < count + others; i += i < paired ? 2 : 1) {
      const bool is_own = i < count;
      if (!is_own && agree(!(load_acquire(&p_.counters->splits_done[i - count]) & kIsLeft))) continue;
      const Job& job =
          is_own ? jobs_.split_jobs[i < paired ? i + thread_ / kCrewThreads : i] : p_.partials[i - count].job;
      if (!is_own) agree(thread_ > 0 || await_splits(job, false));
      Combiner(p_, job, thread_, i >= paired).run(*static_cast<typename Combiner::Scratch*>(scratch));
    }
  }

 private:
  static constexpr int kPatience = 128;  // looks, of about half a microsecond each
  static constexpr int kIsLeft = 1 << 30;
  static constexpr int kBarrier = 15;  // a named one
  static_assert(JobQueue<T>::kMostSplitJobs <= kCombiningThreads / 32);

  __device__ static bool agree(bool vote) { return barrier_all<kCombiningThreads>(kBarrier, vote); }

  // By one thread. Returns false if it has left the job's share to another block.
  __device__ bool await_splits(const Job& job, bool may_leave) const {
    const int* done = &p_.counters->splits_done[job.last_partial];
    for (int looks = 1; (load_acquire(done) & ~kIsLeft) < job.splits; ++looks) {
      if (may_leave && looks == kPatience && leave(job)) return false;
      __nanosleep(100);
    }
    return true;
  }

  // The last block to start may also see a share that is not left after all. Both then write the same results.
  __device__ bool leave(const Job& job) const {
    Counters& counters = *p_.counters;
    if (load_acquire(&counters.started) % Counters::kOneLeft == gridDim.x) return false;
    const int own = job.partial_of(job.split);
    p_.partials[own].job = job;
    add_release(&counters.splits_done[own], kIsLeft);
    __threadfence();
    return atomicAdd(&counters.started, Counters::kOneLeft) % Counters::kOneLeft != gridDim.x;
  }

  const Batch<T>& p_;
  JobQueue<T>& jobs_;
  const int thread_;
};

}  // namespace opreg::persistent
