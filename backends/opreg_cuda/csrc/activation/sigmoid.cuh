// The sigmoid, in the GPU's fast arithmetic.
#pragma once

#include "arch/sm80.cuh"
#include "views.h"

namespace opreg {

// An exponential that overflows makes the quotient 0, as it should be.
__device__ inline float sigmoid_fast(float x) { return __fdividef(1, 1 + exp2_fast(-kLog2E * x)); }

}  // namespace opreg
