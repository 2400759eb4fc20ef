// Which keys a job's rows see. Each row has a range of keys in shared memory, of which a tree may hide new tokens.
#pragma once

#include "attention/general/plan.cuh"
#include "attention/tile_softmax.cuh"

namespace opreg::general {

template <class T>
class JobMask {
 public:
  KeyRange keys;  // of this split, from the first that any row sees to the last

  // By the whole block. Rows past the job's last repeat its range.
  __device__ JobMask(const Plan<T>& p, const Job& job, KeyRange (&visible)[T::kRows])
      : p_(p), job_(job), visible_(visible) {
    if (threadIdx.x < T::kRows) visible[threadIdx.x] = range_of(min(static_cast<int>(threadIdx.x), job.rows - 1));
    __syncthreads();

    KeyRange any = {job.sequence.keys, -1};
    KeyRange all = {0, job.sequence.keys - 1};
    bool has_gap = false;
    for (int row = threadIdx.x % 32; row < T::kRows; row += 32) {
      const KeyRange own = visible[row];
      const KeyRange above = visible[max(row - 1, 0)];
      if (!own.is_empty()) any = {min(any.first, own.first), max(any.last, own.last)};
      all = all.within(own);
      has_gap |= own.is_empty() || own.first > above.last + 1 || above.first > own.last + 1;
    }
    any = {__reduce_min_sync(kAllLanes, any.first), __reduce_max_sync(kAllLanes, any.last)};
    unmasked_ = {__reduce_max_sync(kAllLanes, all.first), __reduce_min_sync(kAllLanes, all.last)};
    unmasked_.last = min(unmasked_.last, first_in_tree() - 1);
    first_doubtful_ = T::kHasTokenMasks && __any_sync(kAllLanes, has_gap) ? 0 : first_in_tree();

    const int64_t steps = any.is_empty() ? 0 : (any.last - any.first) / T::kKeys + 1;
    const auto start_of = [&](int split) {
      return any.first + static_cast<int>(steps * split / job.splits) * T::kKeys;
    };
    keys = any.within({start_of(job.split), start_of(job.split + 1) - 1});
  }

  // By any row. Other keys are not read: they may hold NaN, or lie in no block.
  __device__ bool is_seen(int key) const {
    if (key > keys.last) return false;
    if (!T::kHasTokenMasks || key < first_doubtful_) return true;
    bool is_seen = false;
#pragma unroll 2
    for (int row = job_.rows - 1; row > -p_.group; row -= p_.group) {  // a row of each token
      is_seen |= visible_[max(row, 0)].contains(key) && tree_allows(max(row, 0), key);
    }
    return is_seen;
  }

  __device__ bool hides_any(int first_key) const {
    return first_key < unmasked_.first || first_key + T::kKeys - 1 > unmasked_.last;
  }

  // The scores of the 16 rows from `first_row`.
  __device__ void apply(int first_row, int first_key, float (&scores)[T::kKeys / 2]) const {
    const auto row_of = [&](int r) { return first_row + fresh_thread_index() % 32 / 4 + 8 * r; };
    TileSoftmax<T, T::kKeys>::mask([&](int r) { return visible_[row_of(r)]; }, first_key, scores);
    if (!T::kHasTokenMasks || first_key + T::kKeys <= first_in_tree()) return;
    uint32_t hidden = 0;  // a rolled loop, which needs few registers, fills this
#pragma unroll 4
    for (int i = 0; i < T::kKeys / 2; ++i) {
      const int key = first_key + i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      const bool is_hidden = key < job_.sequence.keys && !tree_allows(min(row_of(i / 2 % 2), job_.rows - 1), key);
      hidden |= uint32_t{is_hidden} << i;
    }
#pragma unroll
    for (int i = 0; i < T::kKeys / 2; ++i) {
      if (hidden >> i & 1) scores[i] = -INFINITY;
    }
  }

 private:
  __device__ KeyRange range_of(int row) const {
    const Sequence& s = job_.sequence;
    const int token = p_.token_of(job_, row);
    const KeyRange range = p_.mask().keys_of(s, token);
    return T::kHasTokenMasks ? p_.masks.narrow(range, outer_of(p_, s), s.q_start + token, s.keys) : range;
  }

  // The first key that a tree may hide.
  __device__ int first_in_tree() const {
    return T::kHasTokenMasks && p_.masks.tree ? job_.sequence.keys - job_.sequence.queries : INT32_MAX;
  }

  __device__ bool tree_allows(int row, int key) const {
    const Sequence& s = job_.sequence;
    return key < first_in_tree() ||
           p_.masks.tree_allows(outer_of(p_, s), s.q_start + p_.token_of(job_, row), key - first_in_tree());
  }

  const Plan<T>& p_;
  const Job& job_;
  const KeyRange* visible_;
  KeyRange unmasked_;   // every row sees all of these
  int first_doubtful_;  // from here on, there may be keys that no row sees
};

}  // namespace opreg::general
