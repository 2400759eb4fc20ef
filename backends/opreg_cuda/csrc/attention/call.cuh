// An attention call as the kernels see it. Dense keys are a cache with one block for each sequence.
#pragma once

#include <cfloat>

#include "../launch.cuh"
#include "../numbers.cuh"
#include "attention.h"

namespace opreg {

constexpr int kPiece = 16;  // keys that lie together in every cache, and are located together

// Scores are kept in base 2. This is the peak of a row that has seen no key.
constexpr float kLowest = -3e38f;

__device__ inline float exp2_fast(float x) {
  asm volatile("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float tanh_fast(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// A value on which a warp agrees, said so that the compiler knows it and keeps the warp's branches cheap.
__device__ inline int uniform(int value) { return __shfl_sync(~0u, value, 0); }

// threadIdx.x for code that seldom runs. The compiler cannot lift what depends on it out of a loop, where
// it would crowd out the loop's own registers.
__device__ inline int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

// The largest of the values of the four threads that hold one row of a product.
__device__ inline float row_max(float x) {
  x = fmaxf(x, __shfl_xor_sync(~0u, x, 1));
  return fmaxf(x, __shfl_xor_sync(~0u, x, 2));
}

// The keys `first` to `last` that a query sees.
struct Sight {
  int first, last;
  __device__ bool has(int key) const { return key >= first && key <= last; }
};

struct Sequence {
  int index;
  int q_start, queries, k_start, keys;
  bool has_sound_bounds, is_spoilt;

  __device__ bool operator==(const Sequence& other) const {
    return q_start == other.q_start && queries == other.queries && k_start == other.k_start && keys == other.keys &&
           has_sound_bounds == other.has_sound_bounds && is_spoilt == other.is_spoilt;
  }

  // Sequence i, in a warp whose thread i holds it. Thread 31 holds one past the end.
  __device__ Sequence from_thread(int i) const {
    const auto fetch = [&](int own) { return __shfl_sync(~0u, own, min(i, 31)); };
    return {i,
            fetch(q_start),
            fetch(queries),
            fetch(k_start),
            fetch(keys),
            fetch(has_sound_bounds) != 0,
            fetch(is_spoilt) != 0};
  }
};

// kHint reads past L1, for a look before `await_inputs`.
template <bool kHint = false>
__device__ int64_t read(const Indices& indices, int64_t offset) {
  if (!kHint) return indices.read(offset);
  return indices.is_wide ? __ldcg(static_cast<const int64_t*>(indices.data) + offset)
                         : __ldcg(static_cast<const int32_t*>(indices.data) + offset);
}

struct Call : Attention {
  Divisor by_group, by_block_size;
  int most_short_queries;  // longer sequences are left to the prefill kernel
  char* workspace;

  // Query rows past the last sequence count as one more, which has no keys.
  template <bool kHint = false>
  __device__ Sequence sequence(int i) const {
    const bool is_real = i < sequences;
    Sequence s{i, 0, is_real ? queries : 0, 0, is_real ? keys : 0, true, false};
    const auto span = [&](const Indices& bounds, int rows, int& first, int& count) {
      const int64_t start = read<kHint>(bounds, i * bounds.inner_stride);
      const int64_t stop = is_real ? read<kHint>(bounds, (i + 1) * bounds.inner_stride) : rows;
      const bool rises = start >= 0 && start <= stop && stop <= rows && (i > 0 || start == 0);
      first = start, count = rises ? stop - start : 0, s.has_sound_bounds &= rises;
    };
    if (i > sequences) return s;
    if (kPaged && is_real) {
      const int64_t length = read<kHint>(kv_lens, i * kv_lens.inner_stride);
      s.is_spoilt = length < 0 || length > keys;
      s.keys = s.is_spoilt ? 0 : length;
    }
    if (q_bounds.data) span(q_bounds, queries, s.q_start, s.queries);
    if (!kPaged && k_bounds.data) span(k_bounds, keys, s.k_start, s.keys);
    if (!is_real) s.keys = 0;
    return s;
  }

  __device__ bool is_short(const Sequence& s) const { return s.queries <= most_short_queries || s.index == sequences; }

  __device__ Sight sight(const Sequence& s, int token) const {
    const int position = s.keys - s.queries + token;
    return {max(0, position - window + 1), causal ? position : s.keys - 1};
  }

  // The block that holds a key, or -1 if the table names none.
  template <bool kHint = false>
  __device__ int block_of(const Sequence& s, int key_index) const {
    if (!kPaged) return k_bounds.data ? 0 : s.index;
    const int64_t block = read<kHint>(table, table.offset(s.index, by_block_size.quotient(key_index)));
    return block >= 0 && block < key.outers ? block : -1;
  }

  __device__ int row_of(const Sequence& s, int key_index) const {
    return kPaged ? by_block_size.remainder(key_index) : s.k_start + key_index;
  }

  __device__ Element* at(const Heads<Element>& rows, const Sequence& s, int token, int head) const {
    return rows.at(q_bounds.data ? 0 : s.index, s.q_start + token, head);
  }

  // Ends a row's softmax: adds the sink, stores the lse if `stores`, and returns what to multiply its total by.
  __device__ float finish(const Sequence& s, int token, int head, float peak, float mass, bool stores) const {
    float factor = kQuantised ? v_scale[by_group.quotient(head)] : 1;
    if (sinks.data && s.index < sequences) {
      const float sink = sinks[head] * kLog2E, top = fmaxf(peak, sink), kept = exp2_fast(peak - top);
      factor *= kept, mass = mass * kept + exp2_fast(sink - top), peak = top;
    }
    if (s.is_spoilt) mass = NAN;
    if (lse && stores) {
      const int64_t row = (q_bounds.data ? s.q_start : int64_t{s.index} * queries) + token;
      lse[row * query.count + head] = mass == 0 ? -INFINITY : (peak + __log2f(mass)) * (1 / kLog2E);
    }
    return mass == 0 ? 0 : __fdividef(factor, mass);
  }
};

// A whole warp walks along the sequences, 32 at a time, to the one that holds a given unit of work.
struct Cursor {
  int sequence = 0;
  int start = 0;  // the units before it

  template <class Units>
  __device__ void advance_to(int unit, Units units_of) {
    const int lane = threadIdx.x % 32;
    for (int passed = 32; passed == 32; sequence += passed) {
      int end = units_of(sequence + lane);
#pragma unroll
      for (int distance = 1; distance < 32; distance *= 2) {
        const int before = __shfl_up_sync(~0u, end, distance);
        if (lane >= distance) end += before;
      }
      passed = __popc(__ballot_sync(~0u, start + end <= unit));
      start += __reduce_max_sync(~0u, lane < passed ? end : 0);
    }
  }
};

// A word of the workspace by which one block tells another that data is ready. The workspace is not
// cleared beforehand: "ready" is one value in 2^64, and the last reader of a signal takes it down again.
struct Signal {
  static constexpr uint64_t kReady = 0x9e3779b97f4a7c15 ^ 0x6f707265675f7631;
  uint64_t word;

  __device__ void raise() { asm volatile("st.release.gpu.u64 [%0], %1;" ::"l"(&word), "l"(kReady) : "memory"); }
  __device__ void lower() { word = 0; }
  __device__ void await() const {
    for (uint64_t seen = 0; seen != kReady;) {
      asm volatile("ld.acquire.gpu.u64 %0, [%1];" : "=l"(seen) : "l"(&word) : "memory");
    }
  }
};

template <int kThreads>
__device__ void synchronise(int barrier) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "n"(kThreads) : "memory");
}

}  // namespace opreg
