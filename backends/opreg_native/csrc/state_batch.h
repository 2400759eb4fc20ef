// A StateBatch as kernels see it. Whatever its tensors hold, no index that comes from here is out of range.
#pragma once

#include <cmath>

#include "arguments.h"
#include "views.h"

namespace opreg {

struct Sequence {
  int begin, end;  // of its tokens
  int64_t slot;
  bool is_live;  // the slot lies in the pool
  bool resumes;  // it starts from the slot's state, and not from 0

  OPREG_INLINE int length() const { return end - begin; }

  // The result of one that is not live.
  OPREG_INLINE float filler() const { return slot < 0 ? 0.f : NAN; }
};

struct StateBatch {
  Indices slots, bounds, save_slots;
  const uint8_t* has_state;
  int64_t has_state_stride;
  int sequences, tokens;
  int64_t pool;  // its slots
  uint8_t* mark;

  explicit StateBatch(const Arguments& arguments)
      : slots(Indices::of(arguments.slots)),
        bounds(Indices::of(arguments.cu_seqlens_q)),
        save_slots(Indices::of(arguments.save_slots)),
        has_state(arguments.has_state.data<uint8_t>()),
        has_state_stride(arguments.has_state ? arguments.has_state.stride(0) : 0),
        sequences(arguments.slots.size(0)),
        tokens(arguments.out.size(0)),
        pool(arguments.state.size(0)),
        mark(reinterpret_cast<uint8_t*>(arguments.mark)) {}

  // The padding behind the last bound is one more sequence.
  OPREG_INLINE int count_with_padding() const { return sequences + (bounds.data != nullptr); }

  OPREG_INLINE int bound(int number) const {
    if (!bounds.data || number == 0) return number;
    const int64_t given = bounds[number];
    return given < 0 ? 0 : given > tokens ? tokens : given;
  }

  OPREG_INLINE Sequence operator[](int number) const {
    if (number == sequences) return {bound(number), tokens, -1, false, false};
    const int begin = bound(number), end = bound(number + 1);
    return between(number, begin, end < begin ? begin : end);
  }

  // The same, in a batch without bounds.
  OPREG_INLINE Sequence of_one_token(int number) const { return between(number, number, number + 1); }

  // The slot for the state after this token of a live sequence, or -1.
  OPREG_INLINE int64_t target(const Sequence& sequence, int token) const {
    const int64_t slot = save_slots.data ? save_slots[token] : token == sequence.end - 1 ? sequence.slot : -1;
    return is_in_pool(slot) ? slot : -1;
  }

  // Leaves the mark if an index is out of range. Each of `threads` looks at its share.
  OPREG_INLINE void check(int64_t thread, int64_t threads) const {
    bool is_bad = thread == 0 && bounds.data && bounds[0] != 0;
    for (int64_t number = thread; number < sequences; number += threads) {
      is_bad |= slots[number] >= pool;
      if (bounds.data) is_bad |= bounds[number + 1] < bounds[number] || bounds[number + 1] > tokens;
    }
    for (int64_t token = thread; save_slots.data && token < tokens; token += threads)
      is_bad |= save_slots[token] >= pool;
    if (is_bad) *mark = 1;
  }

 private:
  OPREG_INLINE Sequence between(int number, int begin, int end) const {
    const int64_t slot = slots[number];
    const bool has_own_state = !has_state || has_state[number * has_state_stride];
    return {begin, end, slot, is_in_pool(slot), is_in_pool(slot) && has_own_state};
  }

  OPREG_INLINE bool is_in_pool(int64_t slot) const { return slot >= 0 && slot < pool; }
};

}  // namespace opreg
