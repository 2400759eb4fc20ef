// A consumer warpgroup owns 64 rows of every job.
//
// In a step, it issues the wgmma for this tile's scores and the one for the last tile's values, and takes the
// softmax of the former while the latter runs. The two consumers take turns at issuing (ping-pong), so that
// one's softmax also hides behind the other's wgmmas. The steps run on from one job into the next.
#pragma once

#include "attention/barriers.cuh"
#include "attention/prefill/shared.cuh"
#include "attention/tile_softmax.cuh"

namespace opreg::prefill {

template <class T, class SharedMemory>
class Consumer {
  static_assert(!T::kQuantised, "wgmma reads the keys and values in the query's type");
  static constexpr int kKeys = kTileKeys<T>;
  using Element = typename T::Element;
  using Softmax = TileSoftmax<T, kKeys>;
  using Scores = typename Softmax::Scores;
  using Accumulator = float[T::kValueSize / 2];

 public:
  // `index` is 0 or 1.
  __device__ Consumer(const Params<T>& p, const CapPolynomial& polynomial, SharedMemory& shared, int index)
      : p_(p), polynomial_(polynomial), shared_(shared), index_(index) {
    if (index == 1) pass_turn();
  }

  // Does job `n` and the prefill jobs that follow it. Returns the number of the next job.
  __device__ uint32_t run(uint32_t n) {
    Scores scores = {};
    uint32_t weights[kKeys / 4];
    Accumulator accumulator = {};
    float rescale[2];
    Softmax softmax;
    JobQueue& jobs = shared_.jobs;
    TileRange tiles = uniformly(jobs[n].tiles.range);
    int i = 0;  // the tile of job n whose scores are the latest
    bool continues = false;

    const auto take_softmax = [&] {
      shared_.key_pipeline.release(step_);
      if (i == tiles.count - 1) {
        continues = jobs.await_kind(n + 1) == Job::kPrefill;
        if (continues) load_queries(jobs[n + 1]);
      }
      if (i < tiles.first_unmasked || i >= tiles.stop_unmasked) mask(jobs[n], i, scores);
      const bool rescales = softmax.update(p_, p_.scale, polynomial_, scores, rescale);
      // This branch also keeps ptxas from moving the wait for the accumulator ahead of the exponentials.
      if (i < tiles.count - 1 || continues) shared_.key_pipeline.await_full(step_ + 1);
      return rescales;
    };
    const auto round_weights = [&] {
#pragma unroll
      for (int j = 0; j < kKeys / 4; ++j) weights[j] = pack<Element>(scores[2 * j], scores[2 * j + 1]);
    };

    load_queries(jobs[n]);
    await_copies_and_fence();
    shared_.key_pipeline.await_full(step_);
    await_turn();
    issue_scores(scores);
    pass_turn();
    wgmma_wait<0>(scores);
    take_softmax();
    round_weights();

    while (i < tiles.count - 1 || continues) {
      const bool adds = i > 0;
      const bool ends_job = i == tiles.count - 1;
      const Softmax ended = softmax;
      ++step_;
      ++i;
      if (ends_job) {
        i = 0;
        tiles = uniformly(jobs[++n].tiles.range);
        softmax = Softmax();
        await_copies_and_fence();
      }
      await_turn();
      issue_scores(scores);
      issue_values(accumulator, weights, step_ - 1, adds);
      pass_turn();
      wgmma_wait<1>(scores);
      const bool rescales = take_softmax();
      wgmma_wait<0>(accumulator);
      shared_.value_pipeline.release(step_ - 1);
      if (ends_job) {
        store(jobs[n - 1], ended, accumulator);
      } else if (rescales) {
#pragma unroll
        for (int j = 0; j < T::kValueSize / 2; ++j) accumulator[j] *= rescale[j / 2 % 2];
      }
      round_weights();
    }

    issue_values(accumulator, weights, step_, i > 0);
    wgmma_wait<0>(accumulator);
    shared_.value_pipeline.release(step_++);
    store(jobs[n], softmax, accumulator);
    return n + 1;
  }

