// The arguments of kv_cache_read, which cache_copy.py names.
#pragma once

#include "kernel.h"
#include "views.h"

namespace opreg {

// The keys or the values.
template <class Stored, class Element>
struct CacheRead {
  Heads<const Stored> cache;
  Scale scale;
  Element* rows;  // contiguous, [tokens, heads, size]
  int64_t size;

  static CacheRead of(Tensor cache, bool heads_first, const RealOrTensor& scale, Tensor rows) {
    return {Heads<const Stored>::of_cache(cache, heads_first), Scale::of(scale), rows.data<Element>(), rows.size(2)};
  }

  OPREG_INLINE Element* row_of(int64_t token, int head) const { return rows + (token * cache.count + head) * size; }
};

}  // namespace opreg
