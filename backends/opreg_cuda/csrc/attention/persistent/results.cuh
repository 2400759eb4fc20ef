// From a warpgroup's accumulator to the result, or to a partial result if the job's keys are split.
#pragma once

#include "attention/persistent/strip_stack.cuh"
#include "attention/store_row.cuh"
#include "packed/rotation.cuh"

namespace opreg::persistent {

// What a thread holds of one row: of every 8 channels from `first_channel` on, two.
template <class T, int N>
struct RowSums {
  float sums[N];
  int first_channel;
  float max, sum;

  __device__ void store(const JobParams<T>& p, const Job& job, int row) const {
    if (!T::kAttendsToRuns && job.splits == 1) {
      store_result(p, job, row);
    } else if (row < job.rows) {
      store_partial(p.partial_row(job, row), job.sequence.is_invalid);
    }
  }

 private:
  static constexpr int kChannels = std::min(4 * N, T::kValueSize);

  __device__ void store_result(const JobParams<T>& p, const Job& job, int row) const {
    const int t = fresh_thread_index() & 3;
    const int real_row = min(row, job.rows - 1);
    const bool stores_lse = row < job.rows && t == 0 && first_channel == 0;
    const int token = p.token_of(job, real_row);
    const float factor = finish_row(p, job.sequence, token, p.head_of(job, real_row), max, sum, stores_lse);
    store_row<kChannels>(row < job.rows, p.row_of(p.out, job, real_row) + first_channel,
                         [&](int i) { return result_of<T>(sums[i / 4 * 2 + i % 2], factor); });
  }

  __device__ void store_partial(PartialRow result, bool is_invalid) const {
    const int t = fresh_thread_index() & 3;
    if (t == 0 && first_channel == 0) *result.max_and_sum = {max, is_invalid ? NAN : sum};
    float2* to = reinterpret_cast<float2*>(result.quads) + first_channel / 2 + t;
#pragma unroll
    for (int j = 0; 8 * j < kChannels; ++j) __stwb(to + 4 * j, float2{sums[2 * j], sums[2 * j + 1]});
  }
};

// By a whole warp, whose threads each hold `row` and `row + 8`. Without strips, a job is one. `position` is its last
// step, counted from key 0.
template <class T, int N>
__device__ void finish_strip(const Batch<T>& p, const QueuedJob<T>& job, int row, int first_channel, float (&sums)[N],
                             float2 (&max_and_sum)[2], unsigned position, bool ends_job) {
  if constexpr (T::kStripSteps > 0) {
    if (row < job.rows) StripStack<T, N>(p, sums, max_and_sum).push(job, position / T::kStripSteps, ends_job);
    __syncwarp();
    if (!ends_job) return;
  }
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    RowSums<T, N / 2> own{{}, first_channel, max_and_sum[r].x, max_and_sum[r].y};
#pragma unroll
    for (int i = 0; i < N / 2; ++i) own.sums[i] = sums[i / 2 * 4 + 2 * r + i % 2];
    if constexpr (T::Values::kRotated) {  // the next wgmma ignores them, but would keep their registers in use
#pragma unroll
      for (int i = 0; i < N / 2; ++i) sums[i / 2 * 4 + 2 * r + i % 2] = 0;
    }
    unrotate_sums<T>(own.sums);  // of a copy, or ptxas would serialise the wgmmas
    own.store(p, job, row + 8 * r);
  }
}

}  // namespace opreg::persistent
