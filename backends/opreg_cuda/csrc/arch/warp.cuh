// What the 32 lanes of a warp do together.
#pragma once

namespace opreg {

constexpr unsigned kAllLanes = ~0u;

// A value on which a warp agrees, said so that the compiler knows it and keeps the warp's branches cheap.
__device__ inline int uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }

// This lane's aligned group of kGroup lanes.
template <int kGroup>
__device__ unsigned team_of() {
  return kAllLanes >> (32 - kGroup) % 32 << threadIdx.x % 32 / kGroup * kGroup;
}

// The sum over each aligned group of kGroup lanes, in all of them.
template <int kGroup, class T>
__device__ T sum_over(T value, unsigned members = kAllLanes) {
#pragma unroll
  for (int distance = kGroup / 2; distance > 0; distance /= 2) value += __shfl_xor_sync(members, value, distance);
  return value;
}

template <int kGroup>
__device__ float max_over(float value, unsigned members = kAllLanes) {
#pragma unroll
  for (int distance = 1; distance < kGroup; distance *= 2)
    value = fmaxf(value, __shfl_xor_sync(members, value, distance));
  return value;
}

// The sum over this lane and those below it.
template <class T>
__device__ T sum_up_to_lane(T value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const T before = __shfl_up_sync(kAllLanes, value, distance);
    if (threadIdx.x % 32 >= distance) value += before;
  }
  return value;
}

// The maximum over each quad: the four lanes that hold one row of an MMA's accumulator.
__device__ inline float quad_max(float x) { return max_over<4>(x); }

}  // namespace opreg
