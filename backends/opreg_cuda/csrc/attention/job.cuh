// The unit of work of the kernels that take any batch. A row is one query token of one query head. A job is a tile of
// T::kRows of a sequence's rows that share a KV head (GQA), on one split of their keys.
#pragma once

#include "arch/signal.cuh"
#include "attention/combine.cuh"
#include "token_masks.h"
#include "tune.h"

namespace opreg {

struct Job {
  Sequence sequence;
  int kv_head;
  int first_row, rows;  // of the sequence's rows for this KV head, which are counted token by token
  int split, splits;
  int first_partial, last_partial;  // where the splits' results go. All but the last are adjacent

  __device__ void set_split(int number, int count, int first) {
    split = number;
    splits = count;
    first_partial = first;
    last_partial = first + count - 1;
  }

  __device__ int partial_of(int number) const { return number == splits - 1 ? last_partial : first_partial + number; }
};

template <class T>
struct PartialResult {
  Signal is_in_use;
  Job job;
  SplitResult<T, T::kRows> result;
};

struct WorkspaceHeader {
  Signal is_reset;  // for a kernel whose first block clears the workspace while the others run
  int counters[2];  // the scheduler's
  bool has_missing_block;
};

// The workspace holds the header, the partial results, a record for each sequence and the padding, and the flags.
template <class T>
struct JobParams : Params<T> {
  TokenMasks masks;
  float tune[4] = {(float)tune_env("T_NARROW", .75), (float)tune_env("T_GANG", 10), (float)tune_env("T_MIN", 0), (float)tune_env("T_SPLIT", 1)};  // TUNE
  unsigned long long* trace = (unsigned long long*)(uint64_t)tune_env("T_TRACE", 0);  // TUNE
  int capacity;  // for partial results. With none, no keys are split
  WorkspaceHeader* header;
  PartialResult<T>* partials;
  void* records;
  bool* lacks_a_block;  // for each sequence: a query sees a block that the cache lacks

  JobParams(const Arguments& arguments, int most_partials, size_t record_bytes)
      : Params<T>(arguments), masks(arguments), capacity(arguments.batch_invariant ? 0 : most_partials) {
    const int64_t records_at = kWorkspaceHeader + capacity * sizeof(PartialResult<T>);
    const int64_t flags_at = records_at + (this->sequences + 1) * record_bytes;
    if (arguments.workspace.size(0) < flags_at + this->sequences) throw std::logic_error("the workspace is too small");
    header = reinterpret_cast<WorkspaceHeader*>(this->workspace);
    partials = reinterpret_cast<PartialResult<T>*>(this->workspace + kWorkspaceHeader);
    records = this->workspace + records_at;
    lacks_a_block = reinterpret_cast<bool*>(this->workspace + flags_at);
  }

  // If any sequence's bounds are invalid, all rows are padding, and NaN.
  __device__ Sequence checked_sequence(int i, bool has_valid_bounds) const {
    if (!has_valid_bounds) return {i, 0, i == this->sequences ? this->queries : 0, 0, 0, false, true};
    Sequence s = read_sequence(*this, i);
    if (T::kHasTokenMasks && i < this->sequences && s.queries > masks.tree_width) {
      s.keys = 0;
      s.is_invalid = true;
    }
    return s;
  }

  __device__ int count_tiles(const Sequence& s) const { return ceil_div(s.queries * this->group, T::kRows); }

  // On all of the tile's keys.
  __device__ Job job_of(const Sequence& s, int kv_head, int tile) const {
    return {s, kv_head, tile * T::kRows, min(T::kRows, s.queries * this->group - tile * T::kRows), 0, 1};
  }

  __device__ int token_of(const Job& job, int row) const { return this->by_group.quotient(job.first_row + row); }
  __device__ int head_of(const Job& job, int row) const {
    return job.kv_head * this->group + this->by_group.remainder(job.first_row + row);
  }

  // In `heads`, which is the query or the result.
  template <class Element>
  __device__ Element* row_of(const Heads<Element>& heads, const Job& job, int row) const {
    return opreg::head_of(*this, heads, job.sequence, token_of(job, row), head_of(job, row));
  }

  // By one thread, for the finisher.
  __device__ void announce_partial(const Job& job) const {
    PartialResult<T>& partial = partials[job.partial_of(job.split)];
    partial.is_in_use.raise_for_next_kernel();
    partial.job = job;
  }

  // By a whole block.
  __device__ void clear_missing_blocks() const {
    if (threadIdx.x == 0) header->has_missing_block = false;
    for (int i = threadIdx.x; T::kPaged && i < this->sequences; i += blockDim.x) lacks_a_block[i] = false;
  }

  __device__ void report_missing_block(const Sequence& s) const {
    lacks_a_block[s.index] = true;
    header->has_missing_block = true;
  }
};

}  // namespace opreg
