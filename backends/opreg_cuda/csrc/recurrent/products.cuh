// A warpgroup's product of 64 rows in registers with a tile in shared memory: by wgmma on Hopper, else by each warp's
// MMA.
#pragma once

#include "recurrent/blocks.cuh"

#if OPREG_HAS_WGMMA
#include "arch/wgmma.cuh"
#endif

namespace opreg {

// sums (+)= rows x tile^T, or rows x tile with kNMajor. Nothing may touch `sums` until `await_product`.
template <Major kMajor, bool kAdds, int kSums, class T, int kSteps, class Tile>
__device__ void start_product(float (&sums)[kSums], const Block<T> (&rows)[kSteps], Tile& tile) {
#if OPREG_HAS_WGMMA
  wgmma_fence();
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
    const int offset = kMajor == kKMajor ? tile.column_offset(step * kBlock) : tile.row_offset(step * kBlock);
    wgmma_rs<T, kMajor>(sums, rows[step].words, tile.descriptor() + offset, kAdds || step > 0);
  }
  wgmma_commit();
#else
#pragma unroll
  for (float& sum : sums) sum = kAdds ? sum : 0;
#pragma unroll
  for (int step = 0; step < kSteps; ++step) {
#pragma unroll
    for (int i = 0; i < kSums / kOwnedOfBlock; ++i) {
      const auto other = kMajor == kKMajor ? load_block<T>(tile, i, step) : load_block<T, true>(tile, step, i);
      add_product(sums + i * kOwnedOfBlock, rows[step], other);
    }
  }
#endif
}

// kLater products were started after this one, and may go on.
template <int kLater, int kSums>
__device__ void await_product(float (&sums)[kSums]) {
#if OPREG_HAS_WGMMA
  wgmma_wait<kLater>(sums);
#endif
}

// The inverse of `load_block<T, true>`.
template <class T, class Tile>
__device__ void store_transposed(Tile& tile, int row, int column, const Block<T>& block) {
#if OPREG_HAS_WGMMA
  stmatrix<true>(matrix_row<true>(tile, row, column), block.words);
#else
#pragma unroll
  for (int i = 0; i < kOwnedOfBlock; ++i) {
    *element_of<uint16_t>(tile, row * kBlock + column_of(i), column * kBlock + row_of(i)) = block.bits(i);
  }
#endif
}

// Between the barrier after the writes to a tile, and the products that read it.
__device__ inline void publish_to_products() {
#if OPREG_HAS_WGMMA
  fence_async_proxy();
#endif
}

}  // namespace opreg
