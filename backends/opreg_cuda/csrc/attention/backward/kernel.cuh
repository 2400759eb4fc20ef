// Attention's backward pass on Hopper, in three launches. In a pass, one block stays on each SM. A warp of its first
// warpgroup is the producer, and the other two warpgroups are consumers.
#pragma once

#include "arch/launch.cuh"
#include "attention/backward/consumer.cuh"
#include "attention/backward/prepare.cuh"
#include "attention/backward/producer.cuh"

namespace opreg::backward {

// The queries' pass needs nothing of the keys'. So its blocks start as those of the keys' end, and its short jobs fill
// the gaps between their long ones. One of its warps waits for that pass at its end, and so keeps the grid alive: the
// next kernel then finds both complete.
template <class T>
__global__ void __launch_bounds__(kThreads, 1)
    differentiate(const __grid_constant__ Call<typename T::Base> p, const __grid_constant__ Pass<T> pass) {
  Shared<T>& shared = dynamic_shared<Shared<T>>();
  if (threadIdx.x == 0) {
    shared.owned_pipeline.init(1, 32 * kConsumerWarps);
    shared.streamed_pipeline.init(32, 32 * kConsumerWarps);
    fence_async_proxy();
  }
  __syncthreads();
  if (T::kOwnsKeys) {
    await_inputs();
    admit_next_kernel();
  }
  const int consumer = uniform(threadIdx.x / kWarpgroupThreads) - 1;
  if (consumer < 0) {
    shrink_registers<40>();
    if (uniform(threadIdx.x / 32) != 0) return;
    Producer<T>(p, pass, shared).run();
    if (blockIdx.x == 0) await_inputs();
  } else {
    grow_registers<232>();
    Consumer<T>(p, pass, shared, consumer).run();
  }
}

template <class KeysPass, class QueriesPass>
void launch(const Arguments& arguments) {
  using T = typename KeysPass::Base;
  const Device device(arguments.query);
  const int blocks = device.count_sms();
  const Call<T> p(arguments);
  const Pass<KeysPass> keys(p, arguments.grad_key, arguments.grad_value, arguments.parts, blocks);
  const Pass<QueriesPass> queries(p, arguments.grad_query, {}, 1, blocks);
  device.launch<prepare<T>>(ceil_div(p.tokens * p.query.count, kPrepareThreads / kLanesPerRow<T>), kPrepareThreads, p);
  device.launch<differentiate<KeysPass>, sizeof(Shared<KeysPass>)>(blocks, kThreads, p, keys);
  device.launch<differentiate<QueriesPass>, sizeof(Shared<QueriesPass>)>(blocks, kThreads, p, queries);
}

}  // namespace opreg::backward
