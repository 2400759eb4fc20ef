// What a block's consumers find out for its scheduler, in shared memory. They have the threads and the registers.
#pragma once

#include "attention/persistent/plan.cuh"

namespace opreg::persistent {

// What the scheduler needs to the end.
struct PlannedBatch {
  Plan plan;
  bool have_valid_bounds;
};

// Each warp counts the work of a run of consecutive sequences, and the first then plans. The padding after the last
// sequence counts as one.
template <class T>
struct BatchSummary {
  static constexpr int kWarps = T::kWarps - T::kProducerWarps;
  static constexpr int kThreads = 32 * kWarps;
  WorkCount counts[kWarps];
  Sequence sequences[kThreads];  // if there are no more

  __device__ static int run_length(const Batch<T>& p) {
    return (static_cast<unsigned>(p.sequences) / kThreads + 1) * 32;
  }

  __device__ void take(const Batch<T>& p, int thread) {
    const int warp = uniform(thread / 32);
    const int first = warp * run_length(p);
    const int stop = min(first + run_length(p), p.sequences + 1);
    WorkCount own{};
    for (int i = first; i < stop; i += 32) {
      const Sequence s = read_sequence<true>(p, i + thread % 32);
      sequences[thread] = s;
      own.add(p, p.checked(s, true));
    }
    if (first < stop) own = own.of_all_lanes();
    if (thread % 32 == 0) counts[warp] = own;
  }

  // By the first warp, once all have taken their part.
  __device__ void plan(const Batch<T>& p, int thread, PlannedBatch& planned) {
    WorkCount own = counts[0];
    if (p.sequences >= 32) own = (thread < kWarps ? counts[thread] : WorkCount{}).of_all_lanes();
    const bool have_valid_bounds = !own.has_invalid_bounds;
    if (!have_valid_bounds) {
      __syncwarp();
      own = {};
      own.add(p, p.checked({p.sequences}, false));
      if (thread < kWarps) counts[thread] = thread == p.sequences / run_length(p) ? own : WorkCount{};
    }
    const Plan plan = Plan::of(p, own);
    if (thread == 0) planned = {plan, have_valid_bounds};
  }
};

}  // namespace opreg::persistent
