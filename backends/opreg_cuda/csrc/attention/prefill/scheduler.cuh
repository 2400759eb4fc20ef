// How prefills are shared out. A job is kJobRows (token, query head) pairs of one KV head, against all the keys
// that they see. Persistent blocks draw jobs from a common counter: sequence by sequence, in sections of heads
// whose keys fit in L2 together, and within a section the longest first.
#pragma once

#include "attention/paged_kv.cuh"
#include "attention/prefill/traits.cuh"

namespace opreg::prefill {

constexpr int kSectionBytes = 20 << 20;

struct Job {
  // kOther is work of the enclosing kernel's own, for which the producer loads nothing.
  enum Kind { kPrefill, kOther, kEnd } kind;
  Sequence sequence;
  int kv_head, first_row;
  KeyTiles tiles;

  template <class T>
  __device__ bool has_row(const Params<T>& p, int row) const {
    return first_row + row < sequence.queries * p.group;
  }

  // (token, head). Rows past the end repeat the last.
  template <class T>
  __device__ int2 locate(const Params<T>& p, int row) const {
    const int own = min(first_row + row, sequence.queries * p.group - 1);
    return make_int2(p.by_group.quotient(own), kv_head * p.group + p.by_group.remainder(own));
  }

  template <class T>
  __device__ KeyRange keys_of(const Params<T>& p, int row) const {
    return p.mask().keys_of(sequence, locate(p, row).x);
  }

  template <class T>
  __device__ const typename T::Element* query(const Params<T>& p, int row) const {
    const int2 at = locate(p, row);
    return head_of(p, p.query, sequence, at.x, at.y);
  }
};

// A block's jobs, in order. One is drawn only when the one before is nearly loaded, so none is hoarded, and
// none is overwritten while in use.
struct JobQueue {
  static constexpr int kRing = 8;
  Job ring[kRing];
  Mbarrier published[kRing];
  Mbarrier wanted;

  __device__ void init() {
    for (Mbarrier& barrier : published) barrier.init(1);
    wanted.init(1);
  }

  __device__ const Job& operator[](uint32_t n) const { return ring[n % kRing]; }

  __device__ int await_kind(uint32_t n) {
    published[n % kRing].await(n / kRing);
    return uniform((*this)[n].kind);
  }
};

// The counter of jobs, at the start of the workspace. One warp of each block uses it.
struct Tickets {
  Signal is_reset;
  int next;

  __device__ void reset() {
    if (blockIdx.x == 0 && threadIdx.x % 32 == 0) {
      next = 0;
      is_reset.raise();
    }
  }

  // Each block draws until it gets `total` or more. The last to do so leaves the counter as it was found.
  __device__ int draw(int total, int blocks) {
    const bool is_leader = threadIdx.x % 32 == 0;
    const int ticket = uniform(is_leader ? atomicAdd(&next, 1) : 0);
    if (ticket == total + blocks - 1 && is_leader) is_reset.lower();
    return ticket;
  }
};
static_assert(sizeof(Tickets) <= kWorkspaceHeader);

// One warp of the producer, which turns tickets into jobs.
template <class T>
class Scheduler {
 public:
  __device__ Scheduler(const Params<T>& p, JobQueue& jobs) : p_(p), jobs_(jobs) {}

  __device__ int count_jobs(const Sequence& s) const { return is_decode(p_, s) ? 0 : row_tiles(s) * p_.key.count; }
  __device__ uint32_t published() const { return published_; }

  // Returns when the next job is wanted.
  __device__ void publish(const Job& job) {
    if (threadIdx.x % 32 == 0) {
      jobs_.ring[published_ % JobQueue::kRing] = job;
      jobs_.published[published_ % JobQueue::kRing].arrive();
    }
    if (job.kind != Job::kEnd) jobs_.wanted.await(published_++);
  }

  // Tickets must come in rising order.
  __device__ Job job_of(int ticket) {
    cursor_.advance_to(ticket, [&](int i) { return count_jobs(read_sequence(p_, i)); });
    Job job{Job::kPrefill, read_sequence(p_, cursor_.sequence)};
    Sequence& s = job.sequence;
    constexpr int kKeyBytes = (T::kHeadSize + T::kValueSize) * sizeof(typename T::Stored);
    const int index = ticket - cursor_.start;
    const int seen = s.keys - p_.mask().keys_of_all(s).first;
    const int fitting = min(max(kSectionBytes / kKeyBytes / max(seen, 1), 1), p_.key.count);
    const int section = ceil_div(p_.key.count, ceil_div(p_.key.count, fitting));
    const int first_head = index / (section * row_tiles(s)) * section;
    const int heads = min(section, p_.key.count - first_head);
    const int within = index - first_head * row_tiles(s);
    job.kv_head = first_head + within % heads;
    job.first_row = (row_tiles(s) - 1 - within / heads) * kJobRows;
    for (int row = threadIdx.x % 32; row < kJobRows; row += 32) {
      for (int element = 0; element < T::kHeadSize; element += 64) prefetch(job.query(p_, row) + element);
    }
    if (T::kPaged) s.is_invalid |= lacks_a_block(s);

    const KeyRange top = job.keys_of(p_, 0);
    const KeyRange bottom = job.keys_of(p_, kJobRows - 1);
    job.tiles = Mask::tiles<kTileKeys<T>, kChunkKeys>(top, bottom, s.is_invalid);
    return job;
  }

 private:
  __device__ int row_tiles(const Sequence& s) const { return ceil_div(s.queries * p_.group, kJobRows); }

  // Looked up once for each run of jobs of one sequence.
  __device__ bool lacks_a_block(const Sequence& s) {
    if (s.index != checked_) {
      const bool is_missing = finds_missing_block(p_, s);
      checked_ = s.index;
      lacks_a_block_ = __any_sync(kAllLanes, is_missing);
    }
    return lacks_a_block_;
  }

  const Params<T>& p_;
  JobQueue& jobs_;
  uint32_t published_ = 0;
  Cursor cursor_;
  int checked_ = -1;
  bool lacks_a_block_ = false;
};

}  // namespace opreg::prefill
