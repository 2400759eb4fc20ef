// Launching on the tensors' device and torch's current stream, overlapped with the kernel before.
#pragma once

#include <cuda_runtime.h>
#include <tvm/ffi/extra/c_env_api.h>

#include <stdexcept>
#include <string>

#include "binding.h"

namespace opreg {

constexpr bool kOverlaps = OPREG_SM >= 90;  // programmatic dependent launch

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
    const cudaLaunchConfig_t config{blocks, threads, shared_bytes, stream, &overlap, kOverlaps};
    check(cudaLaunchKernelEx(&config, kernel, parameters...));
  }

 private:
  int index_, previous_;
};

// Lets the next kernel in the stream start. It still waits for this one's end before it reads or writes.
__device__ inline void admit_next_kernel() {
  if constexpr (kOverlaps) asm volatile("griddepcontrol.launch_dependents;");
}

// Until this returns, earlier kernels may still be running: what memory holds is a hint at best.
__device__ inline void await_inputs() {
  if constexpr (kOverlaps) asm volatile("griddepcontrol.wait;" ::: "memory");
}

// Has an address in global memory worked out here, where the compiler would put that off until its use.
template <class T>
__device__ T* settled(T* address) {
  size_t global = __cvta_generic_to_global(address);
  asm volatile("" : "+l"(global));
  return static_cast<T*>(__cvta_global_to_generic(global));
}

// L2 is coherent, so this is safe before `await_inputs`.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

}  // namespace opreg
