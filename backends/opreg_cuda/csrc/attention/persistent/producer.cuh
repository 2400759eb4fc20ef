// What every persistent kernel's blocks do alike: their start, and the loop of their first warpgroup, the producer.
#pragma once

#include "arch/pdl.cuh"
#include "attention/persistent/scheduler.cuh"

namespace opreg::persistent {

// By the whole block, once its last thread has initialised the barriers. Calls `await_inputs`.
template <class T>
__device__ void start_block(const Batch<T>& p, Survey (&surveys)[T::kWarps]) {
  TRACE(threadIdx.x == 0, 0)
  await_inputs();
  TRACE(threadIdx.x == 0, 1)
  if (blockIdx.x == 0) {
    p.clear_missing_blocks();
    if (threadIdx.x < 2) p.header->counters[threadIdx.x] = 0;
  }
  const Survey survey = Survey::take(p);
  if (threadIdx.x % 32 == 0) surveys[threadIdx.x / 32] = survey;
  __syncthreads();
  TRACE(threadIdx.x == 0, 2)
  if (blockIdx.x == 0 && threadIdx.x == blockDim.x - 1) p.header->is_reset.raise();
}

// The first warp draws a job when it has requested all of the one before, so none is hoarded.
template <class T, class Loader>
__device__ void produce(const Batch<T>& p, const Survey (&surveys)[T::kWarps], JobQueue<T>& jobs, Loader loader) {
  const int warp = uniform(threadIdx.x / 32);
  Scheduler<T> scheduler(p, jobs);
  if (!TUNE_EARLY) shrink_registers<T::kProducerRegisters>();
  if (warp == 0) scheduler.plan(surveys);
  TRACE(threadIdx.x == 0, 3)
  if (TUNE_EARLY == 2 && warp == 0) scheduler.publish(0);
  if (TUNE_EARLY) shrink_registers<T::kProducerRegisters>();
  for (uint32_t n = 0; warp < Loader::kWarps; ++n) {
    if (warp == 0 && (TUNE_EARLY < 2 || n > 0)) scheduler.publish(n);
    if (jobs.await_rows(n) == 0) return loader.finish();
    TRACE(threadIdx.x == 0 && n == 0, 4)
    loader.load(jobs[n]);
    TRACE(threadIdx.x == 0 && n == 0, 5)
  }
}

// It is rare, so it can wait for the first block to have cleared the flags.
template <class T>
__device__ void report_missing_block(const Batch<T>& p, const Sequence& s) {
  p.header->is_reset.await();
  p.report_missing_block(s);
}

}  // namespace opreg::persistent
