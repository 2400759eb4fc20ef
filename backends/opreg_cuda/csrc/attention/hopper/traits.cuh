// The tiles of Hopper's kernel. A block has one or two producer warpgroups and two consumer warpgroups. hopper.py
// chooses the sizes.
#pragma once

#include "arch/wgmma.cuh"
#include "attention/paged_kv.cuh"
#include "attention/persistent/float16_rows.cuh"
#include "attention/persistent/row_copier.cuh"

namespace opreg::hopper {

using namespace persistent;

constexpr int kConsumers = 2;      // warpgroups
constexpr int kConsumerRows = 64;  // of one wgmma
constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
constexpr int kConsumerWarps = kConsumerThreads / 32;

template <class Base, int kKeys_, int kStages_, int kLoaders, int kStagedUnits_, bool kUsesTma_, bool kReadsOnce_,
          bool kScaled_, int kStripSteps_>
struct Traits : Base {
  static constexpr int kRows = kConsumers * kConsumerRows;
  static constexpr int kProducerWarps = kLoaders + 1;  // and the scheduler
  static constexpr int kWarps = kProducerWarps + kConsumerWarps;
  static constexpr int kKeys = kKeys_;                // of one step
  static constexpr int kStages = kStages_;            // steps whose keys and values are in shared memory
  static constexpr int kStagedUnits = kStagedUnits_;  // of 32 narrow rows, that each loader warp has on their way
  static constexpr bool kUsesTma = kUsesTma_;         // or else cp.async
  static constexpr bool kReadsOnce = kReadsOnce_;     // no two tiles share keys, so L2 need not keep them
  static constexpr bool kScaled = kScaled_;           // also on a 16-bit copy of a float8 cache
  static constexpr int kStripSteps = kStripSteps_;    // see strips.cuh; 0 unless the call is batch-invariant
  static constexpr int kKeyAlignment = kUsesTma && Base::kPaged ? kChunkKeys : 1;
  static constexpr int kQueuedJobs = 16;

  using Operand = OperandOf<Base>;
  static constexpr int kKeyChannels = ceil_div(Base::kHeadSize, 16) * 16;  // padded with zeros
  static constexpr int kValueChannels = wgmma_columns(Base::kValueSize);
  static constexpr int kAccumulated = kValueChannels / 2;  // by a consumer's thread

  using QueryTile = SwizzledTile<kConsumerRows, kKeyChannels>;
  using KeyTile = SwizzledTile<kKeys, kKeyChannels>;
  using ValueTile = SwizzledTile<kKeys, kValueChannels>;
  using KeyCopier = RowCopier<typename Base::Keys, kKeys, kKeyChannels, kReadsOnce, Base::kPacked ? 2 : 4>;
  using ValueCopier = RowCopier<typename Base::Values, kKeys, Base::kValueSize, kReadsOnce, Base::kPacked ? 2 : 4>;

  static constexpr int kProducerRegisters = kProducerWarps > 4 ? 48 : Base::kValueSize > 128 ? 40 : 56;
  static constexpr int kConsumerRegisters =
      kProducerWarps == 4 ? (504 - kProducerRegisters) / 2 : 256 - kProducerRegisters;

  static_assert(kStages + kStagedUnits + 4 <= kQueuedJobs);
  static_assert(!kUsesTma || !Base::kNarrow);
};

}  // namespace opreg::hopper
