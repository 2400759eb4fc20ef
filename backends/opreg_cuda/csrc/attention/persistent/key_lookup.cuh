// Where a lane's keys lie. The block table is read one key ahead.
#pragma once

#include "attention/paged_kv.cuh"
#include "attention/persistent/queue.cuh"

namespace opreg::persistent {

template <class T>
class KeyLookup {
 public:
  __device__ void look_ahead(const Params<T>& p, const QueuedJob<T>& job, int key) {
    if (key <= job.mask.keys.last) entry_.read(p, job.sequence, key);
  }

  // The row of `key`, which was looked ahead to, or nullptr if it is not to be read.
  template <class Stored>
  __device__ const Stored* find(const JobParams<T>& p, const Heads<Stored>& cache, QueuedJob<T>& job, int key) {
    const bool is_seen = job.mask.is_seen(p, job, key);
    const int block = entry_.block(p, job.sequence);
    if (T::kPaged && is_seen && block == kNoBlock) job.report_missing_block();
    const Stored* row = cache.data + uint64_t{static_cast<uint32_t>(block)} * cache.outer_stride +
                        uint64_t{static_cast<uint32_t>(row_in_block(p, job.sequence, key))} * cache.inner_stride +
                        uint64_t{static_cast<uint32_t>(job.kv_head)} * cache.head_stride;
    return is_seen && block != kNoBlock ? row : nullptr;
  }

 private:
  TableEntry entry_;
};

}  // namespace opreg::persistent
