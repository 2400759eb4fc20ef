// kv_cache_append. A warp owns a task, and a thread a sequence's new length.

#include <algorithm>

#include "append.h"
#include "arch/launch.cuh"
#include "arch/numbers.cuh"
#include "kernel.h"

namespace opreg {

using Problem = Append<OPREG_DTYPE, OPREG_CACHE_DTYPE>;

constexpr int kThreads = 128;
constexpr int64_t kMostBlocks = 1 << 16;

__global__ void __launch_bounds__(kThreads) append_tokens(const __grid_constant__ Problem p) {
  await_inputs();
  const int64_t thread = blockIdx.x * kThreads + threadIdx.x, threads = gridDim.x * kThreads;
  for (int64_t sequence = thread; sequence < p.keys.sequences; sequence += threads) p.finish_sequence(sequence);
  for (int64_t task = thread / 32; task < p.count_tasks(); task += threads / 32) p.run_task(task, thread % 32, 32);
}

static void run(const Arguments& arguments) {
  const Problem p(arguments);
  const int64_t threads = std::max(32 * p.count_tasks(), p.keys.sequences);
  if (threads == 0) return;
  Device(arguments.key_cache).launch<append_tokens>(std::min(ceil_div(threads, kThreads), kMostBlocks), kThreads, p);
}

}  // namespace opreg
