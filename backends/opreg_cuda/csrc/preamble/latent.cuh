// MLA's cache write in one launch. In the first blocks a warp owns a token's latent, which it normalises and stores.
// The others are the vector preamble's, for the query and the rotary key: with the latent among its parts, each of
// their short heads would get as many threads as the latent needs.
#pragma once

#include "latent.h"
#include "preamble/launch.cuh"

namespace opreg {

constexpr int kLatentThreads = 128;

// Those of the query and the key alone.
template <class T>
using RotaryTraits = LatentTraits<typename T::Element, typename T::Stored, typename T::Angle, T::kHeadSize,
                                  T::kHeadSize, T::kRotaryDim, T::kNeox, false>;

template <class T>
constexpr int kLatentVectors = ceil_div(T::kValueSize, 32 * kWide<T>);  // that a lane owns

template <class T>
__device__ void store_latent(const Preamble<T>& p, const Divisor& block_size, uint32_t token) {
  using Element = typename T::Element;
  constexpr int kWidth = kWide<T>;
  constexpr int kOwned = kLatentVectors<T>;
  const Part<T>& part = p.parts[kValue];
  if (token >= p.tokens || token >= p.slots.inners) return;
  const Element* from = part.from.at(0, token, 0);
  const auto first_of = [](int owned) { return (owned * 32 + threadIdx.x % 32) * kWidth; };
#pragma unroll
  for (int v = 0; v < kOwned; ++v) {
    if (kHasPdl && first_of(v) < T::kValueSize) prefetch(from + first_of(v));
  }
  await_inputs();

  Vector<Element, kWidth> data[kOwned] = {};
  float weights[kOwned][kWidth] = {};
#pragma unroll
  for (int v = 0; v < kOwned; ++v) {
    if (first_of(v) >= T::kValueSize) continue;
    data[v] = Vector<Element, kWidth>::load(from + first_of(v));
    if (T::kNorm && part.norm.is_float) unpack(static_cast<const float*>(part.norm.data) + first_of(v), weights[v]);
    if (T::kNorm && !part.norm.is_float) unpack(static_cast<const Element*>(part.norm.data) + first_of(v), weights[v]);
  }
  const int64_t slot = p.slot_of(token);
  const float scale = T::kQuantised ? part.scale[0] : 1.f;
  if constexpr (T::kNorm) {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kOwned * kWidth; ++i) squares += data[i / kWidth][i % kWidth] * data[i / kWidth][i % kWidth];
    const float factor = inverse_rms(sum_over<32>(squares), T::kValueSize, p.eps);
#pragma unroll
    for (int v = 0; v < kOwned; ++v) {
      float normed[kWidth];
#pragma unroll
      for (int i = 0; i < kWidth; ++i) normed[i] = data[v][i] * factor * weights[v][i];
      data[v] = Vector<Element, kWidth>::rounded(normed);
    }
  }
  if (slot < 0) return;
  typename T::Stored* to = part.cache.at(block_size.quotient(slot), block_size.remainder(slot), 0);
#pragma unroll
  for (int v = 0; v < kOwned; ++v) {
    if (first_of(v) < T::kValueSize) store_in_cache(data[v], to + first_of(v), scale);
  }
}

template <class T, int kHeads>
__global__ void __launch_bounds__(kLatentThreads)
    latent_write(const __grid_constant__ Preamble<T> p, const __grid_constant__ Preamble<RotaryTraits<T>> rotary,
                 const __grid_constant__ VectorGrid grid, uint32_t latent_blocks) {
  admit_next_kernel();
  if (blockIdx.x < latent_blocks) {
    store_latent(p, grid.block_size, blockIdx.x * (kLatentThreads / 32) + threadIdx.x / 32);
  } else {
    const uint32_t index = (blockIdx.x - latent_blocks) * kLatentThreads + threadIdx.x;
    move_vectors<RotaryTraits<T>, kWide<T>, kHeads, kHasPdl>(rotary, grid, index);
  }
}

template <class T>
void launch_latent(const Arguments& arguments) {
  const auto p = latent_preamble<T>(arguments);
  if (p.tokens == 0) return;
  const Device device(arguments.cache);
  if constexpr (HeadSplit<RotaryTraits<T>, kWide<T>>::kIsEven && T::kValueSize % kWide<T> == 0 &&
                kLatentVectors<T> <= 4) {
    if (has_vectors(p)) {
      constexpr int kHeads = T::kRotaryDim > 0 ? 2 : 1;
      auto rotary = latent_preamble<RotaryTraits<T>>(arguments);
      rotary.parts[kValue] = {};
      const VectorGrid grid = vector_grid<kWide<T>, kHeads>(rotary);
      const uint32_t latent_blocks = ceil_div(p.tokens, kLatentThreads / 32);
      const unsigned blocks = latent_blocks + ceil_div(grid.threads, kLatentThreads);
      return device.launch<latent_write<T, kHeads>>(blocks, kLatentThreads, p, rotary, grid, latent_blocks);
    }
  }
  launch_general(device, p);
}

}  // namespace opreg
