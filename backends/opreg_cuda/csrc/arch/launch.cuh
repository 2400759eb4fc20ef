// Launching on the tensors' device and torch's current stream, overlapped with the kernel before.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <algorithm>
#include <utility>

#include "arch/driver.cuh"
#include "arch/pdl.cuh"
#include "binding.h"

namespace opreg {

constexpr int kMostThreadsPerSm = 2048;

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// While it lives, the thread has a context on a tensor's device. Afterwards it has what it had before, even if
// that was none: going back with cudaSetDevice would make a context, of 500 MB, on a GPU that nobody uses.
class Device {
 public:
  explicit Device(Tensor tensor) : index_(tensor->device.device_id), previous_(current_context()) {
    int current = -1;
    if (previous_) check(cudaGetDevice(&current));
    has_switched_ = current != index_;
    if (has_switched_) check(cudaSetDevice(index_));  // which binds its primary context, from CUDA 12 on
  }
  Device(const Device&) = delete;
  ~Device() {
    if (has_switched_) set_current_context(previous_);
  }

  int count_sms() const {
    static thread_local int known_index = -1;
    static thread_local int sms = 0;
    if (known_index != index_) {
      check(cudaDeviceGetAttribute(&sms, cudaDevAttrMultiProcessorCount, index_));
      known_index = index_;
    }
    return sms;
  }

  // Leaves to L1 what `blocks_per_sm` of the kernel do not need as shared memory. Otherwise, a kernel that overlaps
  // the one before keeps that one's split, and one whose loads are in flight in L1 takes up to twice as long.
  template <auto kKernel>
  void keep_l1(int blocks_per_sm) const {
    static thread_local CUcontext kept_in = nullptr;
    if (!kHasPdl || !is_first_time(kept_in)) return;
    cudaFuncAttributes kernel;
    int reserved = 0, whole = 0;
    check(cudaFuncGetAttributes(&kernel, kKernel));
    check(cudaDeviceGetAttribute(&reserved, cudaDevAttrReservedSharedMemoryPerBlock, index_));
    check(cudaDeviceGetAttribute(&whole, cudaDevAttrMaxSharedMemoryPerMultiprocessor, index_));
    const int percent = 100 * blocks_per_sm * (kernel.sharedSizeBytes + reserved) / whole + 1;
    check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, std::min(percent, 100)));
  }

  bool overlaps = true;

  // If `overlaps`, the kernel may start before its predecessor ends, and must call `await_inputs`.
  template <auto kKernel, size_t kSharedBytes = 0, class... Parameters>
  void launch(unsigned blocks, unsigned threads, const Parameters&... parameters) const {
    if constexpr (kSharedBytes > 0) {
      static thread_local CUcontext allowed_in = nullptr;
      if (is_first_time(allowed_in)) {
        check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
      }
    }
    cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, index_));
    const cudaLaunchConfig_t config{blocks, threads, kSharedBytes, stream, &overlap, kHasPdl && overlaps};
    check(cudaLaunchKernelEx(&config, kKernel, parameters...));
  }

 private:
  // A function's attributes belong to one context. `last` is the one in which they were set.
  bool is_first_time(CUcontext& last) const {
    const CUcontext context = has_switched_ ? current_context() : previous_;
    return std::exchange(last, context) != context;
  }

  int index_;
  CUcontext previous_;
  bool has_switched_;
};

}  // namespace opreg
