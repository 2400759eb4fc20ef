// The preamble in 16-byte accesses. A thread owns two vectors of a head, one from each half of its rotated
// lanes, and the same two of the next kHeads - 1 heads, which share its angles. Lanes that pass through are
// halved and shared out likewise, among further threads.
//
// A short launch is a chain of dependent loads: position, then angles. While the kernel before is still
// running, its threads therefore prefetch their data and guess the position. Once the inputs are
// final, they load data, position and the guessed angles at once, and again only if the guess was wrong.
#pragma once

#include <algorithm>

#include "launch.cuh"
#include "rotation.cuh"

namespace opreg {

constexpr int kLanes = 16 / sizeof(Element);  // lanes in a vector
constexpr int kRun = kLanes / 2;              // frequencies that a thread reads together
constexpr int kRotating = kPairs / kLanes;    // threads of a head that rotate

// A rotation in place, and nothing else, leaves the other lanes alone.
constexpr int kMoved = kInplace && !kCached ? kRotaryDim : std::max(kHeadSize, kValueSize);
constexpr int next_power_of_two(int n) { return n <= 1 ? 1 : 2 * next_power_of_two((n + 1) / 2); }
constexpr int kBusy = std::max(1, kMoved / (2 * kLanes));
constexpr int kThreadsPerHead = kNorm ? next_power_of_two(kBusy) : kBusy;  // a norm is summed by shuffles

constexpr bool kSizesHaveVectors = kRotaryDim % (2 * kLanes) == 0 && kValueSize % (2 * kLanes) == 0 &&
                                   (kMoved == kRotaryDim && !kCached || kHeadSize % (2 * kLanes) == 0) &&
                                   (!kNorm || kThreadsPerHead <= 32);
constexpr bool kRunsShareARow = kAxes == 1 || (!kInterleaved && kHeight % kRun == 0 && kWidth % kRun == 0);

using Lanes = Vector<Element, kLanes>;

// How threads map to work. A group is kHeads heads of one part of one token.
struct Grid {
  Divisor groups_per_token, inners, block_size;
  uint32_t first_group[3];
  uint32_t threads;
  bool is_early;  // whether the launch is short enough to gain from starting early
};

template <class T, int N>
__device__ void unpack(const T* from, float (&lanes)[N]) {
  const auto vector = Vector<T, N>::load(from);
#pragma unroll
  for (int i = 0; i < N; ++i) lanes[i] = vector[i];
}

// The angles of a thread's pairs, in two runs of frequencies.
struct Angles {
  float cos[2][kRun], sin[2][kRun];

  __device__ static int frequency(int thread, int run) {
    return kNeox ? (2 * thread + run) * kRun : thread * kRun + run * kPairs / 2;
  }

  __device__ static void prefetch_from(const Preamble& p, const TableRows& rows, int thread) {
    if (!rows.exist(p)) return;
#pragma unroll
    for (int run = 0; run < (kNeox && kAxes == 1 ? 1 : 2); ++run) {
#pragma unroll
      for (int i = 0; i < (kRunsShareARow ? 1 : 2); ++i) {
        const int at = frequency(thread, run) + i;
        prefetch(rows.row_of(p, at) + at), prefetch(rows.row_of(p, at) + kPairs + at);
      }
    }
  }

  __device__ void load(const Preamble& p, const TableRows& rows, int thread) {
    const bool exist = rows.exist(p);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const int first = frequency(thread, run);
#pragma unroll
      for (int i = 0; i < kRun; ++i) cos[run][i] = sin[run][i] = NAN;
      if (!exist) continue;
      if constexpr (kRunsShareARow) {
        const Angle* from = rows.row_of(p, first) + first;
        unpack(from, cos[run]), unpack(from + kPairs, sin[run]);
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          const Angle* from = rows.row_of(p, first + i) + first + i;
          cos[run][i] = from[0], sin[run][i] = from[kPairs];
        }
      }
    }
  }

  __device__ void turn(float (&lanes)[2][kLanes]) const {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        float& x = kNeox ? lanes[0][run * kRun + i] : lanes[run][2 * i];
        float& y = kNeox ? lanes[1][run * kRun + i] : lanes[run][2 * i + 1];
        rotate(x, y, cos[run][i], sin[run][i]);
      }
    }
  }
};

// A thread's norm weights.
struct Norm {
  float weights[2][kLanes];

  __device__ void load(const Weights<Element>& norm, const int (&first_lane)[2]) {
    const auto take = [&](auto* data) {
      unpack(data + first_lane[0], weights[0]), unpack(data + first_lane[1], weights[1]);
    };
    norm.is_float ? take(static_cast<const float*>(norm.data)) : take(static_cast<const Element*>(norm.data));
  }

  // All threads of the head call this together; those without lanes bring zeros.
  __device__ void apply(float (&lanes)[2][kLanes], float eps) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) squares += lanes[0][i] * lanes[0][i] + lanes[1][i] * lanes[1][i];
    const unsigned head = ~0u >> (32 - kThreadsPerHead) % 32 << (threadIdx.x % 32 & -kThreadsPerHead);
    const float factor = inverse_rms(sum_over<kThreadsPerHead>(squares, head), eps);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      for (int v = 0; v < 2; ++v) lanes[v][i] = lanes[v][i] * factor * weights[v][i];
    }
  }
};

