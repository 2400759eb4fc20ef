// PTX that every supported GPU has: fast math, loads, barriers and the warp's MMA.
#pragma once

#include "arch/numbers.cuh"

namespace opreg {

__device__ inline float exp2_fast(float x) {
  asm volatile("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float log2_fast(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float tanh_fast(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// (word & kAnd) ^ kXor in one instruction. The compiler takes two, since one has room for only one constant.
template <uint32_t kAnd, uint32_t kXor>
__device__ uint32_t and_xor(uint32_t word) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "n"(kAnd), "n"(kXor));
  return word;
}

// a * b + c, of pairs of float16 or of bfloat16.
template <class T>
__device__ uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  if constexpr (std::is_same_v<T, float16>) asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  if constexpr (std::is_same_v<T, bfloat16>) asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

// Like `pack` of a 16-bit type, but it saturates.
template <class T>
__device__ uint32_t pack_finite(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, float16>) {
    asm("cvt.rn.satfinite.f16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.bf16x2.f32 %0, %1, %2;" : "=r"(word) : "f"(high), "f"(low));
  }
  return word;
}

__device__ inline uint32_t shared_address(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// threadIdx.x for code that seldom runs. The compiler cannot lift what depends on it out of a loop, where
// it would crowd out the loop's own registers.
__device__ inline int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// Keeps the compiler from working on a loaded word before this point, and so from waiting for it early.
__device__ inline int32_t used_now(int32_t word) {
  asm volatile("" : "+r"(word));
  return word;
}

// The block's dynamic shared memory.
template <class Shared>
__device__ Shared& dynamic_shared() {
  extern __shared__ __align__(1024) char dynamic_memory[];
  return *reinterpret_cast<Shared*>(dynamic_memory);
}

// Has an address in global memory worked out here, where the compiler would put that off until its use.
template <class T>
__device__ T* computed_now(T* address) {
  size_t global = __cvta_generic_to_global(address);
  asm volatile("" : "+l"(global));
  return static_cast<T*>(__cvta_global_to_generic(global));
}

// Into L2, which is coherent, so this is safe before `await_inputs`.
__device__ inline void prefetch(const void* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// Eight elements of a row of kSize. They are read once, so L1 need not keep them.
template <int kSize, class T>
__device__ Vector<T, 8> load_streaming(const T* from) {
  static_assert(sizeof(T) <= 2);
  Vector<T, 8> vector;
  uint32_t* w = vector.words;
  if constexpr (sizeof(T) == 1) {
    asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  } else {
    asm volatile("ld.global.L1::no_allocate.L2::%5B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from), "n"(l2_fetch_bytes<T>(kSize)));
  }
  return vector;
}

// 1, 2 or 4 words, in one access if `from` is as aligned. Otherwise L1 keeps them from one access to the next.
template <int kWords, int kAlignment>
__device__ Vector<uint8_t, 4 * kWords> load_words(const uint8_t* from) {
  Vector<uint8_t, 4 * kWords> vector;
  uint32_t* w = vector.words;
  if constexpr (kWords == 4 && kAlignment == 16) {
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from));
  } else if constexpr (kWords == 2 && kAlignment == 16) {
    asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
  } else {
#pragma unroll
    for (int i = 0; i < kWords; ++i) asm volatile("ld.global.u32 %0, [%1];" : "=r"(w[i]) : "l"(from + 4 * i));
  }
  return vector;
}

// As a predicated instruction: the compiler would branch, and so not overlap one store's operands with the next's.
template <class T>
__device__ void store_if(bool stores, T* to, Vector<T, 4> vector) {
  static_assert(sizeof(T) == 2);
  asm volatile("{ .reg .pred stores; setp.ne.b32 stores, %3, 0; @stores st.global.v2.u32 [%0], {%1, %2}; }" ::"l"(to),
               "r"(vector.words[0]), "r"(vector.words[1]), "r"(int{stores}));
}

// 16 bytes from global to shared memory, or 16 zeros without reading `from`.
template <int kFetchBytes>
__device__ void cp_async_or_zero(void* to, const void* from, bool reads) {
  asm volatile("cp.async.cg.shared.global.L2::%3B [%0], [%1], 16, %2;" ::"r"(shared_address(to)), "l"(from),
               "r"(reads ? 16 : 0), "n"(kFetchBytes)
               : "memory");
}

// The same for 4 bytes.
__device__ inline void cp_async_word_or_zero(void* to, const void* from, bool reads) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(shared_address(to)), "l"(from), "r"(reads ? 4 : 0)
               : "memory");
}

