// Norm, rotation and cache write. A thread owns whole tokens: it gathers a token's angles once,
// and takes each head through a float32 buffer. The core has checked the indices.
#pragma once

#include <cmath>

#include "packed.h"
#include "preamble.h"

namespace opreg {

template <class T>
struct Angles {
  float cos[T::kPairs + 1];
  float sin[T::kPairs + 1];

  Angles(const Preamble<T>& p, int64_t outer, int64_t inner) {
    if (T::kPairs == 0) return;
    const typename T::Angle* rows[T::kAxes];
    for (int axis = 0; axis < T::kAxes; ++axis) {
      const int64_t position = p.positions.read(p.positions.offset(outer, inner) + axis * p.axis_stride);
      rows[axis] = p.table + position * p.table_row_stride;
    }
    for (int i = 0; i < T::kPairs; ++i) {
      const auto* own = rows[axis_of<T>(i)] + i * p.table_element_stride;
      cos[i] = static_cast<float>(own[0]);
      sin[i] = static_cast<float>(own[T::kPairs * p.table_element_stride]);
    }
  }

  void rotate(float* __restrict elements) const {
#pragma omp simd
    for (int i = 0; i < T::kPairs; ++i) {
      const int first = T::kNeox ? i : 2 * i;
      const int second = T::kNeox ? i + T::kPairs : 2 * i + 1;
      const float x = elements[first];
      const float y = elements[second];
      elements[first] = x * cos[i] - y * sin[i];
      elements[second] = y * cos[i] + x * sin[i];
    }
  }
};

template <int kSize, class Element>
static void normalise(float* elements, const Weights<Element>& weights, float eps, float weight_offset) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < kSize; ++i) squares += elements[i] * elements[i];
  const float factor = 1 / std::sqrt(squares / kSize + eps);
  for (int i = 0; i < kSize; ++i) elements[i] = elements[i] * factor * (weight_offset + weights[i]);
}

template <Role kRole, class T>
static void move(const Preamble<T>& p, int64_t outer, int64_t inner, int64_t slot, const Angles<T>& angles) {
  using Element = typename T::Element;
  using Stored = typename T::Stored;
  constexpr bool kToCache = T::kCached && kRole != kQuery;
  constexpr bool kRotates = T::kPairs > 0 && kRole != kValue;
  constexpr bool kOnlyRotates = T::kInplace && !kToCache && !T::kNorm;
  constexpr int kSize = kRole == kValue ? T::kValueSize : kOnlyRotates ? T::kRotaryDim : T::kHeadSize;
  const Part<T>& part = p.parts[kRole];
  const bool is_normed = T::kNorm && part.norm.data;
  for (int head = 0; head < part.from.count; ++head) {
    const Element* from = part.from.at(outer, inner, head);
    Stored* cell = kToCache ? part.cache.at(slot / p.block_size, slot % p.block_size, head) : nullptr;
    if (!kRotates && !is_normed && !T::kNarrow && part.from.element_stride == 1 && part.cache.element_stride == 1) {
      std::memmove(cell, from, kSize * sizeof(Stored));
      continue;
    }
    alignas(64) float elements[kSize + 1];
    widen<kSize>(from, part.from.element_stride, elements);
    if (is_normed) normalise<kSize>(elements, part.norm, p.eps, p.weight_offset);
    if constexpr (kRotates) angles.rotate(elements);
    if constexpr (kToCache && T::kFloat8) {
      const float scale = part.scale[head];
      for (int i = 0; i < kSize; ++i) elements[i] = static_cast<float>(static_cast<Element>(elements[i])) / scale;
    }
    if constexpr (kToCache && T::kPacked) {
      for (int i = 0; i < kSize; ++i) elements[i] = static_cast<float>(static_cast<Element>(elements[i]));
      using C = std::conditional_t<kRole == kKey, typename T::Keys, typename T::Values>;
      encode_row<C, kSize>(elements, cell, header_of(part.cache, cell, slot % p.block_size));
    } else if constexpr (kToCache) {
      narrow<kSize>(elements, cell, part.cache.element_stride);
    } else {
      narrow<kSize>(elements, part.to.at(outer, inner, head), part.to.element_stride);
    }
  }
}

template <class T>
static void run_preamble(const Preamble<T>& p, int most_threads) {
  const int threads = threads_for(p.count_heads() * T::kHeadSize, most_threads);
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t token = 0; token < p.tokens; ++token) {
    const int64_t outer = token / p.inners;
    const int64_t inner = token % p.inners;
    const int64_t slot = T::kCached ? p.slot_of(token) : 0;
    const Angles<T> angles(p, outer, inner);
    move<kQuery>(p, outer, inner, slot, angles);
    if (slot < 0) continue;
    move<kKey>(p, outer, inner, slot, angles);
    move<kValue>(p, outer, inner, slot, angles);
  }
}

}  // namespace opreg
