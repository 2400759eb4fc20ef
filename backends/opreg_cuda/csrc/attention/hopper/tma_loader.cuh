// Keys and values reach shared memory through the TMA. One loader warp takes the keys and one the values, so that
// neither waits for the other's buffer. Lane i requests chunk i of each tile.
#pragma once

#include "arch/tensor_map.cuh"
#include "attention/hopper/shared.cuh"

namespace opreg::hopper {

template <class T>
class TmaLoader {
 public:
  static constexpr int kArrivals = 1;

  // Boxes of a chunk, of a single row, and of a whole tile, which is faster where there are no pages.
  struct Boxes {
    CUtensorMap chunk, row, tile;

    Boxes(const Heads<typename T::Stored>& heads, int size, bool has_rows) : chunk(tensor_map(heads, size, kChunkKeys)) {
      if (has_rows) row = tensor_map(heads, size, 1);
      if (!T::kPaged) tile = tensor_map(heads, size, T::kKeys);
    }
  };

  struct Maps {
    Boxes keys, values;

    explicit Maps(const Params<T>& p) : keys(p.key, T::kHeadSize, false), values(p.value, T::kValueSize, true) {}

    __device__ void prefetch() const {
      tma_prefetch_map(T::kPaged ? keys.chunk : keys.tile);
      tma_prefetch_map(T::kPaged ? values.chunk : values.tile);
      tma_prefetch_map(values.row);
    }
  };

  __device__ TmaLoader(const Batch<T>& p, const Maps& maps, Shared<T>& shared) : p_(p), maps_(maps), shared_(shared) {}

  __device__ void run(int warp) {
    if (warp == 0) load<false>(maps_.keys, shared_.key_pipeline, shared_.keys);
    if (warp == 1) load<true>(maps_.values, shared_.value_pipeline, shared_.values);
  }

 private:
  template <bool kValues, class Tile>
  __device__ void load(const Boxes& boxes, Pipeline<T::kStages>& pipeline, Tile* tiles) {
    const int lane = threadIdx.x % 32;
    const bool has_chunk = lane < T::kKeys / kChunkKeys;
    uint32_t step = 0;  // through all of the block's jobs
    for (uint32_t n = 0; shared_.jobs.await_rows(n) > 0; ++n) {
      QueuedJob<T>& job = shared_.jobs[n];
      const Sequence s = job.sequence;
      const int head = job.kv_head;
      const int steps = uniform(job.steps);
      const int last = has_chunk ? job.mask.keys.last : -1;
      const KeyRange seen = p_.mask().keys_of_all(s);
      int first = job.first_key(0) + lane * kChunkKeys;
      TableEntry entry;
      if (first <= last) entry.read(p_, s, first);
#pragma unroll 1
      for (int i = 0; i < steps; ++i, ++step, first += T::kKeys) {
        if (!kValues) shared_.jobs.note_progress(n, i, steps);
        const int block = first <= last ? entry.block(p_, s) : kNoBlock;
        const int row = row_in_block(p_, s, first);
        if (first + T::kKeys <= last) entry.read(p_, s, first + T::kKeys);
        if (T::kPaged && kValues && first <= last && block == kNoBlock) job.report_missing_block();
        Mbarrier& full = pipeline.full[step % T::kStages];
        const auto request = [&](const CUtensorMap& map, int to_row, int from_row, int from_block) {
#pragma unroll
          for (int panel = 0; panel < Tile::kPanels; ++panel) {  // kNoBlock gives zeros
            tma_load(tiles[step % T::kStages].vectors[panel][to_row], map, 64 * panel, from_row, head, from_block, full);
          }
        };
        // A key that no query sees is masked, but such a value must be 0, since 0 x NaN is NaN.
        const bool is_clean = !kValues || (first >= seen.first && first + kChunkKeys - 1 <= seen.last);
        const bool is_whole = !T::kPaged && __all_sync(kAllLanes, !has_chunk || (is_clean && block != kNoBlock));
        pipeline.await_empty(step);
        __syncwarp();
        if (lane == 0) full.arrive_and_expect(sizeof(Tile));
        if (is_whole) {
          if (lane == 0) request(boxes.tile, 0, row, block);
          continue;
        }
        const bool goes_by_rows = block != kNoBlock && !is_clean;
        if (has_chunk && !goes_by_rows) request(boxes.chunk, lane * kChunkKeys, row, block);
        for (unsigned chunks = kValues ? __ballot_sync(kAllLanes, goes_by_rows) : 0; chunks; chunks &= chunks - 1) {
          const int chunk = __ffs(chunks) - 1;
          const auto fetch = [&](int own) { return __shfl_sync(kAllLanes, own, chunk); };
          const int own_row = fetch(row) + lane;
          const int chunk_block = fetch(block);
          const bool is_seen = seen.contains(fetch(first) + lane);
          if (lane < kChunkKeys) request(boxes.row, chunk * kChunkKeys + lane, own_row, is_seen ? chunk_block : kNoBlock);
        }
      }
    }
  }

  const Batch<T>& p_;
  const Maps& maps_;
  Shared<T>& shared_;
};

}  // namespace opreg::hopper
