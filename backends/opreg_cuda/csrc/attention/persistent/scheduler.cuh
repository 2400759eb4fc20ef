// From the plan to a block's jobs. One warp does all of this. A block's first ticket is its own index, and it draws
// later ones from a counter: first of its own kind of sequence, then of the other.
#pragma once

#include "attention/persistent/publisher.cuh"
#include "attention/persistent/summary.cuh"

namespace opreg::persistent {

constexpr int kSectionBytes = 20 << 20;  // of keys and values that stay in L2 together

// A job, and its share of the tile's keys: from `start / whole` to `stop / whole`.
struct Share {
  Job job;
  int start, stop, whole;

  template <class T>
  __device__ QueuedJob<T> queued(const Batch<T>& p) const {
    const JobMask<T> mask = T::kStripSteps
                                ? JobMask<T>(p, job, 0, 1, 1, StripSplits<T>(p, job.sequence, whole).keys_of(start))
                                : JobMask<T>(p, job, start, stop, whole);
    return {job, mask, steps_of<T>(mask.keys)};
  }
};

// The batch's sequences: from the summary for as long as that is there and has them all, and then from global memory.
template <class T>
struct Sequences {
  const Sequence* known;
  bool have_valid_bounds;

  __device__ Sequence read(const Batch<T>& p, int i) const {
    if (i > p.sequences) return {i};
    return p.checked(known ? known[i] : read_sequence(p, i), have_valid_bounds);
  }
};

// A ticket is a worker, whose jobs are the parts of the tiles in its interval.
template <class T>
class DecodeJobs {
 public:
  // Lane i passes the units of the sequences that warp i counted. Tickets must come in rising order.
  __device__ void start(const Batch<T>& p, const DecodePlan& plan, int worker, int counted_units) {
    const int columns = plan.heads * p.decode_tiles;
    interval_ = quotient(worker, columns);
    column_ = worker - interval_ * columns;
    unit_ = interval_ * plan.interval;
    stop_ = min(unit_ + plan.interval, plan.units);
    Cursor warps;
    if (p.sequences >= 32) warps.advance_to(unit_, [&](int) { return counted_units * passes(p, plan); });
    cursor_ = {warps.sequence * BatchSummary<T>::run_length(p), warps.start};
  }

  __device__ bool next(const Batch<T>& p, const DecodePlan& plan, const Sequences<T>& sequences, Share& share) {
    const auto units_of = [&](const Sequence& s) { return plan.units_of(p.decode_steps(s) > 0, p.decode_steps(s)); };
    while (unit_ < stop_) {
      cursor_.advance_to(unit_, [&](int i) { return units_of(sequences.read(p, i)) * passes(p, plan); });
      const Sequence s = sequences.read(p, cursor_.sequence);
      const int units = units_of(s);
      const int pass = plan.heads == 1 ? quotient(unit_ - cursor_.start, units) : 0;
      const int tile_start = cursor_.start + pass * units;
      int start = unit_ - tile_start;
      unit_ = min(tile_start + units, stop_);
      int stop = unit_ - tile_start;
      if (!plan.per_tile && units <= DecodePlan::kLongestWhole) {  // it goes to the worker that has its middle
        if (units / 2 < start || units / 2 >= stop) continue;
        start = 0;
        stop = units;
      }
      const int head = p.decode_tiles == 1 ? column_ : quotient(column_, p.decode_tiles);
      const int tile = column_ - head * p.decode_tiles;
      if (tile >= p.count_tiles(s)) continue;
      share = {p.job_of(s, pass + head, tile), start, stop, units};
      if (stop - start < units) set_split(p, plan, tile_start, share);
      return true;
    }
    return false;
  }

 private:
  // Over a sequence: one for all heads, or one for each.
  __device__ static int passes(const Batch<T>& p, const DecodePlan& plan) { return plan.heads == 1 ? p.key.count : 1; }

  // A worker's first partial result is for the tile that it leaves unfinished, and its second for the one that it ends.
  __device__ void set_split(const Batch<T>& p, const DecodePlan& plan, int tile_start, Share& share) const {
    const int first = quotient(tile_start, plan.interval);
    const int last = quotient(tile_start + share.whole - 1, plan.interval);
    const int column_start = column_ * quotient(plan.workers, plan.heads * p.decode_tiles);
    share.job.set_split(interval_ - first, last - first + 1, column_start + first);
    share.job.last_partial += plan.workers;
  }

