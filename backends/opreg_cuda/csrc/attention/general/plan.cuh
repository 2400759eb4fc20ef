// How a batch is cut into jobs. A job is a tile of a sequence's rows for one KV head, on one split of its keys.
// The plan lies in the workspace: planner.cuh writes it, and each block of the main kernel looks up its job.
#pragma once

#include "attention/combine.cuh"
#include "attention/general/traits.cuh"
#include "token_masks.h"

namespace opreg::general {

struct Totals {
  int jobs;
  int partials;            // jobs of sequences that are split
  bool has_missing_block;  // in any sequence
};

// One for each sequence, and one for the padding after them.
struct Entry {
  Sequence sequence;
  int splits;
  int first_job, first_partial;
  bool has_missing_block;  // a query sees a block that the cache lacks
};

struct Job {
  Sequence sequence;
  int kv_head;
  int first_row, rows;  // of the sequence's rows for this KV head, which are counted token by token
  int split, splits;
  int partial;  // where its result goes, if there are several splits. Those of one tile are adjacent
};

template <class T>
struct PartialResult {
  Job job;
  SplitResult<T, T::kRows> result;
};

template <class T>
struct Plan : Params<T> {
  TokenMasks masks;
  int slots;     // jobs that the GPU runs at once
  int capacity;  // for partial results. With none, no keys are split
  Totals* totals;
  Entry* entries;
  PartialResult<T>* partials;

  Plan(const Arguments& arguments, int sms)
      : Params<T>(arguments),
        masks(arguments),
        slots(sms * T::kBlocksPerSm),
        capacity(arguments.batch_invariant ? 0 : 2 * slots) {
    const int64_t entries_at = kWorkspaceHeader + capacity * sizeof(PartialResult<T>);
    const int64_t needed = entries_at + (this->sequences + 1) * sizeof(Entry);
    if (arguments.workspace.size(0) < needed) throw std::logic_error("the workspace is too small");
    totals = reinterpret_cast<Totals*>(this->workspace);
    partials = reinterpret_cast<PartialResult<T>*>(this->workspace + kWorkspaceHeader);
    entries = reinterpret_cast<Entry*>(this->workspace + entries_at);
  }

  // Whatever the lengths are.
  int most_jobs() const {
    const int tiles = ceil_div(this->queries * this->group, T::kRows);
    const int all_tiles = this->q_bounds.data ? tiles + this->sequences : tiles * this->sequences;
    return all_tiles * this->key.count + capacity;
  }

  __device__ int count_tiles(const Sequence& s) const { return ceil_div(s.queries * this->group, T::kRows); }
  __device__ int token_of(const Job& job, int row) const { return this->by_group.quotient(job.first_row + row); }
  __device__ int head_of(const Job& job, int row) const {
    return job.kv_head * this->group + this->by_group.remainder(job.first_row + row);
  }

  // By a whole warp. A head's tiles run side by side, so they find its keys in L2; the last, a causal mask's longest,
  // runs first.
  __device__ Job find_job(int number) const {
    const Entry& entry = find_entry(number);
    const int tiles = count_tiles(entry.sequence);
    const int columns = tiles * this->key.count;
    const int split = (number - entry.first_job) / columns;
    const int column = (number - entry.first_job) % columns;
    const int first_row = (tiles - 1 - column % tiles) * T::kRows;
    const int rows = min(T::kRows, entry.sequence.queries * this->group - first_row);
    const int partial = entry.first_partial + column * entry.splits + split;
    return {entry.sequence, column / tiles, first_row, rows, split, entry.splits, partial};
  }

 private:
  // The last whose first job is not after `job`. Each round leaves a 32nd of the candidates.
  __device__ const Entry& find_entry(int job) const {
    int first = 0;
    for (int count = this->sequences + 1; count > 1;) {
      const int stride = ceil_div(count, 32);
      const int own = threadIdx.x % 32 * stride;
      const int passed = __popc(__ballot_sync(kAllLanes, own < count && entries[first + own].first_job <= job)) - 1;
      first += passed * stride;
      count = min(stride, count - passed * stride);
    }
    return entries[first];
  }
};

}  // namespace opreg::general
