// The shapes in which kernels see their arguments. Strides count elements.
#pragma once

#include <cstdint>

#include "binding.h"

#ifdef __CUDACC__
#define OPREG_INLINE __host__ __device__ __forceinline__
#else
#define OPREG_INLINE inline __attribute__((always_inline))
#endif

namespace opreg {

constexpr float kLog2E = 1.4426950408889634f;

// Heads by (outer, inner, head): those of tokens by (sequence, token), those of a cache by (block, row).
template <class T>
struct Heads {
  T* data = nullptr;
  int64_t outers = 0, inners = 0;
  int count = 0;
  int64_t outer_stride = 0, inner_stride = 0, head_stride = 0, element_stride = 0;

  // `rows` has `token_dims` (0 to 2) dimensions of tokens, then [H * size] or [H, size].
  static Heads of_tokens(Tensor rows, int token_dims, int size) {
    if (!rows) return {};
    const bool flat = rows.rank() == token_dims + 1;
    return {rows.data<T>(),
            token_dims > 1 ? rows.size(0) : 1,
            token_dims > 0 ? rows.size(token_dims - 1) : 1,
            static_cast<int>(flat ? rows.size(-1) / size : rows.size(-2)),
            token_dims > 1 ? rows.stride(0) : 0,
            token_dims > 0 ? rows.stride(token_dims - 1) : 0,
            flat ? size * rows.stride(-1) : rows.stride(-2),
            rows.stride(-1)};
  }

  static Heads of_cache(Tensor cache, bool heads_first) {
    const int row = heads_first ? 2 : 1, head = 3 - row;
    return {cache.data<T>(), cache.size(0),     cache.size(row),    static_cast<int>(cache.size(head)),
            cache.stride(0), cache.stride(row), cache.stride(head), cache.stride(3)};
  }

  OPREG_INLINE T* at(int64_t outer, int64_t inner, int head) const {
    return data + outer * outer_stride + inner * inner_stride + head * head_stride;
  }

  // Whether every head can be accessed in aligned vectors of `width` elements.
  bool has_vectors_of(int width) const {
    const int64_t offsets = outer_stride | inner_stride | head_stride;
    const bool aligned = reinterpret_cast<uintptr_t>(data) % (width * sizeof(T)) == 0 && offsets % width == 0;
    return !data || (aligned && element_stride == 1);
  }
};

// An int32 or int64 tensor, or None. Its last dimension is `inner`.
struct Indices {
  const void* data = nullptr;
  bool is_wide = false;
  int64_t inners = 0, outer_stride = 0, inner_stride = 0;

  static Indices of(Tensor indices) {
    if (!indices) return {};
    return {indices.data<void>(), indices->dtype.bits == 64, indices.size(-1),
            indices.rank() > 1 ? indices.stride(-2) : 0, indices.stride(-1)};
  }

  OPREG_INLINE int64_t offset(int64_t outer, int64_t inner) const {
    return outer * outer_stride + inner * inner_stride;
  }
  OPREG_INLINE int64_t read(int64_t offset) const {
    return is_wide ? static_cast<const int64_t*>(data)[offset] : static_cast<const int32_t*>(data)[offset];
  }
  OPREG_INLINE int64_t operator[](int64_t inner) const { return read(inner * inner_stride); }
};

// A float8 cache's scale: a number, or a tensor of one element or one for each head.
struct Scale {
  const float* data = nullptr;
  int64_t stride = 0;
  float number = 1;

  static Scale of(const RealOrTensor& scale) {
    const int64_t stride = scale.tensor && scale.tensor.rank() ? scale.tensor.stride(0) : 0;
    return {scale.tensor.data<float>(), stride, static_cast<float>(scale.real.value_or(1))};
  }

  OPREG_INLINE float operator[](int head) const { return data ? data[head * stride] : number; }
};

// A vector that is float32 or of the query's type T, or None: norm weights, sinks.
template <class T>
struct Weights {
  const void* data = nullptr;
  bool is_float = false;
  int64_t stride = 0;

  static Weights of(Tensor weights) {
    return weights ? Weights{weights.data<void>(), weights->dtype.bits == 32, weights.stride(0)} : Weights{};
  }

  OPREG_INLINE float operator[](int i) const {
    return is_float ? static_cast<const float*>(data)[i * stride]
                    : static_cast<float>(static_cast<const T*>(data)[i * stride]);
  }
};

}  // namespace opreg
