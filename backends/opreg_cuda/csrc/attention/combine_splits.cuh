// Combining a tile's partial results. Each split's block takes an equal share of the tile's elements, in quads of four.
// The block has two crews, which take half of a share each, or the shares of two tiles. Neighbouring threads read
// neighbouring quads. Where there are fewer quads than threads, teams of threads divide the splits between them. The
// order of the sums depends only on the job, so the bits are the same on every run.
#pragma once

#include "attention/job.cuh"
#include "attention/strips.cuh"

namespace opreg {

constexpr int kCrewThreads = 128;
constexpr int kCombiningThreads = 2 * kCrewThreads;
constexpr int kFirstCrewsBarrier = 13;  // a named one

template <class T>
class SplitCombiner {
 public:
  using Scratch = Partial[kCombiningThreads];

  // `thread` counts through both crews.
  __device__ SplitCombiner(const JobParams<T>& p, const Job& job, unsigned thread, bool takes_half)
      : p_(p), job_(job), thread_(thread % kCrewThreads), crew_(thread / kCrewThreads) {
    const unsigned quads = job.rows * kQuads;
    const unsigned share = ceil_div(quads, kLineQuads * job.splits) * kLineQuads;
    first_ = job.split * share + (takes_half ? crew_ * share / 2 : 0);
    stop_ = min(first_ + (share >> takes_half), quads);
    places_ = job.splits;
    if constexpr (T::kStripSteps > 0) {
      // Splits must meet their partners of strips.cuh. Any multiple of twice their number parts them as key 0 does.
      origin_ = StripSplits<T>(p, job.sequence, job.splits).first;
      places_ = 1 << 32 - __clz(min(origin_, job.splits) + job.splits - 1);
    }
  }

  // By a whole crew. `scratch` is in shared memory.
  __device__ void run(Scratch& scratch) const {
    if (places_ <= kLoads / 4) return alone<4>();
    if (places_ <= kLoads / 2) return alone<2>();
    in_teams(scratch + crew_ * kCrewThreads);
  }

 private:
  static constexpr unsigned kQuads = T::kValueSize / 4;
  static constexpr unsigned kLineQuads = 8;  // of a cache line
  static constexpr int kLoads = 16;          // that a thread has in flight

  __device__ void sync() const { barrier_sync<kCrewThreads>(kFirstCrewsBarrier + crew_); }

  template <int N>
  __device__ static Partial in_pairs(const Partial* parts) {
    if constexpr (N == 1) {
      return *parts;
    } else {
      return in_pairs<N / 2>(parts).paired_with(in_pairs<N / 2>(parts + N / 2));
    }
  }

  template <int N>
  __device__ static void add(Partial& sum, const Partial (&parts)[N]) {
    if constexpr (T::kStripSteps > 0) {
      sum = in_pairs<N>(parts);  // there is only one round
    } else {
      sum.add(parts);
    }
  }

  __device__ Partial read(unsigned quad, int place) const {
    const int split = T::kStripSteps > 0 && place < places_ ? place - origin_ & places_ - 1 : place;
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
    for (unsigned quad = first_ + thread_; quad < stop_; quad += kAtOnce * kCrewThreads) {
      Partial parts[kAtOnce][kLoads / kAtOnce];
#pragma unroll
      for (int i = 0; i < kLoads; ++i)
        parts[i % kAtOnce][i / kAtOnce] = read(quad + i % kAtOnce * kCrewThreads, i / kAtOnce);
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        Partial sum;
        add(sum, parts[i]);
        finish(sum, quad + i * kCrewThreads);
      }
    }
  }

  __device__ void in_teams(Partial* scratch) const {
    int shift = 0;  // there are 2^shift teams
    while ((kLoads << shift) < places_ && (kCrewThreads >> shift) > kLineQuads) ++shift;
    const int width = kCrewThreads >> shift;
    const int team = thread_ << shift >> 7;
    static_assert(kCrewThreads == 1 << 7);
#pragma unroll 1
    for (unsigned first = first_; first < stop_; first += width) {
      const unsigned quad = first + (thread_ & (width - 1));
      Partial sum;
#pragma unroll 1
      for (int place = team * kLoads; place < places_; place += kLoads << shift) {
        Partial parts[kLoads];
#pragma unroll
        for (int i = 0; i < kLoads; ++i) parts[i] = read(quad, place + i);
        add(sum, parts);
      }
#pragma unroll 1
      for (int distance = 1; distance < 1 << shift; distance *= 2) {
        if ((team & 2 * distance - 1) == distance) scratch[thread_] = sum;
        sync();
        if ((team & 2 * distance - 1) == 0) sum = sum.paired_with(scratch[thread_ + distance * width]);
      }
      if (team == 0) finish(sum, quad);
      if (shift > 0) sync();
    }
  }

  const JobParams<T>& p_;
  const Job job_;
  const int thread_, crew_;
  unsigned first_, stop_;  // quads, counted row by row
  int places_;             // for splits, some of them empty
  int origin_ = 0;         // the first split's place, but for wrapping round
};

}  // namespace opreg
