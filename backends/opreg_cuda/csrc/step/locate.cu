// locate_tokens. A thread owns a token, and checks one sequence's bounds.

#include <algorithm>

#include "arch/launch.cuh"
#include "arch/numbers.cuh"
#include "bounds.h"
#include "kernel.h"

namespace opreg {

constexpr int kThreads = 128;

struct LocateParams {
  Bounds bounds;
  Indices table, kv_lens;
  int64_t block_size;
  int64_t *positions, *slots;
  uint8_t* mark;  // set when a token gets no slot; the host reads it
};

__global__ void __launch_bounds__(kThreads) locate_tokens(const __grid_constant__ LocateParams p) {
  await_inputs();
  const int64_t token = int64_t{kThreads} * blockIdx.x + threadIdx.x;
  if (token < p.bounds.sequences && !p.bounds.is_sound(token)) *p.mark = 1;
  if (token >= p.bounds.rows) return;

  const int64_t sequence = p.bounds.sequence_of(token);
  const int64_t length = sequence < p.bounds.sequences ? p.kv_lens[sequence] : 0;
  const int64_t position = length == 0 ? -1 : wrapping_add(wrapping_subtract(length, p.bounds[sequence + 1]), token);
  const int64_t column = position / p.block_size;
  const int64_t block = position >= 0 && column < p.table.inners ? p.table.read(p.table.offset(sequence, column)) : -1;
  if (length != 0 && block < 0) *p.mark = 1;
  p.positions[token] = position < 0 ? 0 : position;
  p.slots[token] = block < 0 ? -1 : wrapping_add(static_cast<uint64_t>(block) * p.block_size, position % p.block_size);
}

static void run(const Arguments& arguments) {
  const LocateParams p{{Indices::of(arguments.cu_seqlens_q), arguments.kv_lens.size(0), arguments.slots.size(0), 1},
                       Indices::of(arguments.block_table),
                       Indices::of(arguments.kv_lens),
                       arguments.block_size,
                       arguments.positions.data<int64_t>(),
                       arguments.slots.data<int64_t>(),
                       reinterpret_cast<uint8_t*>(arguments.mark)};
  const int64_t threads = std::max(p.bounds.rows, p.bounds.sequences);
  if (threads > 0) Device(arguments.slots).launch<locate_tokens>(ceil_div(threads, kThreads), kThreads, p);
}

}  // namespace opreg
