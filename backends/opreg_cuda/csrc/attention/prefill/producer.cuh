// Keys and values reach shared memory through the TMA, a chunk at a time. One warp of the producer loads the
// keys and one the values, so that neither waits for the other's buffer.
#pragma once

#include "arch/tensor_map.cuh"
#include "attention/prefill/scheduler.cuh"

namespace opreg::prefill {

struct TensorMaps {
  CUtensorMap key_chunks, value_chunks, value_rows;

  template <class T>
  explicit TensorMaps(const Params<T>& p)
      : key_chunks(tensor_map(p.key, T::kHeadSize, kChunkKeys)),
        value_chunks(tensor_map(p.value, T::kValueSize, kChunkKeys)),
        value_rows(tensor_map(p.value, T::kValueSize, 1)) {}
};

// One warp, whose lane i loads chunk i of each tile. Steps count tiles through all of the block's jobs.
template <bool kValues, class T, class Tile>
__device__ void produce(const Params<T>& p, const TensorMaps& maps, JobQueue& jobs, Pipeline<kStages<T>>& pipeline,
                        Tile (&buffers)[kStages<T>]) {
  constexpr int kTilesOfNotice = 3;  // the next job is drawn this long before the present one is loaded
  const int chunk = threadIdx.x % 32;
  uint32_t step = 0;
  for (uint32_t n = 0;; ++n) {
    if (jobs.await_kind(n) == Job::kEnd) return;
    const Job& job = jobs[n];
    const Sequence s = job.sequence;
    const int tiles = uniform(job.tiles.range.count);
    const int start = job.tiles.start;
    const int stop = job.tiles.stop;
    const int head = job.kv_head;
#pragma unroll 1
    for (int i = 0; i < tiles; ++i, ++step) {
      if (!kValues && chunk == 0 && i == max(tiles - kTilesOfNotice, 0)) jobs.wanted.arrive();
      const int first = start + i * kTileKeys<T> + chunk * kChunkKeys;
      const int row = row_in_block(p, s, first);
      const bool loads = chunk < kTileKeys<T> / kChunkKeys;
      const int block = loads && first < stop ? block_of(p, s, first) : kNoBlock;
      Mbarrier& full = pipeline.full[step % kStages<T>];
      pipeline.await_empty(step);
      if (chunk == 0) full.arrive_and_expect(sizeof(Tile));
      __syncwarp();
      if (!loads) continue;

      const auto load = [&](const CUtensorMap& map, int offset, int from_block) {  // kNoBlock gives zeros
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {
          void* to = buffers[step % kStages<T>].vectors[panel][chunk * kChunkKeys + offset];
          tma_load(to, map, 64 * panel, row + offset, head, from_block, full);
        }
      };
      // A key that no query sees is masked, but such a value must be 0, since 0 x NaN is NaN.
      const KeyRange seen = p.mask().keys_of_all(s);
      if (kValues && block != kNoBlock && !(seen.contains(first) && seen.contains(first + kChunkKeys - 1))) {
#pragma unroll 1
        for (int j = 0; j < kChunkKeys; ++j) load(maps.value_rows, j, seen.contains(first + j) ? block : kNoBlock);
      } else {
        load(kValues ? maps.value_chunks : maps.key_chunks, 0, block);
      }
    }
  }
}

}  // namespace opreg::prefill
