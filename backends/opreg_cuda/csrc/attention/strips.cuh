// Batch invariance with split keys. A sequence's keys are cut into strips, at multiples of T::kStripSteps steps. Each
// strip has a softmax of its own, and their results are summed in pairs: 0 with 1, 2 with 3, then those two sums, and
// so on. A strip that a row does not see changes nothing. A split is 2^n strips from a multiple of 2^n, so a row gets
// the same sums however it is split: those within a split from its block, and the others from the combiner.
#pragma once

#include "attention/sequence.cuh"

namespace opreg {

constexpr int kMostStripSplits = 128;  // that the combiner sums in pairs

template <class T>
constexpr int kStripKeys = std::max(T::kStripSteps, 1) * T::kKeys;

// The shortest splits of a sequence, of which there are at most `most`.
template <class T>
struct StripSplits {
  int shift = 0;  // each has 2^shift strips
  int first;      // counted from key 0
  int count;

  __device__ StripSplits(const Params<T>& p, const Sequence& s, int most) {
    const KeyRange seen = p.mask().keys_of_all(s);
    first = seen.first / kStripKeys<T>;
    int last = max(seen.last / kStripKeys<T>, first);
    for (; last - first >= min(most, kMostStripSplits); first /= 2, last /= 2) ++shift;
    count = last - first + 1;
  }

  __device__ KeyRange keys_of(int split) const {
    const int start = (first + split << shift) * kStripKeys<T>;
    return {start, split == count - 1 ? INT32_MAX : start + (kStripKeys<T> << shift) - 1};
  }
};

}  // namespace opreg
