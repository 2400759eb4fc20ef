// Which preamble kernel takes a call, and on what grid.
#pragma once

#include "arch/launch.cuh"
#include "preamble/general.cuh"
#include "preamble/vector.cuh"

namespace opreg {

// The elements of a vector: 16 bytes, or 4 elements to shorten each thread's work in the smallest launches.
// A norm keeps to one width, so that a token's sum has the same bits in any batch.
template <class T>
constexpr int kWide = 16 / sizeof(typename T::Element);
template <class T>
constexpr int kNarrow = kShuffles<T> ? kWide<T> : 4;

template <class T>
int64_t count_wide_threads(const Preamble<T>& p) {
  return p.count_heads() * HeadSplit<T, kWide<T>>::kThreadsPerHead;
}

template <class T>
bool has_vectors(const Preamble<T>& p) {
  const Heads<const typename T::Angle> table{p.table, 0, 0, 0, p.table_row_stride, 0, 0, p.table_element_stride};
  if (!table.has_vectors_of(kWide<T> / 2) || p.capacity > INT32_MAX || count_wide_threads(p) > INT32_MAX) return false;
  for (const Part<T>& part : p.parts) {
    const Heads<const float> norm{static_cast<const float*>(part.norm.data), 0, 0, 0, 0, 0, 0, part.norm.stride};
    if (!part.from.has_vectors_of(kWide<T>) || !part.to.has_vectors_of(kWide<T>)) return false;
    if (!(T::kPacked || part.cache.has_vectors_of(kWide<T>)) || !norm.has_vectors_of(4)) return false;
  }
  return true;
}

template <int kWidth, int kHeads, class T>
VectorGrid vector_grid(const Preamble<T>& p) {
  VectorGrid grid{};
  uint32_t groups = 0;
  for (int role = kQuery; role <= kValue; ++role) {
    grid.first_group[role] = groups;
    groups += ceil_div(p.parts[role].from.count, kHeads);
  }
  grid.groups_per_token = Divisor(groups);
  grid.inners = Divisor(p.inners);
  grid.block_size = Divisor(p.block_size);
  grid.threads = p.tokens * groups * HeadSplit<T, kWidth>::kThreadsPerHead;
  return grid;
}

template <int kWidth, int kHeads, bool kGuesses, class T>
void launch_vectors(const Device& device, const Preamble<T>& p, int block) {
  const VectorGrid grid = vector_grid<kWidth, kHeads>(p);
  constexpr bool kCanGuess = kGuesses && kHasPdl;
  device.launch<vector_preamble<T, kWidth, kHeads, kCanGuess>>(ceil_div(grid.threads, block), block, p, grid);
}

template <class T>
void launch_general(const Device& device, const Preamble<T>& p) {
  const unsigned blocks = std::min<int64_t>(ceil_div(p.count_heads(), 4), device.count_sms() * 16);
  device.launch<general_preamble<T>>(blocks, 128, p);
}

// A rotation may come without a key, and a plain write comes without positions.
template <class T, class Given>
Tensor any_tensor(const Given& arguments) {
  if constexpr (T::kRotaryDim > 0) return arguments.positions;
  return arguments.key;
}

template <class T>
void launch_preamble(const Arguments& arguments) {
  const auto p = Preamble<T>::of(arguments);
  if (p.tokens == 0) return;
  const Device device(any_tensor<T>(arguments));
  const int sms = device.count_sms();
  if constexpr (HeadSplit<T, kWide<T>>::kIsEven) {
    if (has_vectors(p)) {
      // From a sweep on an H100. Until the threads fill the GPU, more of them make a shorter chain, and small
      // blocks spread it over more SMs. Guessing pays while two launches fit on the GPU together, and
      // again, as a prefetch, in the longest rotations.
      constexpr int kFewest = 2 / kVectors<T>;  // heads, which make two vectors
      const int64_t threads_per_sm = count_wide_threads(p) / kFewest / sms;
      if (threads_per_sm <= 32) return launch_vectors<kNarrow<T>, kFewest, true>(device, p, 128);
      if (threads_per_sm <= 128) return launch_vectors<kWide<T>, kFewest, true>(device, p, 64);
      if (threads_per_sm <= 1536) return launch_vectors<kWide<T>, 2 * kFewest, true>(device, p, 32);
      if (threads_per_sm <= 16384 || T::kRotaryDim == 0) return launch_vectors<kWide<T>, 2, false>(device, p, 128);
      return launch_vectors<kWide<T>, 2, (T::kRotaryDim > 0)>(device, p, 128);
    }
  }
  launch_general(device, p);
}

}  // namespace opreg
