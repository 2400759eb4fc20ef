// Joining partial results: a block's warps through shared memory, a tile's ranges through the workspace.
// The range that ends a tile joins them, always in the same order, so the bits are the same on every run. It
// waits only for blocks of lower index, which start no later than it and wait for nothing before they signal.
#pragma once

#include "decode_softmax.cuh"

namespace opreg {

constexpr int kQuads = kHeadSize / 4;

struct Totals {
  float4 quads[kRows][kQuads];
};

// A tile's result over one range's keys.
struct Share {
  Totals totals;
  float2 peak_and_mass[kRows];
};

// Four lanes of a row, summed over some of its keys.
struct Partial {
  float2 peak_and_mass = {kLowest, 0};
  float4 total = {};

  __device__ static Partial read(const Share& share, int row, int quad) {
    return {__ldcg(&share.peak_and_mass[row]), __ldcg(&share.totals.quads[row][quad])};
  }

  template <int N>
  __device__ void add(const Partial (&parts)[N]) {
    float peak = peak_and_mass.x;
#pragma unroll
    for (const Partial& part : parts) peak = fmaxf(peak, part.peak_and_mass.x);
    Partial sum{{peak, 0}};
    sum.take(*this);
#pragma unroll
    for (const Partial& part : parts) sum.take(part);
    *this = sum;
  }

  // `part` has no higher peak.
  __device__ void take(const Partial& part) {
    const float weight = exp2_fast(part.peak_and_mass.x - peak_and_mass.x);
    peak_and_mass.y += weight * part.peak_and_mass.y;
    total.x += weight * part.total.x, total.y += weight * part.total.y;
    total.z += weight * part.total.z, total.w += weight * part.total.w;
  }

  __device__ void store(const Call& call, const DecodeGrid& grid, const Tile& tile, int row, int quad) const {
    const int token = tile.token(grid, row), head = tile.head(grid, row);
    const float factor = call.finish(tile.sequence, token, head, peak_and_mass.x, peak_and_mass.y, quad == 0);
    const float lanes[4] = {total.x * factor, total.y * factor, total.z * factor, total.w * factor};
    Vector<Element, 4>::rounded(lanes).store(call.at(call.out, tile.sequence, token, head) + 4 * quad);
  }
};

// A block's part of the workspace: its share of a tile that a later range ends, and of one that it ends.
struct Mailbox {
  Share shares[2];
  Signal sent;
};
constexpr int kWorkspaceHeader = 256;  // bytes that the prefill kernel keeps

__device__ inline Mailbox& mailbox(const Call& call, int worker) {
  return reinterpret_cast<Mailbox*>(call.workspace + kWorkspaceHeader)[worker];
}

template <int kWarps>
union DecodeScratch {
  Queries queries;
  Totals totals[kWarps];
};

template <int kWarps>
struct DecodeNotes {
  float2 peak_and_mass[kWarps][kRows];
  Segment unfinished;  // the tile that this block ends but did not begin; none if it has no earlier ranges
};

template <int kWarps>
struct Merger {
  static constexpr int kThreads = 32 * kWarps, kBarrier = 1;
  const Call& call;
  const DecodeGrid& grid;
  DecodeScratch<kWarps>& scratch;
  DecodeNotes<kWarps>& notes;
  int first_thread;  // of the kWarps warps that decode

  __device__ unsigned own_thread() const { return fresh_thread_index() - first_thread; }

  __device__ void join_warps(const WarpSoftmax& softmax, const Segment& segment, int worker) const {
    const unsigned thread = own_thread();
    synchronise<kThreads>(kBarrier);  // the totals lie over the queries
    deposit(softmax, segment.tile.rows);
    synchronise<kThreads>(kBarrier);
    const bool is_whole = segment.ends_tile && segment.earlier_ranges == 0;
    for (int i = thread; i < segment.tile.rows * kQuads; i += kThreads) {
      const int row = i / kQuads, quad = i % kQuads;
      Partial sum, parts[kWarps];
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        parts[warp] = {notes.peak_and_mass[warp][row], scratch.totals[warp].quads[row][quad]};
      }
      sum.add(parts);
      if (is_whole) {
        sum.store(call, grid, segment.tile, row, quad);
      } else {
        auto& share = mailbox(call, worker).shares[segment.ends_tile];
        share.totals.quads[row][quad] = sum.total;
        if (quad == 0) share.peak_and_mass[row] = sum.peak_and_mass;
      }
    }
    if (thread == 0 && segment.ends_tile && !is_whole) notes.unfinished = segment;
    synchronise<kThreads>(kBarrier);
    if (thread == 0 && !segment.ends_tile) mailbox(call, worker).sent.raise();
  }

  __device__ void join_ranges(int worker) const {
    const unsigned thread = own_thread();
    synchronise<kThreads>(kBarrier);
    const int earlier = notes.unfinished.earlier_ranges;
    if (earlier == 0) return;
    for (int back = 1 + thread; back <= earlier; back += kThreads) {
      Signal& sent = mailbox(call, worker - back * grid.columns).sent;
      sent.await(), sent.lower();
    }
    synchronise<kThreads>(kBarrier);
    const Tile tile = notes.unfinished.tile;
    for (int i = thread; i < tile.rows * kQuads; i += kThreads) {
      const int row = i / kQuads, quad = i % kQuads;
      const Mailbox* box = &mailbox(call, worker);
      Partial sum = Partial::read(box->shares[1], row, quad);
      int left = earlier;
      const auto add = [&](auto& parts) {  // all their loads are in flight at once
#pragma unroll
        for (Partial& part : parts) {
          box -= grid.columns;
          part = left-- > 0 ? Partial::read(box->shares[0], row, quad) : Partial{};
        }
        sum.add(parts);
      };
      Partial many[16], some[8], few[3];
      while (left > 8) add(many);
      if (left > 3) add(some);
      if (left > 0) add(few);
      sum.store(call, grid, tile, row, quad);
    }
  }

  __device__ void deposit(const WarpSoftmax& softmax, int rows) const {
    const unsigned thread = own_thread(), warp = thread / 32, g = thread % 32 / 4, t = thread % 4;
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      const float mass = sum_over<4>(softmax.mass[e]);
      if (t == 0) notes.peak_and_mass[warp][8 * e + g] = {softmax.peak[e], mass};
#pragma unroll
      for (int i = 0; i < kHeadSize / 16; ++i) {
        const int odd = i % 2, half = i / 2 % 2, j = i / 4, row = 8 * e + 2 * t + odd;
        const auto &a = softmax.totals[e][j][2 * half], &b = softmax.totals[e][j][2 * half + 1];
        if (row < rows)
          scratch.totals[warp].quads[row][16 * j + 2 * g + half] = {a[odd], a[2 + odd], b[odd], b[2 + odd]};
      }
    }
  }
};

}  // namespace opreg
