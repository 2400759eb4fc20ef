// Combining partial results: a block's warps through shared memory, a tile's splits through the workspace.
// The split that ends a tile combines them, always in the same order, so the bits are the same on every run. Of
// many splits, the last of each group first combines its group. A block waits only for blocks of lower index, which
// start no later than it.
#pragma once

#include "arch/signal.cuh"
#include "attention/combine.cuh"
#include "attention/decode/warp_attention.cuh"

namespace opreg::decode {

constexpr int kGroupSplits = 16;

// A worker's part of the workspace: what it sends to a later split, and its own part of what it combines.
template <class T, int kRows>
struct WorkerResults {
  SplitResult<T, kRows> results[2];
  Signal sent;
};

template <class T, int kRows>
void check_workspace(Tensor workspace, int blocks) {
  const int64_t needed = kWorkspaceHeader + blocks * sizeof(WorkerResults<T, kRows>);
  if (workspace.size(0) < needed) throw std::logic_error("the workspace is too small");
}

// Shared memory that is free between segments.
template <class T, int kRows, int kWarps>
union Scratch {
  QueryFragments<T, kRows> queries;
  Accumulators<T, kRows> accumulators[kWarps];
};

// Shared memory that must last until `combine_splits`.
template <int kRows, int kWarps>
struct State {
  float2 max_and_sum[kWarps][kRows];
  int totals[kWarps];  // for the schedule
  Segment unfinished;  // whose splits this block combines; none if it has no earlier splits

  __device__ void init() { unfinished.earlier_splits = 0; }
};

template <class T, int kRows, int kWarps>
struct Combiner {
  static constexpr int kThreads = 32 * kWarps;
  static constexpr int kQuads = Accumulators<T, kRows>::kQuads;
  static constexpr int kRotatingThreads = ceil_div(T::Values::rotation_size(T::kValueSize), 4);
  const Params<T>& p;
  const Grid& grid;
  Scratch<T, kRows, kWarps>& scratch;
  State<kRows, kWarps>& state;

  __device__ unsigned own_thread() const { return fresh_thread_index(); }
  __device__ static void sync() { __syncthreads(); }

  __device__ void combine_warps(const WarpAttention<T, kRows>& attention, const Segment& segment, int worker) const {
    const unsigned thread = own_thread();
    sync();  // the accumulators lie over the queries
    deposit(attention, segment.tile.rows);
    sync();
    const bool is_whole = segment.ends_tile && segment.earlier_splits == 0;
    const bool ends_group = segment.has_many_splits && (segment.earlier_splits + 1) % kGroupSplits == 0;
    const bool combines = !is_whole && (segment.ends_tile || ends_group);
    for (int i = thread; i < segment.tile.rows * kQuads; i += kThreads) {
      const int row = i / kQuads;
      const int quad = i % kQuads;
      Partial sum;
      Partial parts[kWarps];
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        parts[warp] = {state.max_and_sum[warp][row], scratch.accumulators[warp].quads[row][quad]};
      }
      sum.add(parts);
      unrotate_row<typename T::Values, T::kValueSize>(reinterpret_cast<float (&)[4]>(sum.accumulator), 4 * quad,
                                                      team_of<kRotatingThreads>());
      if (is_whole) {
        finish(sum, segment.tile, row, quad);
      } else {
        sum.write(results_of(worker).results[combines], row, quad);
      }
    }
    if (thread == 0 && combines) state.unfinished = segment;
    sync();
    if (thread == 0 && !is_whole && !combines) results_of(worker).sent.raise();
  }

  __device__ void combine_splits(int worker) const {
    const unsigned thread = own_thread();
    sync();
    const unsigned earlier = state.unfinished.earlier_splits;
    if (earlier == 0) return;
    const bool ends_tile = state.unfinished.ends_tile;
    const int adjacent = state.unfinished.has_many_splits ? earlier % kGroupSplits : earlier;
    const int senders = adjacent + (ends_tile ? (earlier - adjacent) / kGroupSplits : 0);
    const auto sender = [&](int i) -> auto& {
      return results_of(worker - (1 + i + max(i - adjacent, 0) * (kGroupSplits - 1)) * grid.columns);
    };
    for (int i = thread; i < senders; i += kThreads) {
      Signal& sent = sender(i).sent;
      sent.await();
      sent.lower();
    }
    sync();
    const Tile tile = state.unfinished.tile;
    for (int i = thread; i < tile.rows * kQuads; i += kThreads) {
      const int row = i / kQuads;
      const int quad = i % kQuads;
      Partial sum = Partial::read(results_of(worker).results[1], row, quad);
      int left = senders;
      const auto add = [&](auto& parts) {  // all their loads are in flight at once
#pragma unroll
        for (Partial& part : parts) part = left-- > 0 ? Partial::read(sender(left).results[0], row, quad) : Partial{};
        sum.add(parts);
      };
      Partial many[16], some[8], few[3];
      while (left > 8) add(many);
      if (left > 3) add(some);
      if (left > 0) add(few);
      if (ends_tile) {
        finish(sum, tile, row, quad);
      } else {
        sum.write(results_of(worker).results[0], row, quad);
      }
    }
    if (ends_tile) return;
    sync();
    if (thread == 0) results_of(worker).sent.raise();
  }

  __device__ WorkerResults<T, kRows>& results_of(int worker) const {
    return reinterpret_cast<WorkerResults<T, kRows>*>(p.workspace + kWorkspaceHeader)[worker];
  }

  __device__ void finish(const Partial& sum, const Tile& tile, int row, int quad) const {
    sum.finish(p, tile.sequence, tile.token(grid, row), tile.head(grid, row), quad);
  }

  // From a warp's registers to shared memory.
  __device__ void deposit(const WarpAttention<T, kRows>& attention, int rows) const {
    const unsigned thread = own_thread();
    const unsigned warp = thread / 32;
    const unsigned g = thread % 32 / 4;
    const unsigned t = thread % 4;
#pragma unroll
    for (int e = 0; e < kRows / 8; ++e) {
      const float row_sum = sum_over<4>(attention.row_sum[e]);
      if (t == 0) state.max_and_sum[warp][8 * e + g] = {attention.row_max[e], row_sum};
#pragma unroll
      for (int i = 0; i < 4 * ValueFragments<T>::kParts; ++i) {
        const int odd = i % 2;
        const int half = i / 2 % 2;
        const int j = i / 4;
        const int row = 8 * e + 2 * t + odd;
        const auto& a = attention.accumulator[e][j][2 * half];
        const auto& b = attention.accumulator[e][j][2 * half + 1];
        if (row < rows && (16 * j + 16 <= kQuads || g < 4)) {
          scratch.accumulators[warp].quads[row][2 * ValueFragments<T>::octet_of(g, j) + half] = {a[odd], a[2 + odd],
                                                                                                 b[odd], b[2 + odd]};
        }
      }
    }
  }
};

}  // namespace opreg::decode
