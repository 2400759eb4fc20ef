// From the plan to a block's jobs. One warp does all of this. A block's first ticket is its own index, and it draws
// later ones from a counter: first of its own kind of sequence, then of the other.
#pragma once

#include "attention/persistent/plan.cuh"
#include "attention/persistent/queue.cuh"

namespace opreg::persistent {

constexpr int kSectionBytes = 20 << 20;  // of keys and values that stay in L2 together

// A job, and its share of the tile's keys: from `start / whole` to `stop / whole`.
struct Share {
  Job job;
  int start, stop, whole;
};

// A ticket is a worker, whose jobs are the parts of the tiles in its interval.
template <class T>
class DecodeJobs {
 public:
  // Lane i passes the steps of the sequences that warp i surveyed. Tickets must come in rising order.
  __device__ void start(const Batch<T>& p, const DecodePlan& plan, int worker, int surveyed_steps) {
    const int columns = plan.heads * p.decode_tiles;
    interval_ = worker / columns;
    column_ = worker % columns;
    step_ = interval_ * plan.interval;
    stop_ = min(step_ + plan.interval, plan.steps);
    Cursor warps;
    warps.advance_to(step_, [&](int) { return surveyed_steps * passes(p, plan); });
    cursor_ = {warps.sequence * p.surveyed_by_a_warp(), warps.start};
  }

  __device__ bool next(const Batch<T>& p, const DecodePlan& plan, bool is_valid, Share& share) {
    while (step_ < stop_) {
      cursor_.advance_to(step_, [&](int i) { return p.decode_steps(p.checked_sequence(i, is_valid)) * passes(p, plan); });
      const Sequence s = p.checked_sequence(cursor_.sequence, is_valid);
      const int steps = p.decode_steps(s);
      const int pass = (step_ - cursor_.start) / steps;
      const int tile_start = cursor_.start + pass * steps;
      const int start = step_ - tile_start;
      step_ = min(tile_start + steps, stop_);
      const int tile = column_ % p.decode_tiles;
      if (tile >= p.count_tiles(s)) continue;
      share = {p.job_of(s, pass + column_ / p.decode_tiles, tile), start, step_ - tile_start, steps};
      if (share.stop - start < steps) set_split(p, plan, tile_start, share);
      return true;
    }
    return false;
  }

 private:
  // Over a sequence: one for all heads, or one for each.
  __device__ static int passes(const Batch<T>& p, const DecodePlan& plan) { return plan.heads == 1 ? p.key.count : 1; }

  // A worker's first partial result is for the tile that it leaves unfinished, and its second for the one that it ends.
  __device__ void set_split(const Batch<T>& p, const DecodePlan& plan, int tile_start, Share& share) const {
    const int first = tile_start / plan.interval;
    const int last = (tile_start + share.whole - 1) / plan.interval;
    const int column_start = column_ * (plan.workers / (plan.heads * p.decode_tiles));
    share.job.set_split(interval_ - first, last - first + 1, column_start + first);
    share.job.last_partial += plan.workers;
  }

  int interval_ = 0, column_ = 0;
  int step_ = 0, stop_ = 0;
  Cursor cursor_;
};

// A ticket is a job. They go through groups of 32 sequences, within a group from the longest sequence to the shortest,
// within a sequence through sections of heads whose keys fit in L2 together, and within a section from the last tile,
// which under a causal mask is the longest, to the first.
template <class T>
class PrefillJobs {
 public:
  // No sequence before this one may be a prefill.
  __device__ void start_at(int sequence) { next_group_ = sequence; }

  // Tickets must come in rising order.
  __device__ bool find(const Batch<T>& p, const Plan& plan, bool is_valid, int ticket, Share& share) {
    while (ticket >= passed_.jobs) {
      if (passed_.tiles == plan.prefills.tiles) return false;
      enter_next_group(p, plan.prefills, is_valid);
    }
    const int lane = __ffs(__ballot_sync(kAllLanes, ticket >= first_job_ && ticket < first_job_ + jobs_)) - 1;
    const auto fetch = [&](int own) { return __shfl_sync(kAllLanes, own, lane); };
    const Sequence s = p.checked_sequence(next_group_ - 32 + lane, is_valid);
    const int index = ticket - fetch(first_job_);
    const int whole = fetch(whole_);
    if (index < whole) {
      share = {tile_of(p, s, index), 0, 1, 1};
      return true;
    }
    const int splits = plan.prefills.count_splits(p.longest_steps(s));
    const int split = (index - whole) % splits;
    share = {tile_of(p, s, whole + (index - whole) / splits), split, split + 1, splits};
    share.job.set_split(split, splits, 2 * plan.decodes.workers + fetch(first_partial_) + index - whole - split);
    return true;
  }

 private:
  __device__ void enter_next_group(const Batch<T>& p, const PrefillPlan& plan, bool is_valid) {
    const Sequence s = p.checked_sequence(next_group_ + threadIdx.x % 32, is_valid);
    next_group_ += 32;
    const int tiles = p.prefill_tiles(s);
    const int steps = tiles ? p.longest_steps(s) : 0;
    const int splits = plan.count_splits(steps);
    const int first_tile = take_in_order(steps, tiles, passed_.tiles);
    whole_ = splits == 1 ? tiles : min(max(plan.whole - first_tile, 0), tiles);
    const int partials = (tiles - whole_) * splits;
    jobs_ = whole_ + partials;
    first_job_ = take_in_order(steps, jobs_, passed_.jobs);
    first_partial_ = take_in_order(steps, partials, passed_.partials);
  }

