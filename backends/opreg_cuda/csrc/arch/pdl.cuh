// Programmatic dependent launch (PDL): from sm_90 on, a kernel may start while the one before it still runs.
#pragma once

namespace opreg {

constexpr int kArchitectures[] = {__CUDA_ARCH_LIST__};  // a module is built for one
constexpr bool kHasPdl = kArchitectures[0] >= 900;

// Lets the next kernel in the stream start. It still waits for this one's end before it reads or writes.
__device__ inline void admit_next_kernel() {
  if constexpr (kHasPdl) asm volatile("griddepcontrol.launch_dependents;");
}

// Until this returns, earlier kernels may still be running, so what memory holds is only a hint.
__device__ inline void await_inputs() {
  if constexpr (kHasPdl) asm volatile("griddepcontrol.wait;" ::: "memory");
}

}  // namespace opreg
