// Keys and values reach shared memory through the TMA, a chunk at a time. One warp of the producer loads the keys
// and one the values, so that neither waits for the other's buffer. Lane i loads chunk i of each tile.
#pragma once

#include "arch/tensor_map.cuh"
#include "attention/hopper/shared.cuh"

namespace opreg::hopper {

template <class T>
class TmaLoader {
 public:
  static constexpr int kWarps = 2;
  static constexpr int kArrivals = 1;

  // Boxes of a chunk, or without pages of a whole step; and of single values.
  struct Maps {
    CUtensorMap keys, values, value_rows;

    explicit Maps(const Params<T>& p)
        : keys(tensor_map(p.key, T::kHeadSize, kBoxKeys)),
          values(tensor_map(p.value, T::kValueSize, kBoxKeys)),
          value_rows(tensor_map(p.value, T::kValueSize, 1)) {}

    __device__ void prefetch() const {
      tma_prefetch_map(keys);
      tma_prefetch_map(values);
    }
  };

  __device__ TmaLoader(const Batch<T>& p, const Maps& maps, Shared<T>& shared) : p_(p), maps_(maps), shared_(shared) {}

  __device__ void load(const QueuedJob<T>& job) {
    if (uniform(threadIdx.x / 32) == 0) {
      load<false>(job, shared_.key_pipeline, shared_.keys);
    } else {
      load<true>(job, shared_.value_pipeline, shared_.values);
    }
  }

  __device__ void finish() {}

 private:
  static constexpr int kBoxKeys = T::kPaged || !TUNE_BOX ? kChunkKeys : T::kKeys;

  template <bool kValues, class Tile>
  __device__ void load(const QueuedJob<T>& job, Pipeline<T::kStages>& pipeline, Tile* tiles) {
    const Sequence s = job.sequence;
    const int head = job.kv_head;
    const int lane = threadIdx.x % 32;
    const bool has_box = lane < T::kKeys / kBoxKeys;
    const int last = job.mask.keys.last;
    const KeyRange seen = p_.mask().keys_of_all(s);
    int first = job.first_key(0) + lane * kBoxKeys;
    TableEntry entry;
    if (has_box && first <= last) entry.read(p_, s, first);
#pragma unroll 1
    for (int left = uniform(job.steps); left > 0; --left, ++step_, first += T::kKeys) {
      const bool is_needed = has_box && first <= last;
      const int block = is_needed ? entry.block(p_, s) : kNoBlock;
      const int row = row_in_block(p_, s, first);
      if (has_box && first + T::kKeys <= last) entry.read(p_, s, first + T::kKeys);
      if (kValues && is_needed && block == kNoBlock) report_missing_block(p_, s);
      Mbarrier& full = pipeline.full[step_ % T::kStages];
      pipeline.await_empty(step_);
      if (lane == 0) full.arrive_and_expect(sizeof(Tile));
      __syncwarp();

      const auto request = [&](const CUtensorMap& map, int to_row, int from_row, int from_block) {
#pragma unroll
        for (int panel = 0; panel < Tile::kPanels; ++panel) {  // kNoBlock gives zeros
          tma_load(tiles[step_ % T::kStages].vectors[panel][to_row], map, 64 * panel, from_row, head, from_block, full);
        }
      };
      // A key that no query sees is masked, but such a value must be 0, since 0 x NaN is NaN. Rows past the end of the
      // tensor arrive as zeros anyway.
      const bool ends_tensor = !T::kPaged && s.k_start + s.keys == p_.key.inners;
      const bool is_clean = first >= seen.first && (first + kBoxKeys - 1 <= seen.last || ends_tensor);
      const bool goes_by_rows = kValues && block != kNoBlock && !is_clean;
      if (has_box && !goes_by_rows) request(kValues ? maps_.values : maps_.keys, lane * kBoxKeys, row, block);
      for (unsigned boxes = kValues ? __ballot_sync(kAllLanes, goes_by_rows) : 0; boxes; boxes &= boxes - 1) {
        const int box = __ffs(boxes) - 1;
        const auto fetch = [&](int own) { return __shfl_sync(kAllLanes, own, box); };
        const int box_first = fetch(first);
        const int box_row = fetch(row);
        const int box_block = fetch(block);
        for (int i = lane; i < kBoxKeys; i += 32) {
          request(maps_.value_rows, box * kBoxKeys + i, box_row + i, seen.contains(box_first + i) ? box_block : kNoBlock);
        }
      }
    }
  }

  const Batch<T>& p_;
  const Maps& maps_;
  Shared<T>& shared_;
  uint32_t step_ = 0;  // through all of the block's jobs
};

}  // namespace opreg::hopper
