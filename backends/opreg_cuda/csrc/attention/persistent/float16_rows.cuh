// wgmma multiplies a float8 cache as float16, since that takes one instruction for two elements where bfloat16 takes
// four. So a bfloat16 query must become float16 too. A power of two brings its row's largest element to the top of
// float16's range, where all elements within 2^-31 of it are exact.
#pragma once

#include "attention/softmax.cuh"

namespace opreg::persistent {

template <class T>
using OperandOf = std::conditional_t<T::kFloat8, float16, typename T::Element>;

// Words are pairs of bfloat16.
class RowExponent {
 public:
  __device__ void include(uint32_t word) { largest_ = __vmaxu2(largest_, word & 0x7fff7fff); }

  // Once each aligned group of kLanes has included a row between them.
  template <int kLanes>
  __device__ void settle() {
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) include(__shfl_xor_sync(kAllLanes, largest_, distance));
    biased_ = max(max(largest_ >> 16, largest_ & 0xffff) >> 7, 15u) - 14;
  }

  __device__ uint32_t to_float16(uint32_t word) const {
    const float factor = __uint_as_float((2 * 127 - biased_) << 23);
    const Vector<bfloat16, 2> pair{{word}};
    return pack<float16>(pair[0] * factor, pair[1] * factor);
  }

  // What undoes it.
  __device__ float power() const { return __uint_as_float(biased_ << 23); }

 private:
  uint32_t largest_ = 0;  // two magnitudes
  uint32_t biased_;
};

// What q.k is multiplied by, in a row that was divided by `power`. It is not 0, so that a masked -inf stays -inf.
template <class T>
__device__ float row_scale(const Params<T>& p, int kv_head, float power = 1) {
  if (!T::kScaled) return p.scale;
  const float scale = p.scale_of(kv_head) * power;
  return scale == 0 ? FLT_TRUE_MIN : scale;
}

}  // namespace opreg::persistent
