// One warp's rows of a job, in fragments of 16: two MMAs with an online softmax between them, as in FlashAttention-2.
// Each ldmatrix of keys or values serves all of the warp's fragments.
#pragma once

#include "attention/general/loader.cuh"
#include "packed/rotation.cuh"

namespace opreg::general {

template <class T>
class WarpRows {
 public:
  using Element = typename T::Element;
  using Query = typename T::Query;
  using Row = typename T::Row;
  using Scores = float[T::kFragments][T::kKeys / 2];

  // Starts to copy the queries. The loader's first wait covers them.
  __device__ WarpRows(const Plan<T>& p, const Job& job, Row* queries) : p_(p), job_(job), rows_(queries + first_row()) {
    for_own_rows([&](int row) {
      const Query* query = first_row() + row < job.rows ? head_at(p.query, row) : nullptr;
      if constexpr (std::is_same_v<Query, Element>) {
        copy_head<Coding<Element>, T::kHeadSize, T::kKeyChannels>(rows_[row], query);
      } else {
        for_own_pieces<Element, T::kHeadSize>([&](int channel) {
          const auto piece = query ? Vector<Query, 8>::load(query + channel) : Vector<Query, 8>{};
          *reinterpret_cast<Vector<Element, 8>*>(&rows_[row][channel]) = to_16_bits<Element>(piece);
        });
      }
    });
    if constexpr (T::Keys::kRotated) {
      cp_async_commit();
      cp_async_wait<0>();
      rotate_queries<T, T::kWarpRows>([&](unsigned row, unsigned octet) { return &rows_[row][8 * octet]; });
    }
    const float scale = p.scale_of(job.kv_head);
    scale_ = scale == 0 ? FLT_TRUE_MIN : scale;  // so that a masked -inf stays -inf
  }

  __device__ static int first_row() { return threadIdx.x / 32 * T::kWarpRows; }

  __device__ void score(const Row* keys, const JobMask<T>& mask, int first_key, Scores& scores) const {
    memset(scores, 0, sizeof(scores));
    multiply(keys, scores);
    if (mask.hides_any(first_key)) {
#pragma unroll
      for (int f = 0; f < T::kFragments; ++f) mask.apply(p_, job_, first_row() + 16 * f, first_key, scores[f]);
    }
  }

  // No branch or barrier parts the softmax from the MMAs, so ptxas interleaves them. That gains more than skipping the
  // rescale would.
  __device__ void accumulate(Scores& scores, const Row* values) {
    uint32_t weights[T::kFragments][T::kKeys / 4];
#pragma unroll
    for (int f = 0; f < T::kFragments; ++f) {
      float rescale[2];
      softmax_[f].update(p_, {scale_, scale_}, nullptr, scores[f], rescale);
#pragma unroll
      for (int i = 0; i < T::kValueChannels / 2; ++i) accumulator_[f][i] *= rescale[i / 2 % 2];
#pragma unroll
      for (int i = 0; i < T::kKeys / 4; ++i) weights[f][i] = pack<Element>(scores[f][2 * i], scores[f][2 * i + 1]);
    }
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int key = 0; key < T::kKeys; key += 16) {
#pragma unroll
      for (int channel = 0; channel < T::kValueChannels; channel += 16) {
        uint32_t right[4];
        ldmatrix<true>(right, &values[key + lane % 16][channel + lane / 16 * 8]);
#pragma unroll
        for (int f = 0; f < T::kFragments; ++f) mma_16(accumulator_[f] + channel / 2, weights[f] + key / 4, right);
      }
    }
  }

  // Through the queries' shared memory, so that each lane stores 16 bytes at a time.
  __device__ void store_result() {
    __syncwarp();
    for_accumulated_rows([&](int f, int r, int row, float row_sum) {
      const int token = p_.token_of(job_, min(first_row() + row, job_.rows - 1));
      const int head = p_.head_of(job_, first_row() + row);
      const bool stores_lse = first_row() + row < job_.rows && threadIdx.x % 4 == 0;
      const float factor = finish_row(p_, job_.sequence, token, head, softmax_[f].row_max[r], row_sum, stores_lse);
      for_own_pairs(f, r, [&](int channel, float low, float high) {
        *reinterpret_cast<uint32_t*>(&rows_[row][channel]) =
            pack<Element>(result_of<T>(low, factor), result_of<T>(high, factor));
      });
    });
    __syncwarp();
    for_own_rows([&](int row) {
      if (first_row() + row >= job_.rows) return;
      Element* out = head_at(p_.out, row);
      for_own_pieces<Element, T::kValueSize>(
          [&](int channel) { Vector<Element, 8>::load(&rows_[row][channel]).store(out + channel); });
    });
  }

