// The last kernel. It combines the results of split keys, and spoils the sequences that named a missing block.
// There is a block for each partial result, and those of one tile share its rows between them.
#pragma once

#include "arch/pdl.cuh"
#include "attention/general/plan.cuh"

namespace opreg::general {

constexpr int kFinisherThreads = 256;
constexpr int kSplitsAtOnce = 4;  // that a thread reads

// A team of lanes combines four elements of a row; the more splits, the larger it is.
template <class T>
__device__ void combine(const Plan<T>& p, const Job& job) {
  constexpr int kQuads = T::kValueSize / 4;
  int team = 1;
  while (team < 32 && team * kSplitsAtOnce < job.splits) team *= 2;
  const int member = threadIdx.x % team;
  const int share = ceil_div(job.rows * kQuads, job.splits);
  const int stop = min((job.split + 1) * share, job.rows * kQuads);
  const PartialResult<T>* partials = p.partials + job.partial - job.split;

  for (int first = job.split * share; first < stop; first += kFinisherThreads / team) {
    const int item = first + threadIdx.x / team;
    const int row = item / kQuads;
    Partial sum;
    for (int split = member; item < stop && split < job.splits; split += team * kSplitsAtOnce) {
      Partial parts[kSplitsAtOnce];
#pragma unroll
      for (int i = 0; i < kSplitsAtOnce; ++i) {
        if (split + i * team < job.splits)
          parts[i] = Partial::read(partials[split + i * team].result, row, item % kQuads);
      }
      sum.add(parts);
    }
    for (int distance = team / 2; distance > 0; distance /= 2) {
      const auto fetch = [&](float own) { return __shfl_xor_sync(kAllLanes, own, distance); };
      const float4& own = sum.accumulator;
      const Partial other[] = {{{fetch(sum.max_and_sum.x), fetch(sum.max_and_sum.y)},
                                {fetch(own.x), fetch(own.y), fetch(own.z), fetch(own.w)}}};
      sum.add(other);
    }
    if (item < stop && member == 0)
      sum.finish(p, job.sequence, p.token_of(job, row), p.head_of(job, row), item % kQuads);
  }
}

template <class T>
__device__ void spoil(const Plan<T>& p, Sequence s) {
  s.is_invalid = true;
  for (int row = threadIdx.x; row < s.queries * p.query.count; row += kFinisherThreads) {
    for (int quad = 0; quad < T::kValueSize / 4; ++quad) {
      Partial().finish(p, s, row / p.query.count, row % p.query.count, quad);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kFinisherThreads) finish(const __grid_constant__ Plan<T> p) {
  admit_next_kernel();
  await_inputs();
  const Totals totals = *p.totals;
  if (blockIdx.x < totals.partials) {
    const Job job = p.partials[blockIdx.x].job;
    if (!totals.has_missing_block || !p.entries[job.sequence.index].has_missing_block) combine(p, job);
  }
  for (int i = blockIdx.x; totals.has_missing_block && i < p.sequences; i += gridDim.x) {
    if (p.entries[i].has_missing_block) spoil(p, p.entries[i].sequence);
  }
}

}  // namespace opreg::general
