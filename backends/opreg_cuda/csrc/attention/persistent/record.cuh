// Planning once a step. In a step's first layer, each block notes the jobs that it does, those that it drew included.
// The later layers do the same jobs, without a summary, a plan or tickets. That saves a small call 3 to 8 us.
//
// The record also has the sequences that it was made for. If any differs, or a block's jobs were too many to note, all
// blocks schedule as if there were no record. A launch either writes it or reads it, so they all come to one verdict.
#pragma once

#include "attention/persistent/queue.cuh"

namespace opreg::persistent {

template <class T>
class Record {
 public:
  // The masks of single tokens may differ in each layer, so a job's keys must follow from its share.
  struct alignas(16) Entry {
    QueuedJob<T> job;
    int start, stop, whole;
  };

  bool is_due = false, is_kept = false;

  Record(const Arguments& arguments, int sequences, int blocks) {
    if (!T::kPaged || !arguments.job_record || blocks > 32 * T::kWarps) return;
    is_due = arguments.makes_plans;
    is_kept = !is_due;
    entries_ = arguments.job_record.data<Entry>();
    is_whole_ = reinterpret_cast<int*>(entries_ + blocks * kMostJobs);
    sequences_ = reinterpret_cast<Sequence*>(is_whole_ + blocks);
    const auto* end = reinterpret_cast<const char*>(sequences_ + sequences + 1);
    if (arguments.job_record.size(0) < end - arguments.job_record.data<char>()) {
      throw std::logic_error("the record has no room");
    }
  }

  // Writing, after `await_inputs`.

  __device__ void note_sequences(const JobParams<T>& p, int thread, int threads) const {
    if (!is_due || blockIdx.x + 1 < gridDim.x) return;
    for (int i = thread; i <= p.sequences; i += threads) sequences_[i] = p.checked(read_sequence(p, i), true);
  }

  // By a whole warp. The last job has no rows.
  __device__ void note_job(uint32_t n, const Entry& entry, int steps_so_far) const {
    if (!is_due || threadIdx.x % 32 != 0) return;
    if (n < kMostJobs) entries_[blockIdx.x * kMostJobs + n] = entry;
    if (entry.job.rows == 0) is_whole_[blockIdx.x] = n < kMostJobs && steps_so_far <= kMostSteps;
  }

  __device__ void note_nothing() const {
    if (is_due && threadIdx.x == 0) is_whole_[blockIdx.x] = false;
  }

  // Reading, past L1.

  // This thread's vote. All of the block's threads must take one.
  __device__ bool fits(const JobParams<T>& p) const {
    const int is_whole = threadIdx.x < gridDim.x ? __ldcg(is_whole_ + threadIdx.x) : 1;
    bool is_same = true;
#pragma unroll 1
    for (int i = threadIdx.x; i <= p.sequences; i += blockDim.x) {
      const auto noted = assembled<Sequence>([&](int word) { return word_of(sequences_ + i, word); });
      is_same &= p.checked(read_sequence(p, i), true) == noted;
    }
    return is_same && is_whole;
  }

  // Each lane of a warp requests one word of the block's job `n`, and `entry_of` puts them together.
  __device__ uint32_t request(uint32_t n) const {
    static_assert(sizeof(Entry) <= 32 * 4);
    const Entry* entry = entries_ + blockIdx.x * kMostJobs + min(n, kMostJobs - 1);
    return threadIdx.x % 32 < sizeof(Entry) / 4 ? word_of(entry, threadIdx.x % 32) : 0;
  }

  // Into L2, from which other layers' work has driven it. This may come before `await_inputs`.
  __device__ void prefetch_jobs() const {
    if (threadIdx.x < 8) prefetch(reinterpret_cast<const char*>(entries_ + blockIdx.x * kMostJobs) + 128 * threadIdx.x);
  }

  __device__ static Entry entry_of(uint32_t own) {
    return assembled<Entry>([&](int word) { return __shfl_sync(kAllLanes, own, word); });
  }

 private:
  static constexpr uint32_t kMostJobs = 48;  // of a block, the last included
  static constexpr int kMostSteps = 256;     // a longer call gains nothing, and tickets keep its blocks level

  __device__ static uint32_t word_of(const void* from, int word) {
    return __ldcg(static_cast<const uint32_t*>(from) + word);
  }

  template <class Whole, class Word>
  __device__ static Whole assembled(Word word) {
    uint32_t words[sizeof(Whole) / 4];
#pragma unroll
    for (int i = 0; i < sizeof(Whole) / 4; ++i) words[i] = word(i);
    Whole whole;
    memcpy(&whole, words, sizeof(Whole));
    return whole;
  }

  Entry* entries_ = nullptr;
  int* is_whole_ = nullptr;  // for each block
  Sequence* sequences_ = nullptr;
};

}  // namespace opreg::persistent
