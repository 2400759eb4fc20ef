// One warp's attention over its chunks of a segment: two MMAs with an online softmax between them.
//
// Scores are query x key, so lane 4g + t has row g against keys 2t, 2t + 1, 2t + 8 and 2t + 9. That is just
// how the right operand of value x weights is held, so the accumulator is computed transposed: the lane has
// rows 2t and 2t + 1, at the elements of the values that it read.
//
// With a packed cache, a weight is multiplied by its value's step before it is rounded to float16. So that this product
// is at most 1, the row max is taken over each score plus the logarithm of its step.
#pragma once

#include "attention/decode/packed_fragments.cuh"
#include "attention/decode/schedule.cuh"
#include "attention/softmax.cuh"

namespace opreg::decode {

template <class T, int kRows>
struct WarpAttention {
  using Operand = std::conditional_t<T::kPacked, float16, typename T::Element>;
  static constexpr int kEights = kRows / 8;

  float row_max[kEights];       // of row 8e + g
  float row_sum[kEights] = {};  // this lane's share
  float accumulator[kEights][ValueFragments<T>::kParts][4][4] = {};
  KeyRange visible[kEights];
  float scale;

  // For a packed cache.
  float query_scale[kEights], query_sum[kEights];
  float offset_sum[kEights] = {};  // this lane's share of what the values' offsets add to each channel
  Header key_headers[4];

  __device__ WarpAttention(const Params<T>& p, const Grid& grid, const Tile& tile,
                           const QueryFragments<T, kRows>& queries)
      : scale(p.scale_of(tile.kv_head)) {
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      row_max[e] = kLowest;
      visible[e] = p.mask().keys_of(tile.sequence, tile.token(grid, min(8 * e + threadIdx.x % 32 / 4, tile.rows - 1)));
      if constexpr (T::kPacked) {
        query_scale[e] = scale * queries.powers[8 * e + threadIdx.x % 32 / 4];
        query_sum[e] = queries.sums[8 * e + threadIdx.x % 32 / 4];
      }
    }
  }

  // Makes the result NaN.
  __device__ void invalidate() { row_sum[0] = row_sum[kEights - 1] = NAN; }

  __device__ void multiply(const QueryFragments<T, kRows>& queries, const KeyFragments<T>& keys,
                           float (&products)[2][4]) {
    if constexpr (T::kPacked) {  // raw codes are too large by half of their range
#pragma unroll
      for (int i = 0; i < 4 * kEights; ++i) products[i % 2][i / 2] = query_sum[i / 4] * -(1 << (T::Keys::kBits - 1));
    }
    if constexpr (T::kPacked && kEights == 1) {
      multiply_folded(queries, keys, products);
    } else {
      multiply_rows(queries, keys, products);
    }
    if constexpr (T::kPacked) {
#pragma unroll
      for (int i = 0; i < 4; ++i) key_headers[i] = keys.header_of_key(i);
    }
  }

  __device__ void accumulate(const Params<T>& p, int chunk, const float (&products)[2][4],
                             const ValueFragments<T>& values) {
    Header value_headers[4];
    if constexpr (T::kPacked) {
#pragma unroll
      for (int i = 0; i < 4; ++i) value_headers[i] = values.header_of_key(i);
    }
#pragma unroll
    for (int e = 0; e < kEights; ++e) {
      float scores[4], lifted[4];
      Header headers[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float scaled = scaled_product(products[i / 2][2 * e + i % 2], e, i);
        lifted[i] = scores[i] = !T::kPacked && !sees(e, chunk, i) ? -INFINITY : score_of(p, scaled);
      }
      if constexpr (T::kPacked) {
        const KeyRange own = visible[e].relative_to(chunk * kChunkKeys);
#pragma unroll
        for (int i = 0; i < 4; ++i) headers[i] = value_headers[i];
        if (__any_sync(kAllLanes, own.first > 0 || own.last < kChunkKeys - 1)) {
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            if (!sees(e, chunk, i)) scores[i] = -INFINITY, headers[i] = {};  // which may have been NaN
          }
        }
#pragma unroll
        for (int i = 0; i < 4; ++i) lifted[i] = scores[i] + log2_fast(fmaxf(value_headers[i].step(), 0x1p-60f));
      }
      const float largest = fmaxf(fmaxf(lifted[0], lifted[1]), fmaxf(lifted[2], lifted[3]));
      if (__any_sync(kAllLanes, largest > row_max[e])) raise_max(e, fmaxf(row_max[e], quad_max(largest)));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        scores[i] = exp2_fast(scores[i] - row_max[e]);
        row_sum[e] += scores[i];
        if constexpr (T::kPacked) {
          offset_sum[e] += scores[i] * headers[i].offset();
          scores[i] *= headers[i].step();
        }
      }

