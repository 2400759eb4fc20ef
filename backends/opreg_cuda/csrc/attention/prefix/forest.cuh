// Sorting a batch's sequences by their block tables, by one block of threads.
//
// In each round, every group of sequences that begin alike follows its first one. Each follower searches for the column
// where it leaves that leader. Those that leave at the same column for the same block form the next round's groups. The
// search takes it that two rows which meet in a column agree up to there, as in any prefix cache, and so reads little
// of the table. Nothing relies on that: jobs.cuh compares all that is shared.
#pragma once

#include "attention/paged_kv.cuh"
#include "attention/prefix/plan.cuh"

namespace opreg::prefix {

constexpr int kPlannerThreads = 1024;

// Calls `visit(i)` for each i below `count`, and waits for the whole block.
template <class Visit>
__device__ void for_all(int count, Visit visit) {
  for (int i = threadIdx.x; i < count; i += kPlannerThreads) visit(i);
  __syncthreads();
}

// Each value becomes `join` of all up to it. `join(0, x)` must be x.
template <class Join>
__device__ void scan(int* values, int count, Join join) {
  __shared__ int of_warps[32];
  const int lane = threadIdx.x % 32;
  const int warp = threadIdx.x / 32;
  const auto up_to_lane = [&](int value) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2) {
      const int before = __shfl_up_sync(kAllLanes, value, distance);
      if (lane >= distance) value = join(before, value);
    }
    return value;
  };
  for (int first = 0, carried = 0; first < count; first += kPlannerThreads) {
    const int i = first + threadIdx.x;
    const int own = up_to_lane(i < count ? values[i] : 0);
    if (lane == 31) of_warps[warp] = own;
    __syncthreads();
    const int warps = join(carried, up_to_lane(of_warps[lane]));
    const int before = __shfl_sync(kAllLanes, warps, max(warp - 1, 0));
    if (i < count) values[i] = join(warp ? before : carried, own);
    carried = __shfl_sync(kAllLanes, warps, 31);
    __syncthreads();
  }
}

__device__ inline void sum_up(int* values, int count) {
  scan(values, count, [](int a, int b) { return a + b; });
}

// A sequence's place in the order.
struct alignas(16) Entry {
  uint32_t group;
  uint32_t rank;  // the leader first, then those that follow it furthest. It is odd if the sequence ends there
  uint32_t block;
  uint32_t sequence;

  __device__ bool operator<(const Entry& other) const {
    const auto join = [](uint32_t high, uint32_t low) { return uint64_t{high} << 32 | low; };
    const uint64_t own = join(group, rank);
    const uint64_t its = join(other.group, other.rank);
    return own != its ? own < its : join(block, sequence) < join(other.block, other.sequence);
  }
};

// Arrays go by place in the order, unless they say otherwise.
struct Forest {
  static constexpr int kRounds = 8;  // what deeper branches share among themselves is missed
  static constexpr int kSearchLanes = 8;
  static constexpr uint32_t kBeyondAllKeys = (1 << 30) + 1;

  int count;
  Entry* entries;  // `count`, rounded up to a power of two
  int* limits;     // by sequence: it may share the keys before this one
  int* common;     // keys, with the sequence before
  int* heads;      // where its group begins

  // Whether two sequences have the same block where the shortest run would end. It takes `entries` for a hash table.
  template <class T>
  __device__ bool has_branches(const Params<T>& p) const {
    constexpr uint32_t kEmpty = UINT32_MAX;
    uint32_t* seen = reinterpret_cast<uint32_t*>(entries);
    const int size = 2 * count * sizeof(Entry) / sizeof(uint32_t);
    for_all(size, [&](int i) { seen[i] = kEmpty; });
    bool is_alone = true;
    for (int i = threadIdx.x; i < count; i += kPlannerThreads) {
      if (limits[i] < shortest_run(0)) continue;
      const uint32_t block = p.table.read(p.table.offset(i, p.by_block_size.quotient(shortest_run(0) - 1)));
      for (int at = uint64_t{block * 2654435761u} * size >> 32; is_alone; at = (at + 1) % size) {
        const uint32_t found = atomicCAS(&seen[at], kEmpty, block);
        is_alone = found != block;  // so a freed entry, of -1, counts as a branch
        if (found == kEmpty) break;
      }
    }
    return !__syncthreads_and(is_alone);
  }

