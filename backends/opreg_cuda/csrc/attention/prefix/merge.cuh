// The usual kernel's part: merging each row's partial results, always in the same order. A team of lanes owns up to 128
// channels of a row. Its first eight lanes each work out which slots one level has left.
#pragma once

#include "arch/pdl.cuh"
#include "attention/combine.cuh"

namespace opreg::prefix {

template <class T, int kLanes>
class Merger {
  static constexpr int kQuads = T::kValueSize / 4;
  static constexpr int kOwned = ceil_div(std::min(kQuads, 32), kLanes);  // quads
  static constexpr int kAtOnce = 12 / kOwned;                            // slots whose loads are in flight
  static_assert(kLevels == 8 && kLanes >= kLevels);

 public:
  static constexpr int kTeamsPerRow = ceil_div(kQuads, 32);

  __device__ explicit Merger(const Params<T>& p) : p_(p), header_(*p.sharing.header) {}

  __device__ void run() const {
    const int64_t teams = int64_t{header_.tokens} * p_.query.count * kTeamsPerRow;
    const unsigned first = (threadIdx.x / 32 * gridDim.x + blockIdx.x) * (32 / kLanes);
    for (int64_t team = first; team < teams; team += gridDim.x * blockDim.x / kLanes) {
      const int64_t own = team + threadIdx.x % 32 / kLanes;
      const int64_t kept = min(own, teams - 1);
      merge(kept / kTeamsPerRow, kept % kTeamsPerRow * 32 + threadIdx.x % kLanes, own < teams);
    }
  }

 private:
  // One level's slots for a row: that of the block that began its column, and those of the gangs that continued it.
  struct Level {
    int count, first, continued;
  };

  __device__ Level level_of(const Use& use, int token, int head) const {
    if (use.span == 0) return {};
    const unsigned tile_rows = header_.tile_rows;
    const unsigned kv_head = p_.by_group.quotient(head);
    const unsigned row = use.first_row + token * p_.group + p_.by_group.remainder(head);
    const unsigned column = kv_head * ceil_div<unsigned>(use.rows, tile_rows) + row / tile_rows;
    const unsigned start = use.first_unit + column / header_.gang * use.span;
    const unsigned gang = start / header_.interval;
    return {static_cast<int>((start + use.span - 1) / header_.interval - gang + 1),
            static_cast<int>(use.first_slot + kv_head * use.rows + row),
            static_cast<int>((gang * header_.gang + column % header_.gang) * tile_rows + row % tile_rows)};
  }

  __device__ void merge(unsigned row, int first_quad, bool stores) const {
    const int lane = threadIdx.x % kLanes;
    const int base = threadIdx.x % 32 - lane;
    const int head = row % p_.query.count;
    const Token found = p_.sharing.tokens[row / p_.query.count];
    const Member& member = p_.sharing.members[found.sequence];
    const Sequence s = member.sequence;
    const int token = found.number - outer_of(p_, s) - s.q_start;
    const Level own = level_of(lane < kLevels ? member.uses[lane] : Use{}, token, head);
    const int up_to_lane = sum_up_to_lane(own.count);
    const int stop = up_to_lane - __shfl_sync(kAllLanes, up_to_lane - own.count, base);  // in the team's list of slots
    const int count = __shfl_sync(kAllLanes, stop, base + kLevels - 1);

    Partial sums[kOwned];
    for (int done = 0; __any_sync(kAllLanes, done < count); done += kAtOnce) {
      Partial parts[kOwned][kAtOnce];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int later = done + i - (stop - own.count);
        const int offered = later ? own.continued + later * header_.gang * header_.tile_rows : own.first;
        const int level = __popc(__ballot_sync(kAllLanes, stop <= done + i) >> base & 0xff);
        const int slot = __shfl_sync(kAllLanes, offered, base + level % kLevels);
        if (done + i >= count) continue;
        const float2 max_and_sum = __ldcg(p_.sharing.slots.max_and_sum + slot);
#pragma unroll
        for (int j = 0; j < kOwned; ++j) {
          parts[j][i] = {max_and_sum, __ldcg(p_.sharing.slots.row(slot) + min(first_quad + j * kLanes, kQuads - 1))};
        }
      }
#pragma unroll
      for (int j = 0; j < kOwned; ++j) sums[j].add(parts[j]);
    }
#pragma unroll
    for (int j = 0; j < kOwned; ++j) {
      if (stores && first_quad + j * kLanes < kQuads) sums[j].finish(p_, s, token, head, first_quad + j * kLanes);
    }
  }

  const Params<T>& p_;
  const Header& header_;
};

template <class T>
__device__ void finish_padding(const Params<T>& p) {
  const Sequence s = p.sharing.members[p.sequences].sequence;
  const int lane = threadIdx.x % 32;
  const int warps = gridDim.x * (blockDim.x / 32);
  for (int row = threadIdx.x / 32 * gridDim.x + blockIdx.x; row < s.queries * p.query.count; row += warps) {
    for (int quad = lane; quad < T::kValueSize / 4; quad += 32) {
      Partial().finish(p, s, row / p.query.count, row % p.query.count, quad);
    }
  }
}

// By all threads of a kernel, before all else. Returns whether that was all of the call's work. A kernel that cannot
// leave out the sequences that the plan has served does not merge unless those are all.
// Without `uniform`, ptxas gives up its uniform registers for the rest of the kernel, and hot loops spill.
template <bool kLeavesOut, class T>
__device__ bool merge(const Params<T>& p) {
  if constexpr (T::kRole == kPartner) {
    if (!uniform(p.sharing.is_in_use())) return false;
    await_inputs();
    const Header& header = *p.sharing.header;
    if (uniform(!p.sharing.is_in_use() || (!kLeavesOut && header.has_long_query))) return false;
    // Few rows have many slots each, and so get whole warps.
    const int64_t teams = int64_t{header.tokens} * p.query.count * Merger<T, 32>::kTeamsPerRow;
    teams <= gridDim.x*(blockDim.x / 32) ? Merger<T, 32>(p).run() : Merger<T, 8>(p).run();
    finish_padding(p);
    return !kLeavesOut || !uniform(header.has_long_query);
  }
  return false;
}

}  // namespace opreg::prefix
