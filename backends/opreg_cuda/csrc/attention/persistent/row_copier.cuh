// Gathering rows into a swizzled tile with cp.async, by one warp. Each lane holds the address of one of 32 rows, so
// they may lie anywhere. A row without an address becomes zeros.
//
// float8 lands in a staging area, where each lane has pieces of its own. Later, it widens them into the tile.
#pragma once

#include <numeric>

#include "arch/sm90.cuh"
#include "arch/swizzle.cuh"
#include "arch/warp.cuh"

namespace opreg::persistent {

constexpr int kGatheredRows = 32;

// The tile has kTileRows. Of kChannels in a row, those from `size` on, which lie in the last panel, become zeros.
// `widen` has the registers for kMostAtOnce pieces.
template <class Stored, int kTileRows, int kChannels, bool kReadsOnce, int kMostAtOnce>
class RowCopier {
  static constexpr int kPanels = ceil_div(kChannels, 64);
  static constexpr int kPanelVectors = 8 * kTileRows;
  static constexpr int kPiece = 16 / sizeof(Stored);  // elements
  static constexpr int kLanesPerRow = 64 / kPiece;    // so they cover a panel
  static constexpr int kRowsPerPass = 32 / kLanesPerRow;
  static constexpr int kPasses = kGatheredRows / kRowsPerPass;
  static constexpr int kAtOnce = std::gcd(kPasses * kPanels, kMostAtOnce);  // staged pieces whose loads overlap

 public:
  using Staged = uint4[kPasses * kPanels][32];

  // `to` is the first row's place in the first panel. Only `rows` are copied.
  __device__ static void copy(const Stored* own, int size, uint4* to, int rows = kGatheredRows) {
    const unsigned lane = fresh_thread_index() % 32;
    const unsigned row = lane / kLanesPerRow;
    uint4* const places[] = {place_for_copies(to + 8 * row + (lane % 8 ^ row), lane),
                             place_for_copies(to + 8 * row + (lane % 8 ^ row ^ 4), lane)};
    request(own, size, rows, lane,
            [&](int pass, int panel) { return places[pass % 2] + 32 * pass + panel * kPanelVectors; });
  }

  __device__ static void stage(const Stored* own, int size, uint4* staged) {
    const unsigned lane = fresh_thread_index() % 32;
    uint4* const place = place_for_copies(staged + lane, lane);
    request(own, size, kGatheredRows, lane, [&](int pass, int panel) { return place + 32 * (pass * kPanels + panel); });
  }

  // To float16.
  __device__ static void widen(const uint4* staged, uint4* to) {
    const unsigned lane = fresh_thread_index() % 32;
    const unsigned row = lane / kLanesPerRow;
    uint4* const places[] = {to + 8 * row + (lane % 4 * 2 ^ row), to + 8 * row + (lane % 4 * 2 ^ row ^ 1)};
#pragma unroll
    for (int first = 0; first < kPasses * kPanels; first += kAtOnce) {
      Vector<Stored, 16> pieces[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        pieces[i] = Vector<Stored, 16>::load(reinterpret_cast<const Stored*>(staged + lane + 32 * (first + i)));
      }
#pragma unroll
      for (int i = 0; i < 2 * kAtOnce; ++i) {
        const int pass = (first + i / 2) / kPanels;
        const int panel = (first + i / 2) % kPanels;
        const auto pair = [&](int j) { return pair_of<float16>(pieces[i / 2], i % 2 * 4 + j); };
        const uint4 wide = {pair(0), pair(1), pair(2), pair(3)};
        if (has_piece(lane, panel)) places[i % 2][64 * pass + panel * kPanelVectors] = wide;
      }
    }
  }

 private:
  __device__ static uint4* place_for_copies(uint4* place, unsigned lane) {
    return kReadsOnce ? in_one_register(place, lane) : place;
  }

  __device__ static bool has_piece(unsigned lane, int panel) {
    return 64 * panel + 64 <= kChannels || 64 * panel + lane % kLanesPerRow * kPiece < kChannels;
  }

  template <class Place>
  __device__ static void request(const Stored* own, int size, int rows, unsigned lane, Place place) {
    constexpr int kFetchBytes = l2_fetch_bytes<Stored>(kChannels);
    constexpr auto copy_piece = kReadsOnce ? cp_async_once_or_zero<kFetchBytes> : cp_async_or_zero<kFetchBytes>;
    const int channel = lane % kLanesPerRow * kPiece;
    const unsigned present = __ballot_sync(kAllLanes, own != nullptr) >> lane / kLanesPerRow;
    const bool has_last_piece = 64 * (kPanels - 1) + channel < size;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass == kPasses / 2 && rows <= kGatheredRows / 2) break;
      const uintptr_t row =
          __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), pass * kRowsPerPass + lane / kLanesPerRow);
      const Stored* from = reinterpret_cast<const Stored*>(row) + channel;
      const bool is_present = present >> pass * kRowsPerPass & 1;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool reads = is_present && (panel < kPanels - 1 || has_last_piece);
        if (has_piece(lane, panel)) copy_piece(place(pass, panel), from + 64 * panel, reads);
      }
    }
  }
};

}  // namespace opreg::persistent
