// A warp reads a piece of keys and values straight into the registers that the tensor cores want.
//
// A sum may run over its terms in any order, so each thread takes the 8 adjacent lanes that one load brings,
// and the query is read in the same order. Thread 4g + t holds keys g and g + 8 from lane 32j + 8t, and
// values 2t, 2t + 1, 2t + 8 and 2t + 9 from lane 64j + 8g.
#pragma once

#include "decode_schedule.cuh"

namespace opreg {

using Octet = Vector<Element, 8>;
using StoredOctet = Vector<Stored, 8>;

// Each byte is read once, so L1 need not keep it.
__device__ inline StoredOctet load_once(const Stored* from) {
  StoredOctet v;
  if constexpr (kQuantised) {
    asm volatile("ld.global.L2::128B.v2.u32 {%0, %1}, [%2];" : "=r"(v.words[0]), "=r"(v.words[1]) : "l"(from));
  } else {
    uint32_t* w = v.words;
    asm volatile("ld.global.L1::no_allocate.L2::128B.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(w[0]), "=r"(w[1]), "=r"(w[2]), "=r"(w[3])
                 : "l"(from));
  }
  return v;
}

// Lanes 2i and 2i + 1 in the query's type, which holds every float8 exactly.
__device__ inline uint32_t pair_of(const StoredOctet& octet, int i) {
  if constexpr (kQuantised) {
    constexpr auto kKind = std::is_same_v<Stored, float8_e4m3fn> ? __NV_E4M3 : __NV_E5M2;
    const __half2 pair = __nv_cvt_fp8x2_to_halfraw2(octet.words[i / 2] >> i % 2 * 16, kKind);
    if constexpr (std::is_same_v<Element, float16>) return *reinterpret_cast<const uint32_t*>(&pair);
    return pack<Element>(__low2float(pair), __high2float(pair));
  } else {
    return octet.words[i];
  }
}

// Where a piece lies. A row that no query sees may hold NaN, so the nearest seen row is read in its place.
class Piece {
 public:
  __device__ Piece(const Call& call, const Tile& tile, int index, int block)
      : block_(max(block, 0)),
        row_(call.row_of(tile.sequence, index * kPiece)),
        head_(tile.kv_head),
        lowest_(call.sight(tile.sequence, 0).first - index * kPiece),
        highest_(tile.sequence.keys - 1 - index * kPiece) {}

  __device__ const Stored* row(const Heads<Stored>& cache, int i) const {
    const int row = row_ + min(max(i, lowest_), highest_);
    return cache.at(block_, 0, head_) + int64_t{row} * static_cast<int>(cache.inner_stride);
  }

  __device__ void prefetch_to_l2(const Call& call) const {
    const int lane = threadIdx.x % 32;
    constexpr int kLanes = 128 / sizeof(Stored);  // of a cache line; prefetches closer together gain nothing
    const Stored *key = row(call.key, lane / 2), *value = row(call.value, lane / 2);
#pragma unroll
    for (int at = lane % 2 * kLanes; at < kHeadSize; at += 2 * kLanes) prefetch(key + at), prefetch(value + at);
  }

 private:
  int block_, row_, head_, lowest_, highest_;
};

struct Keys {
  StoredOctet octets[2][kHeadSize / 32];

  __device__ void load(const Call& call, const Piece& piece) {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Stored* row = piece.row(call.key, threadIdx.x % 32 / 4 + 8 * i) + threadIdx.x % 4 * 8;
#pragma unroll
      for (int j = 0; j < kHeadSize / 32; ++j) octets[i][j] = load_once(row + 32 * j);
    }
  }
};

struct Values {
  StoredOctet octets[4][kHeadSize / 64];

  __device__ void load(const Call& call, const Piece& piece) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Stored* row = piece.row(call.value, threadIdx.x % 4 * 2 + i % 2 + i / 2 * 8) + threadIdx.x % 32 / 4 * 8;
#pragma unroll
      for (int j = 0; j < kHeadSize / 64; ++j) octets[i][j] = load_once(row + 64 * j);
    }
  }
};

// The blocks of every kStep-th piece, in turn. The warp looks up 32 at a time.
template <int kStep>
class Blocks {
 public:
  __device__ int next(const Call& call, const Segment& segment, int piece) {
    if (!kPaged) return call.block_of(segment.tile.sequence, 0);
    if (taken_ % 32 == 0) {
      const int own = piece + threadIdx.x % 32 * kStep;
      held_ = own < segment.stop_piece ? call.block_of(segment.tile.sequence, own * kPiece) : 0;
    }
    return __shfl_sync(~0u, held_, taken_++ % 32);
  }

 private:
  int held_ = 0;
  unsigned taken_ = 0;
};

}  // namespace opreg
