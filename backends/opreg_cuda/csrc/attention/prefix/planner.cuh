// The kernel, of one block, that writes a step's plan: it chooses the runs, and decides whether they pay.
#pragma once

#include <numeric>

#include "arch/launch.cuh"
#include "attention/job_mask.cuh"
#include "attention/prefix/forest.cuh"

namespace opreg::prefix {

// The planner's arrays. They lie in shared memory or, for a larger batch, behind the plan.
struct Arrays : Forest {
  static constexpr int kCount = 10;  // of ints
  static constexpr int kMostInSharedMemory = 1024;
  int* window_starts;  // by sequence: it may share the keys from this one on
  int* token_ends;     // the queries up to this sequence's last
  int* done;           // where its shared runs have ended so far
  int* depths;         // of a group: where its sequences part
  int* stops;          // of a group: the place after its last
  int* units;          // of the runs that begin here and, in the end, before
  int* slots;          // likewise, in tokens

  __host__ __device__ static constexpr int64_t bytes(int64_t count) {
    return count * (2 * sizeof(Entry) + kCount * sizeof(int));
  }

  __device__ Arrays(void* memory, int sequences) : Forest{sequences, static_cast<Entry*>(memory)} {
    int* next = reinterpret_cast<int*>(entries + 2 * count);
    for (int** array :
         {&limits, &common, &heads, &window_starts, &token_ends, &done, &depths, &stops, &units, &slots}) {
      *array = next;
      next += count;
    }
  }
};

// In two words, since shared memory has no atomic addition of 64 bits, and threads that retry take turns.
struct WideSum {
  unsigned low, high;

  __device__ void add(uint64_t term) {
    const unsigned part = term;
    if (const unsigned carried = (term >> 32) + (atomicAdd(&low, part) > ~part)) atomicAdd(&high, carried);
  }
  __device__ uint64_t value() const { return uint64_t{high} << 32 | low; }
};

struct Costs {
  WideSum plain_steps, units;
  int level_tokens[kSharedLevels], most_columns, has_long_query;
};

template <class T>
class Planner : Arrays {
 public:
  __device__ Planner(const JobParams<T>& p, int blocks, int gang, void* memory, Costs& costs)
      : Arrays(memory, p.sequences), p_(p), plan_(p.sharing), blocks_(blocks), gang_(gang), costs_(costs) {}

  // Returns whether the plan is to be used.
  __device__ bool run() const {
    if (!read_sequences() || costs_.plain_steps.value() < blocks_ || !has_branches(p_)) return false;
    sort_by_table(p_);
    list_tokens();
    const bool has_window = p_.window < p_.keys;
    if (has_window) begin_behind_the_windows();
    int room =
        (p_.sharing.slots.count - blocks_ * T::kRows) / p_.query.count - (1 + has_window) * token_ends[count - 1];
    for (int level = 0; level < kSharedLevels && add_shared_runs(level, room);) room -= costs_.level_tokens[level++];
    for_all(count, [&](int i) { add_last_run(i); });
    const uint64_t cost = costs_.units.value() * gang_ + blocks_;  // the merge costs about a step
    if (room < 0 || cost > costs_.plain_steps.value() || cost > 1 << 30) return false;
    place_runs();
    return true;
  }

 private:
  __device__ Member& member(int place) const { return plan_.members[entries[place].sequence]; }
  __device__ int tokens_before(int place) const { return place ? token_ends[place - 1] : 0; }
  __device__ static bool is_served(const Sequence& s) { return s.queries > 0 && s.queries <= kMostQueries; }

  // Returns whether their bounds are valid.
  __device__ bool read_sequences() const {
    if (threadIdx.x == 0) costs_ = {};
    __syncthreads();
    bool are_valid = true;
    uint64_t steps = 0;
    for (int i = threadIdx.x; i <= count; i += kPlannerThreads) {
      const Sequence s = p_.checked(read_sequence(p_, i), true);
      are_valid &= s.has_valid_bounds;
      plan_.members[i].sequence = s;
      plan_.members[i].first_column = plan_.members[i].stop_column = 0;
      if (i == count) break;
      const KeyRange keys = shareable_keys(p_.mask(), s);
      window_starts[i] = keys.first;
      limits[i] = keys.last + 1;
      stops[i] = is_served(s) ? s.queries : 0;  // until `list_tokens`
      if (is_served(s)) steps += uint64_t{1} * p_.count_tiles(s) * p_.key.count * steps_of<T>(p_.mask().keys_of_all(s));
      if (s.queries > kMostQueries) atomicMax(&costs_.has_long_query, 1);
    }
    if (steps) costs_.plain_steps.add(steps);
    return __syncthreads_and(are_valid);
  }

