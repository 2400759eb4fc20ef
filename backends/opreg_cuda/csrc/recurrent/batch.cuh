// What the kernels of recurrent layers ask of a StateBatch.
#pragma once

#include "arch/pdl.cuh"
#include "arch/sm80.cuh"
#include "arch/warp.cuh"
#include "state_batch.h"

namespace opreg {

// By a whole warp: the last number below `count` for which `holds`, or 0. Once false, `holds` must stay false.
template <class Predicate>
__device__ int find_last(int count, Predicate holds) {
  const int lane = threadIdx.x % 32;
  int found = 0;
  while (count > 1) {
    const int step = ceil_div(count, 32);
    const bool is_past = lane > 0 && lane * step < count && holds(found + lane * step);
    const int passed = __popc(__ballot_sync(kAllLanes, is_past)) * step;
    found += passed;
    count = min(step, count - passed);
  }
  return found;
}

// A sequence's slot before `await_inputs`, so only a guess. It is within the pool, and L1 does not keep it.
__device__ inline int64_t likely_slot(const StateBatch& batch, int number) {
  const auto* slots = static_cast<const int32_t*>(batch.slots.data);
  const int32_t slot = __ldcg(slots + (number * batch.slots.inner_stride << batch.slots.is_wide));
  return slot >= 0 && slot < batch.pool ? slot : 0;
}

// Keeps the load of a vector before this point. The compiler would put it off until it knows that it is needed.
template <class T, int N>
__device__ void keep_load(Vector<T, N>& vector) {
  vector.words[0] = used_now(vector.words[0]);
}

// By a launch's last `blocks` blocks, which do nothing else.
__device__ inline void check_batch(const StateBatch& batch, uint32_t blocks) {
  await_inputs();
  batch.check(int64_t{gridDim.x - 1 - blockIdx.x} * blockDim.x + threadIdx.x, int64_t{blocks} * blockDim.x);
}

}  // namespace opreg
