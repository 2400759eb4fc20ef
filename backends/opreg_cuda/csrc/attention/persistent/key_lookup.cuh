// Where one key of each of a job's steps lies, for a loader's lane. The block table is read a step ahead.
#pragma once

#include "attention/paged_kv.cuh"
#include "attention/persistent/producer.cuh"

namespace opreg::persistent {

struct KeyPlace {
  int block;  // kNoBlock if the key is not to be read
  int row;

  template <class Stored>
  __device__ const Stored* in(const Heads<Stored>& cache, const Job& job) const {
    return block == kNoBlock ? nullptr : cache.at(block, row, job.kv_head);
  }
};

template <class T>
class KeyLookup {
 public:
  __device__ KeyLookup(const Batch<T>& p, const QueuedJob<T>& job, int key_in_step)
      : key_(job.first_key(0) + key_in_step) {
    if (key_ <= job.mask.keys.last) entry_.read(p, job.sequence, key_);
  }

  __device__ KeyPlace next(const Batch<T>& p, const QueuedJob<T>& job) {
    const bool is_seen = job.mask.is_seen(p, job, key_);
    const KeyPlace place{is_seen ? entry_.block(p, job.sequence) : kNoBlock, row_in_block(p, job.sequence, key_)};
    key_ += T::kKeys;
    if (key_ <= job.mask.keys.last) entry_.read(p, job.sequence, key_);
    if (T::kPaged && is_seen && place.block == kNoBlock) report_missing_block(p, job.sequence);
    return place;
  }

 private:
  int key_;
  TableEntry entry_;
};

}  // namespace opreg::persistent