  int interval_ = 0, column_ = 0;
  int unit_ = 0, stop_ = 0;
  Cursor cursor_;
};

// Jobs are numbered through groups of 32 sequences, within a group from the longest sequence to the shortest,
// within a sequence through sections of heads whose keys fit in L2 together, and within a section from the last tile,
// which under a causal mask is the longest, to the first.
template <class T>
class PrefillJobs {
 public:
  // No sequence before this one may be a prefill.
  __device__ void start_at(int sequence) { next_group_ = sequence; }

  // Numbers must come in rising order.
  __device__ bool find(const Batch<T>& p, const Plan& plan, const Sequences<T>& sequences, int number, Share& share) {
    while (number >= passed_.jobs) {
      if (passed_.tiles == plan.prefills.tiles) return false;
      enter_next_group(p, plan.prefills, sequences);
    }
    const int lane = __ffs(__ballot_sync(kAllLanes, number >= first_job_ && number < first_job_ + jobs_)) - 1;
    const auto fetch = [&](int own) { return __shfl_sync(kAllLanes, own, lane); };
    const Sequence s = sequences.read(p, next_group_ - 32 + lane);
    const int index = number - fetch(first_job_);
    const int whole = fetch(whole_);
    const int splits = index < whole ? 1 : plan.prefills.count_splits(p, s, p.longest_steps(s));
    const int tile = index < whole ? index : whole + quotient(index - whole, splits);
    const int split = index - whole - (tile - whole) * splits;
    share = {tile_of(p, s, tile), split, split + 1, splits};
    share.job.set_split(split, splits, 2 * plan.decodes.workers + fetch(first_partial_) + index - whole - split);
    return true;
  }

 private:
  __device__ void enter_next_group(const Batch<T>& p, const PrefillPlan& plan, const Sequences<T>& sequences) {
    const Sequence s = sequences.read(p, next_group_ + threadIdx.x % 32);
    next_group_ += 32;
    const int tiles = p.prefill_tiles(s);
    const int steps = tiles ? p.longest_steps(s) : 0;
    const int splits = plan.count_splits(p, s, steps);
    const unsigned before = lanes_before(steps);
    const int first_tile = take_in_order(before, tiles, passed_.tiles);
    whole_ = splits == 1 ? tiles : min(max(plan.whole - first_tile, 0), tiles);
    const int partials = (tiles - whole_) * splits;
    jobs_ = whole_ + partials;
    first_job_ = take_in_order(before, jobs_, passed_.jobs);
    first_partial_ = take_in_order(before, partials, passed_.partials);
  }

  // Those with more steps, and lower ones with as many. Both this and the next go bit by bit, which takes few rounds.
  __device__ static unsigned lanes_before(int steps) {
    unsigned longer = 0;
    unsigned equal = kAllLanes;
    for (int bit = 31 - __clz(__reduce_max_sync(kAllLanes, steps)); bit >= 0; --bit) {
      const bool is_set = steps >> bit & 1;
      const unsigned set = __ballot_sync(kAllLanes, is_set);
      if (!is_set) longer |= equal & set;
      equal &= is_set ? set : ~set;
    }
    return longer | (equal & ((1u << threadIdx.x % 32) - 1));
  }

  // Lanes take `count` numbers each from `total` on. Returns this lane's first number.
  __device__ static int take_in_order(unsigned lanes_before, int count, int& total) {
    int first = total;
    for (int bit = 31 - __clz(__reduce_max_sync(kAllLanes, count)); bit >= 0; --bit) {
      const unsigned set = __ballot_sync(kAllLanes, count >> bit & 1);
      first += __popc(set & lanes_before) << bit;
      total += __popc(set) << bit;
    }
    return first;
  }

