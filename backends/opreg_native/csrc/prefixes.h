// Which shared prefixes are worth reading once. The GPU's planner and the CPU's follow the same rule.
//
// Sorted by their block tables, the sequences that share a prefix are neighbours. A run is a range of keys that some
// neighbours share. They are found level by level: each level's runs begin where the last one's ended, and end where
// their sequences part. What is left of a sequence is its own.
#pragma once

#include "mask.h"

namespace opreg::prefix {

constexpr int kMostQueries = 16;  // a sequence with more reuses its keys enough by itself
constexpr int kSharedLevels = 6;
constexpr int kRunAlignment = 16;  // keys

// Keys. It grows, so that many short runs do not use up the levels.
OPREG_INLINE constexpr int shortest_run(int level) { return 128 << (level > 1 ? level - 1 : 0); }

// What all of a sequence's queries see, whatever their tree is. It begins and ends on the alignment.
template <class Lengths>
OPREG_INLINE KeyRange shareable_keys(const Mask& mask, const Lengths& lengths) {
  if (lengths.queries == 0 || lengths.queries > kMostQueries) return {0, -1};
  const int first = mask.keys_of(lengths, lengths.queries - 1).first + kRunAlignment - 1;
  return {first & -kRunAlignment, (max(lengths.keys - lengths.queries, 0) & -kRunAlignment) - 1};
}

}  // namespace opreg::prefix
