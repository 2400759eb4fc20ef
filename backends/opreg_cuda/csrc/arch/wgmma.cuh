// Hopper's wgmma: an asynchronous MMA by a warpgroup of four warps, with operands in shared memory.
#pragma once

#include "arch/sm90.cuh"

namespace opreg {

// A matrix of 16-bit elements in shared memory, in panels 64 columns wide. In each row of a panel, the 16 bytes
// of vector i lie at place i ^ (row % 8): the 128-byte swizzle, which both the TMA and wgmma understand.
template <int kRows, int kColumns>
struct alignas(1024) SwizzledTile {
  static_assert(kColumns % 64 == 0);
  static constexpr int kPanels = kColumns / 64;
  static constexpr int kPanelBytes = kRows * 128;
  uint4 vectors[kPanels][kRows][8];

  // How wgmma names its operand. Adding n moves it 16 n bytes on.
  __device__ uint64_t descriptor() const {
    constexpr uint64_t kSwizzled = uint64_t{1} << 62;
    constexpr uint64_t kEightRows = uint64_t{1024 / 16} << 32;
    return kSwizzled | kEightRows | (kPanelBytes / 16 << 16 | shared_address(this) / 16 % 16384);
  }
  __device__ static constexpr int column_offset(int column) { return column / 64 * kPanelBytes / 16 + column % 64 / 8; }
  __device__ static constexpr int row_offset(int row) { return row * 8; }
};

__device__ inline void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ inline void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most kPending commits are running, and keeps the compiler from reading `accumulator` earlier.
template <int kPending, int N>
__device__ void wgmma_wait(float (&accumulator)[N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
#pragma unroll
  for (float& element : accumulator) asm volatile("" : "+f"(element)::"memory");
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
#define OPREG_WGMMA_OF(types, columns, count, adds, operands, ...)                                  \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;\n"                                \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." types                        \
               " {" OPREG_LIST_##count "}, " operands "; }" : OPREG_##count(d, 0) : __VA_ARGS__)
#define OPREG_WGMMA(columns, count, ...)                                                            \
  if constexpr (N == count && std::is_same_v<T, float16>) OPREG_WGMMA_OF("f16.f16", columns, count, __VA_ARGS__); \
  if constexpr (N == count && std::is_same_v<T, bfloat16>) OPREG_WGMMA_OF("bf16.bf16", columns, count, __VA_ARGS__)

// d (+)= a x b^T over 16 columns of T, both in shared memory. d is 64 x 2N.
template <class T, int N>
__device__ void wgmma_ss(float (&d)[N], uint64_t a, uint64_t b, int adds) {
  static_assert(sizeof(T) == 2 && (N == 40 || N == 64));
  OPREG_WGMMA(80, 40, "%42", "%40, %41, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
  OPREG_WGMMA(128, 64, "%66", "%64, %65, adds, 1, 1, 0, 0", "l"(a), "l"(b), "r"(adds));
}

// d (+)= a x b over 16 rows of b, with a in registers.
template <class T, int N>
__device__ void wgmma_rs(float (&d)[N], const uint32_t* a, uint64_t b, int adds) {
  static_assert(sizeof(T) == 2 && (N == 32 || N == 64 || N == 128));
#define OPREG_INPUTS "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds)
  OPREG_WGMMA(64, 32, "%37", "{%32, %33, %34, %35}, %36, adds, 1, 1, 1", OPREG_INPUTS);
  OPREG_WGMMA(128, 64, "%69", "{%64, %65, %66, %67}, %68, adds, 1, 1, 1", OPREG_INPUTS);
  OPREG_WGMMA(256, 128, "%133", "{%128, %129, %130, %131}, %132, adds, 1, 1, 1", OPREG_INPUTS);
}
// clang-format on

}  // namespace opreg
