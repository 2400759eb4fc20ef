// A consumer's tile of queries. A warp loads its own 16 rows, which only its own part of a wgmma reads; two lanes
// share a row. Rows past the job's last repeat it.
#pragma once

#include "attention/hopper/shared.cuh"
#include "packed/rotation.cuh"

namespace opreg::hopper {

template <class T>
class Queries {
 public:
  __device__ Queries(const Batch<T>& p, typename T::QueryTile& tile) : p_(p), tile_(tile) {}

  __device__ uint64_t descriptor() const { return tile_.descriptor(); }

  // Starts to load the job's rows from `first_row`.
  __device__ void request(const Job& job, int first_row) const {
    const int row = first_row + fresh_thread_index() % kWarpgroupThreads / 2;
    const Query* from = p_.row_of(p_.query, job, min(row, job.rows - 1));
    for_own_vectors([&](int channel, uint4* to) {
      cp_async_or_zero<l2_fetch_bytes<Query>(T::kHeadSize)>(to, from + (kIsFloat8 ? channel & -16 : channel),
                                                            T::kHeadSize == T::kKeyChannels || channel < T::kHeadSize);
    });
    cp_async_commit();
  }

  // Waits for them, and sets what q.k is multiplied by in this thread's two rows of the scores.
  __device__ void await(const Job& job, float (&scale)[2]) const {
    cp_async_wait<0>();
    if constexpr (kIsFloat8) widen();
    rotate_queries<T, 16>([&](unsigned row, unsigned octet) {
      return tile_.at(octet / 8, fresh_thread_index() % kWarpgroupThreads / 32 * 16 + row, octet % 8);
    });
    if constexpr (kIsFloat8 || std::is_same_v<Query, typename T::Operand>) {
      scale[0] = row_scale(p_, job.kv_head);
      scale[1] = scale[0];
    } else {
      const float own = row_scale(p_, job.kv_head, to_float16());
#pragma unroll
      for (int r = 0; r < 2; ++r) scale[r] = __shfl_sync(kAllLanes, own, 2 * (threadIdx.x % 32 / 4 + 8 * r));
    }
    fence_async_proxy();
  }

 private:
  using Query = typename T::Query;
  static constexpr bool kIsFloat8 = sizeof(Query) == 1;

  template <class Visit>
  __device__ void for_own_vectors(Visit visit) const {
    const unsigned thread = fresh_thread_index();
#pragma unroll
    for (int channel = 0; channel < T::kKeyChannels; channel += 16) {
      const unsigned vector = channel % 64 / 8 + thread % 2;
      visit(channel + thread % 2 * 8, tile_.at(channel / 64, thread % kWarpgroupThreads / 2, vector));
    }
  }

  // In place. Both lanes of a row have copied the same 16 elements.
  __device__ void widen() const {
    for_own_vectors([&](int channel, uint4* at) {
      const auto piece = Vector<Query, 8>::load(reinterpret_cast<const Query*>(at) + channel % 16);
      *reinterpret_cast<Vector<typename T::Operand, 8>*>(at) = to_16_bits<typename T::Operand>(piece);
    });
  }

  // In place. Returns the power of two by which this lane's row was divided.
  __device__ float to_float16() const {
    RowExponent exponent;
    for_own_vectors([&](int, const uint4* at) {
      const uint4 words = *at;
      for (uint32_t word : {words.x, words.y, words.z, words.w}) exponent.include(word);
    });
    exponent.settle<2>();
    for_own_vectors([&](int, uint4* at) {
      const uint4 words = *at;
      const auto narrowed = [&](uint32_t word) { return exponent.to_float16(word); };
      *at = {narrowed(words.x), narrowed(words.y), narrowed(words.z), narrowed(words.w)};
    });
    return exponent.power();
  }

  const Batch<T>& p_;
  typename T::QueryTile& tile_;
};

}  // namespace opreg::hopper
