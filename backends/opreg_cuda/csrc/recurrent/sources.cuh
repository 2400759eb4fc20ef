// The tensors from which `scan` copies a chunk's rows into tiles.
//
// On Hopper the TMA copies whole chunks. But the rows behind a prompt's end may hold NaN, so its last chunk goes by
// cp.async, which fills up with zeros.
#pragma once

#include "recurrent/chunks.cuh"

#if OPREG_HAS_WGMMA
#include "arch/sm90.cuh"
#include "arch/tensor_map.cuh"
#endif

namespace opreg {

#if OPREG_HAS_WGMMA

// Of a stage's copies by the TMA, which the loader's first thread starts.
struct Arrival {
  Mbarrier barrier;

  __device__ void init() {
    if (threadIdx.x == 0) barrier.init(1);
    fence_async_proxy();
  }
  // By the whole loader: the TMA may overwrite what they have read.
  __device__ void open(int bytes) {
    __syncwarp();
    barrier_sync<128>(2);
    if (threadIdx.x == 0) barrier.arrive_and_expect(bytes);
  }
  __device__ void await(unsigned phase) { barrier.await(phase); }
};

#else

struct Arrival {
  __device__ void init() {}
  __device__ void open(int) {}
  __device__ void await(unsigned) {}
};

#endif

template <class Element>
struct Source {
  Heads<Element> heads;
  int size;
#if OPREG_HAS_WGMMA
  CUtensorMap map = tensor_map(heads, size, kChunk);
#endif

  // By the whole loader: `rows` rows from `inner` on, and their elements from `column` on.
  template <int kColumns>
  __device__ void copy(SwizzledTile<kChunk, kColumns>& tile, int outer, int inner, int head, int column, int rows,
                       Arrival& arrival) const {
#if OPREG_HAS_WGMMA
    if (rows == kChunk) {
      if (threadIdx.x > 0) return;
#pragma unroll
      for (int panel = 0; panel < tile.kPanels; ++panel) {
        tma_load(tile.vectors[panel], map, column + 64 * panel, inner, head, outer, arrival.barrier);
      }
      return;
    }
#endif
    copy_rows(tile, heads.at(outer, inner, head) + column, heads.inner_stride, rows, size - column);
  }
};

}  // namespace opreg
