// Hopper's wgmma: an asynchronous MMA by a warpgroup of four warps, with operands in shared memory.
#pragma once

#include "arch/sm90.cuh"
#include "arch/swizzle.cuh"

namespace opreg {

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
#define OPREG_LIST_16 "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15"
#define OPREG_LIST_32 OPREG_LIST_16 ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define OPREG_LIST_40 OPREG_LIST_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define OPREG_LIST_48 OPREG_LIST_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define OPREG_LIST_64 OPREG_LIST_48 ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define OPREG_LIST_80 OPREG_LIST_64 ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76, %77, %78, %79"
#define OPREG_LIST_96 OPREG_LIST_80 ", %80, %81, %82, %83, %84, %85, %86, %87, %88, %89, %90, %91, %92, %93, %94, %95"
#define OPREG_LIST_128 OPREG_LIST_96 ", %96, %97, %98, %99, %100, %101, %102, %103, %104, %105, %106, %107, %108, %109, %110, %111" \
  ", %112, %113, %114, %115, %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"
#define OPREG_8(i) "+f"(d[i]), "+f"(d[i + 1]), "+f"(d[i + 2]), "+f"(d[i + 3]), \
                   "+f"(d[i + 4]), "+f"(d[i + 5]), "+f"(d[i + 6]), "+f"(d[i + 7])
#define OPREG_SUMS_16 OPREG_8(0), OPREG_8(8)
#define OPREG_SUMS_32 OPREG_SUMS_16, OPREG_8(16), OPREG_8(24)
#define OPREG_SUMS_40 OPREG_SUMS_32, OPREG_8(32)
#define OPREG_SUMS_48 OPREG_SUMS_40, OPREG_8(40)
#define OPREG_SUMS_64 OPREG_SUMS_48, OPREG_8(48), OPREG_8(56)
#define OPREG_SUMS_80 OPREG_SUMS_64, OPREG_8(64), OPREG_8(72)
#define OPREG_SUMS_96 OPREG_SUMS_80, OPREG_8(80), OPREG_8(88)
#define OPREG_SUMS_128 OPREG_SUMS_96, OPREG_8(96), OPREG_8(104), OPREG_8(112), OPREG_8(120)
// The columns of a wgmma, and the numbers of the operands that follow its sums. The first is the count of sums too.
#define OPREG_SHAPES(X) \
  X(32, 16, 17, 18, 19, 20, 21, 22) \
  X(64, 32, 33, 34, 35, 36, 37, 38) \
  X(80, 40, 41, 42, 43, 44, 45, 46) \
  X(96, 48, 49, 50, 51, 52, 53, 54) \
  X(128, 64, 65, 66, 67, 68, 69, 70) \
  X(160, 80, 81, 82, 83, 84, 85, 86) \
  X(192, 96, 97, 98, 99, 100, 101, 102) \
  X(256, 128, 129, 130, 131, 132, 133, 134)
#define OPREG_WGMMA_OF(types, columns, count, adds, operands, ...)                                  \
  asm volatile("{ .reg .pred adds; setp.ne.b32 adds, " adds ", 0;\n"                                \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." types                        \
               " {" OPREG_LIST_##count "}, " operands "; }" : OPREG_SUMS_##count : __VA_ARGS__)
#define OPREG_WGMMA(columns, count, ...)                                                            \
  if constexpr (N == count && std::is_same_v<T, float16>) OPREG_WGMMA_OF("f16.f16", columns, count, __VA_ARGS__); \
  if constexpr (N == count && std::is_same_v<T, bfloat16>) OPREG_WGMMA_OF("bf16.bf16", columns, count, __VA_ARGS__);
#define OPREG_IS_SHAPE(columns, count, ...) N == count ||

// d (+)= a x b, summed over 16 elements of T, with both in shared memory. d is 64 x 2N.
template <class T, Major kMajor, int N>
__device__ void wgmma_ss(float (&d)[N], uint64_t a, uint64_t b, int adds) {
  static_assert(sizeof(T) == 2 && (OPREG_SHAPES(OPREG_IS_SHAPE) false));
#define OPREG_SS(columns, n0, n1, n2, n3, ...) \
  OPREG_WGMMA(columns, n0, "%" #n2, "%" #n0 ", %" #n1 ", adds, 1, 1, 0, %" #n3, \
              "l"(a), "l"(b), "r"(adds), "n"(int{kMajor}))
  OPREG_SHAPES(OPREG_SS)
}

// The same, with a in registers.
template <class T, Major kMajor, int N>
__device__ void wgmma_rs(float (&d)[N], const uint32_t* a, uint64_t b, int adds) {
  static_assert(sizeof(T) == 2 && (OPREG_SHAPES(OPREG_IS_SHAPE) false));
#define OPREG_RS(columns, n0, n1, n2, n3, n4, n5, n6)                                                            \
  OPREG_WGMMA(columns, n0, "%" #n5, "{%" #n0 ", %" #n1 ", %" #n2 ", %" #n3 "}, %" #n4 ", adds, 1, 1, %" #n6, \
              "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "r"(adds), "n"(int{kMajor}))
  OPREG_SHAPES(OPREG_RS)
}
// clang-format on

}  // namespace opreg
