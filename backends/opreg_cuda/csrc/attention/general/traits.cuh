// The tiles of the general kernel, and its shared memory. general.py chooses the sizes that fit a GPU.
#pragma once

#include "attention/params.cuh"

namespace opreg::general {

constexpr int kWarps = 4;
constexpr int kThreads = 32 * kWarps;

template <class Base, int kRows_, int kKeys_, int kSlots_, int kBlocksPerSm_>
struct Traits : Base {
  static constexpr int kRows = kRows_;    // (token, query head) pairs that share one read of the keys
  static constexpr int kKeys = kKeys_;    // of one step
  static constexpr int kSlots = kSlots_;  // of the ring through which tiles of keys and of values pass in turn
  static constexpr int kBlocksPerSm = kBlocksPerSm_;
  static constexpr int kKeyAlignment = 1;
  static constexpr int kStripSteps = 0;  // a batch-invariant call is not split

  static constexpr int kWarpRows = kRows / kWarps;
  static constexpr int kFragments = kWarpRows / 16;  // of rows, in each warp
  // An MMA takes 16 channels, so a head is padded with zeros.
  static constexpr int kKeyChannels = ceil_div(Base::kHeadSize, 16) * 16;
  static constexpr int kValueChannels = ceil_div(Base::kValueSize, 16) * 16;
  static constexpr int kChannels = std::max(kKeyChannels, kValueChannels);
  // An odd number of 16-byte pieces, so the eight rows of an ldmatrix lie in different banks.
  using Row = typename Base::Element[kChannels + 8];

  static_assert(kRows % (16 * kWarps) == 0 && kRows <= kThreads && (kKeys == 32 || kKeys == 64) && kSlots >= 2);
  static_assert((Base::kHeadSize | Base::kValueSize) * sizeof(typename Base::Stored) % 16 == 0);
};

// The ring holds what the MMAs read or, for float8 and codes, the bytes from which that is made.
template <class T, bool kNarrow = T::kNarrow>
struct Tiles {
  typename T::Row ring[T::kSlots][T::kKeys];
};

template <class T>
struct Tiles<T, true> {
  static constexpr int kRowBytes = std::max(T::Keys::stored(T::kKeyChannels), T::Values::stored(T::kValueChannels));
  typename T::Stored ring[T::kSlots][T::kKeys][kRowBytes + (T::kPacked ? 16 : 0)];  // with room for the header
  typename T::Row widened[2][T::kKeys];                                             // keys, values
};

template <class T>
struct Shared {
  typename T::Row queries[T::kRows];  // and in the end the results
  Tiles<T> tiles;
};

}  // namespace opreg::general
