// From a row of an MMA's accumulator to 16-bit elements in global memory.
#pragma once

#include "arch/sm80.cuh"
#include "arch/warp.cuh"

namespace opreg {

// By a whole warp, in which each quad has a row. `value_of(4 j + c)` is its column 8 j + 2 t + c in lane t of the quad.
// Neighbouring lanes swap halves, so that each store fills whole sectors.
template <int kChannels, class Element, class ValueOf>
__device__ void store_row(bool stores, Element* row, ValueOf value_of) {
  const int t = fresh_thread_index() & 3;
  Element* to = row + t % 2 * 8 + t / 2 * 4;
#pragma unroll
  for (int j = 0; 16 * j < kChannels; ++j) {
    const uint32_t near = pack<Element>(value_of(8 * j), value_of(8 * j + 1));
    const uint32_t far = pack<Element>(value_of(8 * j + 4), value_of(8 * j + 5));
    const uint32_t other = __shfl_xor_sync(kAllLanes, t % 2 ? near : far, 1);
    const Vector<Element, 4> quad{{t % 2 ? other : near, t % 2 ? far : other}};
    store_if(stores && (16 * j + 8 < kChannels || t % 2 == 0), to + 16 * j, quad);
  }
}

}  // namespace opreg
