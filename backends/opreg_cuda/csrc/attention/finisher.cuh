// The kernel that follows the jobs. It combines the results of split keys, and spoils the sequences that named a missing block.
// Each partial result has a block, and those of one tile share its rows between them.
#pragma once

#include "arch/launch.cuh"
#include "attention/job.cuh"

namespace opreg {

constexpr int kFinisherThreads = 512;
constexpr int kFinishersPerSm = 2;
constexpr int kMostPartialsEach = 4;  // of a block
constexpr int kSplitsAtOnce = 4;  // that a thread reads

// A team of lanes combines four elements of a row; the more splits, the larger it is.
template <class T>
__device__ void combine(const JobParams<T>& p, const Job job) {
  constexpr int kQuads = T::kValueSize / 4;
  int team = 1;
  while (team < 32 && team * kSplitsAtOnce < job.splits) team *= 2;
  const int member = threadIdx.x % team;
  const int share = ceil_div(job.rows * kQuads, job.splits);
  const int stop = min((job.split + 1) * share, job.rows * kQuads);

  for (int first = job.split * share; first < stop; first += kFinisherThreads / team) {
    const int item = first + threadIdx.x / team;
    const int row = item / kQuads;
    Partial sum;
    for (int split = member; item < stop && split < job.splits; split += team * kSplitsAtOnce) {
      Partial parts[kSplitsAtOnce];
#pragma unroll
      for (int i = 0; i < kSplitsAtOnce; ++i) {
        const int own = split + i * team;
        if (own < job.splits) parts[i] = Partial::read(p.partials[job.partial_of(own)].result, row, item % kQuads);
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
__device__ void spoil(const JobParams<T>& p, Sequence s) {
  s.is_invalid = true;
  for (int row = threadIdx.x; row < s.queries * p.query.count; row += kFinisherThreads) {
    for (int quad = 0; quad < T::kValueSize / 4; ++quad) {
      Partial().finish(p, s, row / p.query.count, row % p.query.count, quad);
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kFinisherThreads, kFinishersPerSm) finish(const __grid_constant__ JobParams<T> p) {
  __shared__ Job jobs[kMostPartialsEach];  // without rows where the partial result is not in use
  admit_next_kernel();
  await_inputs();
  TRACE(threadIdx.x == 0, 10)
  const bool has_missing_block = p.header->has_missing_block;
  if (blockIdx.x == 0 && threadIdx.x == 0) p.header->is_reset.lower();
  if (const int own = blockIdx.x + threadIdx.x * gridDim.x; threadIdx.x < kMostPartialsEach) {
    Job job{};
    if (own < p.capacity) {
      job = p.partials[own].job;
      if (!p.partials[own].is_in_use.is_raised()) job.rows = 0;
      if (job.rows) p.partials[own].is_in_use.lower();
    }
    jobs[threadIdx.x] = job;
  }
  __syncthreads();
  TRACE(threadIdx.x == 0, 11)
#pragma unroll 1
  for (const Job& job : jobs) {
    if (job.rows && !(has_missing_block && p.lacks_a_block[job.sequence.index])) combine(p, job);
  }
  TRACE(threadIdx.x == 0, 12)
  for (int i = blockIdx.x; has_missing_block && i < p.sequences; i += gridDim.x) {
    if (p.lacks_a_block[i]) spoil(p, read_sequence(p, i));
  }
}

template <class T>
void launch_finisher(const Device& device, const JobParams<T>& p) {
  const int blocks = std::max(kFinishersPerSm * device.count_sms(), ceil_div(p.capacity, kMostPartialsEach));
  device.launch<finish<T>>(p.capacity ? blocks : 1, kFinisherThreads, p);
}

}  // namespace opreg
