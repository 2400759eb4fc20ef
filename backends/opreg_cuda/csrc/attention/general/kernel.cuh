// Attention for any batch on any supported GPU, with mma.sync. A block does one job: its warps each own a quarter of
// the rows, and all of them load the keys. A warp without rows only loads, so a decode costs what its bytes cost.
#pragma once

#include "arch/launch.cuh"
#include "attention/general/finisher.cuh"
#include "attention/general/planner.cuh"
#include "attention/general/warp_rows.cuh"
#include "attention/prefix/jobs.cuh"
#include "attention/prefix/planner.cuh"

namespace opreg::general {

// By the whole block. Returns whether this thread has found a block of a run missing.
template <class T>
__device__ bool attend_to_keys(const Plan<T>& p, const Job& job, const JobMask<T>& mask, WarpRows<T>& rows) {
  Loader<T> loader(p, job, mask, dynamic_shared<Shared<T>>().tiles);
  const bool has_rows = uniform(rows.first_row() < job.rows);
  for (int first_key = mask.keys.first; first_key <= mask.keys.last; first_key += T::kKeys) {
    const auto* keys = loader.template next<false>();
    typename WarpRows<T>::Scores scores;
    if (has_rows) rows.score(keys, mask, first_key, scores);
    const auto* values = loader.template next<true>();
    if (has_rows) rows.accumulate(scores, values);
  }
  cp_async_wait<0>();  // for the queries of a job without keys
  return loader.lacks_a_block();
}

template <class T>
__global__ void __launch_bounds__(kThreads, T::kBlocksPerSm) attend(const __grid_constant__ Plan<T> p) {
  admit_next_kernel();
  await_inputs();
  if (blockIdx.x >= p.totals->jobs) return;
  const Job job = p.find_job(blockIdx.x);
  WarpRows<T> rows(p, job, dynamic_shared<Shared<T>>().queries);
  attend_to_keys(p, job, JobMask<T>(p, job, job.split, job.split + 1, job.splits), rows);
  if (!uniform(rows.first_row() < job.rows)) return;
  if (job.splits == 1) return rows.store_result();
  if (threadIdx.x == 0) p.partials[job.partial_of(job.split)].job = job;
  rows.store_partial(false);
}

// For shared prefixes, each block stays, and takes its interval's jobs in turn.
template <class T>
__global__ void __launch_bounds__(kThreads, T::kBlocksPerSm) attend_to_runs(const __grid_constant__ Plan<T> p) {
  admit_next_kernel();
  if (!prefix::has_runs(p)) return;
  prefix::check_plan(p, threadIdx.x / 32, kWarps);
  prefix::Jobs<T> shares(p);
  for (prefix::Share share; shares.next(share);) {
    WarpRows<T> rows(p, share.job, dynamic_shared<Shared<T>>().queries);
    const bool lacks_a_block = attend_to_keys(p, share.job, share.mask(p), rows);
    rows.store_partial(!__syncthreads_and(!lacks_a_block));
  }
}

template <class T>
void launch(const Arguments& arguments) {
  Device device(arguments.query);
  const Plan<T> p(arguments, device.count_sms());
  if (p.is_empty()) return;
  if constexpr (T::kAttendsToRuns) {
    prefix::plan_if_asked<T>(device, arguments, p, p.slots);
    device.launch<attend_to_runs<T>, sizeof(Shared<T>)>(p.slots, kThreads, p);
  } else {
    constexpr size_t kScratchBytes = sizeof(typename SplitCombiner<T>::Scratch);
    device.launch<plan<T>>(1, kPlannerThreads, p);
    device.launch<attend<T>, sizeof(Shared<T>)>(p.most_jobs(), kThreads, p);
    device.launch<finish<T>, kScratchBytes>(std::max(p.capacity, 1), kCombiningThreads, p);
  }
}

}  // namespace opreg::general
