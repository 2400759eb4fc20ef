// Attention for any batch on Hopper, with wgmma. One block stays on each SM. Its producer warpgroup schedules jobs and
// loads their keys and values, and its two consumer warpgroups multiply.
#pragma once

#include "arch/launch.cuh"
#include "attention/hopper/consumer.cuh"
#include "attention/hopper/copy_loader.cuh"
#include "attention/hopper/tma_loader.cuh"
#include "attention/prefix/planner.cuh"

namespace opreg::hopper {

template <class T>
__device__ void load(const Batch<T>& p, const TensorMaps<T>& maps, Shared<T>& shared, int warp) {
  if constexpr (T::kUsesTma) {
    if (warp == 0) load_with_tma<false>(p, maps.keys, shared.jobs, shared.key_pipeline, shared.keys);
    if (warp == 1) load_with_tma<true>(p, maps.values, shared.jobs, shared.value_pipeline, shared.values);
  } else {
    CopyLoader<T>(p, shared).run(warp);
  }
}

template <class T>
__global__ void __launch_bounds__(32 * T::kWarps, 1)
    attend(const __grid_constant__ Batch<T> p, const __grid_constant__ TensorMaps<T> maps,
           const __grid_constant__ CapPolynomial polynomial) {
  Shared<T>& shared = dynamic_shared<Shared<T>>();
  admit_next_kernel();
  if (threadIdx.x == 0) shared.init(T::kUsesTma ? 1 : CopyLoader<T>::kArrivals);
  if (threadIdx.x == 32) maps.prefetch();

  BlockOf<T> block(p, shared.jobs, shared.planned, shared.summary);
  if (!block.begin()) return;
  const int consumer = uniform(threadIdx.x / kWarpgroupThreads) - T::kProducerWarps / 4;
  if (consumer < 0) {
    block.produce([&](int warp) { load(p, maps, shared, warp); });
  } else {
    block.summarise();
    grow_registers<T::kConsumerRegisters>();
    Consumer<T>(p, polynomial, shared, consumer).run();
    Epilogue<T>(p, shared.jobs, threadIdx.x - 32 * T::kProducerWarps).run(shared.keys);
  }
}

template <class T>
void launch(const Arguments& arguments) {
  Device device(arguments.query);
  const int blocks = device.count_sms();
  const Batch<T> p(arguments, blocks);
  if (p.is_empty()) return;
  if constexpr (T::kAttendsToRuns) prefix::plan_if_asked<T>(device, arguments, p, blocks);
  const TensorMaps<T> maps(p, false, true);
  // Whether a row takes it depends on its neighbours, and on the table's width.
  const CapPolynomial polynomial(p.scale, arguments.batch_invariant ? 0 : p.cap, std::min(p.keys, p.window));
  device.launch<attend<T>, sizeof(Shared<T>)>(blocks, 32 * T::kWarps, p, maps, polynomial);
}

}  // namespace opreg::hopper
