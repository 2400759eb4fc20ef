// Kernels take Hopper's path, on which they look at their inputs early. Nothing overlaps here.
#pragma once

namespace opreg {

constexpr bool kHasPdl = true;

inline void admit_next_kernel() {}
inline void await_inputs() {}

}  // namespace opreg
