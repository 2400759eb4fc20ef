// The first kernel's part: its blocks' jobs, and checking that the plan still fits the batch.
#pragma once

#include "arch/pdl.cuh"
#include "attention/job_mask.cuh"

namespace opreg::prefix {

// By the whole block, and a barrier for it. One block waits in any case, so that the kernel does not end before the
// one before it.
template <class T>
__device__ bool has_runs(const JobParams<T>& p) {
  if (__syncthreads_and(p.sharing.is_in_use())) return true;
  if (blockIdx.x + 1 == gridDim.x) await_inputs();
  return false;
}

// By `warps` whole warps of each block; calls `await_inputs`. The jobs go ahead meanwhile. They take their lengths from
// the plan, and check each block of the table, so a stale plan makes them touch nothing outside the tensors.
template <class T>
__device__ void check_plan(const JobParams<T>& p, int warp, int warps) {
  constexpr int kAtOnce = 8;
  const int lane = threadIdx.x % 32;
  const int64_t members = p.sequences + 1;
  const int64_t shares = members * max(ceil_div(p.sharing.header->most_columns, 32 * kAtOnce), 1);
  bool fits = true;
  await_inputs();
  for (int64_t share = warp * gridDim.x + blockIdx.x; share < shares; share += warps * gridDim.x) {
    const int index = share % members;
    const Member& member = p.sharing.members[index];
    const int first = member.first_column + share / members * 32 * kAtOnce + lane;
    PendingIndex own[kAtOnce], its[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (first + 32 * i >= member.stop_column) break;
      own[i].read(p.table, p.table.offset(index, first + 32 * i));
      its[i].read(p.table, p.table.offset(member.neighbour, first + 32 * i));
    }
    if (share < members) fits &= p.checked(read_sequence(p, index), true) == member.sequence;
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) fits &= own[i].value() == its[i].value();
  }
  if (!fits) p.sharing.header->is_in_use = false;
}

// A job, and its share of the run's keys: from `start / whole` to `stop / whole`.
struct Share {
  Job job;
  KeyRange keys;
  int start, stop, whole;

  template <class T>
  __device__ JobMask<T> mask(const JobParams<T>& p) const {
    return JobMask<T>(p, job, start, stop, whole, keys);
  }
};

// The parts of columns in this block's interval. Used by whole warps.
template <class T>
class Jobs {
 public:
  __device__ explicit Jobs(const JobParams<T>& p) : p_(p) {
    const Header& header = *p.sharing.header;
    const int gang = blockIdx.x / header.gang;
    run_ = header.first_runs[gang];
    unit_ = gang * header.interval;
    stop_ = min(unit_ + header.interval, header.units);
  }

  __device__ bool next(Share& share) {
    if (unit_ >= stop_) return false;
    const Run* runs = p_.sharing.runs;
    while (has_ended_run_) {
      const int own = run_ + 1 + threadIdx.x % 32;
      const unsigned found = __ballot_sync(kAllLanes, own < p_.sequences * kLevels && runs[own].span);
      run_ += found ? __ffs(found) : 32;
      has_ended_run_ = !found;
    }
    const Run& run = runs[run_];
    const int gang = p_.sharing.header->gang;
    const int tiles = p_.count_tiles(run.sequence);
    const int passed = (unit_ - run.first_unit) / run.span;
    const int start = unit_ - run.first_unit - passed * run.span;
    const int stop = min(run.span, start + stop_ - unit_);
    const int column = passed * gang + blockIdx.x % gang;
    share = {p_.job_of(run.sequence, column / tiles, column % tiles), run.keys, start, stop, run.span};
    const int row = share.job.kv_head * run.sequence.queries * p_.group + share.job.first_row;
    share.job.first_partial = start ? blockIdx.x * T::kRows : run.first_slot + row;
    unit_ += stop - start;
    has_ended_run_ = (passed + 1) * gang == tiles * p_.key.count;
    return true;
  }

 private:
  const JobParams<T>& p_;
  int run_, unit_, stop_;
  bool has_ended_run_ = false;
};

}  // namespace opreg::prefix