  __device__ static Job tile_of(const Batch<T>& p, const Sequence& s, int index) {
    constexpr int kSectionKeys = kSectionBytes / ((T::kHeadSize + T::kValueSize) * sizeof(typename T::Stored));
    const int tiles = p.count_tiles(s);
    const int seen = s.keys - p.mask().keys_of_all(s).first;
    int first_head = 0;
    int heads = p.key.count;
    if (int64_t{seen} * heads > kSectionKeys) {
      const int section = quotient_up(heads, quotient_up(heads, max(quotient(kSectionKeys, seen), 1)));
      first_head = quotient(index, section * tiles) * section;
      heads = min(section, heads - first_head);
    }
    const int within = index - first_head * tiles;
    const int from_last = quotient(within, heads);
    return p.job_of(s, first_head + within - from_last * heads, tiles - 1 - from_last);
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
  __device__ Scheduler(const Batch<T>& p, const Plan& plan, Publisher<T>& publisher)
      : p_(p), plan_(plan), publisher_(publisher) {}

  // Starts from the beginning. While it `is_guess`, nothing in global memory may be written or trusted.
  __device__ void start(const BatchSummary<T>& summary, bool have_valid_bounds, bool is_guess) {
    const int lane = threadIdx.x % 32;
    const WorkCount& own = summary.counts[min(lane, BatchSummary<T>::kWarps - 1)];
    sequences_ = {p_.sequences < BatchSummary<T>::kThreads ? summary.sequences : nullptr, have_valid_bounds};
    counted_units_ = lane < BatchSummary<T>::kWarps ? plan_.decodes.units_of(own.decodes, own.decode_steps) : 0;
    decodes_ = {};
    prefills_ = {};
    prefills_.start_at((__ffs(__ballot_sync(kAllLanes, own.tiles > 0)) - 1) * BatchSummary<T>::run_length(p_));
    prefill_job_ = -1;
    turn_ = plan_.turn;
    state_ = (is_guess ? kIsGuess : 0) | (blockIdx.x >= plan_.prefill_blocks ? kDrawsDecodes : 0);
    if (plan_.prefill_blocks == gridDim.x)
      state_ |= kHasTurned | (blockIdx.x < plan_.decodes.workers ? kOwesDecodes : 0);
  }

  // Returns false if the guess could not be finished without drawing from a counter.
  __device__ bool end_guess() {
    state_ &= ~kIsGuess;
    return !(state_ & kWantedToDraw);
  }

  __device__ bool next(Share& share) {
    while (!decodes_.next(p_, plan_.decodes, sequences_, share)) {
      const bool is_turn = state_ & kOwesDecodes && turn_-- == 0;
      const int ticket = is_turn ? blockIdx.x : state_ & kDrawsDecodes ? draw() : draw_prefill();
      if ((is_turn || state_ & kDrawsDecodes) && ticket < plan_.decodes.workers) {
        state_ &= ~kOwesDecodes;
        decodes_.start(p_, plan_.decodes, ticket, counted_units_);
        continue;
      }
      const bool may_exist = !(state_ & kDrawsDecodes) && ticket < plan_.prefills.most_jobs;
      if (may_exist && prefills_.find(p_, plan_, sequences_, ticket, share)) return true;
      if (state_ & kOwesDecodes) {
        turn_ = 0;
        continue;
      }
      if (state_ & kHasTurned) return false;
      state_ ^= kHasTurned | kDrawsDecodes;
    }
    return true;
  }

  // The first job's keys will overwrite it.
  __device__ void forget_summary() { sequences_.known = nullptr; }

 private:
  enum : int {
    kIsGuess = 1,
    kWantedToDraw = 2,
    kDrawsDecodes = 4,
    kHasDrawn = 8,
    kHasTurned = 16,    // to the other kind of sequence
    kOwesDecodes = 32,  // its share, where the blocks take turns
  };

  // A block with no room to note two more split jobs leaves the tickets to the others. They cannot all be so full.
  __device__ int draw() {
    static_assert(JobQueue<T>::kMostSplitJobs - 1 > kPartialsPerBlock);
    const bool decodes = state_ & kDrawsDecodes;
    const bool is_first = !(state_ & kHasDrawn);
    state_ |= kHasDrawn;
    if (is_first) return blockIdx.x - (decodes ? plan_.prefill_blocks : 0);
    const int dealt = decodes ? gridDim.x - plan_.prefill_blocks : plan_.prefill_blocks;
    const bool is_full = publisher_.split_count() + 2 + ((state_ & kOwesDecodes) != 0) > JobQueue<T>::kMostSplitJobs;
    if (is_full || dealt >= (decodes ? plan_.decodes.workers : plan_.prefills.most_tickets())) return INT32_MAX;
    if (state_ & kIsGuess) {
      state_ |= kWantedToDraw;
      return INT32_MAX;
    }
    publisher_.check_in();
    return dealt + count_up(p_.counters->tickets[decodes]);
  }

  __device__ int draw_prefill() {
    const PrefillPlan& plan = plan_.prefills;
    if ((++prefill_job_ & ((1 << plan.shift) - 1)) == 0) prefill_job_ = min(draw(), plan.most_tickets()) << plan.shift;
    return prefill_job_;
  }

  const Batch<T>& p_;
  const Plan& plan_;
  Publisher<T>& publisher_;
  Sequences<T> sequences_;
  DecodeJobs<T> decodes_;
  PrefillJobs<T> prefills_;
  int prefill_job_;  // the latest
  int turn_;
  int counted_units_;
  int state_;
};

}  // namespace opreg::persistent
