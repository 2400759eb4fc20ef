// DeepSeek's latent attention (MLA) on Hopper: a row of the cache is a key, and its first channels are the value too.
//
// A tile of 64 rows has an accumulator that fills the registers of two warpgroups, and queries that would take a third
// of shared memory. So a block has four warpgroups. The producer loads each row of the cache once. The QK warpgroup
// keeps most of the queries in its registers, and turns keys into weights. Two PV warpgroups each multiply the weights
// by half of the values. While the QK warpgroup takes a step's softmax, the PV warpgroups have the tensor cores for the
// step before.
#pragma once

#include "arch/launch.cuh"
#include "attention/latent/loader.cuh"
#include "attention/latent/pv_warpgroup.cuh"
#include "attention/latent/qk_warpgroup.cuh"
#include "attention/prefix/planner.cuh"

namespace opreg::latent {

template <class T>
__global__ void __launch_bounds__(32 * T::kWarps, 1)
    attend(const __grid_constant__ LatentBatch<T> p, const __grid_constant__ TensorMaps<T> maps) {
  Shared<T>& shared = dynamic_shared<Shared<T>>();
  admit_next_kernel();
  if (threadIdx.x == 0) shared.init();
  if (threadIdx.x == 32) maps.prefetch();

  BlockOf<T> block(p, shared.jobs, shared.planned, shared.summary);
  if (!block.begin()) return;
  const int warpgroup = uniform(threadIdx.x / kWarpgroupThreads);
  if (warpgroup == 0) return block.produce([&](int warp) { load(p, maps, shared, warp); });
  block.summarise();
  if (warpgroup == 1) {
    grow_registers<T::kQkRegisters>();
    QkWarpgroup<T>(p, shared).run();
  } else {
    grow_registers<T::kPvRegisters>();
    PvWarpgroup<T>(p, shared, warpgroup - 2).run();
    Epilogue<T>(p, shared.jobs, threadIdx.x - 2 * kWarpgroupThreads).run(shared.fronts);
  }
}

template <class T>
void launch(const Arguments& arguments) {
  Device device(arguments.query);
  const int blocks = device.count_sms();
  const LatentBatch<T> p(arguments, blocks);
  if (p.is_empty()) return;
  if constexpr (T::kAttendsToRuns) prefix::plan_if_asked<T>(device, arguments, p, blocks);
  device.launch<attend<T>, sizeof(Shared<T>)>(blocks, 32 * T::kWarps, p, TensorMaps<T>(p, true, p.has_own_values));
}

}  // namespace opreg::latent
