// Attention for batches with long sequences, on Hopper. One block stays on each SM. Its first four warps
// schedule and load; two more groups of four each own 64 rows of every job.
//
// In a step, a group starts the product for this step's scores and the one for the last step's values, and
// takes the softmax of the former while the latter runs. The two groups take turns at starting products, so
// that one's softmax also hides behind the other's. The steps run on from one job into the next.
#pragma once

#include "decode.cuh"
#include "prefill_loads.cuh"
#include "prefill_softmax.cuh"

namespace opreg {

constexpr int kPrefillThreads = 128 + 32 * kComputingWarps;

struct PrefillShared {
  union {
    Panels<64> queries[2];
    DecodeScratch<kComputingWarps> decode_scratch;
  };
  StepPanels keys[kStages], values[kStages];
  Ring key_ring, value_ring;
  Jobs jobs;
  DecodeNotes<kComputingWarps> decode_notes;
};

class Prefiller {
 public:
  __device__ Prefiller(const Call& call, const CapPolynomial& polynomial, PrefillShared& shared, int group)
      : call_(call), polynomial_(polynomial), shared_(shared), group_(group) {
    if (group == 1) pass_turn();
  }

  // Does job `n` and the prefill jobs that follow it. Returns the number of the next job.
  __device__ uint32_t run(uint32_t n) {
    Scores scores = {};
    uint32_t weights[kStepKeys / 4];
    float totals[kHeadSize / 2] = {}, kept[2];
    RowSoftmax softmax;
    Jobs& jobs = shared_.jobs;
    Steps steps = jobs[n].steps.uniformly();
    int i = 0;  // the step of job n whose scores are the latest
    bool continues = false;

    const auto weigh = [&] {
      shared_.key_ring.release(step_);
      if (i == steps.count - 1 && (continues = jobs.await_kind(n + 1) == Job::kPrefill)) load_queries(jobs[n + 1]);
      if (i < steps.first_plain || i >= steps.stop_plain) {
        softmax.mask(call_, jobs[n], row(), jobs[n].start + i * kStepKeys, scores);
      }
      const bool rescales = softmax.weigh(call_, polynomial_, scores, kept);
      // This branch also keeps ptxas from moving the wait for the totals ahead of the exponentials.
      if (i < steps.count - 1 || continues) shared_.key_ring.await_filled(step_ + 1);
      return rescales;
    };
    const auto round_weights = [&] {
#pragma unroll
      for (int j = 0; j < kStepKeys / 4; ++j) weights[j] = pack<Element>(scores[2 * j], scores[2 * j + 1]);
    };

    load_queries(jobs[n]), await_copies(), shared_.key_ring.await_filled(step_);
    await_turn(), start_scores(scores), pass_turn();
    await_products<0>(scores);
    weigh(), round_weights();

    while (i < steps.count - 1 || continues) {
      const bool adds = i > 0, ends_job = i == steps.count - 1;
      const RowSoftmax ended = softmax;
      ++step_, ++i;
      if (ends_job) i = 0, steps = jobs[++n].steps.uniformly(), softmax = RowSoftmax(), await_copies();
      await_turn(), start_scores(scores), start_totals(totals, weights, step_ - 1, adds), pass_turn();
      await_products<1>(scores);
      const bool rescales = weigh();
      await_products<0>(totals);
      shared_.value_ring.release(step_ - 1);
      if (ends_job) {
        store(jobs[n - 1], ended, totals);
      } else if (rescales) {
#pragma unroll
        for (int j = 0; j < kHeadSize / 2; ++j) totals[j] *= kept[j / 2 % 2];
      }
      round_weights();
    }

    start_totals(totals, weights, step_, i > 0);
    await_products<0>(totals);
    shared_.value_ring.release(step_++);
    store(jobs[n], softmax, totals);
    return n + 1;
  }

 private:
  static constexpr int kFirstTurnBarrier = 2;

  // The first of a thread's two rows.
  __device__ static int row() {
    const unsigned thread = fresh_thread_index() - 128;
    return thread / 32 * 16 + thread % 32 / 4;
  }

  __device__ void await_turn() const { synchronise<256>(kFirstTurnBarrier + group_); }
  __device__ void pass_turn() const {
    asm volatile("bar.arrive %0, 256;" ::"r"(kFirstTurnBarrier + 1 - group_) : "memory");
  }

  // A warp loads its own 16 rows, which only its own part of a product reads.
  __device__ void load_queries(const Job& job) const {
    const unsigned thread = fresh_thread_index(), row = thread % 128 / 2;
    const Element* from = job.query(call_, 64 * group_ + row) + thread % 2 * 8;
#pragma unroll
    for (int j = 0; j < kHeadSize / 16; ++j) {
      const int place = 2 * j + thread % 2;
      copy_16_bytes(&shared_.queries[group_].places[j / 4][row][place % 8 ^ row % 8], from + 16 * j);
    }
  }

