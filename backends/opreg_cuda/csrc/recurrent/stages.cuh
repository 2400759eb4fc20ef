// What the warpgroups of `scan` share: a ring of stages, each with one chunk's operands.
#pragma once

#include <algorithm>

#include "delta_rule.h"
#include "recurrent/sources.cuh"

namespace opreg {

constexpr int kGroupRows = 64;  // of a state, which one warpgroup keeps

// On Hopper, a second warpgroup of the state gets registers from the loader.
template <class T>
constexpr int kStateGroups = T::kIsHopper ? 2 : 1;

template <class T>
constexpr int kScanThreads = 128 * (kStateGroups<T> + 1);

// One chunk of some rows of one head's state.
struct Task {
  int begin, tokens;  // none, after the block's last task
  int head, first_row, rows;
  bool is_first;  // of its job, or it has no tokens. It starts from `slot`, or from 0 if that is negative
  int64_t slot;
  int64_t before, after;  // the slots for the state before and after the chunk, or -1
};

template <class T>
struct Stage {
  SwizzledTile<kChunk, T::kKeySize> rows[kStoresRows<T> ? kRowKinds : kKeysToEnd];
  SwizzledTile<kChunk, kChunk> triangles[kTriangles];
  SwizzledTile<kChunk, kGroupRows> values[kStateGroups<T>];  // and then the results
  Factors<T> factors;
};

// Steps count on without end. At each step's barrier, its stage is full and the step before is done.
template <class T>
struct ScanShared {
  static constexpr int kStages = std::min<int>((T::kSharedBytes - 1024) / sizeof(Stage<T>), 3);

  __device__ Stage<T>& stage(unsigned step) { return stages[step % kStages]; }
  __device__ Task& task(unsigned step) { return tasks[step % 4]; }
  __device__ static void meet() {
    __syncwarp();
    barrier_sync<kScanThreads<T>>(1);
  }

  Stage<T> stages[kStages];
  Arrival<T> arrivals[kStages];
  Task tasks[4];  // one more than the stages, since a task outlasts its stage
};

template <class T>
struct ScanParams {
  Rule<T> rule;
  Workspace<T> workspace;
  Source<T> values;
  Source<T> rows[kStoresRows<T> ? 1 : 2];  // the records', or the keys and the queries
};

}  // namespace opreg
