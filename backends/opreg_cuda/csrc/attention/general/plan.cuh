// How the general kernel cuts a batch into jobs.
// The plan lies in the workspace: planner.cuh writes it, and each block of the main kernel looks up its job.
#pragma once

#include "attention/general/traits.cuh"
#include "attention/job.cuh"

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

template <class T>
struct Plan : JobParams<T> {
  int slots;  // jobs that the GPU runs at once
  Totals* totals;
  Entry* entries;

  Plan(const Arguments& arguments, int sms)
      : JobParams<T>(arguments, 2 * sms * T::kBlocksPerSm),
        slots(sms * T::kBlocksPerSm),
        totals(static_cast<Totals*>(this->records)),
        entries(reinterpret_cast<Entry*>(totals + 1)) {
    this->check_room(arguments, sizeof(Totals) + (this->sequences + 1) * sizeof(Entry));
  }

  __device__ void report_missing_block(const Sequence& s) const {
    entries[s.index].has_missing_block = true;
    totals->has_missing_block = true;
  }

  // Whatever the lengths are.
  int most_jobs() const {
    const int tiles = ceil_div(this->queries * this->group, T::kRows);
    const int all_tiles = this->q_bounds.data ? tiles + this->sequences : tiles * this->sequences;
    return all_tiles * this->key.count + this->capacity;
  }

  // By a whole warp. A head's tiles run side by side, so they find its keys in L2; the last, a causal mask's longest,
  // runs first.
  __device__ Job find_job(int number) const {
    const Entry& entry = find_entry(number);
    const int tiles = this->count_tiles(entry.sequence);
    const int columns = tiles * this->key.count;
    const int split = (number - entry.first_job) / columns;
    const int column = (number - entry.first_job) % columns;
    Job job = this->job_of(entry.sequence, column / tiles, tiles - 1 - column % tiles);
    job.set_split(split, entry.splits, entry.first_partial + column * entry.splits);
    return job;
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