  __device__ void start_scores(Scores& scores) const {
    const uint64_t queries = shared_.queries[group_].descriptor(), keys = shared_.keys[step_ % kStages].descriptor();
    begin_products();
#pragma unroll
    for (int lane = 0; lane < kHeadSize; lane += 16) {
      product_of_rows(scores, queries + Panels<64>::from_lane(lane), keys + StepPanels::from_lane(lane), lane > 0);
    }
    commit_products();
  }

  __device__ void start_totals(float (&totals)[kHeadSize / 2], const uint32_t* weights, uint32_t step,
                               bool adds) const {
    const uint64_t values = shared_.values[step % kStages].descriptor();
    shared_.value_ring.await_filled(step);
    begin_products();
#pragma unroll
    for (int key = 0; key < kStepKeys; key += 16) {
      product_with_rows(totals, weights + key / 4, values + StepPanels::from_row(key), adds || key > 0);
    }
    commit_products();
  }

  // Neighbouring threads swap halves, so that each store fills whole sectors.
  __device__ void store(const Job& job, const RowSoftmax& softmax, const float (&totals)[kHeadSize / 2]) const {
    const int t = fresh_thread_index() & 3;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool exists = job.has_row(call_, row() + 8 * r);
      const int2 at = job.locate(call_, row() + 8 * r);
      const float mass = sum_over<4>(softmax.mass[r]);
      const float factor = call_.finish(job.sequence, at.x, at.y, softmax.peak[r], mass, exists && t == 0);
      Element* to = call_.at(call_.out, job.sequence, at.x, at.y) + t % 2 * 8 + t / 2 * 4;
      Vector<Element, 4> quads[kHeadSize / 16];
#pragma unroll
      for (int j = 0; j < kHeadSize / 16; ++j) {
        const float* own = totals + 8 * j + 2 * r;
        const uint32_t near = pack<Element>(own[0] * factor, own[1] * factor);
        const uint32_t far = pack<Element>(own[4] * factor, own[5] * factor);
        const uint32_t other = __shfl_xor_sync(~0u, t % 2 ? near : far, 1);
        quads[j] = {t % 2 ? other : near, t % 2 ? far : other};
      }
      if (!exists) continue;
#pragma unroll
      for (int j = 0; j < kHeadSize / 16; ++j) quads[j].store(to + 16 * j);
    }
  }

  const Call& call_;
  const CapPolynomial& polynomial_;
  PrefillShared& shared_;
  const int group_;
  uint32_t step_ = 0;
};

__device__ inline void compute(const Call& call, const DecodeGrid& grid, const CapPolynomial& polynomial,
                               PrefillShared& shared, int group) {
  const Decoder<kComputingWarps, true> decoder{{call, grid, shared.decode_scratch, shared.decode_notes, 128}};
  Prefiller prefiller(call, polynomial, shared, group);
  for (uint32_t n = 0, kind; (kind = shared.jobs.await_kind(n)) != Job::kEnd;) {
    if (kind == Job::kPrefill) {
      n = prefiller.run(n);
    } else {
      synchronise<decoder.kThreads>(decoder.kBarrier);  // the other group may still be reading its queries
      decoder.run();
      if (threadIdx.x == 128) shared.jobs.wanted.arrive();
      ++n;
    }
  }
  decoder.join_ranges(blockIdx.x);
}

__global__ void __launch_bounds__(kPrefillThreads, 1)
    prefill(const __grid_constant__ Call call, const __grid_constant__ DecodeGrid grid,
            const __grid_constant__ TensorMaps maps, const __grid_constant__ CapPolynomial polynomial) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<PrefillShared*>(memory);
  admit_next_kernel();
  if (threadIdx.x == 0) {
    for (Ring* ring : {&shared.key_ring, &shared.value_ring}) {
      for (int i = 0; i < kStages; ++i) ring->filled[i].expect(1), ring->emptied[i].expect(kComputingWarps);
    }
    for (Barrier& drawn : shared.jobs.drawn) drawn.expect(1);
    shared.jobs.wanted.expect(1);
    shared.decode_notes.unfinished.earlier_ranges = 0;
    await_copies();
  }
  __syncthreads();
  await_inputs();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == 0) Scheduler(call, shared.jobs).run(grid);
    if (warp == 1) load_steps<false>(call, maps, shared.jobs, shared.key_ring, shared.keys);
    if (warp == 2) load_steps<true>(call, maps, shared.jobs, shared.value_ring, shared.values);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    compute(call, grid, polynomial, shared, warp / 4 - 1);
  }
}

}  // namespace opreg
