// The last kernel. It combines the results of shared runs and of split keys, and invalidates the sequences that named a
// missing block. There is a block for each partial result.
#pragma once

#include "arch/pdl.cuh"
#include "attention/combine_splits.cuh"
#include "attention/general/plan.cuh"
#include "attention/prefix/merge.cuh"

namespace opreg::general {

template <class T>
__device__ void invalidate(const Plan<T>& p, Sequence s) {
  s.is_invalid = true;
  for (int row = threadIdx.x; row < s.queries * p.query.count; row += kCombiningThreads) {
    for (int quad = 0; quad < T::kValueSize / 4; ++quad) {
      Partial().finish(p, s, row / p.query.count, row % p.query.count, quad);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kCombiningThreads) finish(const __grid_constant__ Plan<T> p) {
  admit_next_kernel();
  if (prefix::merge<true>(p)) return;
  await_inputs();
  const Totals totals = *p.totals;
  if (blockIdx.x < totals.partials) {
    const Job job = p.partials[blockIdx.x].job;
    if (!totals.has_missing_block || !p.entries[job.sequence.index].has_missing_block) {
      SplitCombiner<T>(p, job, threadIdx.x, true).run(dynamic_shared<typename SplitCombiner<T>::Scratch>());
    }
  }
  for (int i = blockIdx.x; totals.has_missing_block && i < p.sequences; i += gridDim.x) {
    if (p.entries[i].has_missing_block) invalidate(p, p.entries[i].sequence);
  }
}

}  // namespace opreg::general
