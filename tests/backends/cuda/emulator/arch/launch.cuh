// A launch returns when the kernel has run.
#pragma once

#include "arch/pdl.cuh"
#include "binding.h"

namespace opreg {

constexpr int kMostThreadsPerSm = 2048;

class Device {
 public:
  explicit Device(Tensor) {}

  int count_sms() const { return OPREG_EMULATED_SMS; }

  template <auto kKernel>
  void keep_l1(int) const {}

  bool overlaps = true;

  template <auto kKernel, size_t kSharedBytes = 0, class... Parameters>
  void launch(unsigned blocks, unsigned threads, const Parameters&... parameters) const {
    emulator::run_grid(blocks, threads, kSharedBytes, [&] { kKernel(parameters...); });
  }
};

}  // namespace opreg
