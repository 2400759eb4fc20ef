#pragma once

#include "arch/sm90.cuh"
#include "views.h"

namespace opreg {

template <class T>
CUtensorMap tensor_map(const Heads<T>& heads, uint32_t head_size, uint32_t box_rows) {
  if (heads.inners == 0 || heads.outers == 0) throw std::runtime_error("the TMA takes no empty tensor");
  CUtensorMap map;
  reinterpret_cast<TensorDescription&>(map) = {reinterpret_cast<const char*>(heads.data),
                                               {head_size, heads.inners, heads.count, heads.outers},
                                               {2, 2 * heads.inner_stride, 2 * heads.head_stride, 2 * heads.outer_stride},
                                               static_cast<int>(box_rows)};
  return map;
}

}  // namespace opreg
