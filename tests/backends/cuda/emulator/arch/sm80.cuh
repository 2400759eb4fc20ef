// The PTX of the real header, as the PTX manual describes it.
#pragma once

#include "arch/numbers.cuh"

namespace opreg {

template <class T>
T* computed_now(T* address) {
  return address;
}

inline void prefetch(const void*) {}

}  // namespace opreg