  __device__ void store_partial(bool is_invalid) const {
    for_accumulated_rows([&](int f, int r, int row, float row_sum) {
      const bool exists = first_row() + row < job_.rows;
      if (!exists && !T::Values::kRotated) return;
      const PartialRow result = p_.partial_row(job_, exists ? first_row() + row : 0);
      if (exists && threadIdx.x % 4 == 0) *result.max_and_sum = {softmax_[f].row_max[r], is_invalid ? NAN : row_sum};
      auto* pairs = reinterpret_cast<float2*>(result.quads);
      for_own_pairs(f, r, [&](int channel, float low, float high) {
        if (exists) pairs[channel / 2] = {low, high};
      });
    });
  }

 private:
  __device__ void multiply(const Row* keys, Scores& scores) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int channel = 0; channel < T::kKeyChannels; channel += 16) {
      uint32_t left[T::kFragments][4];
#pragma unroll
      for (int f = 0; f < T::kFragments; ++f) ldmatrix(left[f], &rows_[16 * f + lane % 16][channel + lane / 16 * 8]);
#pragma unroll
      for (int key = 0; key < T::kKeys; key += 16) {
        uint32_t right[4];
        ldmatrix(right, &keys[key + lane / 16 * 8 + lane % 8][channel + lane / 8 % 2 * 8]);
#pragma unroll
        for (int f = 0; f < T::kFragments; ++f) mma_16(scores[f] + key / 2, left[f], right);
      }
    }
  }

  // Eight sums of a 16 x 16 x 16 product.
  __device__ static void mma_16(float* sums, const uint32_t* left, const uint32_t (&right)[4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      auto& own = *reinterpret_cast<float (*)[4]>(sums + 4 * half);
      mma<Element>(own, left[0], left[1], left[2], left[3], right[2 * half], right[2 * half + 1]);
    }
  }

  template <class Held>
  __device__ Held* head_at(const Heads<Held>& heads, int row) const {
    return p_.row_of(heads, job_, first_row() + row);
  }

  // The rows that this lane helps to copy.
  template <class Visit>
  __device__ static void for_own_rows(Visit visit) {
#pragma unroll
    for (int row = 0; row < T::kWarpRows; row += kRowsPerPass) visit(row + threadIdx.x % 32 / kLanesPerRow);
  }

  // The rows of which this lane holds sums: number r of fragment f, which is the warp's `row`.
  template <class Visit>
  __device__ void for_accumulated_rows(Visit visit) const {
#pragma unroll
    for (int i = 0; i < 2 * T::kFragments; ++i) {
      visit(i / 2, i % 2, 8 * i + threadIdx.x % 32 / 4, sum_over<4>(softmax_[i / 2].row_sum[i % 2]));
    }
  }

  // By a whole warp if the values are rotated.
  template <class Visit>
  __device__ void for_own_pairs(int f, int r, Visit visit) const {
    float row[T::kValueSize / 4];
#pragma unroll
    for (int i = 0; i < T::kValueSize / 4; ++i) row[i] = accumulator_[f][i / 2 * 4 + 2 * r + i % 2];
    unrotate_sums<T>(row);
#pragma unroll
    for (int j = 0; j < T::kValueSize / 8; ++j) visit(8 * j + threadIdx.x % 4 * 2, row[2 * j], row[2 * j + 1]);
  }

  const Plan<T>& p_;
  const Job& job_;
  Row* rows_;
  float scale_;
  TileSoftmax<T, T::kKeys> softmax_[T::kFragments];
  float accumulator_[T::kFragments][T::kValueChannels / 2] = {};
};

}  // namespace opreg::general
