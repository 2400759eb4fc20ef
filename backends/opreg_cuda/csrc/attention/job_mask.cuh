// Which keys a job's rows see. Each row has a range of keys, of which a tree may hide new tokens.
#pragma once

#include "attention/job.cuh"
#include "attention/tile_softmax.cuh"

namespace opreg {

// At least one, so that the rows are always finished.
template <class T>
__device__ int steps_of(KeyRange keys) {
  return static_cast<unsigned>(max(keys.last - keys.first, 0)) / T::kKeys + 1;
}

template <class T>
class JobMask {
 public:
  KeyRange keys;  // of this split: whole steps of T::kKeys, but for the tile's last

  JobMask() = default;

  // By a whole warp. Of the keys that any row sees, the split takes the share from `start / whole` to `stop / whole`.
  // Without a tree, all tiles of a `run` read all of it, so that each finds a missing block. With strips, `run` is the
  // split's.
  __device__ JobMask(const JobParams<T>& p, const Job& job, int start, int stop, int whole, KeyRange run = {}) {
    KeyRange any = T::kHasTokenMasks ? bounds_by_row(p, job) : bounds_by_ends(p, job);
    if (T::kAttendsToRuns) any = T::kHasTokenMasks ? any.within(run) : run;
    if (T::kStripSteps) any = any.within(run);
    // A batch-invariant row meets the same steps in any tile. Only a build with token masks can skip their first keys.
    const bool is_invariant = T::kHasTokenMasks && !T::kAttendsToRuns && (T::kStripSteps || p.capacity == 0);
    const int first = is_invariant ? any.first / T::kKeys * T::kKeys : any.first / T::kKeyAlignment * T::kKeyAlignment;
    const int steps = any.is_empty() ? 0 : steps_of<T>({first, any.last});
    const float steps_per_unit = __fdividef(steps, whole);
    const auto key_at = [&](int unit) { return first + min(__float2int_rn(unit * steps_per_unit), steps) * T::kKeys; };
    keys = {key_at(start), stop == whole ? any.last : min(any.last, key_at(stop) - 1)};
    if (any.is_empty()) keys.last = -1;
    unmasked_ = unmasked_.within(keys);
  }

  // By any row, or at least by another query of the sequence. Other keys are not read: they may hold NaN, or lie in no
  // block.
  __device__ bool is_seen(const JobParams<T>& p, const Job& job, int key) const {
    if (key > keys.last) return false;
    if (!T::kHasTokenMasks || surely_seen_.contains(key)) return true;
    if (key < surely_seen_.first) return false;
    const int own = key - first_in_tree(p, job);  // a draft token nearly always sees itself
    bool is_seen = own >= 0 && sees(p, job, own, key);
#pragma unroll 1
    for (int token = p.token_of(job, job.rows - 1); !is_seen && token >= p.token_of(job, 0); --token) {
      is_seen = sees(p, job, token, key);
    }
    return is_seen;
  }

  // Keys that may be read without asking `is_seen`.
  __device__ KeyRange readable(const JobParams<T>& p, const Job& job) const {
    return T::kHasTokenMasks ? surely_seen_ : p.mask().keys_of_all(job.sequence);
  }

  __device__ bool hides_any(int first_key) const {
    return first_key < unmasked_.first || first_key + T::kKeys - 1 > unmasked_.last;
  }

  // The scores of the 16 rows from `first_row`. Rows past the job's last repeat it.
  __device__ void apply(const JobParams<T>& p, const Job& job, int first_row, int first_key,
                        float (&scores)[T::kKeys / 2]) const {
    const auto token_of = [&](int r) {
      return p.token_of(job, min(first_row + fresh_thread_index() % 32 / 4 + 8 * r, job.rows - 1));
    };
    const auto keys_of = [&](int r) { return range_of(p, job, token_of(r), first_key).within(keys); };
    TileSoftmax<T, T::kKeys>::mask(keys_of, first_key, scores);
    if constexpr (T::kHasTree) {
      if (first_key + T::kKeys <= first_in_tree(p, job)) return;
      KeyBits hidden[2] = {};
      hide_by_tree(p, job, {token_of(0), token_of(1)}, first_key, hidden);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
#pragma unroll
        for (int i = 0; i < T::kKeys / 4; ++i) {
          // It is -inf, or else a quiet NaN, which fminf passes over. A select for each score would spill predicates.
          const float limit =
              __uint_as_float(__float_as_uint(-INFINITY) | static_cast<uint32_t>(~hidden[r] >> i & 1) << 22);
          float& score = scores[i / 2 * 4 + 2 * r + i % 2];
          score = fminf(score, limit);
        }
      }
    }
  }

