// Hopper's instructions: barriers in shared memory, the copy engine, and products by a group of four warps.
#pragma once

#include <cuda.h>

#include "call.cuh"

namespace opreg {

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Completes once for each round of arrivals, and of the bytes that they announce.
struct Barrier {
  uint64_t state;

  __device__ void expect(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)), "r"(arrivals) : "memory");
  }
  __device__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }
  __device__ void arrive_announcing(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)), "r"(bytes)
                 : "memory");
  }
  // Rounds count from 0. Round -1 is complete from the start.
  __device__ void await(uint32_t round) {
    asm volatile(
        "{ .reg .pred done;\n"
        "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again; }" ::"r"(shared_address(this)),
        "r"(round % 2)
        : "memory");
  }
};

// Copies a box of `map`. What lies outside the tensor arrives as zeros.
__device__ inline void copy_box(void* to, const CUtensorMap& map, int lane, int row, int head, int block,
                                Barrier& done) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4, %5}], "
      "[%6];" ::"r"(shared_address(to)),
      "l"(&map), "r"(lane), "r"(row), "r"(head), "r"(block), "r"(shared_address(&done))
      : "memory");
}

__device__ inline void copy_16_bytes(void* to, const void* from) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(to)), "l"(from) : "memory");
}

// Waits for this thread's `copy_16_bytes`, and shows them to the tensor cores.
__device__ inline void await_copies() {
  asm volatile("cp.async.wait_all; fence.proxy.async.shared::cta;" ::: "memory");
}

// kCount rows of a head in shared memory, in panels 64 lanes wide. In each row of a panel, the 16 bytes at
// place i lie at place i ^ (row % 8), as both the copy engine and the tensor cores expect.
template <int kCount>
struct alignas(1024) Panels {
  uint4 places[kHeadSize / 64][kCount][8];
  static constexpr int kPanelBytes = kCount * 128;

  // How a product names its operand. Adding n moves it 16 n bytes on.
  __device__ uint64_t descriptor() const {
    constexpr uint64_t kSwizzled = uint64_t{1} << 62, kEightRows = uint64_t{1024 / 16} << 32;
    return kSwizzled | kEightRows | (kPanelBytes / 16 << 16 | shared_address(this) / 16 % 16384);
  }
  __device__ static constexpr int from_lane(int lane) { return lane / 64 * kPanelBytes / 16 + lane % 64 / 8; }
  __device__ static constexpr int from_row(int row) { return row * 8; }
};

__device__ inline void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending commits are running, and keeps the compiler from reading `results` earlier.
template <int kPending, int N>
__device__ void await_products(float (&results)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (float& result : results) asm volatile("" : "+f"(result)::"memory");
}

// clang-format off
#define OPREG_LIST_32  \
  "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, %16, %17, %18, %19, %20, " \
  "%21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPREG_LIST_40 OPREG_LIST_32 \
  ", %32, %33, %34, %35, %36, %37, %38, %39"
#define OPREG_LIST_64 OPREG_LIST_40 \
  ", %40, %41, %42, %43, %44, %45, %46, %47, %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58," \
  " %59, %60, %61, %62, %63"
#define OPREG_LIST_128 OPREG_LIST_64 \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79, %80, %81, %82," \
  " %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, " \
  "%101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115, %116, " \
  "%117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define OPREG_8(d, i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                      "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define OPREG_32(d, i) OPREG_8(d, i), OPREG_8(d, i + 8), OPREG_8(d, i + 16), OPREG_8(d, i + 24)
#define OPREG_40(d, i) OPREG_32(d, i), OPREG_8(d, i + 32)
#define OPREG_64(d, i) OPREG_32(d, i), OPREG_32(d, i + 32)
#define OPREG_128(d, i) OPREG_64(d, i), OPREG_64(d, i + 64)
#define OPREG_PRODUCT(columns, count, adds, operands, ...)                                          \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;\n"                                \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." OPREG_PTX_TYPES              \
               " {" OPREG_LIST_##count "}, " operands "; }" : OPREG_##count(d, 0) : __VA_ARGS__)

// d (+)= a x b^T over 16 lanes, both in shared memory. d is 64 x 2N.
template <int N>
__device__ void product_of_rows(float (&d)[N], uint64_t a, uint64_t b, int adds) {
  static_assert(N == 40 || N == 64);
  if constexpr (N == 40) OPREG_PRODUCT(80, 40, "%42", "%40, %41, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
  if constexpr (N == 64) OPREG_PRODUCT(128, 64, "%66", "%64, %65, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
}

// d (+)= a x b over 16 rows of b, with a in registers.
template <int N>
__device__ void product_with_rows(float (&d)[N], const uint32_t* a, uint64_t b, int adds) {
#define OPREG_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds)
  if constexpr (N == 32) OPREG_PRODUCT(64, 32, "%37", "{%32, %33, %34, %35}, %36, adds, 1, 1, 1", OPREG_INPUTS);
  if constexpr (N == 64) OPREG_PRODUCT(128, 64, "%69", "{%64, %65, %66, %67}, %68, adds, 1, 1, 1", OPREG_INPUTS);
  if constexpr (N == 128)
    OPREG_PRODUCT(256, 128, "%133", "{%128, %129, %130, %131}, %132, adds, 1, 1, 1", OPREG_INPUTS);
}
// clang-format on

}  // namespace opreg
