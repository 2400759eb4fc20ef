// The layout in shared memory that both the TMA and wgmma understand.
#pragma once

#include "arch/sm80.cuh"

namespace opreg {

// Along which dimension a wgmma's right operand lies in a tile's rows: the one that is summed, as with keys, or the
// result's columns, as with values.
enum Major : int { kKMajor, kNMajor };

// The narrowest wgmma that has at least so many columns.
constexpr int wgmma_columns(int least) {
  for (int columns : {32, 64, 80, 96, 128, 160, 192}) {
    if (columns >= least) return columns;
  }
  return 256;
}

// A matrix of 16-bit elements, in panels 64 columns wide. In each row of a panel, the 16 bytes of vector i lie at
// place i ^ (row % 8): the 128-byte swizzle.
template <int kRows, int kColumns>
struct alignas(1024) SwizzledTile {
  static constexpr int kPanels = ceil_div(kColumns, 64);
  static constexpr int kPanelBytes = kRows * 128;
  uint4 vectors[kPanels][kRows][8];

  // Eight elements, from column 64 * panel + 8 * vector.
  __device__ uint4* at(int panel, unsigned row, unsigned vector) { return &vectors[panel][row][vector ^ row % 8]; }

  // How wgmma names its operand. Adding n moves it 16 n bytes on.
  __device__ uint64_t descriptor() const {
    constexpr uint64_t kSwizzled = uint64_t{1} << 62;
    constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
    return kSwizzled | kEightRows | (kPanelBytes / 16 << 16 | shared_address(this) / 16 % 16384);
  }
  __device__ static constexpr int column_offset(int column) { return column / 64 * kPanelBytes / 16 + column % 64 / 8; }
  __device__ static constexpr int row_offset(int row) { return row * 8; }
};

}  // namespace opreg
