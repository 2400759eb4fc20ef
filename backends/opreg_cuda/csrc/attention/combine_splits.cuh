// Combining a tile's partial results. Each split's block takes an equal share of the tile's elements, in quads of four.
// Neighbouring threads read neighbouring quads. Where a share has fewer quads than there are threads, teams of threads
// divide the splits between them. The order of the sums depends only on the job, so the bits are the same on every run.
#pragma once

#include "attention/job.cuh"

namespace opreg {

constexpr int kCombiningThreads = 256;
constexpr int kCombiningBarrier = 15;  // a named one

template <class T>
class SplitCombiner {
 public:
  using Scratch = Partial[kCombiningThreads];

  __device__ SplitCombiner(const JobParams<T>& p, const Job& job, int thread) : p_(p), job_(job), thread_(thread) {
    const unsigned quads = job.rows * kQuads;
    const unsigned share = ceil_div(quads, kLineQuads * job.splits) * kLineQuads;
    first_ = job.split * share;
    stop_ = min(first_ + share, quads);
  }

  __device__ static void sync() { barrier_sync<kCombiningThreads>(kCombiningBarrier); }

  // By all threads. `scratch` is in shared memory.
  __device__ void run(Scratch& scratch) const {
    if (job_.splits <= kLoads / 4) return alone<4>();
    if (job_.splits <= kLoads / 2) return alone<2>();
    in_teams(scratch);
  }

 private:
  static constexpr unsigned kQuads = T::kValueSize / 4;
  static constexpr unsigned kLineQuads = 8;  // of a cache line
  static constexpr int kLoads = 16;          // that a thread has in flight

  __device__ Partial read(unsigned quad, int split) const {
    if (quad >= stop_ || split >= job_.splits) return {};
    return Partial::read(p_.partials[job_.partial_of(split)].result, quad / kQuads, quad % kQuads);
  }

  __device__ void finish(const Partial& sum, unsigned quad) const {
    if (quad >= stop_) return;
    sum.finish(p_, job_.sequence, p_.token_of(job_, quad / kQuads), p_.head_of(job_, quad / kQuads), quad % kQuads);
  }

  // Each thread reads all splits of kAtOnce quads.
  template <int kAtOnce>
  __device__ void alone() const {
#pragma unroll 1
    for (unsigned quad = first_ + thread_; quad < stop_; quad += kAtOnce * kCombiningThreads) {
      Partial parts[kAtOnce][kLoads / kAtOnce];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        parts[i % kAtOnce][i / kAtOnce] = read(quad + i % kAtOnce * kCombiningThreads, i / kAtOnce);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        Partial sum;
        sum.add(parts[i]);
        finish(sum, quad + i * kCombiningThreads);
      }
    }
  }

  __device__ void in_teams(Scratch& scratch) const {
    int shift = 0;  // there are 2^shift teams
    while ((kLoads << shift) < job_.splits && (kCombiningThreads >> shift) > kLineQuads) ++shift;
    const int width = kCombiningThreads >> shift;
    const int team = thread_ << shift >> 8;
    static_assert(kCombiningThreads == 1 << 8);
#pragma unroll 1
    for (unsigned first = first_; first < stop_; first += width) {
      const unsigned quad = first + (thread_ & (width - 1));
      Partial sum;
#pragma unroll 1
      for (int split = team; split < job_.splits; split += kLoads << shift) {
        Partial parts[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) parts[i] = read(quad, split + (i << shift));
        sum.add(parts);
      }
      if (shift > 0) {
        scratch[thread_] = sum;
        sync();
        if (team == 0) sum = sum_of_teams(scratch, width);
        sync();
      }
      if (team == 0) finish(sum, quad);
    }
  }

  __device__ Partial sum_of_teams(const Scratch& scratch, int width) const {
    Partial sum;
#pragma unroll 1
    for (int first = thread_; first < kCombiningThreads; first += 4 * width) {
      Partial parts[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (first + i * width < kCombiningThreads) parts[i] = scratch[first + i * width];
      }
      sum.add(parts);
    }
    return sum;
  }

  const JobParams<T>& p_;
  const Job job_;
  const int thread_;
  unsigned first_, stop_;  // quads, counted row by row
};

}  // namespace opreg
