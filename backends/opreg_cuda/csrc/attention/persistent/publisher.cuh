// Hands a block's jobs to its other warps, and notes what the end will need. One warp does all of this.
#pragma once

#include "attention/paged_kv.cuh"
#include "attention/persistent/plan.cuh"

namespace opreg::persistent {

// By a whole warp. Returns the count before.
__device__ inline int count_up(int& counter) { return uniform(threadIdx.x % 32 == 0 ? atomicAdd(&counter, 1) : 0); }

template <class T>
class Publisher {
 public:
  __device__ Publisher(const Batch<T>& p, JobQueue<T>& queue) : p_(p), queue_(queue) {}

  __device__ int split_count() const { return split_count_; }

  __device__ void publish(uint32_t n, const QueuedJob<T>& job) {
    queue_.publish(n, job);
    follow_up(n, job);
  }

  // Of a job that is in the queue.
  __device__ void follow_up(uint32_t n, const QueuedJob<T>& job) {
    if (job.rows == 0) return;
    if (job.splits > 1 && threadIdx.x % 32 == 0) queue_.split_jobs[split_count_] = job;
    split_count_ += job.splits > 1;
    if (T::kPaged && !T::kHasTokenMasks && p_.count_tiles(job.sequence) > 1 && lacks_a_block(job.sequence)) {
      queue_[n].report_missing_block();
    }
    __syncwarp();
    if (n > 0 || job.steps > JobQueue<T>::kStepsOfNotice) check_in();  // else the end may be urgent
  }

  // After the last job.
  __device__ void settle() {
    check_in();
    if (threadIdx.x % 32 != 0) return;
    queue_.split_count = split_count_;
    queue_.combines_for_others = combines_for_others_;
    queue_.is_settled.arrive();
  }

  // Once, before the block uses any counter.
  __device__ void check_in() {
    if (has_checked_in_) return;
    await_inputs();
    p_.counters->is_reset.await();
    __syncwarp();
    const int before = count_up(p_.counters->started);
    const bool is_last = before % Counters::kOneLeft == gridDim.x - 1;
    if (is_last) p_.counters->is_reset.lower();
    has_checked_in_ = true;
    combines_for_others_ = is_last && before >= Counters::kOneLeft;
  }

 private:
  // Among the keys that only some of its tiles see; the loaders find the others. A run of jobs looks only once.
  __device__ bool lacks_a_block(const Sequence& s) {
    if (s.index != checked_) {
      const KeyRange seen = p_.mask().keys_of_all(s);
      const bool has_window = p_.window < s.keys;
      bool is_missing = false;
#pragma unroll 1
      for (int end = !has_window; end < 1 + p_.causal; ++end) {
        const KeyRange keys = end ? KeyRange{s.keys - s.queries, s.keys} : KeyRange{0, seen.first + s.queries};
        is_missing |= finds_missing_block(p_, s, keys.within(seen));
      }
      checked_ = s.index;
      lacks_a_block_ = __any_sync(kAllLanes, is_missing);
    }
    return lacks_a_block_;
  }

  const Batch<T>& p_;
  JobQueue<T>& queue_;
  int split_count_ = 0;
  int checked_ = -1;
  bool lacks_a_block_ = false;
  bool has_checked_in_ = false;
  bool combines_for_others_ = false;
};

}  // namespace opreg::persistent
