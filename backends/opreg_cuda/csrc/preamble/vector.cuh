// The preamble in vector accesses. A thread owns the same elements of kHeads heads, which share its angles.
//
// A short launch is a chain of dependent loads: position, then angles; slot, then the cache's page. While the
// kernel before is still running, its threads therefore guess position and slot, work out every address, and
// prefetch. Once the inputs are final they issue all loads at once, and start over only if a guess was wrong.
#pragma once

#include "arch/pdl.cuh"
#include "preamble/fragment.cuh"
#include "preamble/packed.cuh"

namespace opreg {

// How threads map to work. A group is kHeads heads of one part of one token.
struct VectorGrid {
  Divisor groups_per_token, inners, block_size;
  uint32_t first_group[3];
  uint32_t threads;
};

// The work of thread `index` of the grid.
template <class T, int kWidth, int kHeads, bool kGuesses>
__device__ __forceinline__ void move_vectors(const Preamble<T>& p, const VectorGrid& grid, uint32_t index) {
  using Element = typename T::Element;
  using Rows = TableRows<T>;
  using Elements = Vector<Element, kWidth>;
  using Source = typename Angles<T, kWidth>::Source;
  constexpr int kThreadsPerHead = HeadSplit<T, kWidth>::kThreadsPerHead;
  constexpr int kRotating = HeadSplit<T, kWidth>::kRotating;
  if (index >= grid.threads) return;
  const int thread = index % kThreadsPerHead;
  const uint32_t token = grid.groups_per_token.quotient(index / kThreadsPerHead);
  const uint32_t group = grid.groups_per_token.remainder(index / kThreadsPerHead);
  const uint32_t outer = T::kCached ? 0 : grid.inners.quotient(token);
  const uint32_t inner = token - outer * grid.inners.value;
  const int role = (group >= grid.first_group[kKey]) + (T::kCached && group >= grid.first_group[kValue]);
  const Part<T>& part = p.parts[role];
  const int head = (group - grid.first_group[role]) * kHeads;
  const int heads = min(kHeads, part.from.count - head);

  const bool is_cached = T::kCached && (T::kRotaryDim == 0 || role != kQuery);
  const bool is_normed = T::kNorm && part.norm.data;
  const bool rotates = T::kRotaryDim > 0 && role != kValue && (kRotating == kThreadsPerHead || thread < kRotating);
  const int rotated = role == kValue ? 0 : T::kRotaryDim;
  const int size = role == kValue ? T::kValueSize : T::kHeadSize;
  const int element = thread * kWidth + (rotates ? 0 : rotated / 2);
  const int half = rotates ? T::kPairs : (size - rotated) / 2;
  const bool has_elements =
      rotates || (thread * kVectors<T> * kWidth < size && (is_cached || is_normed || !T::kInplace));
  const bool has_slot = is_cached && token < p.slots.inners;
  Element* const from = computed_now(part.from.at(outer, inner, head) + element);
  const uint32_t* const position_at = computed_now(Index::address(p.positions, p.positions.offset(outer, inner)));
  const uint32_t* const slot_at = computed_now(Index::address(p.slots, token * p.slots.inner_stride));
  const auto place_of = [&](Index slot) {
    const uint32_t block = grid.block_size.quotient(slot.low);
    const uint32_t row = grid.block_size.remainder(slot.low);
    return computed_now(part.cache.at(block, row, head) + (T::kPacked ? 0 : element));
  };

  Rows guessed_rows;
  Index guessed_slot;
  if constexpr (kGuesses) {
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      for (int v = 0; v < kVectors<T>; ++v) {
        if (has_elements && h < heads) prefetch(from + h * part.from.head_stride + v * half);
      }
    }
    if (rotates) guessed_rows = Rows::template read<true>(p, position_at);
    if (has_slot) guessed_slot = Index::read<true>(p.slots, slot_at);
  }
  Source source(p, guessed_rows, thread, rotates);
  typename T::Stored* place = place_of(guessed_slot);
  source.prefetch_all();
  // This is for the page's address translation. The line itself is wasted, so longer launches fetch few.
  if (guessed_slot.is_below(p.capacity) && has_elements && (kHeads * kVectors<T> <= 2 || index % 32 == 0))
    prefetch(place);
  await_inputs();

  Elements data[kHeads][2] = {};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    for (int v = 0; v < kVectors<T>; ++v) {
      if (has_elements && h < heads) data[h][v] = Elements::load(from + h * part.from.head_stride + v * half);
    }
  }
  Angles<T, kWidth> angles;
  angles.load(source);
  __syncwarp();  // or ptxas may wait for an index before it has issued the loads above
  const Index slot = has_slot ? Index::read<false>(p.slots, slot_at) : Index{};
  const Rows rows = rotates ? Rows::template read<false>(p, position_at) : Rows{};
  float scales[kHeads] = {};
#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (T::kFloat8 && h < heads) scales[h] = part.scale[head + h];
  }
  Norm<T, kWidth> norm;
  if (is_normed && has_elements) norm.load(part.norm, {element, element + half});
  if (!kGuesses || !(rows == guessed_rows && slot == guessed_slot)) {
    angles.load(Source(p, rows, thread, rotates));
    place = place_of(slot);
  }
  if (is_cached && !slot.is_below(p.capacity)) {
    if (thread == 0 && !slot.is_negative(p.slots)) *p.mark = 1;
    return;
  }

#pragma unroll
  for (int h = 0; h < kHeads; ++h) {
    if (h >= heads) break;
    if (rotates || is_normed) {
      float elements[2][kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) {
        elements[0][i] = data[h][0][i];
        elements[1][i] = data[h][1][i];
      }
      if (is_normed) norm.apply(elements, p.eps, p.weight_offset);
      if (rotates) angles.rotate_all(elements);
      data[h][0] = Elements::rounded(elements[0]);
      data[h][1] = Elements::rounded(elements[1]);
    }
    if constexpr (T::kPacked) {
      using Writer = PackedWriter<T, kThreadsPerHead>;
      if (is_cached) {
#pragma unroll
        for (int v = 0; v < kVectors<T>; ++v) {
          if (has_elements) *reinterpret_cast<Elements*>(Writer::row() + element + v * half) = data[h][v];
        }
        Writer::write(p, role, grid.block_size.quotient(slot.low), grid.block_size.remainder(slot.low), head + h);
        continue;
      }
    }
    if (!has_elements) continue;
#pragma unroll
    for (int v = 0; v < kVectors<T>; ++v) {
      if (is_cached && !T::kPacked) {
        store_in_cache(p, data[h][v], place + h * part.cache.head_stride + v * half, scales[h]);
      } else if (T::kInplace) {
        data[h][v].store(from + h * part.from.head_stride + v * half);
      } else {
        data[h][v].store(part.to.at(outer, inner, head + h) + element + v * half);
      }
    }
  }
}

template <class T, int kWidth, int kHeads, bool kGuesses>
__global__ void __launch_bounds__(128)
    vector_preamble(const __grid_constant__ Preamble<T> p, const __grid_constant__ VectorGrid grid) {
  admit_next_kernel();
  move_vectors<T, kWidth, kHeads, kGuesses>(p, grid, blockIdx.x * blockDim.x + threadIdx.x);
}

}  // namespace opreg
