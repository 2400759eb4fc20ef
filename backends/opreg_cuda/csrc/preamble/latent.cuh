// MLA's cache write in one launch. In the first blocks a warp owns a token's latent, which it normalises and stores.
// The others are the vector preamble's, for the query and the rotary key: with the latent among its parts, each of
// their short heads would get as many threads as the latent needs. Without a rotation, the latent's warp copies the
// key too.
#pragma once

#include "latent.h"
#include "preamble/launch.cuh"

namespace opreg {

template <class T>
constexpr int kLatentThreads = T::kRotaryDim > 0 ? 64 : 128;  // on an H100, the other size costs either up to an eighth

// Those of the query and the key alone.
template <class T>
using RotaryTraits = LatentTraits<typename T::Element, typename T::Stored, typename T::Angle, T::kHeadSize,
                                  T::kHeadSize, T::kRotaryDim, T::kNeox, false>;

template <class T>
constexpr int kLatentVectors = ceil_div(T::kValueSize, 32 * kWide<T>);  // that a lane owns

template <class T>
constexpr bool kCarriesKey = T::kRotaryDim == 0 && T::kHeadSize <= 32 * kWide<T>;

// `guesses` is as in vector.cuh.
template <class T>
__device__ void store_latent(const Preamble<T>& p, const Divisor& block_size, uint32_t token, bool guesses) {
  using Element = typename T::Element;
  constexpr int kWidth = kWide<T>;
  constexpr int kOwned = kLatentVectors<T>;
  const Part<T>& part = p.parts[kValue];
  if (token >= p.tokens || token >= p.slots.inners) return;
  const auto first_of = [](int owned) { return (owned * 32 + threadIdx.x % 32) * kWidth; };
  const bool has_key = kCarriesKey<T> && first_of(0) < T::kHeadSize;
  const Element* from = computed_now(part.from.at(0, token, 0));
  const Element* key_from = computed_now(p.parts[kKey].from.at(0, token, 0) + first_of(0));
  const uint32_t* slot_at = computed_now(Index::address(p.slots, token * p.slots.inner_stride));
  const auto place_of = [&](Index slot) {
    return computed_now(part.cache.at(block_size.quotient(slot.low), block_size.remainder(slot.low), 0));
  };
  Index guessed_slot;
  if (kHasPdl && guesses) {
#pragma unroll
    for (int v = 0; v < kOwned; ++v) {
      if (first_of(v) < T::kValueSize) prefetch(from + first_of(v));
    }
    if (has_key) prefetch(key_from);
    guessed_slot = Index::read<true>(p.slots, slot_at);
  }
  typename T::Stored* to = place_of(guessed_slot);
  if (guessed_slot.is_below(p.capacity) && threadIdx.x % 32 == 0) prefetch(to);
  await_inputs();

  Vector<Element, kWidth> key = {};
  if (has_key) key = Vector<Element, kWidth>::load(key_from);
  Vector<Element, kWidth> data[kOwned] = {};
  float weights[kOwned][kWidth] = {};
#pragma unroll
  for (int v = 0; v < kOwned; ++v) {
    if (first_of(v) >= T::kValueSize) continue;
    data[v] = Vector<Element, kWidth>::load(from + first_of(v));
    if (T::kNorm && part.norm.is_float) unpack(static_cast<const float*>(part.norm.data) + first_of(v), weights[v]);
    if (T::kNorm && !part.norm.is_float) unpack(static_cast<const Element*>(part.norm.data) + first_of(v), weights[v]);
  }
  __syncwarp();  // or ptxas may wait for the slot before it has issued the loads above
  const Index slot = Index::read<false>(p.slots, slot_at);
  const float scale = T::kFloat8 ? part.scale[0] : 1.f;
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
  if (!slot.is_below(p.capacity)) {
    if (!slot.is_negative(p.slots)) *p.mark = 1;
    return;
  }
  if (!(slot == guessed_slot)) to = place_of(slot);
  if (has_key) store_in_cache(p, key, to + T::kValueSize + first_of(0), scale);
#pragma unroll
  for (int v = 0; v < kOwned; ++v) {
    if (first_of(v) < T::kValueSize) store_in_cache(p, data[v], to + first_of(v), scale);
  }
}

template <class T, int kHeads>
__global__ void __launch_bounds__(kLatentThreads<T>)
    latent_write(const __grid_constant__ Preamble<T> p, const __grid_constant__ Preamble<RotaryTraits<T>> rotary,
                 const __grid_constant__ VectorGrid grid, uint32_t latent_blocks, bool guesses) {
  admit_next_kernel();
  if (kCarriesKey<T> || blockIdx.x < latent_blocks) {
    store_latent(p, grid.block_size, blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32, guesses);
  } else {
    const uint32_t index = (blockIdx.x - latent_blocks) * blockDim.x + threadIdx.x;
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
      const bool guesses = p.tokens <= 16 * device.count_sms();
      const uint32_t latent_blocks = ceil_div(p.tokens, kLatentThreads<T> / 32);
      const unsigned blocks = latent_blocks + (kCarriesKey<T> ? 0 : ceil_div(grid.threads, kLatentThreads<T>));
      return device.launch<latent_write<T, kHeads>>(blocks, kLatentThreads<T>, p, rotary, grid, latent_blocks, guesses);
    }
  }
  launch_general(device, p);
}

}  // namespace opreg