  __device__ void list_tokens() const {
    for_all(count * kLevels,
            [&](int i) { plan_.runs[i].span = plan_.members[i / kLevels].uses[i % kLevels].span = 0; });
    for_all(count, [&](int i) {
      token_ends[i] = stops[entries[i].sequence];
      common[i] &= -kRunAlignment;
      done[i] = units[i] = slots[i] = 0;
    });
    sum_up(token_ends, count);
  }

  // Neighbours stay in one group if they have the keys before `least(place)` in common.
  template <class Least>
  __device__ void form_groups(Least least) const {
    for_all(count, [&](int i) { heads[i] = common[i] < least(i) ? i : 0; });
    find_heads();
  }

  // A shared run has no mask, so a tree's runs begin where the last of its windows does. A sequence whose window has
  // left the shared keys behind leaves the tree.
  __device__ void begin_behind_the_windows() const {
    const auto start = [&](int i) { return window_starts[entries[i].sequence]; };
    for_all(count, [&](int i) {
      stops[i] = start(i) + shortest_run(0) > max(common[i], i + 1 < count ? common[i + 1] : 0);
      depths[i] = 0;
    });
    for_all(count, [&](int i) { common[i] = i == 0 || stops[i] || stops[i - 1] ? 0 : common[i]; });
    form_groups([](int) { return shortest_run(0); });
    for_all(count, [&](int i) { atomicMax(&depths[heads[i]], start(i)); });
    for_all(count, [&](int i) { done[i] = depths[heads[i]]; });
  }

  // Returns false, and adds none, if the level has no runs or their tokens exceed `room`.
  __device__ bool add_shared_runs(int level, int room) const {
    form_groups([&](int i) { return done[i] + shortest_run(level); });
    for_all(count, [&](int i) { depths[i] = INT32_MAX; });
    for_all(count, [&](int i) {
      if (heads[i] != i) atomicMin(&depths[heads[i]], common[i]);
      if (i + 1 < count && heads[i + 1] == heads[i]) return;
      stops[heads[i]] = i + 1;
      if (heads[i] != i) atomicAdd(&costs_.level_tokens[level], token_ends[i] - tokens_before(heads[i]));
    });
    const bool fits = costs_.level_tokens[level] > 0 && costs_.level_tokens[level] <= room;
    for_all(count, [&](int i) {
      if (fits && stops[heads[i]] > heads[i] + 1) join_shared_run(i, level);
    });
    return fits;
  }

  __device__ void join_shared_run(int place, int level) const {
    const int head = heads[place];
    const KeyRange keys{done[place], depths[head] - 1};
    Member& own = member(place);
    if (level == 0 && keys.first > 0) add_own_run(place, kWindowLevel, {0, keys.first - 1});
    if (place == head) {
      const int first = tokens_before(head);
      const int index = entries[head].sequence;
      add_run(head, kFirstSharedLevel + level,
              {index, first, token_ends[stops[head] - 1] - first, 0, keys.last + 1, true, false, true}, keys);
    } else {
      own.neighbour = entries[place - 1].sequence;
      if (level == 0) own.first_column = p_.by_block_size.quotient(keys.first);
      const int stop_column = own.stop_column = p_.by_block_size.quotient(keys.last) + 1;
      atomicMax(&costs_.most_columns, stop_column);
    }
    use(place, kFirstSharedLevel + level, head);
    done[place] = keys.last + 1;
  }

  __device__ void add_last_run(int place) const {
    const Sequence s = member(place).sequence;
    if (!is_served(s)) return;
    add_own_run(place, kLastLevel, {member(place).uses[kFirstSharedLevel].span ? done[place] : 0, s.keys - 1});
    for (int token = 0; token < s.queries; ++token) {
      plan_.tokens[tokens_before(place) + token] = {outer_of(p_, s) + s.q_start + token, s.index};
    }
  }