 private:
  using KeyBits = std::conditional_t<T::kKeys <= 128, uint32_t, uint64_t>;

  // Both functions set what every row sees, and return what any row sees. Causal masks and windows only move forward.
  __device__ KeyRange bounds_by_ends(const JobParams<T>& p, const Job& job) {
    const KeyRange top = range_of(p, job, p.token_of(job, 0));
    const KeyRange bottom = range_of(p, job, p.token_of(job, job.rows - 1));
    unmasked_ = {bottom.first, top.last};
    return {top.first, bottom.last};
  }

  __device__ KeyRange bounds_by_row(const JobParams<T>& p, const Job& job) {
    const int first_token = p.token_of(job, 0);
    KeyRange any = {job.sequence.keys, -1};
    KeyRange all = {0, job.sequence.keys - 1};
    bool has_gap = false;
    for (int token = first_token + threadIdx.x % 32; token <= p.token_of(job, job.rows - 1); token += 32) {
      const KeyRange own = range_of(p, job, token);
      const KeyRange above = range_of(p, job, max(token - 1, first_token));
      if (!own.is_empty()) any = {min(any.first, own.first), max(any.last, own.last)};
      all = all.within(own);
      has_gap |= own.is_empty() || own.first > above.last + 1 || above.first > own.last + 1;
    }
    unmasked_ = {__reduce_max_sync(kAllLanes, all.first), __reduce_min_sync(kAllLanes, all.last)};
    unmasked_.last = min(unmasked_.last, first_in_tree(p, job) - 1);
    any = {__reduce_min_sync(kAllLanes, any.first), __reduce_max_sync(kAllLanes, any.last)};
    surely_seen_ = {any.first, __any_sync(kAllLanes, has_gap) ? -1 : min(any.last, first_in_tree(p, job) - 1)};
    return any;
  }

  // Exact for the keys from `from` on, which is not negative. So only the steps at a window's start search the tree.
  __device__ static KeyRange range_of(const JobParams<T>& p, const Job& job, int token, int from = 0) {
    const Sequence& s = job.sequence;
    if (p.is_shared(job)) return {0, s.keys - 1};
    KeyRange range = p.mask().keys_of(s, token);
    if (T::kHasTreeWindow && range.first > from) {
      range.first = p.masks.window_start(outer_of(p, s), s.q_start + token, token, first_in_tree(p, job), range.first);
    }
    return T::kHasRanges ? p.masks.narrow(range, outer_of(p, s), s.q_start + token, s.keys) : range;
  }

  // The first key that a tree may hide.
  __device__ static int first_in_tree(const JobParams<T>& p, const Job& job) {
    return T::kHasTree && !p.is_shared(job) ? job.sequence.keys - job.sequence.queries : INT32_MAX;
  }

  __device__ static bool tree_allows(const JobParams<T>& p, const Job& job, int token, int key) {
    const int first = first_in_tree(p, job);
    return !T::kHasTree || key < first ||
           p.masks.tree_allows(outer_of(p, job.sequence), job.sequence.q_start + token, key - first);
  }

  __device__ static bool sees(const JobParams<T>& p, const Job& job, int token, int key) {
    return range_of(p, job, token, key).contains(key) & tree_allows(p, job, token, key);
  }

  // Sets a bit for each of this lane's keys that a token's tree hides. The loop is rolled, so it needs few registers,
  // and skips the older keys. A round's four loads do not wait for each other.
  __device__ static void hide_by_tree(const JobParams<T>& p, const Job& job, const int (&tokens)[2], int first_key,
                                      KeyBits (&hidden)[2]) {
    const int own_first = first_key + fresh_thread_index() % 4 * 2 - first_in_tree(p, job);
    const int stop = min(job.sequence.queries - own_first, T::kKeys);
    const int outer = outer_of(p, job.sequence);
#pragma unroll 1
    for (int at = max(first_in_tree(p, job) - first_key, 0) / 8 * 8; at < stop; at += 8) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const int key = own_first + at + i % 2;
        const int read = min(max(key, 0), job.sequence.queries - 1);
        const bool allows = p.masks.tree_allows(outer, job.sequence.q_start + tokens[i / 2], read);
        hidden[i / 2] |= KeyBits((key >= 0) & !allows) << (at / 4 + i % 2);
      }
    }
  }

  KeyRange unmasked_;     // every row sees all of these
  KeyRange surely_seen_;  // with token masks: some row sees each of these, and none an earlier key
};

}  // namespace opreg
