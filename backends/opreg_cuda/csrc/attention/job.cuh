// The unit of work of the kernels that take any batch. A row is one query token of one query head. A job is a tile of
// T::kRows of a sequence's rows that share a KV head (GQA), on one split of their keys.
#pragma once

#include "attention/combine.cuh"
#include "token_masks.h"

namespace opreg {

// Each mask that is given for each token has builds of its own, since its code slows the calls that do not use it.
template <class Base, bool kHasRanges_, bool kHasTree_, bool kHasTreeWindow_>
struct MaskTraits : Base {
  static constexpr bool kHasRanges = kHasRanges_;
  static constexpr bool kHasTree = kHasTree_;
  static constexpr bool kHasTreeWindow = kHasTreeWindow_;  // a tree and a window, which then counts a draft's depth
  static constexpr bool kHasTokenMasks = kHasRanges || kHasTree;
};

struct Job {
  Sequence sequence;
  int kv_head;
  int first_row, rows;  // of the sequence's rows for this KV head, which are counted token by token
  int split, splits;
  int first_partial, last_partial;  // where the splits' results go. All but the last are adjacent
                                    // In a run, `first_partial` is the slot of the first row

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
  Job job;  // for a block that combines it without having computed it
  SplitResult<T, T::kRows> result;
};

struct PartialRow {
  float4* quads;
  float2* max_and_sum;
};

// The workspace holds the partial results, and then the scheduler's `records`.
template <class T>
struct JobParams : Params<T> {
  TokenMasks masks;
  int capacity;  // for partial results. With none, no keys are split
  PartialResult<T>* partials;
  void* records;

  JobParams(const Arguments& arguments, int most_partials)
      : Params<T>(arguments),
        masks(arguments),
        capacity((arguments.batch_invariant && !T::kStripSteps) || T::kAttendsToRuns ? 0 : most_partials),
        partials(reinterpret_cast<PartialResult<T>*>(this->workspace)),
        records(partials + capacity) {}

  void check_room(const Arguments& arguments, size_t record_bytes) const {
    const size_t needed = capacity * sizeof(PartialResult<T>) + record_bytes;
    if (arguments.workspace.size(0) < needed) throw std::logic_error("the workspace is too small");
  }

  // If any sequence's bounds are invalid, all rows are padding, and NaN. Rows that were merged from runs are left out.
  __device__ Sequence checked(Sequence s, bool all_have_valid_bounds) const {
    if (!all_have_valid_bounds) return {s.index, 0, s.index == this->sequences ? this->queries : 0, 0, 0, false, true};
    if (T::kRole == kPartner && this->sharing.is_in_use()) {
      if (s.queries <= prefix::kMostQueries || s.index == this->sequences) s.queries = 0;
    }
    if (T::kHasTree && s.index < this->sequences && s.queries > masks.tree_width) {
      s.keys = 0;
      s.is_invalid = true;
    }
    return s;
  }

  __device__ int count_tiles(const Sequence& s) const { return ceil_div<unsigned>(s.queries * this->group, T::kRows); }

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
    if (is_shared(job)) {
      const int number = this->sharing.tokens[job.sequence.q_start + token_of(job, row)].number;
      return this->q_bounds.data ? heads.at(0, number, head_of(job, row)) : heads.at(number, 0, head_of(job, row));
    }
    return opreg::head_of(*this, heads, job.sequence, token_of(job, row), head_of(job, row));
  }

  __device__ static bool is_shared(const Job& job) { return T::kAttendsToRuns && job.sequence.is_shared; }

  // Into L2, by a whole warp.
  __device__ void prefetch_queries(const Job& job) const {
    for (int row = threadIdx.x % 32; row < job.rows; row += 32) {
      const auto* query = row_of(this->query, job, row);
      for (int channel = 0; channel < T::kHeadSize; channel += 64) prefetch(query + channel);
    }
  }

  // Where one row of a job that is split, or part of a run, leaves its result.
  __device__ PartialRow partial_row(const Job& job, int row) const {
    if constexpr (T::kAttendsToRuns) {
      const int slot = job.first_partial + row;
      return {this->sharing.slots.row(slot), this->sharing.slots.max_and_sum + slot};
    } else {
      SplitResult<T, T::kRows>& result = partials[job.partial_of(job.split)].result;
      return {result.accumulators.quads[row], result.max_and_sum + row};
    }
  }
};

}  // namespace opreg
