// A warpgroup's product of 64 rows in registers with a tile in shared memory: by wgmma on Hopper, else by each warp's
// MMA.
#pragma once

#include "arch/wgmma.cuh"
#include "recurrent/blocks.cuh"

namespace opreg {

// sums (+)= rows x tile^T, or rows x tile with kNMajor. Nothing may touch `sums` until `await_product`.
template <class T, Major kMajor, bool kAdds, int kSums, class Element, int kSteps, class Tile>
__device__ void start_product(float (&sums)[kSums], const Block<Element> (&rows)[kSteps], Tile& tile) {
  if constexpr (T::kIsHopper) {
    wgmma_fence();
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      const int offset = kMajor == kKMajor ? tile.column_offset(step * kBlock) : tile.row_offset(step * kBlock);
      wgmma_rs<Element, kMajor>(sums, rows[step].words, tile.descriptor() + offset, kAdds || step > 0);
    }
    wgmma_commit();
  } else {
#pragma unroll
    for (float& sum : sums) sum = kAdds ? sum : 0;
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
#pragma unroll
      for (int i = 0; i < kSums / kOwnedOfBlock; ++i) {
        const auto other =
            kMajor == kKMajor ? load_block<Element>(tile, i, step) : load_block<Element, true>(tile, step, i);
        add_product(sums + i * kOwnedOfBlock, rows[step], other);
      }
    }
  }
}

// kLater products were started after this one, and may go on.
template <class T, int kLater, int kSums>
__device__ void await_product(float (&sums)[kSums]) {
  if constexpr (T::kIsHopper) wgmma_wait<kLater>(sums);
}

// The inverse of `load_block<Element, true>`.
template <class T, class Element, class Tile>
__device__ void store_transposed(Tile& tile, int row, int column, const Block<Element>& block) {
  if constexpr (T::kIsHopper) {
    stmatrix<true>(matrix_row<true>(tile, row, column), block.words);
  } else {
#pragma unroll
    for (int i = 0; i < kOwnedOfBlock; ++i) {
      *element_of<uint16_t>(tile, row * kBlock + column_of(i), column * kBlock + row_of(i)) = block.bits(i);
    }
  }
}

}  // namespace opreg
