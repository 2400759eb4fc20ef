// What every attention kernel is launched with. T is an AttentionTraits throughout this folder: attention.h defines
// it and mask.h the mask, since the CPU's kernel uses both too.
#pragma once

#include "arch/numbers.cuh"
#include "attention.h"
#include "attention/prefix/plan.cuh"

namespace opreg {

// The workspace starts with this many bytes for a scheduler. Partial results follow.
constexpr int kWorkspaceHeader = 256;

template <class T>
struct Params : Attention<T> {
  Divisor by_group;
  Divisor by_block_size;
  bool leaves_out;
  char* workspace;  // not cleared
  prefix::Sharing<T> sharing;

  explicit Params(const Arguments& arguments)
      : Attention<T>(arguments),
        by_group(this->group),
        by_block_size(this->key.inners),
        leaves_out(arguments.leaves_out),
        workspace(arguments.workspace.data<char>()),
        sharing(arguments, this->sequences) {}
};

}  // namespace opreg
