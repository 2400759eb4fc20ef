// The plan of a step whose sequences share prefixes. prefixes.h says what a run is.
//
// planner.cuh writes the plan once a step. In each layer, a first kernel then attends to every run, shared or own, and
// leaves partial results (jobs.cuh). The call's usual kernel follows, and merges them (merge.cuh). If sharing does not
// pay, or the batch no longer is what the plan was made for, the first does nothing and the second attends as ever.
//
// A column is a tile of a run's rows for one KV head. A gang of up to four blocks works on as many neighbouring columns
// at once, so tiles of one head meet its keys in L2. The gangs' work is laid end to end, and cut into equal intervals
// (stream-K). It is counted in units: one for each step of a column, and one for starting and ending it.
#pragma once

#include "attention/lengths.cuh"
#include "kernel.h"
#include "prefixes.h"

namespace opreg::prefix {

// A sequence's runs, in the order of its keys: those that only its window holds, the shared ones, and its last.
constexpr int kWindowLevel = 0;
constexpr int kFirstSharedLevel = 1;
constexpr int kLastLevel = kSharedLevels + 1;
constexpr int kLevels = kSharedLevels + 2;
constexpr int kMostGangs = 1024;

struct Header {
  int is_in_use;       // the first kernel clears it if the plan is stale. Nothing else changes after planning
  int has_long_query;  // some sequence is left to the usual kernel
  int tokens;          // of the others
  int most_columns;    // of the table, that a sequence shares
  int tile_rows, gang, interval, units;
  int first_runs[kMostGangs];
};

// Of a shared run, `sequence` has the row of the table of one sequence, and the queries of all.
struct Run {
  Sequence sequence;
  KeyRange keys;
  int span;  // units of a column, or 0 if there is no run
  int first_unit, first_slot;
};

// Where a sequence's rows lie in one run.
struct Use {
  int span, first_unit, first_slot;
  int rows, first_row;
};

struct Member {
  Sequence sequence;              // as it was
  int neighbour;                  // whose row of the table is like its own
  int first_column, stop_column;  // in these columns
  Use uses[kLevels];
};

// The queries in the order of the runs.
struct Token {
  int number, sequence;
};

struct Plan {
  Header* header;
  Member* members;  // by sequence, and one for the padding after them
  Run* runs;        // by the place of their first sequence in the order, and then by level
  Token* tokens;
  char* rest;

  Plan(Tensor memory, int sequences) : header(memory.data<Header>()) {
    if (!header) return;
    members = reinterpret_cast<Member*>(header + 1);
    runs = reinterpret_cast<Run*>(members + sequences + 1);
    tokens = reinterpret_cast<Token*>(runs + int64_t{sequences} * kLevels);
    rest = reinterpret_cast<char*>(tokens + int64_t{sequences} * kMostQueries);
  }

  // Before `await_inputs`, only false is certain.
  __device__ bool is_in_use() const { return header && __ldcg(&header->is_in_use); }
};

// The partial results, a row in each slot. First comes a tile for each block, for a column that it continues. Then come
// the runs' rows, KV head by KV head, for the blocks that begin their columns.
template <class T>
struct Slots {
  static constexpr int kQuads = T::kValueSize / 4;
  int count;
  float4* quads;
  float2* max_and_sum;

  explicit Slots(Tensor memory)
      : count(memory ? memory.size(0) / (kQuads * sizeof(float4) + sizeof(float2)) : 0),
        quads(memory.data<float4>()),
        max_and_sum(reinterpret_cast<float2*>(quads + int64_t{count} * kQuads)) {}

  __device__ float4* row(int slot) const { return quads + int64_t{slot} * kQuads; }
};

// What both kernels are launched with.
template <class T>
struct Sharing : Plan {
  Slots<T> slots;

  Sharing(const Arguments& arguments, int sequences)
      : Plan(arguments.prefix_plan, sequences), slots(arguments.prefix_slots) {}
};

}  // namespace opreg::prefix
