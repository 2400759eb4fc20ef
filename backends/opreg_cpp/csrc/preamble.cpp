// rope, mrope, kv_cache_write and rope_kv_write. A thread owns whole tokens: it gathers a token's angles once,
// and takes each head through a float32 buffer. The core has checked the indices.

#include <cmath>

#include "numbers.h"
// After the types that it names:
#include "preamble.h"

namespace opreg {

struct Angles {
  float cos[kPairs + 1], sin[kPairs + 1];

  Angles(const Preamble& p, int64_t outer, int64_t inner) {
    if (kPairs == 0) return;
    const Angle* rows[kAxes];
    for (int axis = 0; axis < kAxes; ++axis) {
      rows[axis] =
          p.table + p.positions.read(p.positions.offset(outer, inner) + axis * p.axis_stride) * p.table_row_stride;
    }
    for (int i = 0; i < kPairs; ++i) {
      const Angle* own = rows[axis_of(i)] + i * p.table_lane_stride;
      cos[i] = static_cast<float>(own[0]), sin[i] = static_cast<float>(own[kPairs * p.table_lane_stride]);
    }
  }

  void turn(float* __restrict lanes) const {
#pragma omp simd
    for (int i = 0; i < kPairs; ++i) {
      const int first = kNeox ? i : 2 * i, second = kNeox ? i + kPairs : 2 * i + 1;
      const float x = lanes[first], y = lanes[second];
      lanes[first] = x * cos[i] - y * sin[i], lanes[second] = y * cos[i] + x * sin[i];
    }
  }
};

static void normalise(float* lanes, const Weights<Element>& weights, float eps) {
  float squares = 0;
#pragma omp simd reduction(+ : squares)
  for (int i = 0; i < kHeadSize; ++i) squares += lanes[i] * lanes[i];
  const float factor = 1 / std::sqrt(squares / kHeadSize + eps);
  for (int i = 0; i < kHeadSize; ++i) lanes[i] = lanes[i] * factor * weights[i];
}

template <Role kRole>
static void move(const Preamble& p, int64_t outer, int64_t inner, int64_t slot, const Angles& angles) {
  constexpr bool kToCache = kCached && kRole != kQuery, kTurns = kPairs > 0 && kRole != kValue;
  constexpr int kSize = kRole == kValue ? kValueSize : kInplace && !kToCache && !kNorm ? kRotaryDim : kHeadSize;
  const Part& part = p.parts[kRole];
  for (int head = 0; head < part.from.count; ++head) {
    const Element* from = part.from.at(outer, inner, head);
    Stored* cell = kToCache ? part.cache.at(slot / p.block_size, slot % p.block_size, head) : nullptr;
    if (!kTurns && !kQuantised && part.from.lane_stride == 1 && part.cache.lane_stride == 1) {
      std::memmove(cell, from, kSize * sizeof(Stored));
      continue;
    }
    alignas(64) float lanes[kSize + 1];
    widen<kSize>(from, part.from.lane_stride, lanes);
    if constexpr (kTurns) {
      if (kNorm && part.norm.data) normalise(lanes, part.norm, p.eps);
      angles.turn(lanes);
    }
    if constexpr (kToCache && kQuantised) {
      const float scale = part.scale[head];
      for (int i = 0; i < kSize; ++i) lanes[i] = static_cast<float>(static_cast<Element>(lanes[i])) / scale;
    }
    if constexpr (kToCache) {
      narrow<kSize>(lanes, cell, part.cache.lane_stride);
    } else {
      narrow<kSize>(lanes, part.to.at(outer, inner, head), part.to.lane_stride);
    }
  }
}

static void run(const Arguments& arguments) {
  const Preamble p = Preamble::of(arguments);
  const int64_t heads = p.parts[kQuery].from.count + p.parts[kKey].from.count + p.parts[kValue].from.count;
  const int threads = threads_for(p.tokens * heads * kHeadSize, arguments.threads);
#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t token = 0; token < p.tokens; ++token) {
    const int64_t outer = token / p.inners, inner = token % p.inners, slot = kCached ? p.slot_of(token) : 0;
    const Angles angles(p, outer, inner);
    move<kQuery>(p, outer, inner, slot, angles);
    if (slot >= 0) move<kKey>(p, outer, inner, slot, angles), move<kValue>(p, outer, inner, slot, angles);
  }
}

}  // namespace opreg
