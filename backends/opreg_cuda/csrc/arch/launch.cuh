// Launching on the tensors' device and torch's current stream, overlapped with the kernel before.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <stdexcept>
#include <string>

#include "arch/pdl.cuh"
#include "binding.h"

namespace opreg {

inline void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(std::string("CUDA: ") + cudaGetErrorString(status));
}

// Makes a tensor's device the current one while it lives.
class Device {
 public:
  explicit Device(Tensor tensor) : index_(tensor->device.device_id) {
    check(cudaGetDevice(&previous_));
    if (previous_ != index_) check(cudaSetDevice(index_));
  }
  ~Device() {
    if (previous_ != index_) cudaSetDevice(previous_);
  }

  int attribute(cudaDeviceAttr which) const {
    int value;
    check(cudaDeviceGetAttribute(&value, which, index_));
    return value;
  }

  // The kernel may start before its predecessor ends, and must call `await_inputs`.
  template <class... Parameters>
  void launch(void (*kernel)(Parameters...), unsigned blocks, unsigned threads, size_t shared_bytes,
              const Parameters&... parameters) const {
    if (shared_bytes > 0) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, shared_bytes));
    }
    cudaLaunchAttribute overlap{cudaLaunchAttributeProgrammaticStreamSerialization};
    overlap.val.programmaticStreamSerializationAllowed = 1;
    const auto stream = static_cast<cudaStream_t>(TVMFFIEnvGetStream(kDLCUDA, index_));
    const cudaLaunchConfig_t config{blocks, threads, shared_bytes, stream, &overlap, kHasPdl};
    check(cudaLaunchKernelEx(&config, kernel, parameters...));
  }

 private:
  int index_, previous_;
};

}  // namespace opreg
