// How a batch is shared among persistent blocks. Each block works out the same plan from the lengths, so nothing is
// launched before it. Work is counted in steps of T::kKeys keys.
//
// Sequences are of two kinds. A decode has so few rows that it is bound by memory; verification of draft tokens counts
// too. A prefill has many tiles, which share its keys through L2. So that memory and tensor cores are busy at once,
// the blocks take turns at the decodes, or each kind starts on a share of the blocks in proportion to its work.
#pragma once

#include "arch/signal.cuh"
#include "arch/sm90.cuh"
#include "attention/combine_splits.cuh"
#include "attention/job_mask.cuh"
#include "attention/persistent/record.cuh"

namespace opreg::persistent {

constexpr int kMostDraftTokens = 16;
constexpr int kPartialsPerBlock = 4;  // in the workspace

// Costs, in steps of a full tile.
constexpr float kPerJob = .5;
constexpr float kPerSplitJob = .7;   // besides, for writing its partial result
constexpr float kPerFinisher = 1;    // when it has anything to combine
constexpr float kPerPartial = .013;  // that it reads
constexpr float kShortestSplit = 3;  // beyond a block's share, where tiles are unequal
constexpr int kShortJob = 3;         // it takes no longer than to draw and look up the next

// Of numbers that are not negative. Small ones are exact in float32, which is quicker.
__device__ inline int quotient(unsigned a, unsigned b) {
  return a < 1 << 20 ? __float2int_rz(__fdividef(a + .5f, b)) : a / b;
}

__device__ inline int quotient_up(unsigned a, unsigned b) { return quotient(a + b - 1, b); }

// In the workspace. The first block resets them, and the last to start takes the signal down again.
struct Counters {
  static constexpr int kOneLeft = 1 << 16;
  Signal is_reset;
  int started;         // blocks; and kOneLeft for each share of a tile that a block has left to the last
  int tickets[2];      // drawn of the prefills, and of the decodes
  int splits_done[1];  // one for each partial result; a tile counts in that of its last split
};

template <class T>
struct Batch : JobParams<T> {
  static constexpr int kStackQuads = T::kAccumulated / 4 + 1;  // that a thread has in each level of strip_stack.cuh
  int decode_tiles;                                            // a sequence with more for each KV head is a prefill
  Counters* counters;
  float4* stacks;
  Record<T> record;

  Batch(const Arguments& arguments, int blocks)
      : JobParams<T>(arguments, kPartialsPerBlock * blocks),
        counters(static_cast<Counters*>(this->records)),
        record(arguments, this->sequences, blocks) {
    const size_t counter_quads = ceil_div(sizeof(Counters) + this->capacity * sizeof(int), sizeof(float4));
    size_t stack_quads = 0;
    for (int strip = (this->keys - 1) / kStripKeys<T>; T::kStripSteps && strip > 0; strip /= 2) {
      stack_quads += blocks * kStackQuads * kCombiningThreads;
    }
    stacks = static_cast<float4*>(this->records) + counter_quads;
    this->check_room(arguments, (counter_quads + stack_quads) * sizeof(float4));
    const int sequences = this->q_bounds.data ? std::max(this->sequences - this->kLeading, 1) : 1;
    const int each = this->queries % sequences == 0 ? this->queries / sequences : 1;
    const int tiles = ceil_div((each <= kMostDraftTokens ? std::max(each, 1) : 1) * this->group, T::kRows);
    decode_tiles = this->capacity && !T::kStripSteps && tiles <= blocks / 4 ? tiles : 0;
  }

  // By a whole warp.
  __device__ void reset_counters() const {
    int* words = &counters->started;
    for (int i = threadIdx.x % 32; i < 3 + this->capacity; i += 32) words[i] = 0;
    __syncwarp();
    if (threadIdx.x % 32 == 0) counters->is_reset.raise();
  }

  // An estimate, since `key_range` and `tree_mask` are left out.
  __device__ int count_steps(const Sequence& s, int first_row, int rows) const {
    const int first = this->mask().keys_of(s, this->by_group.quotient(first_row)).first;
    const int last = this->mask().keys_of(s, this->by_group.quotient(first_row + rows - 1)).last;
    return steps_of<T>({first & -T::kKeyAlignment, last});
  }

  // Of each tile of a decode. It is 0 for any other sequence.
  __device__ int decode_steps(const Sequence& s) const {
    return s.queries > 0 && this->count_tiles(s) <= decode_tiles ? count_steps(s, 0, s.queries * this->group) : 0;
  }

  // Of all KV heads. It is 0 for any other sequence.
  __device__ int prefill_tiles(const Sequence& s) const {
    return this->count_tiles(s) > decode_tiles ? this->count_tiles(s) * this->key.count : 0;
  }

  // Of a prefill's tile that is `halves / 2` of the way through its rows.
  __device__ int prefill_steps(const Sequence& s, int halves) const {
    const int rows = min(s.queries * this->group, T::kRows);
    return count_steps(s, static_cast<unsigned>(s.queries * this->group - rows) * halves / 2, rows);
  }

