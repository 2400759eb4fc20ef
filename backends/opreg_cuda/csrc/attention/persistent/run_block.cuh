// A persistent block that attends to the runs of a plan for shared prefixes. It stands in for `Block`.
#pragma once

#include "attention/persistent/block.cuh"
#include "attention/prefix/jobs.cuh"

namespace opreg::persistent {

template <class T>
class RunBlock {
 public:
  __device__ RunBlock(const Batch<T>& p, JobQueue<T>& jobs, PlannedBatch&, BatchSummary<T>&) : p_(p), jobs_(jobs) {}

  __device__ bool begin() const { return prefix::has_runs(p_); }

  template <class Load>
  __device__ void produce(Load load) const {
    shrink_registers<T::kProducerRegisters>();
    const int warp = uniform(threadIdx.x / 32);
    if (warp == 0) return schedule();
    await_inputs();
    load(warp - 1);
  }

  // The consumers have time for this while the first keys are on their way.
  __device__ void summarise() const {
    prefix::check_plan(p_, uniform(threadIdx.x / 32) - T::kProducerWarps, T::kWarps - T::kProducerWarps);
  }

 private:
  __device__ void schedule() const {
    prefix::Jobs<T> shares(p_);
    for (uint32_t n = 0;; ++n) {
      prefix::Share share;
      if (!shares.next(share)) return jobs_.publish(n, {});
      if (T::kHasTokenMasks) await_inputs();
      const JobMask<T> mask = share.mask(p_);
      jobs_.publish(n, {share.job, mask, steps_of<T>(mask.keys)});
      p_.prefetch_queries(share.job);
      if (n > 0) jobs_.await_nearly_loaded(n - 1);
    }
  }

  const Batch<T>& p_;
  JobQueue<T>& jobs_;
};

template <class T>
using BlockOf = std::conditional_t<T::kAttendsToRuns, RunBlock<T>, Block<T>>;

}  // namespace opreg::persistent