  // Lanes take `count` numbers each from `total` on, those with more `steps` first. Returns this lane's first number.
  __device__ static int take_in_order(int steps, int count, int& total) {
    const int key = steps * 32 - threadIdx.x % 32;
    int first = total;
    for (unsigned left = __ballot_sync(kAllLanes, count > 0); left; left &= left - 1) {
      const int lane = __ffs(left) - 1;
      const int taken = __shfl_sync(kAllLanes, count, lane);
      if (__shfl_sync(kAllLanes, key, lane) > key) first += taken;
      total += taken;
    }
    return first;
  }

  __device__ static Job tile_of(const Batch<T>& p, const Sequence& s, int index) {
    constexpr int kSectionKeys = kSectionBytes / ((T::kHeadSize + T::kValueSize) * sizeof(typename T::Stored));
    const int tiles = p.count_tiles(s);
    const int seen = s.keys - p.mask().keys_of_all(s).first;
    const int fitting = min(max(kSectionKeys / max(seen, 1), 1), p.key.count);
    const int section = ceil_div(p.key.count, ceil_div(p.key.count, fitting));
    const int first_head = index / (section * tiles) * section;
    const int heads = min(section, p.key.count - first_head);
    const int within = index - first_head * tiles;
    return p.job_of(s, first_head + within % heads, tiles - 1 - within / heads);
  }

  struct {
    int tiles = 0, jobs = 0, partials = 0;
  } passed_;  // before `next_group_`
  int next_group_ = 0;
  int first_job_ = 0, jobs_ = 0, whole_ = 0, first_partial_ = 0;  // of this lane's sequence in the present group
};

template <class T>
class Scheduler {
 public:
  __device__ Scheduler(const Batch<T>& p, JobQueue<T>& queue) : p_(p), queue_(queue) {}

  __device__ void plan(const Survey (&surveys)[T::kWarps]) {
    const Batch<T>& p = p_;
    const int lane = threadIdx.x % 32;
    Survey own = lane < T::kWarps ? surveys[lane] : Survey{};
    is_valid_ = !__any_sync(kAllLanes, own.has_invalid_bounds);
    if (!is_valid_) {
      own = {};
      if (lane == p.sequences / p.surveyed_by_a_warp()) own.add(p, p.checked_sequence(p.sequences, false));
    }
    plan_ = Plan::of(p, own.of_all_lanes());
    surveyed_steps_ = own.decode_steps;
    prefills_.start_at((__ffs(__ballot_sync(kAllLanes, own.tiles > 0)) - 1) * p.surveyed_by_a_warp());
    draws_decodes_ = blockIdx.x >= plan_.prefill_blocks;
  }

  // Publishes job `n`, or the end.
  __device__ void publish(uint32_t n) {
    Share share;
    if (!next(share)) return queue_.publish(n, {});
    const Job& job = share.job;
    const JobMask<T> mask(p_, job, share.start, share.stop, share.whole);
    queue_.publish(n, {job, mask, max(mask.keys.last - mask.keys.first, 0) / T::kKeys + 1});
    if (job.splits > 1 && threadIdx.x % 32 == 0) p_.announce_partial(job);
    for (int row = threadIdx.x % 32; n > 0 && row < job.rows; row += 32) {
      for (int channel = 0; channel < T::kHeadSize; channel += 64) prefetch(p_.row_of(p_.query, job, row) + channel);
    }
  }

 private:
  __device__ bool next(Share& share) {
    while (!decodes_.next(p_, plan_.decodes, is_valid_, share)) {
      const int ticket = draw();
      if (draws_decodes_ && ticket < plan_.decodes.workers) {
        decodes_.start(p_, plan_.decodes, ticket, surveyed_steps_);
        continue;
      }
      const bool may_exist = !draws_decodes_ && ticket < plan_.prefills.most_jobs;
      if (may_exist && prefills_.find(p_, plan_, is_valid_, ticket, share)) return true;
      if (has_turned_) return false;
      has_turned_ = true;
      draws_decodes_ = !draws_decodes_;
    }
    return true;
  }

  __device__ int draw() {
    const bool is_first = !has_drawn_;
    has_drawn_ = true;
    if (is_first) return blockIdx.x - (draws_decodes_ ? plan_.prefill_blocks : 0);
    const int dealt = draws_decodes_ ? gridDim.x - plan_.prefill_blocks : plan_.prefill_blocks;
    if (dealt >= (draws_decodes_ ? plan_.decodes.workers : plan_.prefills.most_jobs)) return INT32_MAX;
    if (!is_reset_) p_.header->is_reset.await();
    is_reset_ = true;
    return dealt + uniform(threadIdx.x % 32 == 0 ? atomicAdd(&p_.header->counters[draws_decodes_], 1) : 0);
  }

  const Batch<T>& p_;
  JobQueue<T>& queue_;
  Plan plan_;
  DecodeJobs<T> decodes_;
  PrefillJobs<T> prefills_;
  int surveyed_steps_;
  bool is_valid_, draws_decodes_;
  bool has_drawn_ = false, has_turned_ = false, is_reset_ = false;
};

}  // namespace opreg::persistent
