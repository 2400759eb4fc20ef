// kv_cache_read of a packed cache. A team of lanes owns a row: the first half of the blocks a key, the others a value.

#include "arch/launch.cuh"
#include "cache_read.h"
#include "packed/rows.cuh"

namespace opreg {

using Element = OPREG_DTYPE;
using Part = CacheRead<uint8, Element>;

constexpr int kThreads = 128;
constexpr int kLanes = std::min(next_power_of_two(std::max(OPREG_HEAD_SIZE, OPREG_VALUE_SIZE)) / 8, 32);

struct ReadParams {
  Part keys, values;
  Indices slots;
  Divisor heads, block_size;
};

template <class C, int kSize>
__device__ void read_row(const ReadParams& p, const Part& part, unsigned block) {
  using Row = PackedRow<C, kSize, kLanes>;
  const unsigned row = block * (kThreads / kLanes) + threadIdx.x / kLanes;
  const unsigned token = p.heads.quotient(row), head = p.heads.remainder(row);
  if (token >= p.slots.inners) return;
  const int64_t slot = p.slots[token];
  float elements[Row::kOwned];
#pragma unroll
  for (float& element : elements) element = slot < 0 ? 0.f : NAN;
  if (slot >= 0 && slot < part.cache.outers * part.cache.inners) {
    Row(part.cache, p.block_size.quotient(slot), p.block_size.remainder(slot), head).read(elements);
  }
  if (!Row::has_elements()) return;
#pragma unroll
  for (float& element : elements) element = saturated<Element>(element);
  using Result = Vector<Element, Row::kOwned>;
  *reinterpret_cast<Result*>(part.row_of(token, head) + Row::first()) = Result::rounded(elements);
}

__global__ void __launch_bounds__(kThreads) read_packed(const __grid_constant__ ReadParams p) {
  admit_next_kernel();
  await_inputs();
  if (blockIdx.x < gridDim.x / 2) return read_row<OPREG_FORMAT::Keys, OPREG_HEAD_SIZE>(p, p.keys, blockIdx.x);
  read_row<OPREG_FORMAT::Values, OPREG_VALUE_SIZE>(p, p.values, blockIdx.x - gridDim.x / 2);
}

void run(const Arguments& arguments) {
  const auto [keys, values] = Part::both_of<OPREG_FORMAT>(arguments);
  const ReadParams p{keys, values, Indices::of(arguments.slot_mapping), Divisor(keys.cache.count),
                     Divisor(keys.cache.inners)};
  const unsigned blocks = ceil_div(p.slots.inners * keys.cache.count, kThreads / kLanes);
  if (blocks) Device(arguments.key_cache).launch<read_packed>(2 * blocks, kThreads, p);
}

}  // namespace opreg