 private:
  // The first of a thread's two rows in the job.
  __device__ static int row() {
    const unsigned thread = fresh_thread_index() - kWarpgroupThreads;
    return thread / 32 * 16 + thread % 32 / 4;
  }

  __device__ static TileRange uniformly(const TileRange& tiles) {
    return {uniform(tiles.count), uniform(tiles.first_unmasked), uniform(tiles.stop_unmasked)};
  }

  __device__ void await_turn() const { barrier_sync<kConsumerThreads>(kFirstConsumersTurn + index_); }
  __device__ void pass_turn() const { barrier_arrive<kConsumerThreads>(kSecondConsumersTurn - index_); }

  __device__ void mask(const Job& job, int tile, Scores& scores) const {
    const int first_row = row();
    const auto keys_of = [&](int r) { return job.keys_of(p_, first_row + 8 * r); };
    Softmax::mask(keys_of, job.tiles.start + tile * kKeys, scores);
  }

  // A warp loads its own 16 rows, which only its own part of a wgmma reads.
  __device__ void load_queries(const Job& job) const {
    const unsigned thread = fresh_thread_index();
    const unsigned row = thread % kWarpgroupThreads / 2;
    const Element* from = job.query(p_, kConsumerRows * index_ + row) + thread % 2 * 8;
#pragma unroll
    for (int j = 0; j < T::kHeadSize / 16; ++j) {
      const int vector = 2 * j + thread % 2;
      cp_async(&shared_.queries[index_].vectors[j / 4][row][vector % 8 ^ row % 8], from + 16 * j);
    }
  }

  __device__ void issue_scores(Scores& scores) const {
    const uint64_t queries = shared_.queries[index_].descriptor();
    const uint64_t keys = shared_.keys[step_ % kStages<T>].descriptor();
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < T::kHeadSize; at += 16) {
      wgmma_ss<Element>(scores, queries + QueryTile<T>::column_offset(at), keys + KeyTile<T>::column_offset(at),
                        at > 0);
    }
    wgmma_commit();
  }

  __device__ void issue_values(Accumulator& accumulator, const uint32_t* weights, uint32_t step, bool adds) const {
    const uint64_t values = shared_.values[step % kStages<T>].descriptor();
    shared_.value_pipeline.await_full(step);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      wgmma_rs<Element>(accumulator, weights + key / 4, values + ValueTile<T>::row_offset(key), adds || key > 0);
    }
    wgmma_commit();
  }

  // Neighbouring lanes swap halves, so that each store fills whole sectors.
  __device__ void store(const Job& job, const Softmax& softmax, const Accumulator& accumulator) const {
    const int t = fresh_thread_index() & 3;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const bool exists = job.has_row(p_, row() + 8 * r);
      const int2 at = job.locate(p_, row() + 8 * r);
      const float row_sum = sum_over<4>(softmax.row_sum[r]);
      const float factor = finish_row(p_, job.sequence, at.x, at.y, softmax.row_max[r], row_sum, exists && t == 0);
      Element* to = head_of(p_, p_.out, job.sequence, at.x, at.y) + t % 2 * 8 + t / 2 * 4;
      Vector<Element, 4> quads[T::kValueSize / 16];
#pragma unroll
      for (int j = 0; j < T::kValueSize / 16; ++j) {
        const float* own = accumulator + 8 * j + 2 * r;
        const uint32_t near = pack<Element>(own[0] * factor, own[1] * factor);
        const uint32_t far = pack<Element>(own[4] * factor, own[5] * factor);
        const uint32_t other = __shfl_xor_sync(kAllLanes, t % 2 ? near : far, 1);
        quads[j] = {t % 2 ? other : near, t % 2 ? far : other};
      }
      if (!exists) continue;
#pragma unroll
      for (int j = 0; j < T::kValueSize / 16; ++j) quads[j].store(to + 16 * j);
    }
  }

  const Params<T>& p_;
  const CapPolynomial& polynomial_;
  SharedMemory& shared_;
  const int index_;
  uint32_t step_ = 0;
};

}  // namespace opreg::prefill
