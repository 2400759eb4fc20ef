// Attention for any batch on Hopper, with wgmma. One block stays on each SM. Its producer warpgroup schedules jobs and
// loads their keys and values, and its two consumer warpgroups multiply.
#pragma once

#include "arch/launch.cuh"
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
  if (threadIdx.x == 0) {
    maps.prefetch();
    shared.init(Loader<T>::kArrivals);
  }

  const Block<T> block(p, shared.jobs, shared.census);
  const int warpgroup = uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup == 0) {
    block.produce([&](int warp) { Loader<T>(p, maps, shared).run(warp); });
  } else {
    block.survey();
    grow_registers<T::kConsumerRegisters>();
    Consumer<T>(p, polynomial, shared, warpgroup - 1).run();
    Finale<T>(p, shared.jobs, threadIdx.x - kWarpgroupThreads).run(shared.keys);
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
}

}  // namespace opreg::hopper
