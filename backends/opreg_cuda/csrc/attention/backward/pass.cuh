// What a pass is built for, launched with, and keeps in shared memory.
//
// Either side has two tensors. Its `factors` make the scores: Q or K. Its `mates` make dP: dO or V.
#pragma once

#include "arch/pipeline.cuh"
#include "arch/tensor_map.cuh"
#include "arch/wgmma.cuh"
#include "attention/backward/call.cuh"

namespace opreg::backward {

constexpr int kConsumerRows = 64;  // of one wgmma
constexpr int kConsumerWarps = kOwnedRows / 16;
constexpr int kThreads = kWarpgroupThreads + 32 * kConsumerWarps;

// attention_backward.py chooses the sizes.
template <class Base_, Side kSide_, int kStep_, int kStages_, int kOwnedStages_>
struct PassTraits : Base_ {
  using Base = Base_;
  static constexpr Side kSide = kSide_;
  static constexpr bool kOwnsKeys = kSide == kOfKeys;
  static constexpr Side kStreamed = kOwnsKeys ? kOfQueries : kOfKeys;
  static constexpr int kStep = kStep_;                // streamed rows
  static constexpr int kStages = kStages_;            // steps in shared memory
  static constexpr int kOwnedStages = kOwnedStages_;  // jobs in shared memory
  static constexpr int kFactorChannels = wgmma_columns(Base::kHeadSize);
  static constexpr int kMateChannels = wgmma_columns(Base::kValueSize);
};

template <class T>
struct Pass {
  using Rows = Heads<typename T::Element>;

  CUtensorMap owned_factors, owned_mates, streamed_factors, streamed_mates;
  void* grad_factors;  // contiguous, with a head's `parts` side by side. If there are several, they are float32
  void* grad_mates;
  int parts;    // jobs that share a tile and a head, and each take a share of its steps
  int heads;    // of the owned side
  int section;  // heads whose jobs are drawn together

  Pass(const Call<typename T::Base>& p, Tensor grad_factors, Tensor grad_mates, int parts, int blocks)
      : owned_factors(tensor_map(T::kOwnsKeys ? p.key : p.query, T::kHeadSize, kOwnedRows)),
        owned_mates(tensor_map(T::kOwnsKeys ? p.value : p.grad_out, T::kValueSize, kOwnedRows)),
        streamed_factors(streamed_map(p, T::kOwnsKeys ? p.query : p.key, T::kHeadSize)),
        streamed_mates(streamed_map(p, T::kOwnsKeys ? p.grad_out : p.value, T::kValueSize)),
        grad_factors(grad_factors.data<void>()),
        grad_mates(grad_mates.data<void>()),
        parts(parts),
        heads(T::kOwnsKeys ? p.key.count : p.query.count) {
    // The fewest KV heads, so that L2 holds what they stream, whose short jobs still even out their long ones.
    const int64_t jobs_each = int64_t{p.most_tiles[T::kSide]} * parts * (heads / p.key.count);
    int kv_heads = std::min<int64_t>(ceil_div(int64_t{3} * blocks, jobs_each), p.key.count);
    while (p.key.count % kv_heads) ++kv_heads;
    section = kv_heads * (heads / p.key.count);
  }

 private:
  // A step must not read past its sequence, since 0 x NaN is NaN. So a packed tensor is described as overlapping runs
  // of one step, where run i ends before row i. A box that starts amid the run is filled up with zeros.
  static CUtensorMap streamed_map(const Call<typename T::Base>& p, Rows rows, int size) {
    if (p.q_bounds.data) {
      rows.data -= T::kStep * rows.inner_stride;
      rows.outers = rows.inners + 1;
      rows.outer_stride = rows.inner_stride;
      rows.inners = T::kStep;
    }
    return tensor_map(rows, size, T::kStep);
  }
};

// Its steps go through the streamed rows `first + i * T::kStep`. In the keys' pass, each is taken for all query heads
// of the group (GQA), and i falls, so that the jobs of a sequence read the same queries at about the same time.
struct Job : Tile {
  int head, part;
  int first_streamed, steps;  // -1 steps end the block's work

  template <class T>
  __device__ int streamed_at(int step) const {
    return first_streamed + (T::kOwnsKeys ? steps - 1 - step : step) * T::kStep;
  }
};

template <class T, int kRows>
struct Tiles {
  SwizzledTile<kRows, T::kFactorChannels> factors;
  SwizzledTile<kRows, T::kMateChannels> mates;
};

template <class T>
struct Shared {
  Tiles<T, kOwnedRows> owned[T::kOwnedStages];
  Tiles<T, T::kStep> streamed[T::kStages];
  struct {
    alignas(8) float log_sums[T::kStep], deltas[T::kStep];
  } terms[T::kOwnsKeys ? T::kStages : 1];  // of streamed queries
  Job jobs[T::kOwnedStages + 1];           // a job is still stored when its tiles are free
  Pipeline<T::kOwnedStages> owned_pipeline;
  Pipeline<T::kStages> streamed_pipeline;

  __device__ Job& job(uint32_t n) { return jobs[n % (T::kOwnedStages + 1)]; }
};

}  // namespace opreg::backward
