// The tensors from which `scan` copies a chunk's rows into tiles.
//
// On Hopper the TMA copies whole chunks. But the rows behind a prompt's end may hold NaN, so its last chunk goes by
// cp.async, which fills up with zeros.
#pragma once

#include "arch/sm90.cuh"
#include "arch/tensor_map.cuh"
#include "recurrent/chunks.cuh"

namespace opreg {

// Of a stage's copies by the TMA, which the loader's first thread starts.
template <class T>
struct Arrival {
  Mbarrier barrier;

  __device__ void init() {
    if constexpr (T::kIsHopper) {
      if (threadIdx.x == 0) barrier.init(1);
      fence_async_proxy();
    }
  }

  // By the whole loader, whose reads of the stage end here.
  __device__ void open(int bytes) {
    __syncwarp();
    barrier_sync<128>(2);
    if constexpr (T::kIsHopper) {
      if (threadIdx.x == 0) barrier.arrive_and_expect(bytes);
    }
  }

  __device__ void await(unsigned phase) {
    if constexpr (T::kIsHopper) barrier.await(phase);
  }
};

template <class T>
struct Source {
  Heads<typename T::Element> heads;
  int size;
  CUtensorMap map = T::kIsHopper ? tensor_map(heads, size, kChunk) : CUtensorMap{};

  // By the whole loader: `rows` rows from `inner` on, and their elements from `column` on.
  template <int kColumns>
  __device__ void copy(SwizzledTile<kChunk, kColumns>& tile, int outer, int inner, int head, int column, int rows,
                       Arrival<T>& arrival) const {
    if constexpr (T::kIsHopper) {
      if (rows == kChunk) {
        if (threadIdx.x > 0) return;
#pragma unroll
        for (int panel = 0; panel < tile.kPanels; ++panel) {
          tma_load(tile.vectors[panel], map, column + 64 * panel, inner, head, outer, arrival.barrier);
        }
        return;
      }
    }
    copy_rows(tile, heads.at(outer, inner, head) + column, heads.inner_stride, rows, size - column);
  }
};

}  // namespace opreg