  __device__ int longest_steps(const Sequence& s) const { return prefill_steps(s, this->causal ? 2 : 0); }
};

// The work of some sequences.
struct WorkCount {
  int decodes;
  int decode_steps;  // of one tile of each
  int longest_decode;
  int decode_rows;       // the most
  int tiles;             // the rest is of the prefills
  int longest;           // steps of any tile
  float steps;           // of all tiles
  float bounding_steps;  // if all tiles were as long as their sequence's longest
  bool has_invalid_bounds;

  template <class T>
  __device__ void add(const Batch<T>& p, const Sequence& s) {
    has_invalid_bounds |= !s.has_valid_bounds;
    if (const int own = p.decode_steps(s)) {
      ++decodes;
      decode_steps += own;
      longest_decode = max(longest_decode, own);
      decode_rows = max(decode_rows, s.queries * p.group);
    } else if (const int count = p.prefill_tiles(s)) {
      tiles += count;
      longest = max(longest, p.longest_steps(s));
      steps += count * (p.prefill_steps(s, 0) + 4 * p.prefill_steps(s, 1) + p.prefill_steps(s, 2)) * (1 / 6.f);
      bounding_steps += static_cast<float>(count) * p.longest_steps(s);
    }
  }

  __device__ WorkCount of_all_lanes() const {
    const bool has_tiles = __any_sync(kAllLanes, tiles > 0);
    return {__reduce_add_sync(kAllLanes, decodes),         __reduce_add_sync(kAllLanes, decode_steps),
            __reduce_max_sync(kAllLanes, longest_decode),  __reduce_max_sync(kAllLanes, decode_rows),
            __reduce_add_sync(kAllLanes, tiles),           __reduce_max_sync(kAllLanes, longest),
            has_tiles ? sum_over<32>(steps) : 0,           has_tiles ? sum_over<32>(bounding_steps) : 0,
            __any_sync(kAllLanes, has_invalid_bounds) != 0};
  }
};

// The decodes' tiles are laid end to end and cut into equal intervals (stream-K). A worker takes one interval of one
// column. An interval's columns run side by side: the tiles of a head, which so share its keys in L2, and where few
// blocks are left over, all heads, which so read whole rows of the cache between them.
//
// A tile is as long as its steps and kPerTile. Or, where the tiles are nearly alike, each is `per_tile` units long, so
// that no worker has parts of two.
struct DecodePlan {
  static constexpr int kPerTile = 1;
  static constexpr int kLongestWhole = 2 + kPerTile;  // such a tile is never split

  int workers;
  int heads;     // side by side
  int interval;  // units
  int units;     // of all intervals
  int per_tile;  // or 0

  template <class T>
  __device__ static DecodePlan of(const Batch<T>& p, const WorkCount& all, int blocks) {
    if (all.decodes == 0) return {};
    // Prefill's blocks take what is left when they are done.
    const int most_workers = all.tiles ? quotient(gridDim.x, blocks) * blocks : blocks;
    const int all_columns = p.key.count * p.decode_tiles;
    const int full_intervals = quotient(most_workers, all_columns);
    const bool has_all_heads = all.tiles == 0 && 10 * full_intervals * all_columns >= 9 * most_workers;
    const int columns = has_all_heads ? all_columns : p.decode_tiles;
    const int passes = has_all_heads ? 1 : p.key.count;
    const int intervals = has_all_heads ? full_intervals : max(quotient(most_workers, columns), 1);
    const int partial_cost = all.decode_rows <= T::kRows / 2 ? 1 : 2;  // steps
    const int by_steps =
        max(quotient_up((all.decode_steps + all.decodes * kPerTile) * passes, intervals), partial_cost);
    const int tiles_each = quotient_up(all.decodes * passes, intervals);
    const int most_splits =
        max(min(quotient(intervals, all.decodes * passes), quotient(all.longest_decode, partial_cost)), 1);
    const int longest_split = quotient_up(all.longest_decode, most_splits);
    // By steps, a worker also starts one more job, and writes one more partial result.
    const bool goes_by_tiles = int64_t{tiles_each} * (longest_split + kPerTile) <= by_steps + 2 * partial_cost;
    DecodePlan plan{0, has_all_heads ? p.key.count : 1, goes_by_tiles ? tiles_each : by_steps};
    plan.per_tile = !goes_by_tiles                                   ? 0
                    : all.longest_decode + kPerTile <= kLongestWhole ? 1
                                                                     : quotient_up(all.longest_decode, longest_split);
    plan.units = plan.units_of(all.decodes, all.decode_steps) * passes;
    plan.workers = quotient_up(plan.units, plan.interval) * columns;
    return plan;
  }

  __device__ int units_of(int tiles, int steps) const { return per_tile ? tiles * per_tile : steps + tiles * kPerTile; }
};

// Prefills' tiles are drawn in turn. The first `whole` are not split, and the rest into splits of about `limit` steps.
struct PrefillPlan {
  int tiles, whole;
  float limit;
  int most_jobs;
  int shift;    // a ticket is for 2^shift jobs
  float share;  // of a block, in steps, where tiles are unequal

