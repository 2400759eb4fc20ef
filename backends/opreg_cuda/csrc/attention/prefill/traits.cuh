// The tile sizes of Hopper's prefill. A block has one producer warpgroup and two consumer warpgroups.
#pragma once

#include "arch/wgmma.cuh"

namespace opreg::prefill {

constexpr int kConsumers = 2;                         // warpgroups
constexpr int kConsumerRows = 64;                     // of one wgmma
constexpr int kJobRows = kConsumers * kConsumerRows;  // (token, query head) pairs
constexpr int kConsumerThreads = kConsumers * kWarpgroupThreads;
constexpr int kConsumerWarps = kConsumerThreads / 32;
constexpr int kThreads = kWarpgroupThreads + kConsumerThreads;
constexpr int kProducerRegisters = 40;
constexpr int kConsumerRegisters = 232;

// As many keys in a tile, and as many tiles in flight, as registers and shared memory allow.
template <class T>
constexpr int kTileKeys = T::kLargerSize > 128 ? 80 : 128;
template <class T>
constexpr int kStages = T::kLargerSize > 64 ? 2 : 3;

template <class T>
using QueryTile = SwizzledTile<kConsumerRows, T::kHeadSize>;
template <class T>
using KeyTile = SwizzledTile<kTileKeys<T>, T::kHeadSize>;
template <class T>
using ValueTile = SwizzledTile<kTileKeys<T>, T::kValueSize>;

}  // namespace opreg::prefill
