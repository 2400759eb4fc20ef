// Summing a job's strips in pairs; strips.cuh says why. A sum of 2^n strips waits for its partner in level n of the
// block's stack, in the workspace. Each thread reads only what it wrote, so L1 may serve it.
#pragma once

#include "attention/persistent/plan.cuh"
#include "attention/persistent/queue.cuh"

namespace opreg::persistent {

// What a thread holds of two rows: N elements of an accumulator, and each row's max and whole sum.
template <class T, int N>
class StripStack {
  static_assert(N % 4 == 0 && N / 4 + 1 == Batch<T>::kStackQuads);

 public:
  __device__ StripStack(const Batch<T>& p, float (&sums)[N], float2 (&rows)[2]) : p_(p), sums_(sums), rows_(rows) {}

  // Adds the earlier strips that are due. After the job's last strip that is all of them; else the sum is put away.
  __device__ void push(const QueuedJob<T>& job, unsigned strip, bool is_last) const {
    const unsigned differing = strip ^ job.mask.keys.first / kStripKeys<T>;
    const unsigned in_job = differing ? ~0u >> __clz(differing) : 0;
#pragma unroll 1
    for (unsigned due = strip & in_job & (is_last ? ~0u : ~(strip + 1)); due; due &= due - 1) add(__ffs(due) - 1);
    if (!is_last) put(__ffs(~strip) - 1);
  }

 private:
  __device__ float4* place(int level) const {
    const int own = fresh_thread_index() - (32 * T::kWarps - kCombiningThreads);
    return p_.stacks + (level * gridDim.x + blockIdx.x) * Batch<T>::kStackQuads * kCombiningThreads + own;
  }

  __device__ void put(int level) const {
    float4* to = place(level);
    __stwb(to, {rows_[0].x, rows_[0].y, rows_[1].x, rows_[1].y});
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      __stwb(to += kCombiningThreads, {sums_[i], sums_[i + 1], sums_[i + 2], sums_[i + 3]});
    }
  }

  __device__ void add(int level) const {
    const float4* from = place(level);
    const float4 rows = *from;
    const Pairing upper(rows_[0].x, rows.x), lower(rows_[1].x, rows.z);
    rows_[0] = {upper.max, upper(rows_[0].y, rows.y)};
    rows_[1] = {lower.max, lower(rows_[1].y, rows.w)};
#pragma unroll
    for (int i = 0; i < N; i += 4) {
      const float4 earlier = *(from += kCombiningThreads);
      sums_[i] = upper(sums_[i], earlier.x);
      sums_[i + 1] = upper(sums_[i + 1], earlier.y);
      sums_[i + 2] = lower(sums_[i + 2], earlier.z);
      sums_[i + 3] = lower(sums_[i + 3], earlier.w);
    }
  }

  const Batch<T>& p_;
  float (&sums_)[N];
  float2 (&rows_)[2];
};

}  // namespace opreg::persistent