  // By a whole warp. `capacity` is for partial results.
  template <class T>
  __device__ static PrefillPlan of(const WorkCount& all, int blocks, int capacity) {
    if (all.longest <= kShortJob && all.tiles >= 8 * blocks)
      return {all.tiles, all.tiles, 1, all.tiles, 1 + (all.tiles >= 24 * blocks)};
    if (all.tiles == 0 || capacity == 0) return {all.tiles, all.tiles, 1, all.tiles};
    const bool are_alike = all.steps >= .75f * all.tiles * all.longest;
    return are_alike ? of_equal_tiles(all, blocks, capacity) : of_unequal_tiles<T>(all, blocks, capacity);
  }

  __device__ int most_tickets() const { return (most_jobs + (1 << shift) - 1) >> shift; }
  __device__ int count_splits(int steps) const { return max(__float2int_rn(__fdividef(steps, limit)), 1); }

  // Of a sequence whose longest tile has `steps`.
  template <class T>
  __device__ int count_splits(const Batch<T>& p, const Sequence& s, int steps) const {
    if (!T::kStripSteps) return count_splits(steps);
    // A split of a full tile is dear, and a prompt's early tiles would get empty ones.
    const float longest_whole = p.count_tiles(s) > 1 ? fmaxf(limit, share) : limit;
    return steps <= longest_whole + kShortestSplit + 1 ? 1 : StripSplits<T>(p, s, count_splits(steps)).count;
  }

 private:
  // They run in waves, and only the last is split. Each lane estimates its time with another count of splits.
  __device__ static PrefillPlan of_equal_tiles(const WorkCount& all, int blocks, int capacity) {
    const int lane = threadIdx.x % 32;
    const int whole = quotient(all.tiles, blocks) * blocks;
    const int last = max(all.tiles - whole, 1);
    const int filling = quotient((lane % 4 + 1) * blocks, last) >> lane / 4;
    const int own = max(min(min(filling, quotient(capacity, last)), all.longest), 1);
    const float job = quotient_up(all.longest, own) + kPerJob + (own > 1) * kPerSplitJob;
    const float time = quotient_up(last * own, blocks) * job + (own > 1) * (kPerFinisher + last * own * kPerPartial);
    const unsigned order = __float_as_uint(time);  // positive floats compare as their bits do
    const int splits = __reduce_min_sync(kAllLanes, order == __reduce_min_sync(kAllLanes, order) ? own : INT32_MAX);
    return {all.tiles, whole, __fdividef(all.longest, splits), whole + (all.tiles - whole) * splits};
  }

  // The short tiles fill the gaps, so only those are split that would outlast a block's share. Rounding makes at most
  // 4 / 3 as many splits as `limit` goes into their steps.
  template <class T>
  __device__ static PrefillPlan of_unequal_tiles(const WorkCount& all, int blocks, int capacity) {
    const float share = __fdividef(all.steps + all.tiles * kPerJob, blocks);
    // Strips may double a split's length, and only short splits can level the blocks.
    const float wanted = T::kStripSteps ? fmaxf(share / 3, .75f * T::kStripSteps) : share + kShortestSplit;
    PrefillPlan plan{all.tiles, 0, fmaxf(wanted, __fdividef(1.34f * all.bounding_steps, capacity))};
    plan.most_jobs = all.tiles + (plan.count_splits(all.longest) > 1 ? capacity : 0);
    plan.share = share;
    return plan;
  }
};

struct Plan {
  int prefill_blocks;  // they come first, and the others start on decodes
  int turn;            // if all are, how many prefill jobs this block does before its share of the decodes
  DecodePlan decodes;
  PrefillPlan prefills;

  // By a whole warp. A worker has two partial results, and the prefills have the rest.
  template <class T>
  __device__ static Plan of(const Batch<T>& p, const WorkCount& all) {
    const int blocks = gridDim.x;
    const float decoding = static_cast<float>(all.decode_steps) * p.key.count * p.decode_tiles;
    const float prefilling = all.steps + all.tiles * kPerJob;
    const int share = __float2int_rn(__fdividef(blocks * prefilling, prefilling + decoding));
    // Where prefills dominate and have a tile for each block, equal shares are safer than this estimate of the costs.
    const bool takes_turns = all.tiles >= blocks && 2 * share >= blocks;
    const int prefill_blocks = all.tiles == 0                    ? 0
                               : all.decodes == 0 || takes_turns ? blocks
                                                                 : max(min(share, blocks - 1), 1);
    const int jobs_each = __fdividef(all.tiles, blocks) + .5f;
    const int turn = __fdividef(blockIdx.x, blocks) * (jobs_each + (jobs_each < 3));
    const DecodePlan decodes = DecodePlan::of(p, all, takes_turns ? blocks : blocks - prefill_blocks);
    return {prefill_blocks, turn, decodes, PrefillPlan::of<T>(all, prefill_blocks, p.capacity - 2 * decodes.workers)};
  }
};

}  // namespace opreg::persistent
