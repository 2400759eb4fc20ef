// Which keys a query sees. Every native attention kernel takes the causal and window rules from here.
#pragma once

#include <algorithm>

#include "views.h"

namespace opreg {

#ifndef __CUDACC__
using std::max;  // CUDA has its own
using std::min;
#endif

// The keys `first` to `last` of a sequence, both included. It is empty if `last` is below `first`.
struct KeyRange {
  int first;
  int last;

  OPREG_INLINE bool contains(int key) const { return key >= first && key <= last; }
  OPREG_INLINE bool is_empty() const { return last < first; }
  OPREG_INLINE KeyRange within(KeyRange other) const { return {max(first, other.first), min(last, other.last)}; }
  OPREG_INLINE KeyRange relative_to(int origin) const { return {first - origin, last - origin}; }
};

// A sequence's queries are its last tokens. `lengths` is anything with the members `queries` and `keys`.
struct Mask {
  int window;  // the most keys that a query sees, itself included
  bool causal;

  template <class Lengths>
  OPREG_INLINE KeyRange keys_of(const Lengths& lengths, int token) const {
    const int position = lengths.keys - lengths.queries + token;
    return {max(0, position - window + 1), causal ? position : lengths.keys - 1};
  }

  // The reverse: the queries that see a key.
  template <class Lengths>
  OPREG_INLINE KeyRange queries_of(const Lengths& lengths, int key) const {
    const int own = key - lengths.keys + lengths.queries;
    return {causal ? max(own, 0) : 0, own + min(window, lengths.keys - key) - 1};
  }

  // What any query of the sequence sees. Other keys, and their values, may hold NaN.
  template <class Lengths>
  OPREG_INLINE KeyRange keys_of_all(const Lengths& lengths) const {
    return {keys_of(lengths, 0).first, lengths.keys - 1};
  }
};

}  // namespace opreg