  template <class T>
  __device__ void sort_by_table(const Params<T>& p) const {
    const int padded = 1 << (32 - __clz(count - 1));
    for_all(padded, [&](int i) {
      entries[i] = {i < count ? 0 : UINT32_MAX, 1, 0, static_cast<uint32_t>(i)};
      if (i < count) common[i] = heads[i] = 0;
    });
    for (int round = 0; round < kRounds; ++round) {
      for (int first = threadIdx.x / 32 * 32; first < count * kSearchLanes; first += kPlannerThreads) {
        follow_leader(p, (first + threadIdx.x % 32) / kSearchLanes);
      }
      __syncthreads();
      sort(padded);
      bool all_are_alone = true;
      for (int i = threadIdx.x; i < count; i += kPlannerThreads) {
        const Entry own = entries[i];
        const Entry& before = entries[max(i - 1, 0)];
        const bool follows = own.group != i;
        const bool joins = follows && own.rank % 2 == 0 && own.rank == before.rank && own.block == before.block;
        if (follows) common[i] = kBeyondAllKeys - own.rank / 2;
        heads[i] = joins ? 0 : i;
        all_are_alone &= !joins;
      }
      if (__syncthreads_and(all_are_alone)) return;
      find_heads();
    }
  }

  // Given the places that begin a group, and 0 elsewhere.
  __device__ void find_heads() const {
    scan(heads, count, [](int a, int b) { return max(a, b); });
  }

 private:
  // By a whole warp, with kSearchLanes for each place.
  template <class T>
  __device__ void follow_leader(const Params<T>& p, int place) const {
    const int lane = threadIdx.x % kSearchLanes;
    const bool follows = place < count && heads[place] != place;
    const int own = follows ? entries[place].sequence : 0;
    const int leader = follows ? entries[heads[place]].sequence : 0;
    const auto block_of = [&](int sequence, int column) { return p.table.read(p.table.offset(sequence, column)); };
    const int limit = follows ? min(limits[own], limits[leader]) : 0;
    int low = follows ? p.by_block_size.quotient(common[place]) : 0;  // the columns before it agree
    int high = limit ? p.by_block_size.quotient(limit - 1) + 1 : 0;
    while (__any_sync(kAllLanes, low < high)) {
      const int stride = ceil_div(max(high - low, 1), kSearchLanes);
      const int column = low + lane * stride;
      const bool agrees = column < high && block_of(own, column) == block_of(leader, column);
      const int agreed = __ffs(~(__ballot_sync(kAllLanes, agrees) >> (threadIdx.x % 32 - lane) & 0xff)) - 1;
      high = min(high, low + agreed * stride);
      if (agreed) low += (agreed - 1) * stride + 1;
    }
    if (lane != 0 || place >= count) return;
    const int keys = min(low * p.by_block_size.value, limit);
    const bool goes_on = follows && keys < limits[own];
    Entry& entry = entries[place];
    entry.group = heads[place];
    entry.rank = follows ? 2 * (kBeyondAllKeys - keys) + !goes_on : 1;
    entry.block = goes_on ? block_of(own, p.by_block_size.quotient(keys)) : 0;
  }

  // A bitonic network. Up to a distance of 32, a warp meets only its own entries.
  __device__ void sort(int padded) const {
    for (int size = 2; size <= padded; size *= 2) {
      for (int distance = size / 2; distance > 0; distance /= 2) {
        for (int pair = threadIdx.x; pair < padded / 2; pair += kPlannerThreads) {
          const int low = 2 * pair - (pair & (distance - 1));
          const Entry first = entries[low];
          const Entry second = entries[low + distance];
          if (second < first == !(low & size)) {
            entries[low] = second;
            entries[low + distance] = first;
          }
        }
        distance > 32 || (distance == 1 && size >= 64) ? __syncthreads() : __syncwarp();
      }
    }
    __syncthreads();
  }
};

}  // namespace opreg::prefix
