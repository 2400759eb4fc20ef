// Attention for any batch on Hopper, with wgmma. One block stays on each SM. Its producer warpgroup schedules jobs and
// loads their keys and values, and its two consumer warpgroups multiply.
#pragma once

#include "attention/finisher.cuh"
#include "attention/hopper/consumer.cuh"
#include "attention/hopper/copy_loader.cuh"
#include "attention/hopper/tma_loader.cuh"

namespace opreg::hopper {

template <class T>
using Loader = std::conditional_t<T::kUsesTma, TmaLoader<T>, CopyLoader<T>>;

// The first warp draws a job when it has requested all of the one before, so none is hoarded.
template <class T>
__device__ void produce(const Batch<T>& p, const typename Loader<T>::Maps& maps, Shared<T>& shared, int warp) {
  Loader<T> loader(p, maps, shared);
  Scheduler<T> scheduler(p, shared.jobs);
  if (warp == 0) scheduler.plan(shared.surveys);
  for (uint32_t n = 0;; ++n) {
    if (warp == 0) scheduler.publish(n);
    if (shared.jobs.await_rows(n) == 0) return loader.finish();
    loader.load(shared.jobs[n]);
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    attend(const __grid_constant__ Batch<T> p, const __grid_constant__ typename Loader<T>::Maps maps,
           const __grid_constant__ CapPolynomial polynomial) {
  Shared<T>& shared = dynamic_shared<Shared<T>>();
  const int warp = uniform(threadIdx.x / 32);
  admit_next_kernel();
  if (threadIdx.x == kThreads - 1) {
    maps.prefetch();
    shared.init(Loader<T>::kArrivals);
  }
  await_inputs();
  if (blockIdx.x == 0) {
    p.clear_missing_blocks();
    if (threadIdx.x < 2) p.header->counters[threadIdx.x] = 0;
  }
  const Survey survey = Survey::take(p);
  if (threadIdx.x % 32 == 0) shared.surveys[warp] = survey;
  __syncthreads();
  if (blockIdx.x == 0 && threadIdx.x == kThreads - 1) p.header->is_reset.raise();

  if (warp < 4) {
    shrink_registers<T::kProducerRegisters>();
    if (warp < Loader<T>::kWarps) produce(p, maps, shared, warp);
  } else {
    grow_registers<T::kConsumerRegisters>();
    Consumer<T>(p, polynomial, shared, warp / 4 - 1).run();
  }
}

template <class T>
void launch(const Arguments& arguments) {
  const Device device(arguments.query);
  const int blocks = device.count_sms();
  const Batch<T> p(arguments, blocks);
  if (p.is_empty()) return;
  const typename Loader<T>::Maps maps(p);
  const CapPolynomial polynomial(p.scale, p.cap, std::min(p.keys, p.window));
  device.launch<attend<T>, sizeof(Shared<T>)>(blocks, kThreads, p, maps, polynomial);
  launch_finisher<T>(device, p);
}

}  // namespace opreg::hopper
