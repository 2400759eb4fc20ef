// A preamble's write to a packed cache. A row's range depends on all of its elements, so the lanes that own a head
// first collect it in shared memory.
#pragma once

#include "packed/rows.cuh"
#include "preamble.h"

namespace opreg {

// For an aligned team of kLanes, in a block of up to 128 threads.
template <class T, int kLanes>
struct PackedWriter {
  using Element = typename T::Element;
  static constexpr int kLargerSize = std::max(T::kHeadSize, T::kValueSize);

  __device__ static Element* row() {
    __shared__ Vector<Element, kLargerSize> rows[128 / kLanes];
    return reinterpret_cast<Element*>(&rows[threadIdx.x / kLanes]);
  }

  // Once each lane has put its elements into `row`, which is free again afterwards.
  __device__ static void write(const Preamble<T>& p, int role, int64_t block, int inner, int head) {
    using Key = PackedRow<typename T::Keys, T::kHeadSize, kLanes>;
    using Value = PackedRow<typename T::Values, T::kValueSize, kLanes>;
    __syncwarp(team_of<kLanes>());
    if (std::is_same_v<Key, Value> || role == kKey) {
      Key(p.parts[role].cache, block, inner, head).write(row());
    } else {
      Value(p.parts[role].cache, block, inner, head).write(row());
    }
    __syncwarp(team_of<kLanes>());
  }
};

}  // namespace opreg
