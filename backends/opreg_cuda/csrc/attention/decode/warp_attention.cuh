// One warp's attention over its chunks of a segment: two MMAs with an online softmax between them.
//
// Scores are query x key, so lane 4g + t has row g against keys 2t, 2t + 1, 2t + 8 and 2t + 9. That is just
// how the right operand of value x weights is held, so the accumulator is computed transposed: the lane has
// rows 2t and 2t + 1, at the elements of the values that it read.
#pragma once

#include "attention/decode/fragments.cuh"
#include "attention/decode/schedule.cuh"
#include "attention/softmax.cuh"

namespace opreg::decode {

template <class T, int kRows>
struct WarpAttention {
  using Element = typename T::Element;
  static constexpr int kEights = kRows / 8;

  float row_max[kEights];       // of row 8e + g
  float row_sum[kEights] = {};  // this lane's share
  float accumulator[kEights][ValueFragments<T>::kParts][4][4] = {};
  KeyRange visible[kEights];
  float scale;

  __device__ WarpAttention(const Params<T>& p, const Grid& grid, const Tile& tile) : scale(p.scale_of(tile.kv_head)) {
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      row_max[e] = kLowest;
      visible[e] = p.mask().keys_of(tile.sequence, tile.token(grid, min(8 * e + threadIdx.x % 32 / 4, tile.rows - 1)));
    }
  }

  // Makes the result NaN.
  __device__ void invalidate() { row_sum[0] = row_sum[kEights - 1] = NAN; }

  __device__ static void multiply(const QueryFragments<T, kRows>& queries, const KeyFragments<T>& keys,
                                  float (&products)[2][4]) {
    using Fragment = Vector<Element, 8>;
#pragma unroll
    for (int j = 0; j < T::kHeadSize / 32; ++j) {
      const Fragment low = queries.vectors[0][j][threadIdx.x % 32];
      const Fragment high = kEights > 1 ? queries.vectors[kEights - 1][j][threadIdx.x % 32] : Fragment{};
#pragma unroll
      for (int w = 0; w < 4; w += 2) {
        for (int i = 0; i < 2; ++i) {
          mma<Element>(products[i], low.words[w], high.words[w], low.words[w + 1], high.words[w + 1],
                       pair_of<Element>(keys.vectors[i][j], w), pair_of<Element>(keys.vectors[i][j], w + 1));
        }
      }
    }
  }

  __device__ void accumulate(const Params<T>& p, int chunk, const float (&products)[2][4],
                             const ValueFragments<T>& values) {
    const int t = threadIdx.x % 4;
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      float scores[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scaled = __fmul_rn(products[i / 2][2 * e + i % 2], scale);
        const bool is_visible = visible[e].contains(chunk * kChunkKeys + 2 * t + i % 2 + i / 2 * 8);
        scores[i] = !is_visible ? -INFINITY : score_of(p, scaled);
      }
      const float largest = fmaxf(fmaxf(scores[0], scores[1]), fmaxf(scores[2], scores[3]));
      if (__any_sync(kAllLanes, largest > row_max[e])) raise_max(e, fmaxf(row_max[e], quad_max(largest)));
#pragma unroll
      for (float& weight : scores) {
        weight = exp2_fast(weight - row_max[e]);
        row_sum[e] += weight;
      }

      const uint32_t near = pack<Element>(scores[0], scores[1]);
      const uint32_t far = pack<Element>(scores[2], scores[3]);
#pragma unroll
      for (int j = 0; j < ValueFragments<T>::kParts; ++j) {
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          const auto across = [&](int row, uint32_t halves) {
            return __byte_perm(pair_of<Element>(values.vectors[row][j], w),
                               pair_of<Element>(values.vectors[row + 1][j], w), halves);
          };
          mma<Element>(accumulator[e][j][w], across(0, 0x5410), across(0, 0x7632), across(2, 0x5410), across(2, 0x7632),
                       near, far);
        }
      }
    }
  }

  __device__ void raise_max(int e, float new_max) {
    const float rescale = exp2_fast(row_max[e] - new_max);
    row_max[e] = new_max;
    row_sum[e] *= rescale;
    const float even = __shfl_sync(kAllLanes, rescale, threadIdx.x % 4 * 8);
    const float odd = __shfl_sync(kAllLanes, rescale, threadIdx.x % 4 * 8 + 4);
#pragma unroll
    for (auto& fragments : accumulator[e]) {
#pragma unroll
      for (auto& fragment : fragments) {
        fragment[0] *= even;
        fragment[1] *= odd;
        fragment[2] *= even;
        fragment[3] *= odd;
      }
    }
  }
};

}  // namespace opreg::decode
