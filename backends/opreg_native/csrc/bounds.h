// Where each sequence's rows begin and end. Whatever the bounds hold, no sequence that comes from here is out of range.
#pragma once

#include "views.h"

namespace opreg {

// Indices may hold anything, and a signed overflow would let the compiler drop the checks of the sum.
OPREG_INLINE int64_t wrapping_add(uint64_t a, uint64_t b) { return a + b; }
OPREG_INLINE int64_t wrapping_subtract(uint64_t a, uint64_t b) { return a - b; }

struct Bounds {
  Indices given;
  int64_t sequences, rows;
  int64_t each;  // a sequence's rows, if no bounds are given

  OPREG_INLINE int64_t operator[](int64_t number) const { return given.data ? given[number] : number * each; }

  // The first sequence that ends behind the row. For padding, that is `sequences`.
  OPREG_INLINE int64_t sequence_of(int64_t row) const {
    if (!given.data) return row < sequences * each ? row / each : sequences;
    int64_t low = 0, high = sequences;
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      if (given[middle + 1] <= row) {
        low = middle + 1;
      } else {
        high = middle;
      }
    }
    return low;
  }

  OPREG_INLINE bool is_sound(int64_t sequence) const {
    const int64_t begin = (*this)[sequence], end = (*this)[sequence + 1];
    return (sequence > 0 || begin == 0) && begin <= end && end <= rows;
  }
};

}  // namespace opreg
