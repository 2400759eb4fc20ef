// Keys and values reach shared memory through cp.async. Each key's address is looked up by itself, so a block may have
// any size, and a key that no row sees is not read.
//
// A unit is 32 rows of a tile. Units are counted through each step's keys and then its values, and on through all of
// the block's jobs. The loader warps take them in turn. A warp widens float8 or codes when it needs its staging area
// again, or has nothing more to request.
#pragma once

#include "attention/hopper/shared.cuh"
#include "attention/persistent/key_lookup.cuh"

namespace opreg::hopper {

template <class T>
class CopyLoader {
  static constexpr int kLoaderWarps = T::kProducerWarps - 1;
  static constexpr unsigned kTileUnits = ceil_div(T::kKeys, kGatheredRows);
  static constexpr unsigned kStepUnits = 2 * kTileUnits;

 public:
  static constexpr int kArrivals = 32 * kTileUnits;

  __device__ CopyLoader(const Batch<T>& p, Shared<T>& shared) : p_(p), shared_(shared) {}

  __device__ void run(int warp) {
    uint32_t unit = warp;
    uint32_t oldest = warp;   // of the units that are staged
    uint32_t first_step = 0;  // of job n
    for (uint32_t n = 0; shared_.jobs.await_rows(n) > 0; ++n) {
      QueuedJob<T>& job = shared_.jobs[n];
      const int steps = uniform(job.steps);
      const auto key_of = [&](uint32_t unit) {
        return job.first_key(unit / kStepUnits - first_step) + unit % kTileUnits * kGatheredRows + threadIdx.x % 32;
      };
      KeyLookup<T> keys;
      keys.look_ahead(p_, job, key_of(unit));
#pragma unroll 1
      for (; unit / kStepUnits < first_step + steps; unit += kLoaderWarps) {
        shared_.jobs.note_progress(n, unit / kStepUnits - first_step, steps,
                                   (unit % kStepUnits | threadIdx.x % 32) == 0);
        const int key = key_of(unit);
        if (is_of_values(unit)) {
          const Stored* row = keys.find(p_, p_.value, job, key);
          keys.look_ahead(p_, job, key_of(unit + kLoaderWarps));
          request<typename T::ValueCopier>(unit, row, header_at(p_.value, row, job, key), T::kValueSize,
                                           shared_.value_pipeline, shared_.values);
        } else {
          const Stored* row = keys.find(p_, p_.key, job, key);
          keys.look_ahead(p_, job, key_of(unit + kLoaderWarps));
          request<typename T::KeyCopier>(unit, row, header_at(p_.key, row, job, key), T::kHeadSize,
                                         shared_.key_pipeline, shared_.keys);
        }
        if constexpr (T::kNarrow) {
          if (unit - oldest == (T::kStagedUnits - 1) * kLoaderWarps) widen<T::kStagedUnits - 1>(oldest);
        }
      }
      first_step += steps;
      if constexpr (T::kNarrow) {
#pragma unroll 1
        while (oldest != unit && !(shared_.jobs.is_published(n + 1) && shared_.jobs.await_rows(n + 1) > 0))
          widen<0>(oldest);
      }
    }
    cp_async_commit();
    cp_async_wait<0>();
  }

 private:
  using Stored = typename T::Stored;
  static_assert(kStepUnits >= kLoaderWarps && (!T::kNarrow || T::kKeys % kGatheredRows == 0));

  __device__ static bool is_of_values(uint32_t unit) { return unit % kStepUnits >= kTileUnits; }

  template <class Tile>
  __device__ static uint4* place_of(uint32_t unit, Tile* tiles) {
    return tiles[unit / kStepUnits % T::kStages].vectors[0][unit % kTileUnits * kGatheredRows];
  }

  __device__ uint4* staging_of(uint32_t unit) const {
    return shared_.staging.units[unit % (kLoaderWarps * T::kStagedUnits)];
  }

  __device__ const Stored* header_at(const Heads<Stored>& cache, const Stored* row, const Job& job, int key) const {
    return T::kPacked ? header_of(cache, row, row_in_block(p_, job.sequence, key)) : nullptr;
  }

  template <class Copier, class Tile>
  __device__ void request(uint32_t unit, const Stored* row, const Stored* header, int size,
                          Pipeline<T::kStages>& pipeline, Tile* tiles) {
    if constexpr (T::kNarrow) {
      Copier::stage(row, size, staging_of(unit), header);
      cp_async_commit();
    } else {
      pipeline.await_empty(unit / kStepUnits);
      const int rows = T::kKeys % kGatheredRows ? T::kKeys - unit % kTileUnits * kGatheredRows : kGatheredRows;
      Copier::copy(row, size, place_of(unit, tiles), rows);
      pipeline.full[unit / kStepUnits % T::kStages].arrive_after_copies();
    }
  }

  // The oldest unit, after which at least kLater were requested.
  template <int kLater>
  __device__ void widen(uint32_t& oldest) {
    const uint32_t unit = oldest;
    oldest += kLoaderWarps;
    auto& pipeline = is_of_values(unit) ? shared_.value_pipeline : shared_.key_pipeline;
    cp_async_wait<kLater>();
    pipeline.await_empty(unit / kStepUnits);
    if constexpr (std::is_same_v<typename T::KeyCopier, typename T::ValueCopier>) {
      T::KeyCopier::template widen<typename T::Operand>(
          staging_of(unit), is_of_values(unit) ? place_of(unit, shared_.values) : place_of(unit, shared_.keys));
    } else if (is_of_values(unit)) {
      T::ValueCopier::template widen<typename T::Operand>(staging_of(unit), place_of(unit, shared_.values));
    } else {
      T::KeyCopier::template widen<typename T::Operand>(staging_of(unit), place_of(unit, shared_.keys));
    }
    fence_async_proxy();
    pipeline.full[unit / kStepUnits % T::kStages].arrive();
  }

  const Batch<T>& p_;
  Shared<T>& shared_;
};

}  // namespace opreg::hopper
