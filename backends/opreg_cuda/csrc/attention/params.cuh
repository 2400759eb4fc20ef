// What every attention kernel is launched with. T is an AttentionTraits throughout this folder: attention.h defines
// it and mask.h the mask, since the CPU's kernel uses both too.
#pragma once

#include "arch/numbers.cuh"
#include "attention.h"
#include "attention/prefix/plan.cuh"

namespace opreg {

// The workspace starts with this many bytes for a scheduler. Partial results follow.
constexpr int kWorkspaceHeader = 256;

// What a build is to the other attention kernels of its call; jobs.py has the same numbers. A small call takes longer
// if its kernel merely has the code for partners.
enum Role : int {
  kAlone,
  kPartner,  // it merges runs and leaves out staged sequences; see prefix/plan.cuh and staging/kernel.cuh
  kOfRuns,   // the first kernel of a call that may share prefixes
};

template <class Base, int kRole_>
struct RoleTraits : Base {
  static constexpr int kRole = kRole_;
  static constexpr bool kAttendsToRuns = kRole == kOfRuns;
};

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
