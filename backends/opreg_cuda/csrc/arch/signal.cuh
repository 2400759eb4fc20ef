// A word of global memory by which one block tells another that data is ready.
#pragma once

#include "arch/sm80.cuh"

namespace opreg {

// It need not be cleared beforehand: "ready" is one value in 2^64, and its last reader takes it down again.
struct Signal {
  static constexpr uint64_t kReady = 0x9e3779b97f4a7c15 ^ 0x6f707265675f7631;
  uint64_t word;

  __device__ void raise() { store_release(&word, kReady); }
  __device__ void await() const {
    while (load_acquire(&word) != kReady) continue;
  }
  __device__ void lower() { word = 0; }
};

}  // namespace opreg
