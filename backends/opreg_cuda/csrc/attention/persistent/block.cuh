// What the blocks of every persistent kernel do alike. The first T::kProducerWarps are the producer: one schedules,
// and the others load. The remaining warpgroups are the consumers, which first summarise and plan the batch.
//
// A small batch is summarised and planned while the kernel before may still run, from lengths that are only a guess.
// The plan stands if they have not changed when that kernel has ended. A step's later layers need neither; see
// record.cuh.
#pragma once

#include "arch/pdl.cuh"
#include "attention/persistent/scheduler.cuh"
#include "attention/prefix/merge.cuh"

namespace opreg::persistent {

template <class T>
class Block {
 public:
  // `summary` may share its memory with anything that is first written for a job.
  __device__ Block(const Batch<T>& p, JobQueue<T>& jobs, PlannedBatch& planned, BatchSummary<T>& summary)
      : p_(p), jobs_(jobs), planned_(planned), summary_(summary) {}

  // By all threads, before all else but initialising the barriers. Returns whether there is any work.
  __device__ bool begin() {
    if (prefix::merge<true>(p_)) {
      p_.record.note_nothing();
      return false;
    }
    if (T::kPaged && p_.record.is_kept) {
      p_.record.prefetch_jobs();
      await_inputs();
      requested_ = p_.record.request(0);
      replays_ = uniform(confirm(p_.record.fits(p_)));
      if (replays_ && uniform(threadIdx.x / 32) == 0) queue_recorded(0, requested_);
    }
    return true;
  }

  // By the producer. The barriers must be initialised by its first thread. `load(warp)` does all of a loader's work.
  template <class Load>
  __device__ void produce(Load load) const {
    shrink_registers<T::kProducerRegisters>();
    const int warp = uniform(threadIdx.x / 32);
    if (warp == 0) return replays_ ? replay() : schedule();
    if (!replays_) {
      sync();
      if (guesses() && !confirm(true)) sync();
      await_inputs();
    }
    load(warp - 1);
  }

  // By the consumers, before their jobs.
  __device__ void summarise() const {
    const int thread = threadIdx.x - 32 * T::kProducerWarps;
    for (bool is_guess = guesses(); !replays_; is_guess = false) {
      if (!is_guess) await_inputs();
      summary_.take(p_, thread);
      sync();
      if (uniform(thread) == 0) {
        summary_.plan(p_, thread, planned_);
        jobs_.is_planned.arrive();
      }
      if (!is_guess) break;
      await_inputs();
      if (confirm(thread > p_.sequences || read_sequence<true>(p_, thread) == summary_.sequences[thread])) break;
    }
    if (blockIdx.x == 0 && thread < 32) p_.reset_counters();
    if (T::kPaged) p_.record.note_sequences(p_, thread, BatchSummary<T>::kThreads);
  }

 private:
  __device__ bool guesses() const { return p_.sequences < BatchSummary<T>::kThreads; }
  __device__ static void sync() { barrier_sync<32 * T::kWarps>(0); }
  __device__ static bool confirm(bool vote) { return barrier_all<32 * T::kWarps>(0, vote); }

  // A job is drawn only when the one before is nearly loaded, so that none is hoarded; after a short job, one sooner.
  __device__ void schedule() const {
    Publisher<T> publisher(p_, jobs_);
    Scheduler<T> scheduler(p_, planned_.plan, publisher);
    int steps = 0;
    bool is_guess = guesses();
    for (uint32_t n = 0;;) {
      if (n == 0) {
        sync();
        jobs_.is_planned.await(is_guess != guesses());
        scheduler.start(summary_, planned_.have_valid_bounds, is_guess);
      }
      Share share{};
      const bool exists = scheduler.next(share);
      QueuedJob<T> job{};
      if (exists && !T::kHasTokenMasks) job = share.queued(p_);
      if (exists && n > 0) p_.prefetch_queries(share.job);
      if (is_guess) {
        is_guess = false;
        if (!confirm(scheduler.end_guess())) continue;
      }
      if (n == 0) await_inputs();
      if (exists && T::kHasTokenMasks) job = share.queued(p_);
      scheduler.forget_summary();
      steps += job.steps;
      if (T::kPaged) p_.record.note_job(n, {job, share.start, share.stop, share.whole}, steps);
      publisher.publish(n, job);
      if (!exists) return publisher.settle();
      const bool is_long = job.steps > JobQueue<T>::kStepsOfNotice;
      if (n > 0) jobs_.await_nearly_loaded(n - 1);
      if (is_long) jobs_.await_nearly_loaded(n);
      ++n;
    }
  }

  __device__ void queue_recorded(uint32_t n, uint32_t own) const {
    if (!T::kHasTokenMasks) return jobs_.publish_words(n, own);
    const auto [job, start, stop, whole] = Record<T>::entry_of(own);
    jobs_.publish(n, job.rows > 0 ? Share{job, start, stop, whole}.queued(p_) : job);
  }

  __device__ void replay() const {
    Publisher<T> publisher(p_, jobs_);
    for (uint32_t n = 0, requested = requested_;; ++n) {
      const uint32_t own = requested;
      requested = p_.record.request(n + 1);
      if (n > 0) queue_recorded(n, own);
      const QueuedJob<T> job = Record<T>::entry_of(own).job;
      publisher.follow_up(n, job);
      if (job.rows == 0) return publisher.settle();
      if (n == 0) continue;
      p_.prefetch_queries(job);
      jobs_.await_nearly_loaded(n - 1);
    }
  }

  const Batch<T>& p_;
  JobQueue<T>& jobs_;
  PlannedBatch& planned_;
  BatchSummary<T>& summary_;
  bool replays_ = false;
  uint32_t requested_ = 0;  // of the first recorded job
};

}  // namespace opreg::persistent
