// wgmma, as the PTX manual describes it. It runs only when it is waited for, so a buffer released early shows.
#pragma once

#include <array>

#include "arch/sm90.cuh"
#include "arch/swizzle.cuh"

namespace opreg {

using Products = std::vector<std::function<void()>>;
inline std::deque<Products> product_groups[1024];
inline Products uncommitted_products[1024];

inline void wgmma_fence() { __syncwarp(); }
inline void wgmma_commit() { product_groups[threadIdx.x].push_back(std::exchange(uncommitted_products[threadIdx.x], {})); }

template <int kPending, int N>
void wgmma_wait(float (&)[N]) {
  for (auto& groups = product_groups[threadIdx.x]; groups.size() > kPending; groups.pop_front()) {
    for (const auto& product : groups.front()) product();
  }
  __syncwarp();
}

// Element (row, column) of a swizzled matrix, counted from where `descriptor` points.
template <class T>
float element_at(uint64_t descriptor, int row, int column) {
  static const std::vector<float> values = [] {
    std::vector<float> all(1 << 16);
    for (uint32_t bits = 0; bits < all.size(); ++bits) all[bits] = Vector<T, 2>{{bits}}[0];
    return all;
  }();
  const auto field = [&](int shift) { return (descriptor >> shift & 0x3fff) * 16; };
  const uint32_t address = field(0) + column / 64 * field(16) + row / 8 * field(32) + row % 8 * 128 + column % 64 * 2;
  return values[static_cast<const uint16_t*>(emulator::dynamic_memory)[(address ^ address / 128 % 8 * 16) / 2]];
}

// Lane 4g + t of a warp holds its rows g and g + 8: of every 8 columns, number 2t and 2t + 1.
template <class T, Major kMajor, int N>
void multiply(float (&d)[N], const std::array<float, 32>& rows, uint64_t b, int adds) {
  for (int i = 0; i < N; i += 1 + 2 * (i % 2)) {
    float upper = adds ? d[i] : 0;
    float lower = adds ? d[i + 2] : 0;
    for (int k = 0; k < 16; ++k) {
      const int column = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const float factor = kMajor == kKMajor ? element_at<T>(b, column, k) : element_at<T>(b, k, column);
      upper += rows[k] * factor;
      lower += rows[16 + k] * factor;
    }
    d[i] = upper;
    d[i + 2] = lower;
  }
}

template <class T, Major kMajor, int N>
void wgmma_ss(float (&d)[N], uint64_t a, uint64_t b, int adds) {
  uncommitted_products[threadIdx.x].push_back([=, &d] {
    const int row = threadIdx.x % kWarpgroupThreads / 32 * 16 + threadIdx.x % 32 / 4;
    std::array<float, 32> rows;
    for (int i = 0; i < 32; ++i) rows[i] = element_at<T>(a, row + i / 16 * 8, i % 16);
    multiply<T, kMajor>(d, rows, b, adds);
  });
}

template <class T, Major kMajor, int N>
void wgmma_rs(float (&d)[N], const uint32_t* a, uint64_t b, int adds) {
  const auto* quad = emulator::exchange(Vector<T, 8>{{a[0], a[1], a[2], a[3]}}) + threadIdx.x % 32 / 4 * 4;
  std::array<float, 32> rows;
  for (int i = 0; i < 32; ++i) rows[i] = quad[i % 8 / 2][i % 16 / 8 * 4 + i / 16 * 2 + i % 2];
  uncommitted_products[threadIdx.x].push_back([=, &d] { multiply<T, kMajor>(d, rows, b, adds); });
}

}  // namespace opreg
