// The preamble for any size, stride and alignment. A warp owns a head, and a thread both lanes of a pair,
// so a rotation in place needs no barrier.
#pragma once

#include "launch.cuh"
#include "rotation.cuh"

namespace opreg {

__device__ inline void general_head(const Preamble& p, int role, int64_t token, int head) {
  const Part& part = p.parts[role];
  const int64_t outer = token / p.inners, inner = token % p.inners;
  const bool is_cached = kCached && role != kQuery;
  const int64_t slot = is_cached ? p.slot_of(token) : 0;
  if (slot < 0) return;
  const int size = role == kValue ? kValueSize : kHeadSize, pairs = role == kValue ? 0 : kPairs;
  const int thread = threadIdx.x % 32;
  const Element* from = part.from.at(outer, inner, head);
  const auto read = [&](int lane) { return static_cast<float>(from[lane * part.from.lane_stride]); };

  float factor = 1;
  if (kNorm && part.norm.data) {
    float squares = 0;
    for (int lane = thread; lane < size; lane += 32) squares += read(lane) * read(lane);
    factor = inverse_rms(sum_over<32>(squares), p.eps);
    __syncwarp();
  }
  const auto normalised = [&](int lane) {
    return kNorm && part.norm.data ? read(lane) * factor * part.norm[lane] : read(lane);
  };
  const auto write = [&](int lane, float value) {
    const auto result = static_cast<Element>(value);
    if (!is_cached) {
      part.to.at(outer, inner, head)[lane * part.to.lane_stride] = result;
    } else {
      const float stored = kQuantised ? __fdiv_rn(result, part.scale[head]) : static_cast<float>(result);
      Stored* to = part.cache.at(slot / p.block_size, slot % p.block_size, head);
      to[lane * part.cache.lane_stride] = static_cast<Stored>(stored);
    }
  };

  if (thread < pairs) {
    const TableRows rows = TableRows::read<false>(p, Index::address(p.positions, p.positions.offset(outer, inner)));
    for (int pair = thread; pair < pairs; pair += 32) {
      const auto angle = [&](int lane) {
        return rows.exist(p) ? static_cast<float>(rows.row_of(p, pair)[lane * p.table_lane_stride]) : NAN;
      };
      const int first = kNeox ? pair : 2 * pair, second = kNeox ? pair + kPairs : first + 1;
      float x = normalised(first), y = normalised(second);
      rotate(x, y, angle(pair), angle(kPairs + pair));
      write(first, x), write(second, y);
    }
  }
  for (int lane = 2 * pairs + thread; lane < size; lane += 32) write(lane, normalised(lane));
}

__global__ void general_preamble(const __grid_constant__ Preamble p) {
  await_inputs();
  const int64_t warps = gridDim.x * (blockDim.x / 32), warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  for (int role = kQuery; role <= kValue; ++role) {
    const int heads = p.parts[role].from.count;
    for (int64_t i = warp; i < p.tokens * heads; i += warps) general_head(p, role, i / heads, i % heads);
  }
}

}  // namespace opreg
