// The arguments of kv_cache_read, which cache_copy.py names.
#pragma once

#include <array>

#include "format.h"
#include "kernel.h"
#include "views.h"

namespace opreg {

// The keys or the values.
template <class Stored, class Element>
struct CacheRead {
  Heads<Stored> cache;
  Scale scale;
  Element* rows;  // contiguous, [tokens, heads, size]
  int64_t size;

  template <class Format>
  static std::array<CacheRead, 2> both_of(const Arguments& arguments) {
    const auto of = [&](Tensor cache, const RealOrTensor& scale, Tensor rows) -> CacheRead {
      return {Format::Keys::heads_of(cache, arguments.heads_first), Scale::of(scale), rows.data<Element>(),
              rows.size(2)};
    };
    return {of(arguments.key_cache, arguments.k_scale, arguments.key),
            of(arguments.value_cache, arguments.v_scale, arguments.value)};
  }

  OPREG_INLINE Element* row_of(int64_t token, int head) const { return rows + (token * cache.count + head) * size; }
};

}  // namespace opreg
