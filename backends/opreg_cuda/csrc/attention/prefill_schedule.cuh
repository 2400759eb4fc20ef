// How long sequences are shared out. A job is kJobRows (token, query head) pairs of one KV head, against all
// the keys that they see. Blocks draw jobs from a common counter: sequence by sequence, in sections of heads
// whose keys fit in L2 together, and within a section the longest first.
//
// Each block also has an equal share of the batch's short sequences. The blocks turn to theirs at different
// times, so that at any moment a few of them use the memory's bandwidth while the rest use the tensor cores.
#pragma once

#include "decode_schedule.cuh"
#include "hopper.cuh"

namespace opreg {

constexpr int kJobRows = 128;
constexpr int kStepKeys = kHeadSize > 128 ? 80 : 128;  // as many as registers and shared memory allow
constexpr int kSectionBytes = 20 << 20;

// A job's steps. Every row sees every key of those from `first_plain` to before `stop_plain`.
struct Steps {
  int count, first_plain, stop_plain;

  __device__ Steps uniformly() const { return {uniform(count), uniform(first_plain), uniform(stop_plain)}; }
};

struct Job {
  enum Kind { kPrefill, kDecode, kEnd } kind;
  Sequence sequence;
  int kv_head, first_row;
  int start, stop;  // its rows see keys between these
  Steps steps;

  __device__ bool has_row(const Call& call, int row) const { return first_row + row < sequence.queries * call.group; }

  // (token, head). Rows past the end repeat the last.
  __device__ int2 locate(const Call& call, int row) const {
    const int own = min(first_row + row, sequence.queries * call.group - 1);
    return make_int2(call.by_group.quotient(own), kv_head * call.group + call.by_group.remainder(own));
  }

  __device__ const Element* query(const Call& call, int row) const {
    const int2 at = locate(call, row);
    return call.at(call.query, sequence, at.x, at.y);
  }
};

// A block's jobs, in order. One is drawn only when the one before is nearly loaded, so none is hoarded, and
// none is overwritten while in use.
struct Jobs {
  static constexpr int kRing = 8;
  Job ring[kRing];
  Barrier drawn[kRing], wanted;

  __device__ const Job& operator[](uint32_t n) const { return ring[n % kRing]; }
  __device__ int await_kind(uint32_t n) { return drawn[n % kRing].await(n / kRing), uniform((*this)[n].kind); }
};

// The start of the workspace.
struct Tickets {
  Signal is_reset;
  int next;
};

// One warp.
class Scheduler {
 public:
  __device__ Scheduler(const Call& call, Jobs& jobs) : call_(call), jobs_(jobs) {}

  __device__ void run(const DecodeGrid& grid) {
    Tickets& tickets = *reinterpret_cast<Tickets*>(call_.workspace);
    if (blockIdx.x == 0 && is_leader()) tickets.next = 0, tickets.is_reset.raise();
    int total = 0;
    bool is_sound = true, decodes = false;
    for (int i = 0; i <= call_.sequences; i += 32) {
      const Sequence s = call_.sequence(i + threadIdx.x % 32);
      total += count(s), is_sound &= s.has_sound_bounds, decodes |= s.queries > 0 && call_.is_short(s);
    }
    is_sound = __all_sync(~0u, is_sound);
    total = is_sound ? __reduce_add_sync(~0u, total) : 0;
    decodes = (__any_sync(~0u, decodes) || !is_sound) && blockIdx.x < grid.ranges * grid.columns;
    const int blocks = gridDim.x, range = blockIdx.x / grid.columns;
    // With few jobs to a block, the time after the last is a turn too, or too many would decode at once.
    const int jobs_each = (total + blocks / 2) / blocks, turns = jobs_each + (jobs_each < 3);
    const int jobs_before_decode = range * turns / grid.ranges;
    tickets.is_reset.await();

    for (;;) {
      if (decodes && published_ == jobs_before_decode) publish({Job::kDecode}), decodes = false;
      const int ticket = uniform(is_leader() ? atomicAdd(&tickets.next, 1) : 0);
      if (ticket == total + blocks - 1 && is_leader()) tickets.is_reset.lower();
      if (ticket >= total) break;
      publish(job_of(ticket));
    }
    if (decodes) publish({Job::kDecode});
    publish({Job::kEnd});
  }

 private:
  __device__ static bool is_leader() { return threadIdx.x % 32 == 0; }

  __device__ int tiles(const Sequence& s) const { return ceil_div(s.queries * call_.group, kJobRows); }
  __device__ int count(const Sequence& s) const { return call_.is_short(s) ? 0 : tiles(s) * call_.key.count; }

  // Returns when the next job is wanted.
  __device__ void publish(const Job& job) {
    if (is_leader()) jobs_.ring[published_ % Jobs::kRing] = job, jobs_.drawn[published_ % Jobs::kRing].arrive();
    if (job.kind != Job::kEnd) jobs_.wanted.await(published_++);
  }

  __device__ Job job_of(int ticket) {
    cursor_.advance_to(ticket, [&](int i) { return count(call_.sequence(i)); });
    Job job{Job::kPrefill, call_.sequence(cursor_.sequence)};
    Sequence& s = job.sequence;
    const int index = ticket - cursor_.start, seen = s.keys - call_.sight(s, 0).first;
    const int fitting = min(max(kSectionBytes / (4 * kHeadSize) / max(seen, 1), 1), call_.key.count);
    const int section = ceil_div(call_.key.count, ceil_div(call_.key.count, fitting));
    const int first_head = index / (section * tiles(s)) * section, heads = min(section, call_.key.count - first_head);
    const int within = index - first_head * tiles(s);
    job.kv_head = first_head + within % heads, job.first_row = (tiles(s) - 1 - within / heads) * kJobRows;
    for (int row = threadIdx.x % 32; row < kJobRows; row += 32) {
      for (int lane = 0; lane < kHeadSize; lane += 64) prefetch(job.query(call_, row) + lane);
    }
    if (kPaged) s.is_spoilt |= has_bad_block(s);

    const Sight first = call_.sight(s, job.locate(call_, 0).x),
                last = call_.sight(s, job.locate(call_, kJobRows - 1).x);
    job.start = first.first / kPiece * kPiece, job.stop = s.is_spoilt ? 0 : last.last + 1;
    job.steps = {max(ceil_div(job.stop - job.start, kStepKeys), 1), ceil_div(last.first - job.start, kStepKeys),
                 (first.last + 1 - job.start) / kStepKeys};
    return job;
  }

  // Looked up once for each run of jobs of one sequence.
  __device__ bool has_bad_block(const Sequence& s) {
    if (s.index != checked_) {
      const int size = call_.by_block_size.value, first = call_.by_block_size.quotient(call_.sight(s, 0).first);
      const int stop = call_.by_block_size.quotient(s.keys + size - 1);
      bool is_bad = false;
#pragma unroll 4
      for (int i = first + threadIdx.x % 32; i < stop; i += 32) {
        is_bad |= call_.block_of(s, i * size) < 0;
      }
      checked_ = s.index, is_bad_ = __any_sync(~0u, is_bad);
    }
    return is_bad_;
  }

  const Call& call_;
  Jobs& jobs_;
  uint32_t published_ = 0;
  Cursor cursor_;
  int checked_ = -1;
  bool is_bad_ = false;
};

}  // namespace opreg
