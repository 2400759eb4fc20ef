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
  int64_t pair_count, first_pair;
  uint32_t units;  // of this launch's pairs
  bool is_one_cache;
  uint8_t* mark;  // set when a copy is lost; the host reads it

  __device__ int64_t block_of(int64_t pair, int column) const { return pairs.read(pairs.offset(pair, column)); }
};

// Whether another pair writes this one's target from another source, or overwrites its source. The pair's threads
// share the others out, so each has at most one unless there are more pairs than a block has units.
__device__ bool conflicts(const CopyParams& p, int64_t read, int64_t written, uint32_t unit) {
  bool found = false;
#pragma unroll 1
  for (int64_t other = unit; other < p.pair_count; other += p.block_units.value) {
    const int64_t its_target = p.block_of(other, 1);
    if (its_target == written || (p.is_one_cache && its_target == read)) found |= p.block_of(other, 0) != read;
  }
  return found;
}

template <class Unit>
__global__ void __launch_bounds__(kCopyThreads) copy_blocks(const __grid_constant__ CopyParams p) {
  admit_next_kernel();
  const uint32_t index = blockIdx.x * kCopyThreads + threadIdx.x;
  if (index >= p.units) return;
  const int64_t pair = p.first_pair + p.block_units.quotient(index);
  const uint32_t unit = p.block_units.remainder(index);
  uint32_t rest = unit;
  const char* from = p.source.data;
  char* to = p.target.data;
#pragma unroll
  for (int dim = kDims - 1; dim >= 0; --dim) {
    from += p.sizes[dim].remainder(rest) * p.source.strides[dim];
    to += p.sizes[dim].remainder(rest) * p.target.strides[dim];
    rest = p.sizes[dim].quotient(rest);
  }
  await_inputs();

  const int64_t read = p.block_of(pair, 0);
  const int64_t written = p.block_of(pair, 1);
  const bool exists = read >= 0 && read < p.source.count && written >= 0 && written < p.target.count;
  Unit contents{};
  if (exists) contents = *reinterpret_cast<const Unit*>(from + read * p.source.block_stride);
  if (exists ? conflicts(p, read, written, unit) : unit == 0) *p.mark = 1;
  if (exists) *reinterpret_cast<Unit*>(to + written * p.target.block_stride) = contents;
}

static void run(const Arguments& arguments) {
  const Tensor target = arguments.target;
  const int itemsize = target->dtype.bits / 8;
  CopyParams p{Blocks(arguments.source), Blocks(target), Indices::of(arguments.pairs)};
  p.pair_count = arguments.pairs.size(0);
  p.is_one_cache = p.source.data == p.target.data;
  p.mark = reinterpret_cast<uint8_t*>(arguments.mark);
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
  const int64_t at_once = INT32_MAX / block_units;
  for (; p.first_pair < p.pair_count; p.first_pair += at_once) {
    p.units = std::min(at_once, p.pair_count - p.first_pair) * block_units;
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