  __device__ void add_own_run(int place, int level, KeyRange keys) const {
    const Sequence s = member(place).sequence;
    keys = keys.within(p_.mask().keys_of_all(s));
    if (keys.is_empty()) return;
    add_run(place, level, s, keys);
    use(place, level, place);
  }

  // Its unit and slot count from those of its place, until `place_runs`.
  __device__ void add_run(int place, int level, const Sequence& s, KeyRange keys) const {
    const int span = steps_of<T>({keys.first & -T::kKeyAlignment, keys.last}) + 1;
    const uint64_t all = uint64_t{1} * span * (p_.count_tiles(s) * p_.key.count / gang_);
    plan_.runs[place * kLevels + level] = {s, keys, span, units[place], slots[place]};
    units[place] += static_cast<unsigned>(all);
    slots[place] += s.queries;
    costs_.units.add(all);
  }

  // Until `place_runs`, its unit is the place of the run.
  __device__ void use(int place, int level, int head) const {
    member(place).uses[level] = {1, head, 0, 0, (tokens_before(place) - tokens_before(head)) * p_.group};
  }

  __device__ void place_runs() const {
    sum_up(units, count);
    sum_up(slots, count);
    const int interval = ceil_div(units[count - 1], blocks_ / gang_);
    for_all(count * kLevels, [&](int i) {
      Run& run = plan_.runs[i];
      const int place = i / kLevels;
      const int span = run.span;
      if (span == 0) return;
      const int start = run.first_unit += place ? units[place - 1] : 0;
      const int stop = start + span * (p_.count_tiles(run.sequence) * p_.key.count / gang_);
      run.first_slot = blocks_ * T::kRows + (run.first_slot + (place ? slots[place - 1] : 0)) * p_.query.count;
      for (int gang = ceil_div(start, interval); gang * interval < stop; ++gang) plan_.header->first_runs[gang] = i;
    });
    for_all(count * kLevels, [&](int i) {
      Use& use = plan_.members[i / kLevels].uses[i % kLevels];
      if (use.span == 0) return;
      const Run& run = plan_.runs[use.first_unit * kLevels + i % kLevels];
      use = {run.span, run.first_unit, run.first_slot, run.sequence.queries * p_.group, use.first_row};
    });
    if (threadIdx.x > 0) return;
    Header& header = *plan_.header;
    header.has_long_query = costs_.has_long_query;
    header.tokens = token_ends[count - 1];
    header.most_columns = costs_.most_columns;
    header.tile_rows = T::kRows;
    header.gang = gang_;
    header.interval = interval;
    header.units = units[count - 1];
  }

  const JobParams<T>& p_;
  const Plan& plan_;
  const int blocks_, gang_;
  Costs& costs_;
};

struct ArrayMemory {
  Entry words[Arrays::bytes(Arrays::kMostInSharedMemory) / sizeof(Entry)];
};

template <class T>
__global__ void __launch_bounds__(kPlannerThreads) plan(const __grid_constant__ JobParams<T> p, int blocks, int gang) {
  __shared__ Costs costs;
  await_inputs();
  void* behind = p.sharing.rest + -reinterpret_cast<uintptr_t>(p.sharing.rest) % alignof(Entry);
  void* memory = p.sequences <= Arrays::kMostInSharedMemory ? &dynamic_shared<ArrayMemory>() : behind;
  const bool pays = Planner<T>(p, blocks, gang, memory, costs).run();
  if (threadIdx.x == 0) p.sharing.header->is_in_use = pays;
}

// Before the first kernel, of `blocks`, if the call is the first of its step. That kernel then does not overlap the
// planner, so it and all later ones may read the plan without waiting, and find no earlier one in L1.
template <class T>
void plan_if_asked(Device& device, const Arguments& arguments, const JobParams<T>& p, int blocks) {
  if (!arguments.makes_plans) return;
  const int64_t needed = p.sharing.rest - arguments.prefix_plan.data<char>() + Arrays::bytes(p.sequences + 1);
  if (arguments.prefix_plan.size(0) < needed || blocks > kMostGangs) throw std::logic_error("the plan has no room");
  const int columns = p.key.count * (p.group % T::kRows ? 1 : p.group / T::kRows);  // divides those of every run
  device.launch<plan<T>, sizeof(ArrayMemory)>(1, kPlannerThreads, p, blocks, std::gcd(std::gcd(columns, blocks), 4));
  device.overlaps = false;
}

}  // namespace opreg::prefix
