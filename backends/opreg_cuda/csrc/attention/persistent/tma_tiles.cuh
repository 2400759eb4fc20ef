// A job's tiles of keys or values through the TMA, by one warp. Lane i looks up chunk i of each tile.
#pragma once

#include "arch/pipeline.cuh"
#include "arch/tensor_map.cuh"
#include "attention/paged_kv.cuh"
#include "attention/persistent/queue.cuh"

namespace opreg::persistent {

// A tensor in boxes of a chunk; of a single row; and of a whole tile, which is faster where a block holds one.
template <class T>
struct Boxes {
  CUtensorMap chunk, row, tile;
  bool has_tiles;

  Boxes(const Heads<typename T::Stored>& heads, int size, bool has_rows)
      : chunk(tensor_map(heads, size, kChunkKeys)), has_tiles(!T::kPaged || heads.inners >= T::kKeys) {
    if (has_rows) row = tensor_map(heads, size, 1);
    if (has_tiles) tile = tensor_map(heads, size, T::kKeys);
  }

  __device__ void prefetch() const { tma_prefetch_map(has_tiles ? tile : chunk); }
};

template <class T>
class TmaTiles {
 public:
  __device__ TmaTiles(const JobParams<T>& p, QueuedJob<T>& job)
      : p_(p), job_(job), first_(job.first_key(0) + lane() * kChunkKeys) {
    if (is_needed(first_)) entry_.read(p, job.sequence, first_);
  }

  // Looks up the next step's chunks.
  __device__ void advance() {
    block_ = is_needed(first_) ? entry_.block(p_, job_.sequence) : kNoBlock;
    first_ += T::kKeys;
    if (is_needed(first_)) entry_.read(p_, job_.sequence, first_);
  }

  // Requests kPanels of that step from `channel` on, to `to`. It arrives once at the pipeline's barrier for `step`.
  // A key that no query sees is masked, but such a value must become 0, since 0 x NaN is NaN.
  template <bool kHasValues, int kPanels, int kStages>
  __device__ void request(const Boxes<T>& boxes, int channel, uint4* to, Pipeline<kStages>& pipeline,
                          uint32_t step) const {
    const int first = first_ - T::kKeys;
    const int row = row_in_block(p_, job_.sequence, first);
    const int head = job_.kv_head;
    const KeyRange readable = job_.mask.readable(p_, job_);
    Mbarrier& full = pipeline.full[step % kStages];
    const auto load = [&](const CUtensorMap& map, int to_row, int from_row, int block) {  // kNoBlock gives zeros
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) {
        tma_load(to + 8 * (panel * T::kKeys + to_row), map, channel + 64 * panel, from_row, head, block, full);
      }
    };
    const bool is_doubtful = first < readable.first || first + kChunkKeys - 1 > readable.last;
    const bool goes_by_rows = kHasValues && is_needed(first) && (is_doubtful || block_ == kNoBlock);
    const bool is_in_run = block_ != kNoBlock && !goes_by_rows && row >= lane() * kChunkKeys;
    const bool is_whole = boxes.has_tiles && __all_sync(kAllLanes, !has_chunk() || is_in_run);
    pipeline.await_empty(step);
    if (is_whole && lane() == 0) load(boxes.tile, 0, row, block_);
    if (!is_whole && has_chunk() && !goes_by_rows) load(boxes.chunk, lane() * kChunkKeys, row, block_);
    for (unsigned chunks = kHasValues ? __ballot_sync(kAllLanes, goes_by_rows) : 0; chunks; chunks &= chunks - 1) {
      const int chunk = __ffs(chunks) - 1;
      const auto fetch = [&](int own) { return __shfl_sync(kAllLanes, own, chunk); };
      const int own_row = fetch(row) + lane();
      const int block = fetch(block_);
      const int key = fetch(first) + lane() % kChunkKeys;
      const bool is_seen = T::kHasTokenMasks ? job_.mask.is_seen(p_, job_, key) : readable.contains(key);
      if (is_seen && block == kNoBlock) job_.report_missing_block();
      if (lane() < kChunkKeys) load(boxes.row, chunk * kChunkKeys + lane(), own_row, is_seen ? block : kNoBlock);
    }
    __syncwarp();
    if (lane() == 0) full.arrive_and_expect(kPanels * T::kKeys * 128);
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }
  __device__ static bool has_chunk() { return lane() < T::kKeys / kChunkKeys; }
  __device__ bool is_needed(int key) const { return has_chunk() && key <= job_.mask.keys.last; }

  const JobParams<T>& p_;
  QueuedJob<T>& job_;
  int first_;  // key of this lane's chunk in the step that `advance` turns to next
  int block_;
  TableEntry entry_;
};

// What a kernel that loads with the TMA is launched with besides, or with kUsesTma false nothing.
template <class T, bool kUsesTma = T::kUsesTma>
struct TensorMaps {
  TensorMaps(const Params<T>&, bool, bool) {}
  __device__ void prefetch() const {}
};

template <class T>
struct TensorMaps<T, true> {
  Boxes<T> keys, values;

  // With `has_values` false, the keys stand in for them.
  TensorMaps(const Params<T>& p, bool keys_hold_values, bool has_values)
      : keys(p.key, T::kHeadSize, keys_hold_values),
        values(has_values ? Boxes<T>(p.value, T::kValueSize, true) : keys) {}

  __device__ void prefetch() const {
    keys.prefetch();
    values.prefetch();
  }
};

}  // namespace opreg::persistent
