// Keys and values reach shared memory through cp.async. Each key's address is looked up by itself, so a block may have
// any size, and a key that no row sees is not read. Each warp of the producer takes a quarter of a step's keys.
//
// float8 lands in a staging area first. Some steps later, the thread that copied a piece widens it into the tile.
#pragma once

#include <numeric>

#include "attention/hopper/scheduler.cuh"

namespace opreg::hopper {

template <class T>
class CopyLoader {
 public:
  static constexpr int kWarps = 4;
  static constexpr int kArrivals = T::kQuantised ? kWarps : 32 * kWarps;

  struct Maps {
    explicit Maps(const Params<T>&) {}
    __device__ void prefetch() const {}
  };

  __device__ CopyLoader(const Batch<T>& p, const Maps&, Shared<T>& shared) : p_(p), shared_(shared) {}

  __device__ void load(const QueuedJob<T>& job) {
    const Sequence& s = job.sequence;
    const int last = job.mask.keys.last;
    int key = job.mask.keys.first + threadIdx.x / 32 * kWarpKeys + threadIdx.x % 32 % kWarpKeys;
    TableEntry entry;
    if (key <= last) entry.read(p_, s, key);
#pragma unroll 1
    for (int left = uniform(job.steps); left > 0; --left, ++step_, key += T::kKeys) {
      const bool is_seen = job.mask.is_seen(p_, job, key);
      const int block = is_seen ? entry.block(p_, s) : kNoBlock;
      const int row = row_in_block(p_, s, key);
      if (key + T::kKeys <= last) entry.read(p_, s, key + T::kKeys);
      if (is_seen && block == kNoBlock) report_missing_block(p_, s);
      request<false>(block == kNoBlock ? nullptr : p_.key.at(block, row, job.kv_head));
      request<true>(block == kNoBlock ? nullptr : p_.value.at(block, row, job.kv_head));
    }
  }

  __device__ void finish() {
    if constexpr (T::kQuantised) {
#pragma unroll 1
      for (int i = 0; i < T::kStagedSteps; ++i, ++step_) {
        widen<false>();
        cp_async_commit();
        widen<true>();
        cp_async_commit();
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  using Stored = typename T::Stored;
  static constexpr int kWarpKeys = T::kKeys / kWarps;
  static constexpr int kPiece = 16 / sizeof(Stored);  // elements
  static constexpr int kLanesPerRow = 64 / kPiece;    // so they cover a panel
  static constexpr int kRowsPerPass = 32 / kLanesPerRow;
  static constexpr int kPasses = kWarpKeys / kRowsPerPass;
  template <int kPanels>  // whose loads from the staging area overlap
  static constexpr int kPassesAtOnce = std::gcd(kPasses, std::max(TUNE_ATONCE / kPanels, 1));
  static_assert(kWarpKeys <= 32 && kWarpKeys % kRowsPerPass == 0);

  template <bool kValues, class Pair>
  __device__ static auto& either(Pair& pair) {
    if constexpr (kValues) {
      return pair.values;
    } else {
      return pair.keys;
    }
  }

  __device__ static unsigned row_in_warp(int pass) { return pass * kRowsPerPass + threadIdx.x % 32 / kLanesPerRow; }
  __device__ static unsigned row_in_tile(int pass) { return threadIdx.x / 32 * kWarpKeys + row_in_warp(pass); }

  // Calls `visit(panel, channel)` for this lane's pieces of a row. Keys are padded with zeros, as the queries are.
  template <bool kValues, class Visit>
  __device__ static void for_own_pieces(Visit visit) {
    constexpr int kChannels = kValues ? T::kValueSize : T::kKeyChannels;
#pragma unroll
    for (int panel = 0; 64 * panel < kChannels; ++panel) {
      const int channel = 64 * panel + threadIdx.x % kLanesPerRow * kPiece;
      if (64 * panel + 64 <= kChannels || channel < kChannels) visit(panel, channel);
    }
  }

  template <bool kValues>
  __device__ uint4* staged(int pass, int panel) const {
    return &either<kValues>(shared_.staging)[step_ % T::kStagedSteps][panel * kPasses + pass][threadIdx.x];
  }

  // `own_row` is where this lane's key or value lies, or nullptr for zeros.
  template <bool kValues>
  __device__ void request(const Stored* own_row) {
    auto& pipeline = kValues ? shared_.value_pipeline : shared_.key_pipeline;
    if constexpr (T::kQuantised) {
      widen<kValues>();
    } else {
      pipeline.await_empty(step_);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const uintptr_t address = __shfl_sync(kAllLanes, reinterpret_cast<uintptr_t>(own_row), row_in_warp(pass));
      for_own_pieces<kValues>([&](int panel, int channel) {
        uint4* to = either<kValues>(shared_)[step_].at(panel, row_in_tile(pass), threadIdx.x % kLanesPerRow);
        if constexpr (T::kQuantised) to = staged<kValues>(pass, panel);
        const bool is_padding = !kValues && T::kHeadSize < T::kKeyChannels && channel >= T::kHeadSize;
        cp_async_or_zero(to, reinterpret_cast<const Stored*>(address) + channel, address && !is_padding);
      });
    }
    if constexpr (T::kQuantised) {
      cp_async_commit();
    } else {
      pipeline.full[step_ % T::kStages].arrive_after_copies();
    }
  }

  // Empties the present step's place in the staging area.
  template <bool kValues>
  __device__ void widen() {
    if (step_ < T::kStagedSteps) return;
    const uint32_t step = step_ - T::kStagedSteps;
    auto& pipeline = kValues ? shared_.value_pipeline : shared_.key_pipeline;
    cp_async_wait<2 * T::kStagedSteps - 1>();
    pipeline.await_empty(step);
    constexpr int kPanels = ceil_div(kValues ? T::kValueSize : T::kKeyChannels, 64);
    constexpr int kAtOnce = kPassesAtOnce<kPanels>;
#pragma unroll
    for (int first = 0; first < kPasses; first += kAtOnce) {
      Vector<Stored, 16> pieces[kAtOnce][kPanels];
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        for_own_pieces<kValues>([&](int panel, int) {
          pieces[i][panel] = Vector<Stored, 16>::load(reinterpret_cast<Stored*>(staged<kValues>(first + i, panel)));
        });
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        for_own_pieces<kValues>([&](int panel, int) {
#pragma unroll
          for (int half = 0; half < 2; ++half) {
            const auto pair = [&](int j) { return pair_of<float16>(pieces[i][panel], 4 * half + j); };
            uint4* to = either<kValues>(shared_)[step].at(panel, row_in_tile(first + i), threadIdx.x % 4 * 2 + half);
            *to = {pair(0), pair(1), pair(2), pair(3)};
          }
        });
      }
    }
    if (TUNE_FENCE) fence_async_proxy();
    __syncwarp();
    if (threadIdx.x % 32 == 0) pipeline.full[step % T::kStages].arrive();
  }

  const Batch<T>& p_;
  Shared<T>& shared_;
  uint32_t step_ = 0;  // the next to request, through all of the block's jobs
};

}  // namespace opreg::hopper
