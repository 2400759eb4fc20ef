// The first kernel, of one block. It reads the lengths, and decides how long a split may be: each lane of a warp
// estimates the batch's time under another limit, and the shortest wins. Work is counted in steps of kKeys keys.
#pragma once

#include "arch/pdl.cuh"
#include "attention/general/plan.cuh"

namespace opreg::general {

constexpr int kPlannerWarps = 16;
constexpr int kPlannerThreads = 32 * kPlannerWarps;
constexpr int kNoLimit = 1 << 30;
// Estimates from the bytes that they move, not yet fitted to measurements.
constexpr float kStepsPerJob = 1;           // what starting and ending a job costs
constexpr float kStepsPerPartialRow = .03;  // what writing and combining a partial result's row costs
constexpr int kRowsPerSplitStep = 16;       // a split has at least one step more than its rows over this

// A sequence's work.
struct Work {
  int columns;  // tiles, of all KV heads
  int rows;     // of its fullest tile
  int steps;    // of its longest tile

  __device__ int count_splits(int limit) const {
    return max(1, min(ceil_div(steps, limit), steps / (1 + rows / kRowsPerSplitStep)));
  }

  __device__ Work from_lane(int lane) const {
    return {__shfl_sync(kAllLanes, columns, lane), __shfl_sync(kAllLanes, rows, lane),
            __shfl_sync(kAllLanes, steps, lane)};
  }
};

// The jobs that some sequences make. It is summed in a fixed order, so the same batch always gets the same plan.
struct Load {
  float jobs, partials, steps, longest;

  __device__ static Load of(const Work& work, int limit) {
    if (work.columns == 0) return {};
    const int splits = work.count_splits(limit);
    const float jobs = static_cast<float>(work.columns) * splits;
    const float length = ceil_div(work.steps, splits) + kStepsPerJob + (splits > 1) * work.rows * kStepsPerPartialRow;
    return {jobs, splits > 1 ? jobs : 0, jobs * length, length};
  }

  __device__ void add(const Load& other) {
    jobs += other.jobs;
    partials += other.partials;
    steps += other.steps;
    longest = fmaxf(longest, other.longest);
  }

  // Equal jobs run in waves. Unequal ones end at most the longest after the mean.
  __device__ float estimate_time(int slots) const {
    return fminf(ceilf(jobs / slots) * longest, steps / slots + longest);
  }
};

// For each lane, the sum over the same lane of all warps.
__device__ inline Load sum_over_warps(const Load& own) {
  __shared__ Load loads[kPlannerWarps][32];
  loads[threadIdx.x / 32][threadIdx.x % 32] = own;
  __syncthreads();
  Load sum{};
  for (const auto& warp : loads) sum.add(warp[threadIdx.x % 32]);
  __syncthreads();
  return sum;
}

// The sum over the threads before this one, plus `total`, to which all threads' values are then added.
__device__ inline int2 exclusive_scan(int2 own, int2& total) {
  __shared__ int2 warp_sums[kPlannerWarps];
  const int lane = threadIdx.x % 32;
  int2 sum = own;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int2 before = {__shfl_up_sync(kAllLanes, sum.x, distance), __shfl_up_sync(kAllLanes, sum.y, distance)};
    if (lane >= distance) sum = {sum.x + before.x, sum.y + before.y};
  }
  if (lane == 31) warp_sums[threadIdx.x / 32] = sum;
  __syncthreads();
  int2 result;
  for (int warp = 0; warp < kPlannerWarps; ++warp) {
    if (warp == threadIdx.x / 32) result = {total.x + sum.x - own.x, total.y + sum.y - own.y};
    total = {total.x + warp_sums[warp].x, total.y + warp_sums[warp].y};
  }
  __syncthreads();
  return result;
}

template <class T>
struct Planner {
  const Plan<T>& p;
  bool has_valid_bounds = true;

  __device__ void run() {
    Load unsplit{};
    for (int i = threadIdx.x; i <= p.sequences; i += kPlannerThreads) {
      const Sequence s = read_sequence(p, i);
      has_valid_bounds &= s.has_valid_bounds;
      unsplit.add(Load::of(work_of(s), kNoLimit));
    }
    has_valid_bounds = __syncthreads_and(has_valid_bounds);
    const float share = sum_over<32>(sum_over_warps(unsplit).steps) / p.slots;
    write_entries(choose_limit(share));
  }

  __device__ Sequence sequence(int i) const { return p.checked(read_sequence(p, i), has_valid_bounds); }

  // `key_range` is left out, so a tile may have fewer steps.
  __device__ Work work_of(const Sequence& s) const {
    const int rows = min(s.queries * p.group, T::kRows);
    const int keys = min(s.keys, p.window + static_cast<int>(p.by_group.quotient(rows)));
    return {p.count_tiles(s) * p.key.count, rows, ceil_div(keys, T::kKeys)};
  }

  // The limits run from a quarter of each slot's share of the steps to over three times it. The last lane has none.
  __device__ int choose_limit(float share) const {
    const int lane = threadIdx.x % 32;
    const int limit = lane == 31 ? kNoLimit : fminf(fmaxf(ceilf(share * exp2f(lane / 8.f - 2)), 1), kNoLimit);
    Load load{};
    for (int first = threadIdx.x / 32; first <= p.sequences; first += kPlannerThreads) {
      const Work own = work_of(sequence(first + lane * kPlannerWarps));
      const int count = min(32, (p.sequences - first) / kPlannerWarps + 1);
      for (int i = 0; i < count; ++i) load.add(Load::of(own.from_lane(i), limit));
    }
    load = sum_over_warps(load);
    const float time = load.partials <= p.capacity ? load.estimate_time(p.slots) : INFINITY;
    const unsigned order = __float_as_uint(time);  // positive floats compare as their bits do
    const unsigned fastest = __ballot_sync(kAllLanes, order == __reduce_min_sync(kAllLanes, order));
    return __shfl_sync(kAllLanes, limit, 31 - __clz(fastest));
  }

  __device__ void write_entries(int limit) const {
    int2 total = {0, 0};  // jobs, partial results
    for (int first = 0; first <= p.sequences; first += kPlannerThreads) {
      const Sequence s = sequence(first + threadIdx.x);
      const Work work = work_of(s);
      const int splits = work.count_splits(limit);
      const int jobs = work.columns * splits;
      const int2 before = exclusive_scan({jobs, splits > 1 ? jobs : 0}, total);
      if (s.index <= p.sequences) p.entries[s.index] = {s, splits, before.x, before.y, false};
    }
    if (threadIdx.x == 0) *p.totals = {total.x, total.y, false};
  }
};

template <class T>
__global__ void __launch_bounds__(kPlannerThreads) plan(const __grid_constant__ Plan<T> p) {
  admit_next_kernel();
  await_inputs();
  Planner<T>{p}.run();
}

}  // namespace opreg::general
