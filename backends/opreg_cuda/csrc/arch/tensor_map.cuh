// Describing a tensor to the TMA. This runs on the host, and needs a current context: see `Device`.
#pragma once

#include "arch/driver.cuh"
#include "arch/numbers.cuh"
#include "views.h"

namespace opreg {

// Over (element, inner, head, outer), in boxes of 64 elements by `box_rows` that land as a SwizzledTile's panel.
template <class T>
CUtensorMap tensor_map(const Heads<T>& heads, uint32_t head_size, uint32_t box_rows) {
  static_assert(sizeof(T) == 2);
  static const auto encode = driver_function<decltype(cuTensorMapEncodeTiled)>("cuTensorMapEncodeTiled");
  const auto wide = [](int64_t n) { return static_cast<cuuint64_t>(n); };
  const auto bytes = [&](int64_t size, int64_t stride) { return wide(size > 1 ? stride * sizeof(T) : 16); };
  const cuuint64_t sizes[] = {head_size, wide(heads.inners), wide(heads.count), wide(heads.outers)};
  const cuuint64_t strides[] = {bytes(heads.inners, heads.inner_stride), bytes(heads.count, heads.head_stride),
                                bytes(heads.outers, heads.outer_stride)};
  const cuuint32_t box[] = {64, box_rows, 1, 1};
  const cuuint32_t steps[] = {1, 1, 1, 1};
  const auto fetch =
      l2_fetch_bytes<T>(head_size) == 128 ? CU_TENSOR_MAP_L2_PROMOTION_L2_128B : CU_TENSOR_MAP_L2_PROMOTION_L2_64B;
  CUtensorMap map;
  const CUresult status =
      encode(&map, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, heads.data, sizes, strides, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B, fetch, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status, "cuTensorMapEncodeTiled");
  return map;
}

}  // namespace opreg
