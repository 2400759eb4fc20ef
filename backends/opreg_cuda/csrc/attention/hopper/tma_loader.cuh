// Keys and values reach shared memory through the TMA. One loader warp takes the keys and one the values, so that
// neither waits for the other's buffer.
#pragma once

#include "attention/hopper/shared.cuh"
#include "attention/persistent/tma_tiles.cuh"

namespace opreg::hopper {

template <bool kValues, class T, class Tile>
__device__ void load_with_tma(const Batch<T>& p, const Boxes<T>& boxes, JobQueue<T>& jobs,
                              Pipeline<T::kStages>& pipeline, Tile* stages) {
  uint32_t step = 0;  // through all of the block's jobs
  for (uint32_t n = 0; jobs.await_rows(n) > 0; ++n) {
    TmaTiles<T> tiles(p, jobs[n]);
#pragma unroll 1
    for (int i = 0, steps = uniform(jobs[n].steps); i < steps; ++i, ++step) {
      if (!kValues) jobs.note_progress(n, i, steps, threadIdx.x % 32 == 0);
      tiles.advance();
      tiles.template request<kValues, Tile::kPanels>(boxes, 0, stages[step % T::kStages].vectors[0][0], pipeline, step);
    }
  }
}

}  // namespace opreg::hopper
