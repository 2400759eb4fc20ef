// Gathering rows into a swizzled tile with cp.async, by one warp. Each lane holds the address of one of 32 rows, so
// they may lie anywhere. A row without an address becomes zeros.
//
// float8 and codes land in a staging area, where each lane has pieces of its own. Later, it widens them into the tile.
#pragma once

#include <numeric>

#include "arch/sm90.cuh"
#include "arch/swizzle.cuh"
#include "arch/warp.cuh"
#include "packed/codes.cuh"

namespace opreg::persistent {

constexpr int kGatheredRows = 32;

// The tile has kTileRows. Of kChannels in a row, those from `size` on, which lie in the last panel, become zeros.
// `widen` has the registers for kMostAtOnce pieces.
template <class C, int kTileRows, int kChannels, bool kReadsOnce, int kMostAtOnce>
class RowCopier {
  using Stored = typename C::Stored;
  static constexpr int kPanels = ceil_div(kChannels, 64);
  static constexpr int kPanelVectors = 8 * kTileRows;
  static constexpr int kPiece = 128 / C::kBits;     // elements
  static constexpr int kLanesPerRow = 64 / kPiece;  // so they cover a panel
  static constexpr int kRowsPerPass = 32 / kLanesPerRow;
  static constexpr int kPasses = kGatheredRows / kRowsPerPass;
  static constexpr int kAtOnce = std::gcd(kPasses * kPanels, kMostAtOnce);  // staged pieces whose loads overlap

 public:
  static constexpr int kStagedPieces = 32 * kPasses * kPanels;
  static constexpr int kStagedVectors = kStagedPieces + (C::kPacked ? 32 * kHeaderBytes / 16 : 0);

  // `to` is the first row's place in the first panel. Only `rows` are copied.
  __device__ static void copy(const Stored* own, int size, uint4* to, int rows = kGatheredRows) {
    const unsigned lane = fresh_thread_index() % 32;
    const unsigned row = lane / kLanesPerRow;
    uint4* const places[] = {place_for_copies(to + 8 * row + (lane % 8 ^ row), lane),
                             place_for_copies(to + 8 * row + (lane % 8 ^ row ^ 4), lane)};
    request(own, size, rows, lane,
            [&](int pass, int panel) { return places[pass % 2] + 32 * pass + panel * kPanelVectors; });
  }

  __device__ static void stage(const Stored* own, int size, uint4* staged, const Stored* header = nullptr) {
    const unsigned lane = fresh_thread_index() % 32;
    if constexpr (C::kPacked) {
      cp_async_word_or_zero(reinterpret_cast<uint32_t*>(staged + kStagedPieces) + lane, header, own != nullptr);
    }
    uint4* const place = place_for_copies(staged + lane, lane);
    request(own, size, kGatheredRows, lane, [&](int pass, int panel) { return place + 32 * (pass * kPanels + panel); });
  }

  template <class Operand = float16>
  __device__ static void widen(const uint4* staged, uint4* to) {
    constexpr int kOctets = kPiece / 8;
    const unsigned lane = fresh_thread_index() % 32;
    const unsigned row = lane / kLanesPerRow;
    const uint32_t header = C::kPacked ? reinterpret_cast<const uint32_t*>(staged + kStagedPieces)[lane] : 0;
    uint4* places[kOctets];
#pragma unroll
    for (int i = 0; i < kOctets; ++i) places[i] = to + 8 * row + (lane % kLanesPerRow * kOctets ^ row % 8 ^ i);
#pragma unroll
    for (int first = 0; first < kPasses * kPanels; first += kAtOnce) {
      Vector<Stored, 16> pieces[kAtOnce];
      Header headers[kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        pieces[i] = Vector<Stored, 16>::load(reinterpret_cast<const Stored*>(staged + lane + 32 * (first + i)));
        headers[i] = {C::kPacked ? __shfl_sync(kAllLanes, header, (first + i) / kPanels * kRowsPerPass + row) : 0};
      }
#pragma unroll
      for (int i = 0; i < kOctets * kAtOnce; ++i) {
        const int pass = (first + i / kOctets) / kPanels;
        const int panel = (first + i / kOctets) % kPanels;
        const auto octet = widened_octet<Operand, C>(pieces[i / kOctets], i % kOctets, headers[i / kOctets]);
        const uint4 wide = {octet.words[0], octet.words[1], octet.words[2], octet.words[3]};
        if (has_piece(lane, panel)) places[i % kOctets][8 * kRowsPerPass * pass + panel * kPanelVectors] = wide;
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
    constexpr auto copy_vector = kReadsOnce ? cp_async_once_or_zero<kFetchBytes> : cp_async_or_zero<kFetchBytes>;
    const int channel = lane % kLanesPerRow * kPiece;
    const unsigned present = __ballot_sync(kAllLanes, own != nullptr) >> lane / kLanesPerRow;
    const bool has_last_piece = 64 * (kPanels - 1) + channel < size;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass == kPasses / 2 && rows <= kGatheredRows / 2) break;
      const uintptr_t row =
          __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own), pass * kRowsPerPass + lane / kLanesPerRow);
      const Stored* from = reinterpret_cast<const Stored*>(row) + C::stored(channel);
      const bool is_present = present >> pass * kRowsPerPass & 1;
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        const bool reads = is_present && (panel < kPanels - 1 || has_last_piece);
        if (has_piece(lane, panel)) copy_piece<C, copy_vector>(place(pass, panel), from + C::stored(64 * panel), reads);
      }
    }
  }
};

}  // namespace opreg::persistent
