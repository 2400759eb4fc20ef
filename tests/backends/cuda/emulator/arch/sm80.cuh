// The PTX of the real header, as the PTX manual describes it.
#pragma once

#include <deque>
#include <utility>

#include "arch/numbers.cuh"

namespace opreg {

inline float exp2_fast(float x) { return std::exp2(x); }
inline float tanh_fast(float x) { return std::tanh(x); }
inline float log2_fast(float x) { return std::log2(x); }

template <uint32_t kAnd, uint32_t kXor>
uint32_t and_xor(uint32_t word) {
  return (word & kAnd) ^ kXor;
}

template <class T>
uint32_t fma_pairs(uint32_t a, uint32_t b, uint32_t c) {
  const Vector<T, 8> all{{a, b, c}};
  return pack<T>(std::fma(all[0], all[2], all[4]), std::fma(all[1], all[3], all[5]));
}

template <class T>
uint32_t pack_finite(float low, float high) {
  return pack<T>(saturated<T>(low), saturated<T>(high));
}

inline int fresh_thread_index() { return threadIdx.x; }

inline int32_t used_now(int32_t word) { return word; }

template <class Shared>
Shared& dynamic_shared() {
  return *static_cast<Shared*>(emulator::dynamic_memory);
}

inline uint32_t shared_address(const void* pointer) {
  return static_cast<const char*>(pointer) - static_cast<const char*>(emulator::dynamic_memory);
}

template <class T>
T* computed_now(T* address) {
  return address;
}

template <class T>
void store_if(bool stores, T* to, Vector<T, 4> vector) {
  if (stores) vector.store(to);
}

inline void prefetch(const void*) {}

template <int, class T>
Vector<T, 8> load_streaming(const T* from) {
  return Vector<T, 8>::load(from);
}

template <int kWords, int kAlignment>
Vector<uint8_t, 4 * kWords> load_words(const uint8_t* from) {
  if (kAlignment == 16) return Vector<uint8_t, 4 * kWords>::load(from);
  Vector<uint8_t, 4 * kWords> vector;
  for (int i = 0; i < kWords; ++i) vector.words[i] = reinterpret_cast<const uint32_t*>(from)[i];
  return vector;
}

// A copy spoils its destination at once, and lands only when it is waited for, so either race shows as NaN.
struct PendingCopy {
  void* to;
  uint4 data;
  int bytes = 16;
};
inline std::deque<std::vector<PendingCopy>> copy_groups[1024];
inline std::vector<PendingCopy> uncommitted_copies[1024];

template <int>
void cp_async_or_zero(void* to, const void* from, bool reads) {
  uncommitted_copies[threadIdx.x].push_back({static_cast<uint4*>(to), reads ? *static_cast<const uint4*>(from) : uint4{}});
  *static_cast<uint4*>(to) = {~0u, ~0u, ~0u, ~0u};
}

inline void cp_async_word_or_zero(void* to, const void* from, bool reads) {
  uncommitted_copies[threadIdx.x].push_back({to, {reads ? *static_cast<const uint32_t*>(from) : 0}, 4});
  *static_cast<uint32_t*>(to) = ~0u;
}

template <int kFetchBytes>
void cp_async_once_or_zero(void* to, const void* from, bool reads) {
  cp_async_or_zero<kFetchBytes>(to, from, reads);
}

template <class T>
T* in_one_register(T* address, unsigned) {
  return address;
}

inline void cp_async_commit() { copy_groups[threadIdx.x].push_back(std::exchange(uncommitted_copies[threadIdx.x], {})); }

template <int kPending>
void cp_async_wait() {
  for (auto& groups = copy_groups[threadIdx.x]; groups.size() > kPending; groups.pop_front()) {
    for (const PendingCopy& copy : groups.front()) std::memcpy(copy.to, &copy.data, copy.bytes);
  }
}

template <int kThreads>
void barrier_sync(int id) {
  emulator::wait(emulator::block->barriers[{-1, id}], [] { return kThreads; });
}

template <int kThreads>
bool barrier_all(int id, bool vote) {
  static int dissent[16];
  dissent[id] += !vote;
  barrier_sync<kThreads>(id);
  const bool result = dissent[id] == 0;
  barrier_sync<kThreads>(id);
  dissent[id] = 0;
  barrier_sync<kThreads>(id);
  return result;
}

template <int kThreads>
void barrier_arrive(int id) {
  emulator::Barrier& barrier = emulator::block->barriers[{-1, id}];
  if (++barrier.arrived == kThreads) barrier = {0, barrier.generation + 1};
  emulator::block->has_moved = true;
}

inline void store_release(uint64_t* to, uint64_t word) {
  *to = word;
  emulator::signals[to] = {word, false};
  emulator::block->has_moved = true;
}

// It waits here, since a loop around it would never let another thread run.
inline uint64_t load_acquire(const uint64_t* from) {
  emulator::wait_until([&] { return emulator::signals.count(from) && *from == emulator::signals[from].word; });
  emulator::signals[from].was_awaited = true;
  return *from;
}

inline void add_release(int* to, int amount) { *to += amount; }
inline int load_acquire(const int* from) { return *from; }

// Lane 4g + t gets elements 2t and 2t + 1 of row g of each matrix, or of its transpose.
template <bool kTransposed = false>
void ldmatrix(uint32_t (&to)[4], const void* row) {
  struct alignas(16) Row {
    uint16_t elements[8];
  };
  const Row* rows = emulator::exchange(*static_cast<const Row*>(row));
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int matrix = 0; matrix < 4; ++matrix, rows += 8) {
    const auto at = [&](int i) -> uint32_t { return kTransposed ? rows[i].elements[g] : rows[g].elements[i]; };
    to[matrix] = at(2 * t) | at(2 * t + 1) << 16;
  }
}

// Lane 4g + t holds rows g and g + 8 of a and c, and column g of b. Along the sum it holds terms 2t, 2t + 1, 2t + 8
// and 2t + 9, and of c the columns 2t and 2t + 1.
template <class T>
void mma(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0, uint32_t b1) {
  struct Terms {
    float rows[2][4], column[4];
  } own;
  const Vector<T, 4> upper{{a0, a2}}, lower{{a1, a3}}, column{{b0, b1}};
  for (int i = 0; i < 4; ++i) {
    own.rows[0][i] = upper[i];
    own.rows[1][i] = lower[i];
    own.column[i] = column[i];
  }
  const Terms* lanes = emulator::exchange(own);
  const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
  for (int i = 0; i < 4; ++i) {
    const Terms* left = lanes + 4 * g;
    const Terms* right = lanes + 4 * (2 * t + i % 2);
    for (int k = 0; k < 16; ++k) c[i] += left[k / 4].rows[i / 2][k % 4] * right[k / 4].column[k % 4];
  }
}

}  // namespace opreg