// x / scale to the last bit, for less than half of a division's instructions: a product with the reciprocal,
// corrected by its exact remainder. That needs a scale far from the ends of float32's range.
__device__ inline void divide(const Lanes& lanes, float scale, float (&quotients)[kLanes]) {
  constexpr float kBeyondFloat8 = 1 << 20;  // keeps the remainder of an infinity from being NaN
  const float reciprocal = __frcp_rn(scale);
  if (scale > 0x1p-40f && scale < 0x1p40f) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float rough = fminf(fmaxf(lanes[i] * reciprocal, -kBeyondFloat8), kBeyondFloat8);
      quotients[i] = __fmaf_rn(__fmaf_rn(rough, scale, -lanes[i]), -reciprocal, rough);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) quotients[i] = __fdiv_rn(lanes[i], scale);
  }
}

__device__ inline void store_in_cache(const Lanes& lanes, Stored* to, float scale) {
  if constexpr (kQuantised) {
    float quotients[kLanes];
    divide(lanes, scale, quotients);
    Vector<Stored, kLanes>::rounded(quotients).store(to);
  } else {
    lanes.store(reinterpret_cast<Element*>(to));
  }
}

template <int kHeads>
__global__ void __launch_bounds__(128) vector_preamble(const __grid_constant__ Preamble p, const Grid grid) {
  admit_next_kernel();
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= grid.threads) return;
  const int thread = index % kThreadsPerHead;
  const uint32_t token = grid.groups_per_token.quotient(index / kThreadsPerHead);
  const uint32_t group = grid.groups_per_token.remainder(index / kThreadsPerHead);
  const uint32_t outer = kCached ? 0 : grid.inners.quotient(token), inner = token - outer * grid.inners.value;
  const int role = (group >= grid.first_group[kKey]) + (kCached && group >= grid.first_group[kValue]);
  const Part& part = p.parts[role];
  const uint32_t first_group = role == kQuery ? 0 : grid.first_group[role == kKey ? kKey : kValue];
  const int head = (group - first_group) * kHeads, heads = min(kHeads, part.from.count - head);

  const bool is_cached = kCached && (kRotaryDim == 0 || role != kQuery);
  const bool is_normed = kNorm && part.norm.data;
  const bool rotates = kRotaryDim > 0 && role != kValue && (kRotating == kThreadsPerHead || thread < kRotating);
  const int rotated = role == kValue ? 0 : kRotaryDim, size = role == kValue ? kValueSize : kHeadSize;
  const int lane = thread * kLanes + (rotates ? 0 : rotated / 2);
  const int first_lane[2] = {lane, lane + (rotates ? kPairs : (size - rotated) / 2)};
  const bool has_lanes = rotates || (thread * 2 * kLanes < size && (is_cached || is_normed || !kInplace));
  const Element* from = part.from.at(outer, inner, head);

  const bool is_early = kOverlaps && grid.is_early;
  TableRows guess;
  if (is_early && has_lanes) {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      for (int v = 0; v < 2; ++v) {
        if (h < heads) prefetch(from + h * part.from.head_stride + first_lane[v]);
      }
    }
    if (is_cached && token < p.slots.inners) prefetch(p.slots.address(token));
    if (rotates) Angles::prefetch_from(p, guess = TableRows::of(p, outer, inner), thread);
  }
  await_inputs();

  Lanes data[kHeads][2] = {};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    for (int v = 0; v < 2; ++v) {
      if (has_lanes && h < heads) data[h][v] = Lanes::load(from + h * part.from.head_stride + first_lane[v]);
    }
  }
  const Index slot = is_cached && token < p.slots.inners ? Index::read(p.slots, token * p.slots.inner_stride) : Index{};
  const TableRows rows = rotates ? TableRows::of(p, outer, inner) : TableRows{};
  float scales[kHeads] = {};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (kQuantised && h < heads) scales[h] = part.scale[head + h];
  }
  Angles angles;
  if (rotates && is_early) angles.load(p, guess, thread);
  Norm norm;
  if (is_normed && has_lanes) norm.load(part.norm, first_lane);
  if (rotates && !(is_early && rows == guess)) angles.load(p, rows, thread);
  if (is_cached && !slot.is_below(p.capacity)) return;
  const uint32_t block = grid.block_size.quotient(slot.low), row = grid.block_size.remainder(slot.low);

#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h >= heads) break;
    if (rotates || is_normed) {
      float lanes[2][kLanes];
#pragma unroll
      for (int i = 0; i < kLanes; ++i) lanes[0][i] = data[h][0][i], lanes[1][i] = data[h][1][i];
      if (is_normed) norm.apply(lanes, p.eps);
      if (rotates) angles.turn(lanes);
      data[h][0] = Lanes::rounded(lanes[0]), data[h][1] = Lanes::rounded(lanes[1]);
    }
    if (!has_lanes) continue;
#pragma unroll
    for (int v = 0; v < 2; ++v) {
      if (is_cached) {
        store_in_cache(data[h][v], part.cache.at(block, row, head + h) + first_lane[v], scales[h]);
      } else if (kInplace) {
        data[h][v].store(const_cast<Element*>(from) + h * part.from.head_stride + first_lane[v]);
      } else {
        data[h][v].store(part.to.at(outer, inner, head + h) + first_lane[v]);
      }
    }
  }
}

}  // namespace opreg
