// Cutting a batch into jobs, each sequence by itself. Only the number of KV heads in a job depends on the number of
// threads, and it does not change the bits.
//
// With `batch_invariant`, a row's bits do not depend on its job at all: every job multiplies like a prefill, tiles
// begin at multiples of their length, and a split is one of the stretches in which any job sums its keys.
#pragma once

#include <vector>

#include "multipliers.h"
#include "problem.h"

namespace opreg {

constexpr int kJobRows = 192;     // their queries and accumulators share the L2 cache with two tiles
constexpr int kWantedJobs = 64;   // keys are split until there are this many
constexpr int kFewestKeys = 256;  // in a split
constexpr int kReadingRows = 4;   // reading a key takes about as long as multiplying it with this many rows
constexpr int kRunBytes = 4096;   // memory is read fastest in runs of a page; 512 bytes take 1.1 times as long
constexpr int kMostInvariantPartials = 4096;  // rows that one block of rows may leave

// A longer run of keys is summed in stretches, since the roundings in one chain add up on equal values.
constexpr int stretch_keys(bool is_invariant) { return is_invariant ? 2048 : 8192; }

// Some rows of some KV heads of a sequence, against some of its keys.
struct Job {
  Sequence sequence;
  bool is_prefill;
  int tile_keys;
  int heads, first_head;
  int first_row, rows;  // of each KV head
  int first_key, stop_key;
  int split, splits;  // the jobs that differ only in their keys follow each other
  size_t partial;     // where a split leaves its rows

  struct Place {
    int token, kv_head, head;
  };

  // `index` counts the rows of all the job's KV heads.
  Place place_of(int index, int group) const {
    const int row = first_row + index % rows;
    const int kv_head = first_head + index / rows;
    return {row / group, kv_head, kv_head * group + row % group};
  }

  double work_of_a_head() const { return (rows + kReadingRows) * (stop_key - first_key + 1.0); }
};

template <class T, class Decode, class Prefill>
class Schedule {
 public:
  std::vector<Job> jobs;
  size_t partial_rows = 0;
  int threads;

  Schedule(const Problem<T>& problem, const std::vector<Sequence>& sequences, int most_threads) : problem_(problem) {
    std::vector<Job> blocks;
    for (const Sequence& sequence : sequences) cut_rows(sequence, blocks);
    const Job* end = blocks.data() + blocks.size();
    work_ = work_of(blocks.data(), end);
    threads = threads_for(std::min(work_ * (T::kHeadSize + T::kValueSize) / 16, 0x1p60), most_threads);
    for (const Job *first = blocks.data(), *stop = first; first < end; first = stop) {
      while (stop++->first_row > 0) continue;
      cut_heads(first, stop);
    }
  }

 private:
  static constexpr int kKeyBytes = T::kHeadSize * T::Keys::kBits / 8;

  double work_of(const Job* first, const Job* stop) const {
    double work = 0;
    for (; first < stop; ++first) work += first->work_of_a_head();
    return work * problem_.key.count;
  }

  // Where a token's KV heads lie side by side, a decode takes several at once.
  Job shape_of(const Sequence& sequence, int rows) const {
    if (rows > Decode::kStripRows || problem_.batch_invariant)
      return {sequence, /*is_prefill=*/true, Prefill::kTileKeys, /*heads=*/1};
    const auto& key = problem_.key;
    const int wanted = key.head_stride < key.inner_stride ? kRunBytes / kKeyBytes : 1;
    const int heads = std::clamp(std::min(wanted, kJobRows / rows), 1, key.count);
    return {sequence, /*is_prefill=*/false, Decode::kTileKeys, heads};
  }

  // Into blocks of about equal size. The last comes first, since under a causal mask it has the most keys.
  void cut_rows(const Sequence& sequence, std::vector<Job>& blocks) const {
    const int group = problem_.group;
    const int rows = sequence.queries * group;
    if (rows == 0) return;
    const int step = round_up(divide_up(rows, divide_up(rows, kJobRows)), Prefill::kStripRows);
    Job job = shape_of(sequence, rows);
    for (job.first_row = (rows - 1) / step * step; job.first_row >= 0; job.first_row -= step) {
      job.rows = std::min(step, rows - job.first_row);
      job.first_key = sequence.keys;
      job.stop_key = 0;
      for (int token = job.first_row / group; token * group < job.first_row + job.rows; ++token) {
        const KeyRange keys = problem_.keys_of(sequence, token);
        if (keys.last < keys.first) continue;
        job.first_key = std::min(job.first_key, keys.first);
        job.stop_key = std::max(job.stop_key, keys.last + 1);
      }
      job.first_key = std::min(job.first_key, job.stop_key);
      if (problem_.batch_invariant) job.first_key -= job.first_key % job.tile_keys;
      blocks.push_back(job);
    }
  }

  // The blocks are those of one sequence. A KV head's jobs follow each other, so its keys stay in the caches.
  void cut_heads(const Job* first, const Job* stop) {
    const double share = work_ / kWantedJobs;
    const auto splits_of = [&](const Job& block) -> int {
      const int most = std::max(1, (block.stop_key - block.first_key) / kFewestKeys);
      return std::min<double>(std::ceil(block.heads * block.work_of_a_head() / share), most);
    };
    // A job takes fewer heads than it could if threads would otherwise idle.
    const double affordable = work_ / (2 * threads - 1) / (first->work_of_a_head() / splits_of(*first));
    const int count = problem_.key.count;
    const int heads = divide_up(count, divide_up(count, std::clamp<double>(affordable + 0.5, 1, first->heads)));
    for (int head = 0; head < count; head += heads) {
      for (const Job* block = first; block < stop; ++block) {
        Job job = *block;
        job.first_head = head;
        job.heads = std::min(heads, count - head);
        cut_keys(job, splits_of(*block));
      }
    }
  }

  void cut_keys(Job job, int splits) {
    const int first = job.first_key;
    const int stop = job.stop_key;
    int origin = first;
    int length = round_up(std::max(1, divide_up(stop - first, splits)), job.tile_keys);
    if (problem_.batch_invariant && splits > 1) {
      const int stretch = stretch_keys(true);
      const bool fits = (stop - first) / stretch < kMostInvariantPartials / job.rows;
      origin -= fits ? first % stretch : 0;
      length = fits ? stretch : stop - first;
    }
    job.splits = std::max(1, divide_up(stop - origin, length));
    for (job.split = 0; job.split < job.splits; ++job.split) {
      const int start = origin + job.split * length;
      job.first_key = std::max(start, first);
      job.stop_key = start + std::min(length, stop - start);
      job.partial = partial_rows;
      if (job.splits > 1) partial_rows += job.heads * job.rows;
      jobs.push_back(job);
    }
  }

  const Problem<T>& problem_;
  double work_;
};

}  // namespace opreg
