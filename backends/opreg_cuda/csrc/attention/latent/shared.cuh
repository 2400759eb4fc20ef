// The latent kernel's tiles and shared memory.
//
// One ring of tiles carries a job's queries, and then its keys step by step. Once a tile of keys is scored, the weights
// overwrite its last panel, which held the rotary channels. Values that are no view of the keys take a tile of their own.
#pragma once

#include "arch/pipeline.cuh"
#include "arch/wgmma.cuh"
#include "attention/persistent/float16_rows.cuh"
#include "attention/persistent/key_lookup.cuh"
#include "attention/persistent/tile_copier.cuh"

namespace opreg::latent {

using namespace persistent;

constexpr int kAdders = 2;

template <class Base, bool kHasTokenMasks_>
struct Traits : Base {
  static constexpr int kRows = 64;
  static constexpr int kKeys = 64;
  static constexpr int kKeyAlignment = 1;
  static constexpr bool kHasTokenMasks = kHasTokenMasks_;
  static constexpr int kWarps = 4 * (2 + kAdders);
  static constexpr int kStagedSteps = Base::kQuantised ? 2 : 0;  // together as large as a stage
  static constexpr int kStages = 3 - kStagedSteps / 2;
  static constexpr int kQueuedJobs = 8;  // each takes at least two tiles of the ring

  using Operand = OperandOf<Base>;
  static constexpr int kChannels = ceil_div(Base::kHeadSize, 16) * 16;  // padded with zeros
  static constexpr int kRotaryPanel = Base::kValueSize / 64;
  using Tile = SwizzledTile<kKeys, kChannels>;
  using KeyCopier = TileCopier<typename Base::Stored, kKeys, kChannels>;

  static constexpr int kProducerRegisters = TUNE_REGS;
  static constexpr int kAdderRegisters = Base::kValueSize > 384 ? TUNE_ADDER : 136;
  static constexpr int kScorerRegisters = 512 - kProducerRegisters - kAdders * kAdderRegisters;

  static_assert(Base::kValueSize % (64 * kAdders) == 0 && Tile::kPanels == kRotaryPanel + 1);
};

template <class T>
struct LatentBatch : Batch<T> {
  bool has_own_values;

  LatentBatch(const Arguments& arguments, int blocks) : Batch<T>(arguments, blocks) {
    const auto& key = this->key;
    const auto& value = this->value;
    has_own_values = key.data != value.data || (key.outers > 1 && key.outer_stride != value.outer_stride) ||
                     (key.inners > 1 && key.inner_stride != value.inner_stride) ||
                     (key.count > 1 && key.head_stride != value.head_stride);
  }
};

// float8 tiles as they arrive.
template <class T, bool kQuantised = T::kQuantised>
struct Staging {};

template <class T>
struct Staging<T, true> {
  typename T::KeyCopier::Staged tiles[T::kStagedSteps];
};

template <class T>
struct Shared {
  typename T::Tile ring[T::kStages];
  SwizzledTile<T::kRows, 64> rotary_queries;  // the scorer's registers hold only the other channels
  Staging<T> staging;
  Pipeline<T::kStages> pipeline;
  Mbarrier scored[T::kStages];  // the scorer is done with the tile, and the adders release it
  JobQueue<T> jobs;
  float rescales[T::kStages][T::kRows];  // what the accumulator is multiplied by before a tile's values are added
  union {
    Survey surveys[T::kWarps];
    float2 max_and_sum[2][T::kRows];  // of even and odd jobs; three stages never span three jobs' ends
  };

  // By one thread.
  __device__ void init() {
    pipeline.init(kWarpgroupThreads, 4 * kAdders);
    for (Mbarrier& barrier : scored) barrier.init(4);
    jobs.init();
  }

  __device__ typename T::Tile& operator[](uint32_t tile) { return ring[tile % T::kStages]; }
};

// The first of a consumer thread's two rows.
__device__ inline int own_row() {
  const unsigned thread = fresh_thread_index();
  return thread % kWarpgroupThreads / 32 * 16 + thread % 32 / 4;
}

}  // namespace opreg::latent
