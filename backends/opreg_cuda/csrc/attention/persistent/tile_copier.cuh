// Gathering a tile's rows with cp.async, by a warpgroup. Each warp takes a quarter of the rows, and its lanes hold their
// addresses, so they may lie anywhere. A null address gives zeros.
//
// float8 lands in a staging area, where each thread has pieces of its own. Later, it widens them into the tile.
#pragma once

#include <numeric>

#include "arch/sm90.cuh"
#include "arch/swizzle.cuh"
#include "arch/warp.cuh"

namespace opreg::persistent {

template <class Stored, int kRows, int kChannels>
class TileCopier {
  static constexpr int kWarpRows = kRows / 4;
  static constexpr int kPanels = ceil_div(kChannels, 64);
  static constexpr int kPiece = 16 / sizeof(Stored);  // elements
  static constexpr int kLanesPerRow = 64 / kPiece;    // so they cover a panel
  static constexpr int kRowsPerPass = 32 / kLanesPerRow;
  static constexpr int kPasses = kWarpRows / kRowsPerPass;
  static constexpr int kAtOnce = std::gcd(kPasses * kPanels, TUNE_ATONCE);  // staged pieces whose loads overlap

 public:
  using Staged = uint4[kPasses * kPanels][kWarpgroupThreads];

  // The row whose address this lane passes.
  __device__ static int own_row() { return threadIdx.x / 32 * kWarpRows + threadIdx.x % 32 % kWarpRows; }

  // A channel for which `exists` is false is padded with zeros.
  template <class Tile, class Exists>
  __device__ static void copy(const Stored* own, Exists exists, Tile& tile) {
    request(own, exists, [&](int pass, int panel) { return tile.at(panel, row_of(pass), threadIdx.x % kLanesPerRow); });
  }

  template <class Exists>
  __device__ static void stage(const Stored* own, Exists exists, Staged& staged) {
    request(own, exists, [&](int pass, int panel) { return &staged[pass * kPanels + panel][threadIdx.x]; });
  }

  // To float16.
  template <class Tile>
  __device__ static void widen(const Staged& staged, Tile& tile) {
#pragma unroll
    for (int first = 0; first < kPasses * kPanels; first += kAtOnce) {
      Vector<Stored, 16> pieces[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        pieces[i] = Vector<Stored, 16>::load(reinterpret_cast<const Stored*>(&staged[first + i][threadIdx.x]));
      }
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const int pass = (first + i / 2) / kPanels;
        const int panel = (first + i / 2) % kPanels;
        const auto pair = [&](int j) { return pair_of<float16>(pieces[i / 2], i % 2 * 4 + j); };
        const uint4 wide = {pair(0), pair(1), pair(2), pair(3)};
        if (has_piece(panel)) *tile.at(panel, row_of(pass), threadIdx.x % kLanesPerRow * 2 + i % 2) = wide;
      }
    }
  }

 private:
  __device__ static unsigned row_in_warp(int pass) { return pass * kRowsPerPass + threadIdx.x % 32 / kLanesPerRow; }
  __device__ static unsigned row_of(int pass) { return threadIdx.x / 32 * kWarpRows + row_in_warp(pass); }
  __device__ static int channel_of(int panel) { return 64 * panel + threadIdx.x % kLanesPerRow * kPiece; }
  __device__ static bool has_piece(int panel) { return 64 * panel + 64 <= kChannels || channel_of(panel) < kChannels; }

  template <class Exists, class Place>
  __device__ static void request(const Stored* own, Exists exists, Place place) {
    static_assert(kWarpRows <= 32 && kWarpRows % kRowsPerPass == 0);
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uintptr_t address = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), row_in_warp(pass));
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const Stored* from = reinterpret_cast<const Stored*>(address) + channel_of(0) + 64 * panel;
        if (has_piece(panel)) cp_async_or_zero(place(pass, panel), from, address && exists(channel_of(panel)));
      }
    }
  }
};

}  // namespace opreg::persistent
