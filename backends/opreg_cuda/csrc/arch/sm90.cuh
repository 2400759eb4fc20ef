// Hopper's PTX for moving data: mbarriers, the TMA, and the handing over of registers. wgmma.cuh has its MMA.
#pragma once

#include <cuda.h>

#include "arch/sm80.cuh"

namespace opreg {

constexpr int kWarpgroupThreads = 128;

// A barrier in shared memory. A phase completes with its arrivals, and with the bytes that they announce.
struct Mbarrier {
  uint64_t state;

  __device__ void init(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Without a branch, which would end a run of wgmmas.
  __device__ void arrive_if(bool arrives) {
    asm volatile(
        "{ .reg .pred arrives; setp.ne.b32 arrives, %1, 0; @arrives mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(
            shared_address(this)),
        "r"(int{arrives})
        : "memory");
  }
  __device__ void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Arrives once this thread's `cp_async`s so far have landed.
  __device__ void arrive_after_copies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Holds the present phase open until then, and counts as no arrival.
  __device__ void expect_copies() {
    asm volatile("cp.async.mbarrier.arrive.shared::cta.b64 [%0];" ::"r"(shared_address(this)) : "memory");
  }
  // Phases count from 0. Phase -1 is complete from the start.
  __device__ void await(uint32_t phase) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(phase % 2)
        : "memory");
  }
  __device__ bool has_completed(uint32_t phase) {
    int is_done;
    asm volatile(
        "{ .reg .pred done; mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2; selp.b32 %0, 1, 0, done; }"
        : "=r"(is_done)
        : "r"(shared_address(this)), "r"(phase % 2)
        : "memory");
    return is_done;
  }
};

// The inverse of `ldmatrix`.
template <bool kTransposed = false>
__device__ void stmatrix(void* row, const uint32_t (&from)[4]) {
#define OPREG_STMATRIX(transposed)                                               \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" transposed                        \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(row)), \
               "r"(from[0]), "r"(from[1]), "r"(from[2]), "r"(from[3])            \
               : "memory")
  if constexpr (kTransposed) OPREG_STMATRIX(".trans");
  if constexpr (!kTransposed) OPREG_STMATRIX("");
#undef OPREG_STMATRIX
}

// Copies the box of `map` that starts at (x, y, z, w), x being innermost. What lies outside the tensor arrives as 0.
__device__ inline void tma_load(void* to, const CUtensorMap& map, int x, int y, int z, int w, Mbarrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(shared_address(to)),
      "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(&done))
      : "memory");
}

// Fetches the map itself, which the first `tma_load` would otherwise wait for.
__device__ inline void tma_prefetch_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Makes this thread's writes to shared memory visible to wgmma and the TMA.
__device__ inline void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// A whole warpgroup gives up, or takes, registers until each of its threads has kCount.
template <int kCount>
__device__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
__device__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

}  // namespace opreg