      const uint32_t near = pack<Operand>(scores[0], scores[1]);
      const uint32_t far = pack<Operand>(scores[2], scores[3]);
#pragma unroll
      for (int j = 0; j < ValueFragments<T>::kParts; ++j) {
#pragma unroll
        for (int w = 0; w < 4; ++w) {
          mma<Operand>(accumulator[e][j][w], values.across(0, j, 2 * w), values.across(0, j, 2 * w + 1),
                       values.across(2, j, 2 * w), values.across(2, j, 2 * w + 1), near, far);
        }
      }
    }
  }

  // After the last chunk.
  __device__ void add_offsets() {
    if constexpr (T::kPacked) {
#pragma unroll
      for (int e = 0; e < kEights; ++e)
        update(e, sum_over<4>(offset_sum[e]), [](float& sum, float offset) { sum += offset; });
    }
  }

 private:
  using Fragment = Vector<Operand, 8>;

  __device__ static void multiply_rows(const QueryFragments<T, kRows>& queries, const KeyFragments<T>& keys,
                                       float (&products)[2][4]) {
#pragma unroll
    for (int j = 0; j < T::kHeadSize / 32; ++j) {
      const Fragment low = queries.vectors[0][j][threadIdx.x % 32];
      const Fragment high = kEights > 1 ? queries.vectors[kEights - 1][j][threadIdx.x % 32] : Fragment{};
#pragma unroll
      for (int w = 0; w < 4; w += 2) {
        for (int i = 0; i < 2; ++i) {
          mma<Operand>(products[i], low.words[w], high.words[w], low.words[w + 1], high.words[w + 1],
                       keys.pair(i, j, w), keys.pair(i, j, w + 1));
        }
      }
    }
  }

  // Eight rows leave half of an MMA spare. Zeros there cost a tenth of the loop in moves, so it gets the queries' odd
  // pairs instead, which lie in the right registers already. Each MMA has one useful half.
  __device__ static void multiply_folded(const QueryFragments<T, kRows>& queries, const KeyFragments<T>& keys,
                                         float (&products)[2][4]) {
    float odd[2][4] = {};
#pragma unroll
    for (int j = 0; j < T::kHeadSize / 32; ++j) {
      const Fragment own = queries.vectors[0][j][threadIdx.x % 32];
      const uint32_t* q = own.words;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        mma<Operand>(products[i], q[0], q[1], q[2], q[3], keys.pair(i, j, 0), keys.pair(i, j, 2));
        mma<Operand>(odd[i], q[0], q[1], q[2], q[3], keys.pair(i, j, 1), keys.pair(i, j, 3));
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) products[i / 2][i % 2] += odd[i / 2][2 + i % 2];
  }

  __device__ bool sees(int e, int chunk, int i) const {
    const int t = threadIdx.x % 4;
    return visible[e].contains(chunk * kChunkKeys + 2 * t + i % 2 + i / 2 * 8);
  }

  __device__ float scaled_product(float product, int e, int i) const {
    if (!T::kPacked) return __fmul_rn(product, scale);
    return __fmul_rn(fmaf(product, key_headers[i].step(), query_sum[e] * key_headers[i].offset()), query_scale[e]);
  }

  __device__ void raise_max(int e, float new_max) {
    const float rescale = exp2_fast(row_max[e] - new_max);
    row_max[e] = new_max;
    row_sum[e] *= rescale;
    offset_sum[e] *= rescale;
    update(e, rescale, [](float& sum, float factor) { sum *= factor; });
  }

  // Changes each sum by the `value` of its row, which lane 4g + t has for row g.
  template <class Change>
  __device__ void update(int e, float value, Change change) {
    const float even = __shfl_sync(kAllLanes, value, threadIdx.x % 4 * 8);
    const float odd = __shfl_sync(kAllLanes, value, threadIdx.x % 4 * 8 + 4);
#pragma unroll
    for (auto& fragments : accumulator[e]) {
#pragma unroll
      for (auto& fragment : fragments) {
#pragma unroll
        for (int i = 0; i < 4; ++i) change(fragment[i], i % 2 ? odd : even);
      }
    }
  }
};

}  // namespace opreg::decode
