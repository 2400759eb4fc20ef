// The preamble for any size, stride and alignment. A warp owns a head, and a lane both elements of a pair,
// so a rotation in place needs no barrier.
#pragma once

#include "arch/pdl.cuh"
#include "arch/warp.cuh"
#include "preamble/packed.cuh"
#include "preamble/rotation.cuh"

namespace opreg {

template <class T>
__device__ void general_head(const Preamble<T>& p, int role, int64_t token, int head) {
  using Element = typename T::Element;
  using Stored = typename T::Stored;
  const Part<T>& part = p.parts[role];
  const int64_t outer = token / p.inners;
  const int64_t inner = token % p.inners;
  const bool is_cached = T::kCached && role != kQuery;
  const int64_t slot = is_cached ? p.slot_of(token) : 0;
  if (slot < 0) return;
  if (is_cached && T::kFloat8) p.check_scale(part.scale[head]);
  const int size = role == kValue ? T::kValueSize : T::kHeadSize;
  const int pairs = role == kValue ? 0 : T::kPairs;
  const int lane = threadIdx.x % 32;
  const Element* from = part.from.at(outer, inner, head);
  const auto read = [&](int element) { return static_cast<float>(from[element * part.from.element_stride]); };

  float factor = 1;
  if (T::kNorm && part.norm.data) {
    float squares = 0;
    for (int element = lane; element < size; element += 32) squares += read(element) * read(element);
    factor = inverse_rms(sum_over<32>(squares), size, p.eps);
    __syncwarp();
  }
  const auto normalised = [&](int element) {
    return T::kNorm && part.norm.data ? read(element) * factor * (p.weight_offset + part.norm[element]) : read(element);
  };
  const auto write = [&](int element, float value) {
    const auto result = static_cast<Element>(value);
    if (!is_cached) {
      part.to.at(outer, inner, head)[element * part.to.element_stride] = result;
    } else if constexpr (T::kPacked) {
      PackedWriter<T, 32>::row()[element] = result;
    } else {
      const float stored = T::kFloat8 ? __fdiv_rn(result, part.scale[head]) : static_cast<float>(result);
      Stored* to = part.cache.at(slot / p.block_size, slot % p.block_size, head);
      to[element * part.cache.element_stride] = static_cast<Stored>(stored);
    }
  };

  if (lane < pairs) {
    const auto rows =
        TableRows<T>::template read<false>(p, Index::address(p.positions, p.positions.offset(outer, inner)));
    for (int pair = lane; pair < pairs; pair += 32) {
      const auto angle = [&](int element) {
        return rows.exist(p) ? static_cast<float>(rows.row_of(p, pair)[element * p.table_element_stride]) : NAN;
      };
      const int first = T::kNeox ? pair : 2 * pair;
      const int second = T::kNeox ? pair + T::kPairs : first + 1;
      float x = normalised(first);
      float y = normalised(second);
      rotate(x, y, angle(pair), angle(T::kPairs + pair));
      write(first, x);
      write(second, y);
    }
  }
  for (int element = 2 * pairs + lane; element < size; element += 32) write(element, normalised(element));
  if constexpr (T::kPacked) {
    if (is_cached) PackedWriter<T, 32>::write(p, role, slot / p.block_size, slot % p.block_size, head);
  }
}

template <class T>
__global__ void general_preamble(const __grid_constant__ Preamble<T> p) {
  await_inputs();
  const int64_t warps = gridDim.x * (blockDim.x / 32);
  const int64_t warp = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  for (int role = kQuery; role <= kValue; ++role) {
    const int heads = p.parts[role].from.count;
    for (int64_t i = warp; i < p.tokens * heads; i += warps) general_head(p, role, i / heads, i % heads);
  }
}

}  // namespace opreg
