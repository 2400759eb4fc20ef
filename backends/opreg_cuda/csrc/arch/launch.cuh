// Launching on the tensors' device and torch's current stream, overlapped with the kernel before.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/extra/c_env_api.h>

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

  // The kernel may start before its predecessor ends, and must call `await_inputs`.
  template <auto kKernel, size_t kSharedBytes = 0, class... Parameters>
  void launch(unsigned blocks, unsigned threads, const Parameters&... parameters) const {
    if constexpr (kSharedBytes > 0) {
      static thread_local CUcontext allowed_in = nullptr;  // a function's attributes belong to one context
      const CUcontext context = has_switched_ ? current_context() : previous_;
      if (allowed_in != context) {
        check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, kSharedBytes));
        allowed_in = context;
      }
    }
    cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, index_));
    const cudaLaunchConfig_t config{blocks, threads, kSharedBytes, stream, &overlap, kHasPdl};
    check(cudaLaunchKernelEx(&config, kKernel, parameters...));
  }

 private:
  int index_;
  CUcontext previous_;
  bool has_switched_;
};

}  // namespace opreg
