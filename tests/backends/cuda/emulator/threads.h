// CUDA's threads on the CPU. A block's threads are fibers of one system thread, and blocks run one after another.
// A warp runs on until it must wait for another, so a missing barrier shows as stale data. A block can wait only
// for those of lower index, as on a GPU that is too busy to start the others.
#pragma once

#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <stdexcept>
#include <vector>

inline struct {
  unsigned x;
} threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

constexpr size_t kStackBytes = 1 << 16;

struct Barrier {
  int arrived = 0;
  int generation = 0;
};

struct Block {
  const std::function<void()>* kernel;
  std::vector<jmp_buf> paused;
  std::vector<uint32_t> live;  // a bit for each lane of each warp
  std::map<std::pair<int, uint32_t>, Barrier> barriers;  // by warp and mask; warp -1 has the named barriers
  jmp_buf scheduler;
  bool has_moved;
};
inline Block* block;
inline void* dynamic_memory;  // the block's shared memory, which starts as NaN

struct Signal {
  uint64_t word;
  bool was_awaited;
};
inline std::map<const uint64_t*, Signal> signals;  // what `store_release` has written in this launch

// Waits for `expected()` threads, and returns the barrier's generation.
template <class Count>
int wait(Barrier& barrier, Count expected) {
  const int generation = barrier.generation;
  ++barrier.arrived;
  block->has_moved = true;
  while (barrier.generation == generation) {
    if (barrier.arrived >= expected()) {
      barrier = {0, generation + 1};
    } else if (!_setjmp(block->paused[threadIdx.x])) {
      _longjmp(block->scheduler, 1);
    }
  }
  block->has_moved = true;
  return generation;
}

// Lets the other threads run until `is_met()`.
template <class Condition>
void wait_until(Condition is_met) {
  while (!is_met()) {
    if (!_setjmp(block->paused[threadIdx.x])) _longjmp(block->scheduler, 1);
  }
  block->has_moved = true;
}

inline void sync_warp(uint32_t mask) {
  const int warp = threadIdx.x / 32;
  wait(block->barriers[{warp, mask}], [&] { return __builtin_popcount(block->live[warp] & mask); });
}

inline void sync_block() {
  wait(block->barriers[{-1, 0}], [] {
    int threads = 0;
    for (uint32_t lanes : block->live) threads += __builtin_popcount(lanes);
    return threads;
  });
}

// What each lane of this warp passed. It stays valid until this lane's next exchange.
template <class T>
const T* exchange(const T& own, uint32_t mask = ~0u) {
  static T values[32][2][32];
  const int warp = threadIdx.x / 32;
  T* all = values[warp][block->barriers[{warp, mask}].generation % 2];
  all[threadIdx.x % 32] = own;
  sync_warp(mask);
  return all;
}

inline void run_thread() {
  (*block->kernel)();
  block->live[threadIdx.x / 32] &= ~(1u << threadIdx.x % 32);
  block->has_moved = true;
  _longjmp(block->scheduler, 1);
}

inline void resume(Block& own, char* stack, bool is_new) {
  if (_setjmp(own.scheduler)) return;
  if (!is_new) _longjmp(own.paused[threadIdx.x], 1);
  static ucontext_t start;
  getcontext(&start);
  start.uc_stack = {stack, 0, kStackBytes};
  makecontext(&start, run_thread, 0);
  setcontext(&start);
}

// Odd blocks run their warps in reverse.
inline void run_block(const std::function<void()>& kernel, char* stacks) {
  const unsigned warps = blockDim.x / 32;
  Block own{&kernel, std::vector<jmp_buf>(blockDim.x), std::vector<uint32_t>(warps, ~0u)};
  block = &own;
  std::vector<bool> has_started(blockDim.x);
  while (std::any_of(own.live.begin(), own.live.end(), [](uint32_t lanes) { return lanes; })) {
    bool any_moved = false;
    for (unsigned turn = 0; turn < warps; ++turn) {
      const unsigned warp = blockIdx.x % 2 ? warps - 1 - turn : turn;
      do {
        own.has_moved = false;
        for (unsigned thread = 32 * warp; thread < 32 * warp + 32; ++thread) {
          if (!(own.live[warp] >> thread % 32 & 1)) continue;
          const bool is_new = !has_started[thread];
          has_started[thread] = true;
          threadIdx.x = thread;
          resume(own, stacks + thread * kStackBytes, is_new);
        }
        any_moved |= own.has_moved;
      } while (own.has_moved);
    }
    if (!any_moved) throw std::runtime_error("the block's threads wait for each other, or for a later block");
  }
}

struct alignas(1024) Page {
  char bytes[1024];
};

inline void run_grid(unsigned blocks, unsigned threads, size_t shared_bytes, const std::function<void()>& kernel) {
  if (blocks == 0 || blocks > INT32_MAX || threads == 0 || threads > 1024 || threads % 32) {
    throw std::runtime_error("invalid launch configuration");
  }
  if (shared_bytes > 227 * 1024) throw std::runtime_error("no GPU has so much shared memory");
  const std::unique_ptr<char[]> stacks(new char[threads * kStackBytes]);
  signals.clear();
  gridDim.x = blocks;
  blockDim.x = threads;
  for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x) {
    std::vector<Page> shared(shared_bytes / sizeof(Page) + 1);
    std::memset(shared.data(), 0xff, shared_bytes);
    dynamic_memory = shared.data();
    run_block(kernel, stacks.get());
  }
  // Either is a race on a GPU, though the result is right here.
  for (const auto& [address, signal] : signals) {
    if (!signal.was_awaited) throw std::runtime_error("no block waited for a signal");
    if (*address == signal.word) throw std::runtime_error("a signal stays raised for the next launch");
  }
}

}  // namespace emulator
