// What a kernel knows of one sequence.
#pragma once

#include "arch/warp.cuh"

namespace opreg {

// In place of a length, in a call that `leaves_out`: another launch writes this sequence's rows.
constexpr int kLeftOut = -2;

struct Sequence {
  int index;
  int q_start, queries, k_start, keys;
  bool has_valid_bounds;  // if any sequence lacks them, the whole result is NaN
  bool is_invalid;        // its length or a block is out of range, so its own rows are NaN
  bool is_shared;         // it is a run of keys that several share. `q_start` then counts the plan's tokens

  __device__ bool operator==(const Sequence& other) const {
    return q_start == other.q_start && queries == other.queries && k_start == other.k_start && keys == other.keys &&
           has_valid_bounds == other.has_valid_bounds && is_invalid == other.is_invalid;
  }

  // Sequence i, in a warp whose lane i holds it. Lane 31 holds one past the end.
  __device__ Sequence from_lane(int i) const {
    const auto fetch = [&](int own) { return __shfl_sync(kAllLanes, own, min(i, 31)); };
    return {i,
            fetch(q_start),
            fetch(queries),
            fetch(k_start),
            fetch(keys),
            fetch(has_valid_bounds) != 0,
            fetch(is_invalid) != 0};
  }
};

}  // namespace opreg
