// copy_blocks, on caches [blocks, a, b, c, run]. It moves units of 16 bytes where the strides allow, and elements
// otherwise. A thread owns one unit, so one build serves every dtype and shape.

#include <algorithm>

#include "arch/launch.cuh"
#include "arch/numbers.cuh"
#include "kernel.h"
#include "views.h"

namespace opreg {

constexpr int kCopyThreads = 256;
constexpr int kDims = 4;  // of a block

// Strides count bytes.
struct Blocks {
  char* data;
  int64_t count, block_stride, strides[kDims];

  explicit Blocks(Tensor cache) : data(cache.data<char>()), count(cache.size(0)) {
    const int itemsize = cache->dtype.bits / 8;
    block_stride = cache.stride(0) * itemsize;
    for (int dim = 0; dim < kDims; ++dim) strides[dim] = cache.stride(dim + 1) * itemsize;
  }

  bool has_vectors(int itemsize) const {
    const int64_t offsets = reinterpret_cast<uintptr_t>(data) | block_stride | strides[0] | strides[1] | strides[2];
    return offsets % 16 == 0 && strides[kDims - 1] == itemsize;
  }
};

struct CopyParams {
  Blocks source, target;
  Indices pairs;
  Divisor sizes[kDims], block_units;
  uint32_t units;  // of all pairs
};

template <class Unit>
__global__ void __launch_bounds__(kCopyThreads) copy_blocks(const __grid_constant__ CopyParams p) {
  admit_next_kernel();
  const uint32_t index = blockIdx.x * kCopyThreads + threadIdx.x;
  if (index >= p.units) return;
  const uint32_t pair = p.block_units.quotient(index);
  uint32_t rest = p.block_units.remainder(index);
  const char* from = p.source.data;
  char* to = p.target.data;
#pragma unroll
  for (int dim = kDims - 1; dim >= 0; --dim) {
    from += p.sizes[dim].remainder(rest) * p.source.strides[dim];
    to += p.sizes[dim].remainder(rest) * p.target.strides[dim];
    rest = p.sizes[dim].quotient(rest);
  }
  await_inputs();

  const int64_t read = p.pairs.read(p.pairs.offset(pair, 0));
  const int64_t written = p.pairs.read(p.pairs.offset(pair, 1));
  if (read < 0 || read >= p.source.count || written < 0 || written >= p.target.count) return;
  *reinterpret_cast<Unit*>(to + written * p.target.block_stride) =
      *reinterpret_cast<const Unit*>(from + read * p.source.block_stride);
}

static void run(const Arguments& arguments) {
  const Tensor target = arguments.target;
  const int itemsize = target->dtype.bits / 8;
  CopyParams p{Blocks(arguments.source), Blocks(target), Indices::of(arguments.pairs)};
  const int64_t run_bytes = target.size(kDims) * itemsize;
  const bool has_vectors = run_bytes % 16 == 0 && p.source.has_vectors(itemsize) && p.target.has_vectors(itemsize);
  if (has_vectors) p.source.strides[kDims - 1] = p.target.strides[kDims - 1] = 16;
  int64_t block_units = 1;
  for (int dim = 0; dim < kDims; ++dim) {
    p.sizes[dim] = Divisor(has_vectors && dim == kDims - 1 ? run_bytes / 16 : target.size(dim + 1));
    block_units *= p.sizes[dim].value;
  }
  p.block_units = Divisor(block_units);

  // A thread's index stays below 2^31, so the largest copies take several launches.
  const Device device(target);
  const int64_t pairs = arguments.pairs.size(0);
  const int64_t at_once = INT32_MAX / block_units;
  for (int64_t first = 0; first < pairs; first += at_once) {
    p.pairs.data = arguments.pairs.data<char>() + first * p.pairs.outer_stride * (p.pairs.is_wide ? 8 : 4);
    p.units = std::min(at_once, pairs - first) * block_units;
    const unsigned blocks = ceil_div(p.units, kCopyThreads);
    if (has_vectors) {
      device.launch<copy_blocks<uint4>>(blocks, kCopyThreads, p);
    } else if (itemsize == 4) {
      device.launch<copy_blocks<uint32_t>>(blocks, kCopyThreads, p);
    } else if (itemsize == 2) {
      device.launch<copy_blocks<uint16_t>>(blocks, kCopyThreads, p);
    } else {
      device.launch<copy_blocks<uint8_t>>(blocks, kCopyThreads, p);
    }
  }
}

}  // namespace opreg
