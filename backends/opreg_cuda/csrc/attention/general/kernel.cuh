// Attention for any batch on any supported GPU, with mma.sync. A block does one job: its warps each own a quarter of
// the rows, and all of them load the keys. A warp without rows only loads, so a decode costs what its bytes cost.
#pragma once

#include "arch/launch.cuh"
#include "attention/general/finisher.cuh"
#include "attention/general/planner.cuh"
#include "attention/general/warp_rows.cuh"

namespace opreg::general {

template <class T>
__global__ void __launch_bounds__(kThreads, T::kBlocksPerSm) attend(const __grid_constant__ Plan<T> p) {
  Shared<T>& shared = dynamic_shared<Shared<T>>();
  admit_next_kernel();
  await_inputs();
  if (blockIdx.x >= p.totals->jobs) return;
  const Job job = p.find_job(blockIdx.x);
  WarpRows<T> rows(p, job, shared.queries);
  const JobMask<T> mask(p, job, job.split, job.split + 1, job.splits);
  Loader<T> loader(p, job, mask, shared.tiles);

  const bool has_rows = uniform(rows.first_row() < job.rows);
  for (int first_key = mask.keys.first; first_key <= mask.keys.last; first_key += T::kKeys) {
    const auto* keys = loader.template next<false>();
    typename WarpRows<T>::Scores scores;
    if (has_rows) rows.score(keys, mask, first_key, scores);
    const auto* values = loader.template next<true>();
    if (has_rows) rows.accumulate(scores, values);
  }
  cp_async_wait<0>();  // for the queries of a job without keys

  if (!has_rows) return;
  if (job.splits == 1) return rows.store_result();
  PartialResult<T>& partial = p.partials[job.partial_of(job.split)];
  if (threadIdx.x == 0) partial.job = job;
  rows.store_partial(partial.result);
}

template <class T>
void launch(const Arguments& arguments) {
  const Device device(arguments.query);
  const Plan<T> p(arguments, device.count_sms());
  if (p.is_empty()) return;
  device.launch<plan<T>>(1, kPlannerThreads, p);
  device.launch<attend<T>, sizeof(Shared<T>)>(p.most_jobs(), kThreads, p);
  device.launch<finish<T>, sizeof(typename SplitCombiner<T>::Scratch)>(std::max(p.capacity, 1), kCombiningThreads, p);
}

}  // namespace opreg::general
