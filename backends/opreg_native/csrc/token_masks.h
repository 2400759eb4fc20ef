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

  // How many of the new tokens from `first` to before `stop` the tree hides. They take up no position in its chain.
  OPREG_INLINE int count_hidden(int outer, int inner, int first, int stop) const {
    int hidden = 0;
#ifdef __CUDA_ARCH__
#pragma unroll 4
#endif
    for (int new_token = first; new_token < stop; ++new_token) hidden += !tree_allows(outer, inner, new_token);
    return hidden;
  }

  // The first key in the window of the sequence's query `token`: it reaches one key further back for each token in it
  // that the tree hides. `plain` is that key without a tree, and `lead` is the key of the first new token.
  OPREG_INLINE int window_start(int outer, int inner, int token, int lead, int plain) const {
    int first = plain - lead;
    for (int stop = token; stop > max(first, 0);) {
      const int from = max(first, 0);
      first -= count_hidden(outer, inner, from, stop);
      stop = from;
    }
    return max(lead + first, 0);
  }
};

}  // namespace opreg
