// The masks that are given for each token: `key_range` and `tree_mask`. A token is (outer, inner), as in the query.
#pragma once

#include "kernel.h"
#include "mask.h"

namespace opreg {

struct TokenMasks {
  Indices ranges;
  int64_t range_outer_stride = 0;
  const bool* tree;
  int64_t tree_token_stride = 0, tree_key_stride = 0;
  int64_t tree_width = INT64_MAX;  // the most queries that a sequence may have

  explicit TokenMasks(const Arguments& arguments)
      : ranges(Indices::of(arguments.key_range)), tree(arguments.tree_mask.data<bool>()) {
    if (arguments.key_range) {
      range_outer_stride = arguments.key_range.rank() == 3 ? arguments.key_range.stride(0) : ranges.outer_stride;
    }
    if (arguments.tree_mask) {
      tree_token_stride = arguments.tree_mask.stride(0);
      tree_key_stride = arguments.tree_mask.stride(1);
      tree_width = arguments.tree_mask.size(1);
    }
  }

  // What the token's `key_range` leaves of `visible`, in a sequence of `keys` keys.
  OPREG_INLINE KeyRange narrow(KeyRange visible, int outer, int inner, int keys) const {
    if (!ranges.data) return visible;
    const auto bound = [&](int side) -> int {
      const int64_t given = ranges.read(outer * range_outer_stride + ranges.offset(inner, side));
      return given < 0 ? 0 : given > keys ? keys : given;
    };
    return visible.within({bound(0), bound(1) - 1});
  }

  // `new_token` counts from the sequence's first query. Only a paged call has a tree, and there `outer` or `inner` is
  // 0.
  OPREG_INLINE bool tree_allows(int outer, int inner, int new_token) const {
    return tree[(outer + inner) * tree_token_stride + new_token * tree_key_stride];
  }
};

}  // namespace opreg
