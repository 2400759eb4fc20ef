// One warp's attention over its pieces of a segment.
//
// Scores are query x key, so thread 4g + t has row g against keys 2t, 2t + 1, 2t + 8 and 2t + 9. That is
// just how the right operand of value x weights is held, so the totals are computed transposed: the thread
// has rows 2t and 2t + 1, at the lanes of the values that it read.
#pragma once

#include "decode_loads.cuh"

namespace opreg {

constexpr int kEights = kRows / 8;

// A tile's queries in shared memory, in the order in which a warp reads them.
struct Queries {
  Octet octets[kEights][kHeadSize / 32][32];
};

__device__ inline void multiply_add(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                                    uint32_t b1) {
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." OPREG_PTX_TYPES
               ".f32 "
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
               : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

struct WarpSoftmax {
  float peak[kEights], mass[kEights] = {};  // of row 8e + g; the mass is this thread's share
  float totals[kEights][kHeadSize / 64][4][4] = {};
  Sight sight[kEights];
  float scale;

  __device__ WarpSoftmax(const Call& call, const DecodeGrid& grid, const Tile& tile)
      : scale(kQuantised ? call.scale * call.k_scale[tile.kv_head] : call.scale) {
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      peak[e] = kLowest;
      sight[e] = call.sight(tile.sequence, tile.token(grid, min(8 * e + threadIdx.x % 32 / 4, tile.rows - 1)));
    }
  }

  __device__ static void score(const Queries& queries, const Keys& keys, float (&scores)[2][4]) {
#pragma unroll
    for (int j = 0; j < kHeadSize / 32; ++j) {
      const Octet low = queries.octets[0][j][threadIdx.x % 32];
      const Octet high = kEights > 1 ? queries.octets[kEights - 1][j][threadIdx.x % 32] : Octet{};
#pragma unroll
      for (int w = 0; w < 4; w += 2) {
        for (int i = 0; i < 2; ++i) {
          multiply_add(scores[i], low.words[w], high.words[w], low.words[w + 1], high.words[w + 1],
                       pair_of(keys.octets[i][j], w), pair_of(keys.octets[i][j], w + 1));
        }
      }
    }
  }

  __device__ void take(const Call& call, int piece, const float (&scores)[2][4], const Values& values) {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      float own[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scaled = scores[i / 2][2 * e + i % 2] * scale;
        const bool is_seen = sight[e].has(piece * kPiece + 2 * t + i % 2 + i / 2 * 8);
        own[i] = !is_seen ? -INFINITY : kCapped ? call.cap * tanh_fast(scaled) : scaled;
      }
      const float top = fmaxf(fmaxf(own[0], own[1]), fmaxf(own[2], own[3]));
      if (__any_sync(~0u, top > peak[e])) raise_peak(e, fmaxf(peak[e], row_max(top)));
#pragma unroll
      for (float& weight : own) weight = exp2_fast(weight - peak[e]), mass[e] += weight;

      const uint32_t near = pack<Element>(own[0], own[1]), far = pack<Element>(own[2], own[3]);
#pragma unroll
      for (int j = 0; j < kHeadSize / 64; ++j) {
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const auto across = [&](int row, uint32_t halves) {
            return __byte_perm(pair_of(values.octets[row][j], w), pair_of(values.octets[row + 1][j], w), halves);
          };
          multiply_add(totals[e][j][w], across(0, 0x5410), across(0, 0x7632), across(2, 0x5410), across(2, 0x7632),
                       near, far);
        }
      }
    }
  }

  __device__ void raise_peak(int e, float new_peak) {
    const float kept = exp2_fast(peak[e] - new_peak);
    peak[e] = new_peak, mass[e] *= kept;
    const float even = __shfl_sync(~0u, kept, threadIdx.x % 4 * 8),
                odd = __shfl_sync(~0u, kept, threadIdx.x % 4 * 8 + 4);
#pragma unroll
    for (auto& lanes : totals[e]) {
#pragma unroll
      for (auto& pair : lanes) pair[0] *= even, pair[1] *= odd, pair[2] *= even, pair[3] *= odd;
    }
  }
};

}  // namespace opreg