// `cp_async_or_zero` for data that is read once. L2 drops it first, and so keeps the code, tables and queries.
// `to` must be a constant away from a result of `in_one_register`.
template <int kFetchBytes>
__device__ void cp_async_once_or_zero(void* to, const void* from, bool reads) {
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("cp.async.cg.shared.global.L2::cache_hint.L2::%4B [%0], [%1], 16, %2, %3;" ::"r"(shared_address(to)),
               "l"(from), "r"(reads ? 16 : 0), "l"(policy), "n"(kFetchBytes)
               : "memory");
}

// By a whole warp, of an address in shared memory. Where ptxas 13.0 keeps a part of it in a uniform register, it
// encodes a cp.async with a cache policy as an illegal instruction. It cannot see through a shuffle.
template <class T>
__device__ T* in_one_register(T* address, unsigned lane) {
  return static_cast<T*>(__cvta_shared_to_generic(__shfl_sync(~0u, shared_address(address), lane)));
}

// Makes a group of this thread's `cp_async`s since the last group.
__device__ inline void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest kPending.
template <int kPending>
__device__ void cp_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

// Four 8 x 8 matrices of 16-bit elements, as MMA fragments. Lane 8m + r passes row r of matrix m.
template <bool kTransposed = false>
__device__ void ldmatrix(uint32_t (&to)[4], const void* row) {
#define OPREG_LDMATRIX(transposed)                                                              \
  asm volatile("ldmatrix.sync.aligned.m8n8.x4" transposed ".shared.b16 {%0, %1, %2, %3}, [%4];" \
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])                             \
               : "r"(shared_address(row))                                                       \
               : "memory")
  if constexpr (kTransposed) OPREG_LDMATRIX(".trans");
  if constexpr (!kTransposed) OPREG_LDMATRIX("");
#undef OPREG_LDMATRIX
}

// Waits until kThreads threads have reached the named barrier `id`. `__syncthreads` uses number 0.
template <int kThreads>
__device__ void barrier_sync(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// The same, and returns whether all of them voted true.
template <int kThreads>
__device__ bool barrier_all(int id, bool vote) {
  int result;
  asm volatile(
      "{ .reg .pred vote; setp.ne.b32 vote, %3, 0; bar.red.and.pred vote, %1, %2, vote; selp.b32 %0, 1, 0, vote; }"
      : "=r"(result)
      : "r"(id), "n"(kThreads), "r"(int{vote})
      : "memory");
  return result;
}

// Counts this warp at the named barrier `id`, and does not wait.
template <int kThreads>
__device__ void barrier_arrive(int id) {
  asm volatile("bar.arrive %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

__device__ inline void store_release(uint64_t* to, uint64_t word) {
  asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(to), "l"(word) : "memory");
}

__device__ inline uint64_t load_acquire(const uint64_t* from) {
  uint64_t word;
  asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(word) : "l"(from) : "memory");
  return word;
}

__device__ inline void add_release(int* to, int amount) {
  asm volatile("red.release.gpu.add.s32 [%0], %1;" ::"l"(to), "r"(amount) : "memory");
}

__device__ inline int load_acquire(const int* from) {
  int word;
  asm volatile("ld.acquire.gpu.s32 %0, [%1];" : "=r"(word) : "l"(from) : "memory");
  return word;
}

// c += a x b, where a is 16 x 16 and b is 16 x 8, both of float16 or of bfloat16.
template <class T>
__device__ void mma(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
#define OPREG_MMA(types)                                                              \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." types                         \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1))
  static_assert(std::is_same_v<T, float16> || std::is_same_v<T, bfloat16>);
  if constexpr (std::is_same_v<T, float16>) OPREG_MMA("f16.f16");
  if constexpr (std::is_same_v<T, bfloat16>) OPREG_MMA("bf16.bf16");
#undef OPREG_MMA
}

}  // namespace opreg
