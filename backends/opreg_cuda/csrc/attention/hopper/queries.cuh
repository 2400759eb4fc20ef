// A consumer's tile of queries. A warp loads its own 16 rows, which only its own part of a wgmma reads; two lanes
// share a row. Rows past the job's last repeat it.
#pragma once

#include "attention/hopper/shared.cuh"

namespace opreg::hopper {

template <class T>
class Queries {
 public:
  __device__ Queries(const Batch<T>& p, typename T::QueryTile& tile) : p_(p), tile_(tile) {}

  __device__ uint64_t descriptor() const { return tile_.descriptor(); }

  // Starts to load the job's rows from `first_row`.
  __device__ void request(const Job& job, int first_row) const {
    const int row = first_row + fresh_thread_index() % kWarpgroupThreads / 2;
    const Element* from = p_.row_of(p_.query, job, min(row, job.rows - 1));
    for_own_vectors([&](int channel, uint4* to) {
      cp_async_or_zero(to, from + channel, T::kHeadSize == T::kKeyChannels || channel < T::kHeadSize);
    });
    cp_async_commit();
  }

  // Waits for them, and sets what q.k is multiplied by in this thread's two rows of the scores.
  __device__ void await(const Job& job, float (&scale)[2]) const {
    float common = p_.scale;
    if (T::kQuantised) common = scale_of(p_, job.kv_head);
    cp_async_wait<0>();
    scale[0] = common;
    scale[1] = common;
    if constexpr (!std::is_same_v<Element, typename T::Operand>) {
      const float own = to_float16();
#pragma unroll
      for (int r = 0; r < 2; ++r) scale[r] *= __shfl_sync(kAllLanes, own, 2 * (threadIdx.x % 32 / 4 + 8 * r));
    }
#pragma unroll
    for (float& own : scale) {
      if (T::kQuantised && own == 0) own = FLT_TRUE_MIN;  // so that a masked -inf stays -inf
    }
    fence_async_proxy();
  }

 private:
  using Element = typename T::Element;

  template <class Visit>
  __device__ void for_own_vectors(Visit visit) const {
    const unsigned thread = fresh_thread_index();
#pragma unroll
    for (int channel = 0; channel < T::kKeyChannels; channel += 16) {
      const unsigned vector = channel % 64 / 8 + thread % 2;
      visit(channel + thread % 2 * 8, tile_.at(channel / 64, thread % kWarpgroupThreads / 2, vector));
    }
  }

  // From bfloat16, in place. A power of two brings the row's largest element to the top of float16's range, so all
  // within 2^-31 of it stay exact. Returns the power of two that undoes this.
  __device__ float to_float16() const {
    using Eight = Vector<bfloat16, 8>;
    uint32_t largest = 0;  // two magnitudes, as bits
    for_own_vectors([&](int, uint4* at) {
      const Eight vector = Eight::load(reinterpret_cast<bfloat16*>(at));
      for (uint32_t word : vector.words) largest = __vmaxu2(largest, word & 0x7fff7fff);
    });
    largest = __vmaxu2(largest, __shfl_xor_sync(kAllLanes, largest, 1));
    const uint32_t exponent = max(max(largest >> 16, largest & 0xffff) >> 7, 15u) - 14;  // biased
    const float factor = __uint_as_float((2 * 127 - exponent) << 23);
    for_own_vectors([&](int, uint4* at) {
      const Eight vector = Eight::load(reinterpret_cast<bfloat16*>(at));
      const auto pair = [&](int i) { return pack<float16>(vector[2 * i] * factor, vector[2 * i + 1] * factor); };
      *at = {pair(0), pair(1), pair(2), pair(3)};
    });
    return __uint_as_float(exponent << 23);
  }

  const Batch<T>& p_;
  typename T::QueryTile& tile_;
};

}  // namespace opreg::hopper
