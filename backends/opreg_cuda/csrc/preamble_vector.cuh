// The preamble in vector accesses. A thread owns the same lanes of kHeads heads, which share its angles.
//
// A short launch is a chain of dependent loads: position, then angles; slot, then the cache's page. While the
// kernel before is still running, its threads therefore guess position and slot, work out every address, and
// prefetch. Once the inputs are final they issue all loads at once, and start over only if a guess was wrong.
#pragma once

#include "preamble_lanes.cuh"

namespace opreg {

// How threads map to work. A group is kHeads heads of one part of one token.
struct Grid {
  Divisor groups_per_token, inners, block_size;
  uint32_t first_group[3];
  uint32_t threads;
};

template <int kLanes, int kHeads, bool kGuesses>
__global__ void __launch_bounds__(128)
    vector_preamble(const __grid_constant__ Preamble p, const __grid_constant__ Grid grid) {
  using Lanes = Vector<Element, kLanes>;
  using Source = typename Angles<kLanes>::Source;
  constexpr int kThreadsPerHead = Split<kLanes>::kThreadsPerHead, kRotating = Split<kLanes>::kRotating;
  admit_next_kernel();
  const uint32_t index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= grid.threads) return;
  const int thread = index % kThreadsPerHead;
  const uint32_t token = grid.groups_per_token.quotient(index / kThreadsPerHead);
  const uint32_t group = grid.groups_per_token.remainder(index / kThreadsPerHead);
  const uint32_t outer = kCached ? 0 : grid.inners.quotient(token), inner = token - outer * grid.inners.value;
  const int role = (group >= grid.first_group[kKey]) + (kCached && group >= grid.first_group[kValue]);
  const Part& part = p.parts[role];
  const int head = (group - grid.first_group[role]) * kHeads, heads = min(kHeads, part.from.count - head);

  const bool is_cached = kCached && (kRotaryDim == 0 || role != kQuery);
  const bool is_normed = kNorm && part.norm.data;
  const bool rotates = kRotaryDim > 0 && role != kValue && (kRotating == kThreadsPerHead || thread < kRotating);
  const int rotated = role == kValue ? 0 : kRotaryDim, size = role == kValue ? kValueSize : kHeadSize;
  const int lane = thread * kLanes + (rotates ? 0 : rotated / 2), half = rotates ? kPairs : (size - rotated) / 2;
  const bool has_lanes = rotates || (thread * kVectors * kLanes < size && (is_cached || is_normed || !kInplace));
  const bool has_slot = is_cached && token < p.slots.inners;
  Element* const from = settled(part.from.at(outer, inner, head) + lane);
  const uint32_t* const position_at = settled(Index::address(p.positions, p.positions.offset(outer, inner)));
  const uint32_t* const slot_at = settled(Index::address(p.slots, token * p.slots.inner_stride));
  const auto place_of = [&](Index slot) {
    const uint32_t block = grid.block_size.quotient(slot.low), row = grid.block_size.remainder(slot.low);
    return settled(part.cache.at(block, row, head) + lane);
  };

  TableRows guessed_rows;
  Index guessed_slot;
  if constexpr (kGuesses) {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      for (int v = 0; v < kVectors; ++v) {
        if (has_lanes && h < heads) prefetch(from + h * part.from.head_stride + v * half);
      }
    }
    if (rotates) guessed_rows = TableRows::read<true>(p, position_at);
    if (has_slot) guessed_slot = Index::read<true>(p.slots, slot_at);
  }
  Source source(p, guessed_rows, thread, rotates);
  Stored* place = place_of(guessed_slot);
  source.prefetch_all();
  // This is for the page's address translation. The line itself is wasted, so longer launches fetch few.
  if (guessed_slot.is_below(p.capacity) && has_lanes && (kHeads * kVectors <= 2 || index % 32 == 0)) prefetch(place);
  await_inputs();

  Lanes data[kHeads][2] = {};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    for (int v = 0; v < kVectors; ++v) {
      if (has_lanes && h < heads) data[h][v] = Lanes::load(from + h * part.from.head_stride + v * half);
    }
  }
  Angles<kLanes> angles;
  angles.load(source);
  __syncwarp();  // or ptxas may wait for an index before it has issued the loads above
  const Index slot = has_slot ? Index::read<false>(p.slots, slot_at) : Index{};
  const TableRows rows = rotates ? TableRows::read<false>(p, position_at) : TableRows{};
  float scales[kHeads] = {};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (kQuantised && h < heads) scales[h] = part.scale[head + h];
  }
  Norm<kLanes> norm;
  if (is_normed && has_lanes) norm.load(part.norm, {lane, lane + half});
  if (!kGuesses || !(rows == guessed_rows && slot == guessed_slot)) {
    angles.load(Source(p, rows, thread, rotates)), place = place_of(slot);
  }
  if (is_cached && !slot.is_below(p.capacity)) return;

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
    for (int v = 0; v < kVectors; ++v) {
      if (is_cached) {
        store_in_cache(data[h][v], place + h * part.cache.head_stride + v * half, scales[h]);
      } else if (kInplace) {
        data[h][v].store(from + h * part.from.head_stride + v * half);
      } else {
        data[h][v].store(part.to.at(outer, inner, head + h) + lane + v * half);
      }
    }
  }
}

}  // namespace opreg
