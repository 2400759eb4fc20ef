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

template <class T>
__global__ void __launch_bounds__(32 * T::kWarps, 1)
    attend(const __grid_constant__ Batch<T> p, const __grid_constant__ typename Loader<T>::Maps maps,
           const __grid_constant__ CapPolynomial polynomial) {
  Shared<T>& shared = dynamic_shared<Shared<T>>();
  admit_next_kernel();
  if (threadIdx.x == blockDim.x - 1) {
    maps.prefetch();
    shared.init(Loader<T>::kArrivals);
  }
  start_block(p, shared.surveys);

  const int warpgroup = uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup == 0) {
    produce(p, shared.surveys, shared.jobs, Loader<T>(p, maps, shared));
  } else {
    grow_registers<T::kConsumerRegisters>();
    Consumer<T>(p, polynomial, shared, warpgroup - 1).run();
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
  device.launch<attend<T>, sizeof(Shared<T>)>(blocks, 32 * T::kWarps, p, maps, polynomial);
  launch_finisher<T>(device, p);
}

}  // namespace opreg::hopper
