// The latent kernel's tiles and shared memory.
//
// Tiles carry a job's queries, and then its keys step by step. Once a tile of keys is scored, the weights overwrite its
// rotary channels, if it has any. Values that are no view of the keys take a tile of their own. Three whole tiles do
// not fit, so each has two parts: its front, the first 128 channels, has a ring of only two, and is loaded last and
// released first.
#pragma once

#include "arch/pipeline.cuh"
#include "arch/wgmma.cuh"
#include "attention/persistent/epilogue.cuh"
#include "attention/persistent/float16_rows.cuh"
#include "attention/persistent/row_copier.cuh"
#include "attention/persistent/run_block.cuh"

namespace opreg::latent {

using namespace persistent;

constexpr int kPvWarpgroups = 2;
constexpr int kFrontChannels = 128;
constexpr int kFrontStages = 2;

template <class Base, bool kUsesTma_, bool kReadsOnce_, int kStripSteps_>
struct Traits : Base {
  static constexpr int kRows = 64;
  static constexpr int kKeys = 64;
  static constexpr bool kUsesTma = kUsesTma_;       // or else cp.async
  static constexpr bool kReadsOnce = kReadsOnce_;   // no two tiles share keys, so L2 need not keep them
  static constexpr int kStripSteps = kStripSteps_;  // see strips.cuh; 0 unless the call is batch-invariant
  static constexpr int kKeyAlignment = kUsesTma && Base::kPaged ? kChunkKeys : 1;
  static constexpr int kProducerWarps = 4;
  static constexpr int kWarps = kProducerWarps + 4 * (1 + kPvWarpgroups);
  static constexpr int kStages = Base::kFloat8 ? 2 : 3;  // of the backs; float8 needs room for staging
  static constexpr int kStagedHalves = 3;                // of float8 tiles
  static constexpr int kQueuedJobs = 8;                  // each takes at least two tiles of the ring

  using Operand = OperandOf<Base>;
  static constexpr int kChannels = ceil_div(Base::kHeadSize, 16) * 16;  // padded with zeros
  static constexpr int kBackChannels = kChannels - kFrontChannels;
  static constexpr int kWeightsAt = Base::kValueSize - kFrontChannels;  // in the back
  static constexpr int kHeldChannels = Base::kValueSize - 128;  // of the queries, in the QK warpgroup's registers
  static constexpr int kAccumulated = Base::kValueSize / kPvWarpgroups / 2;  // by a PV warpgroup's thread
  using Front = SwizzledTile<kKeys, kFrontChannels>;
  using Back = SwizzledTile<kKeys, std::max(kBackChannels, kWeightsAt + kKeys)>;
  using QueryTile = SwizzledTile<kRows, kChannels - kHeldChannels>;

  // ptxas keeps 26 registers apart from a wgmma's operands.
  static constexpr int kPvRegisters = Base::kValueSize > 256 ? 160 : 136;
  static constexpr int kQkRegisters = 168;
  static constexpr int kProducerRegisters = 512 - kQkRegisters - kPvWarpgroups * kPvRegisters;

  static_assert(Base::kValueSize % (128 * kPvWarpgroups) == 0 && Back::kPanels == kWeightsAt / 64 + 1);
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

// float8 rows as they arrive.
template <class T, bool kFloat8 = T::kFloat8>
struct Staging {};

template <class T>
struct Staging<T, true> {
  uint4 halves[T::kStagedHalves][ceil_div(T::kChannels, 64)][kGatheredRows * 64 / 16];
};

template <class T>
struct Shared {
  union {
    BatchSummary<T> summary;  // before the first job
    typename T::Front fronts[kFrontStages];
  };
  typename T::Back backs[T::kStages];
  typename T::QueryTile queries;  // the channels that the QK warpgroup's registers do not hold
  Staging<T> staging;
  Pipeline<kFrontStages> front_pipeline;
  Pipeline<T::kStages> back_pipeline;
  Mbarrier scored[T::kStages];   // the QK warpgroup is done with the tile, and the PV warpgroups release it
  Mbarrier pv_turn[T::kStages];  // by step: they may issue their wgmmas
  JobQueue<T> jobs;
  PlannedBatch planned;
  float rescales[T::kStages][T::kRows];  // what the accumulator is multiplied by before a tile's values are added
  float2 max_and_sum[2][T::kRows];       // of even and odd strips; the two fronts never span three strips' ends

  // By one thread. With the TMA each loader warp arrives once, and else each of its threads for each half of a tile.
  __device__ void init() {
    constexpr int kArrivals = T::kUsesTma ? 1 : 2 * 32;
    front_pipeline.init(kArrivals, 4 * kPvWarpgroups);
    back_pipeline.init(2 * kArrivals, 4 * kPvWarpgroups);
    for (Mbarrier& barrier : scored) barrier.init(kWarpgroupThreads);
    for (Mbarrier& barrier : pv_turn) barrier.init(4);
    jobs.init();
  }

  __device__ typename T::Front& front(uint32_t tile) { return fronts[tile % kFrontStages]; }
  __device__ typename T::Back& back(uint32_t tile) { return backs[tile % T::kStages]; }
};

// Where the strip ends that begins with step `start` of the job. Without strips, a job is one.
template <class T>
__device__ int stop_of_strip(const QueuedJob<T>& job, int start) {
  if constexpr (T::kStripSteps > 0) {
    const int passed = (job.first_step() + start) % T::kStripSteps;
    return min(uniform(job.steps), start - passed + T::kStripSteps);
  }
  return uniform(job.steps);
}

// The first of a consumer thread's two rows.
__device__ inline int own_row() {
  const unsigned thread = fresh_thread_index();
  return thread % kWarpgroupThreads / 32 * 16 + thread % 32 / 4;
}

}  // namespace opreg::latent
