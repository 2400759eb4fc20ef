// kv_cache_read. A thread owns one piece of one head: those of a token's keys, and then those of its values.
#pragma once

#include <algorithm>

#include "arch/launch.cuh"
#include "cache_read.h"
#include "pieces.cuh"

namespace opreg {

constexpr int kReadThreads = 128;

template <class Stored, class Element>
struct ReadParams {
  static constexpr int kWidth = std::min(kPiece<Stored>, kPiece<Element>);
  CacheRead<Stored, Element> parts[2];
  Divisor pieces[2];  // of a head
  Divisor token_pieces, block_size;
  Indices slots;
  int64_t capacity;
};

template <class Stored, class Element, bool kAligned>
__global__ void __launch_bounds__(kReadThreads) cache_read(const __grid_constant__ ReadParams<Stored, Element> p) {
  constexpr int kWidth = ReadParams<Stored, Element>::kWidth;
  admit_next_kernel();
  const uint32_t index = blockIdx.x * kReadThreads + threadIdx.x;
  const uint32_t token = p.token_pieces.quotient(index);
  if (token >= p.slots.inners) return;
  const uint32_t key_pieces = p.parts[0].cache.count * p.pieces[0].value;
  const int which = p.token_pieces.remainder(index) >= key_pieces;
  const uint32_t piece = p.token_pieces.remainder(index) - which * key_pieces;
  const auto& part = p.parts[which];
  const int head = p.pieces[which].quotient(piece);
  const int64_t first = int64_t{p.pieces[which].remainder(piece)} * kWidth;
  await_inputs();

  const int64_t slot = p.slots[token];
  float elements[kWidth];
#pragma unroll
  for (float& element : elements) element = slot < 0 ? 0.f : NAN;
  if (slot >= 0 && slot < p.capacity) {
    const Stored* from = part.cache.at(p.block_size.quotient(slot), p.block_size.remainder(slot), head);
    const auto stored = load_piece<kWidth, kAligned>(from, part.cache.element_stride, first, part.size);
    const float scale = Format<Stored>::kFloat8 ? part.scale[head] : 1.f;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) elements[i] = stored[i] * scale;
  }
  store_piece<kAligned>(Vector<Element, kWidth>::rounded(elements), part.row_of(token, head), 1, first, part.size);
}

template <class Stored, class Element>
void launch_cache_read(const Arguments& arguments) {
  using Part = CacheRead<Stored, Element>;
  constexpr int kWidth = ReadParams<Stored, Element>::kWidth;
  ReadParams<Stored, Element> p;
  p.slots = Indices::of(arguments.slot_mapping);
  if (p.slots.inners == 0) return;
  const auto parts = Part::template both_of<Format<Stored>>(arguments);
  std::copy(parts.begin(), parts.end(), p.parts);
  bool is_aligned = true;
  for (int which = 0; which < 2; ++which) {
    p.pieces[which] = Divisor(ceil_div(p.parts[which].size, kWidth));
    is_aligned &= p.parts[which].size % kWidth == 0 && p.parts[which].cache.has_vectors_of(kWidth);
  }
  const auto& cache = p.parts[0].cache;
  p.token_pieces = Divisor(int64_t{cache.count} * (p.pieces[0].value + p.pieces[1].value));
  p.block_size = Divisor(cache.inners);
  p.capacity = cache.outers * cache.inners;
  const Device device(arguments.key_cache);
  const unsigned blocks = ceil_div(p.slots.inners * p.token_pieces.value, kReadThreads);
  if (is_aligned) return device.launch<cache_read<Stored, Element, true>>(blocks, kReadThreads, p);
  device.launch<cache_read<Stored, Element, false>>(blocks, kReadThreads, p);
}

}  // namespace opreg
