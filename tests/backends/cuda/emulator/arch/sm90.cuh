// The PTX of the real header, as the PTX manual describes it. Copies land only when their barrier is waited for.
#pragma once

#include <cuda.h>

#include "arch/sm80.cuh"

namespace opreg {

constexpr int kWarpgroupThreads = 128;

struct Mbarrier {
  uint32_t arrivals : 12, missing : 12, phase : 8;
  int32_t bytes;

  void init(int count) { *this = {static_cast<uint32_t>(count), static_cast<uint32_t>(count), 0, 0}; }
  void arrive() { arrive_and_expect(0); }

  void arrive_if(bool arrives) {
    if (arrives) arrive();
  }

  void arrive_and_expect(int more) {
    if (missing-- == 0) throw std::logic_error("too many arrivals");
    receive(-more);
  }

  void expect_copies() {
    for (const PendingCopy& copy : std::exchange(uncommitted_copies[threadIdx.x], {})) copies()[this].push_back(copy);
  }

  void arrive_after_copies() {
    expect_copies();
    arrive();
  }

  void receive(int landed) {
    bytes -= landed;
    emulator::block->has_moved = true;
    if (missing > 0 || bytes != 0) return;
    missing = arrivals;
    ++phase;
  }

  bool has_completed(uint32_t wanted) {
    if ((phase ^ wanted) % 2 == 0) return false;
    for (const PendingCopy& copy : std::exchange(copies()[this], {})) std::memcpy(copy.to, &copy.data, copy.bytes);
    return true;
  }

  void await(uint32_t wanted) {
    emulator::wait_until([&] { return (phase ^ wanted) % 2 != 0; });
    has_completed(wanted);
  }

  static std::map<Mbarrier*, std::vector<PendingCopy>>& copies() {
    static std::map<Mbarrier*, std::vector<PendingCopy>> pending;
    return pending;
  }
};

template <bool kTransposed = false>
void stmatrix(void* row, const uint32_t (&from)[4]) {
  uint16_t* const* rows = emulator::exchange(static_cast<uint16_t*>(row));
  for (int i = 0; i < 8; ++i) {
    const int g = threadIdx.x % 32 / 4, column = threadIdx.x % 4 * 2 + i % 2;
    rows[i / 2 * 8 + (kTransposed ? column : g)][kTransposed ? g : column] = from[i / 2] >> i % 2 * 16;
  }
}

// What `tensor_map` keeps in a CUtensorMap. Strides are in bytes.
struct TensorDescription {
  const char* data;
  int64_t sizes[4], strides[4];
  int box_rows;
};

inline void tma_load(void* to, const CUtensorMap& map, int x, int y, int z, int w, Mbarrier& done) {
  const auto& tensor = reinterpret_cast<const TensorDescription&>(map);
  if (shared_address(to) % 128) throw std::logic_error("the TMA needs aligned rows");
  for (int i = 0; i < 8 * tensor.box_rows; ++i) {
    const int at[] = {x + i % 8 * 8, y + i / 8, z, w};
    const char* from = tensor.data;
    for (int d = 0; from && d < 4; ++d) {
      from = at[d] >= 0 && at[d] < tensor.sizes[d] ? from + at[d] * tensor.strides[d] : nullptr;
    }
    uint4* place = static_cast<uint4*>(to) + (i ^ (shared_address(to) / 128 + i / 8) % 8);
    Mbarrier::copies()[&done].push_back({place, from ? *reinterpret_cast<const uint4*>(from) : uint4{}});
    *place = {~0u, ~0u, ~0u, ~0u};
  }
  done.receive(128 * tensor.box_rows);
}

inline void tma_prefetch_map(const CUtensorMap&) {}
inline void fence_async_proxy() {}

template <int kCount>
void shrink_registers() {}

template <int kCount>
void grow_registers() {}

}  // namespace opreg
