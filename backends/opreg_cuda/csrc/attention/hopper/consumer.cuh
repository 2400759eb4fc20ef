// A consumer warpgroup owns 64 rows of every job.
//
// In a step, it issues the wgmma for this tile's scores and the one for the last tile's values, and takes the
// softmax of the former while the latter runs. The two consumers take turns at issuing (ping-pong), so that
// one's softmax also hides behind the other's wgmmas. The steps run on from one job into the next.
#pragma once

#include "attention/hopper/queries.cuh"
#include "attention/persistent/results.cuh"

namespace opreg::hopper {

// Named barriers: this consumer may issue its wgmmas.
enum Turn : int { kFirstConsumersTurn = 1, kSecondConsumersTurn };

template <class T>
class Consumer {
  using Operand = typename T::Operand;
  using Softmax = TileSoftmax<T, T::kKeys>;
  using Scores = typename Softmax::Scores;
  using Accumulator = float[T::kAccumulated];

 public:
  // `index` is 0 or 1.
  __device__ Consumer(const Batch<T>& p, const CapPolynomial& polynomial, Shared<T>& shared, int index)
      : p_(p), polynomial_(polynomial), shared_(shared), queries_(p, shared.queries[index]), index_(index) {}

  __device__ void run() {
    if (index_ == 1) pass_turn();
    for (uint32_t n = 0, rows; (rows = shared_.jobs.await_rows(n)) > 0;) {
      n = rows > first_row() ? attend(n) : sit_out(n);
    }
  }

 private:
  // Both return the number of the next job. This one keeps the other consumer and the loader going.
  __device__ uint32_t sit_out(uint32_t n) {
#pragma unroll 1
    for (int left = uniform(shared_.jobs[n].steps); left > 0; --left, ++step_) {
      shared_.key_pipeline.await_full(step_);
      shared_.key_pipeline.release(step_);
      await_turn();
      pass_turn();
      shared_.value_pipeline.await_full(step_);
      shared_.value_pipeline.release(step_);
    }
    return n + 1;
  }

  // Does job `n`, and those after it for as long as they have rows for this consumer.
  __device__ uint32_t attend(uint32_t n) {
    Scores scores = {};
    uint32_t weights[T::kKeys / 4];
    Accumulator accumulator = {};
    float scale[2], rescale[2];
    Softmax softmax;
    JobQueue<T>& jobs = shared_.jobs;
    int steps = uniform(jobs[n].steps);
    int i = 0;  // the step of job n whose scores are the latest
    bool continues = false;
    unsigned position = jobs[n].first_step();  // of step i, from key 0
    const auto starts_strip = [&] { return i == 0 || (T::kStripSteps && position % T::kStripSteps == 0); };

    const auto take_softmax = [&] {
      shared_.key_pipeline.release(step_);
      if (i == steps - 1) {
        continues = jobs.await_rows(n + 1) > first_row();
        if (continues) queries_.request(jobs[n + 1], first_row());
      }
      if (is_masked_) mask(jobs[n], i, scores);
      const bool rescales = softmax.update(p_, scale, polynomial(), scores, rescale);
      // This branch also keeps ptxas from moving the wait for the accumulator ahead of the exponentials.
      if (i < steps - 1 || continues) shared_.key_pipeline.await_full(step_ + 1);
      return rescales;
    };
    const auto round_weights = [&] {
#pragma unroll
      for (int j = 0; j < T::kKeys / 4; ++j) weights[j] = pack<Operand>(scores[2 * j], scores[2 * j + 1]);
    };

    queries_.request(jobs[n], first_row());
    queries_.await(jobs[n], scale);
    shared_.key_pipeline.await_full(step_);
    await_turn();
    issue_scores(scores);
    pass_turn();
    look_at_mask(jobs[n], i);
    wgmma_wait<0>(scores);
    take_softmax();
    round_weights();

    while (i < steps - 1 || continues) {
      const bool adds = !starts_strip();
      const bool ends_job = i == steps - 1;
      const Softmax ended = softmax;
      const unsigned ended_position = position++;
      ++step_;
      ++i;
      if (ends_job) {
        i = 0;
        steps = uniform(jobs[++n].steps);
        position = jobs[n].first_step();
        softmax = Softmax();
        queries_.await(jobs[n], scale);
      }
      const bool ends_strip = T::kStripSteps ? starts_strip() : ends_job;
      if (T::kStripSteps && ends_strip) softmax = Softmax();
      await_turn();
      issue_scores(scores);
      issue_values(accumulator, weights, step_ - 1, adds);
      pass_turn();
      look_at_mask(jobs[n], i);
      wgmma_wait<1>(scores);
      const bool rescales = take_softmax();
      wgmma_wait<0>(accumulator);
      shared_.value_pipeline.release(step_ - 1);
      if (ends_strip) {
        const bool is_last = !T::kStripSteps || ends_job;
        store(jobs[n - is_last], ended, accumulator, ended_position, is_last);
      } else if (rescales) {
#pragma unroll
        for (int j = 0; j < T::kAccumulated; ++j) accumulator[j] *= rescale[j / 2 % 2];
      }
      round_weights();
    }

    issue_values(accumulator, weights, step_, !starts_strip());
    wgmma_wait<0>(accumulator);
    shared_.value_pipeline.release(step_++);
    store(jobs[n], softmax, accumulator, position, true);
    return n + 1;
  }

  __device__ int first_row() const { return kConsumerRows * index_; }
  __device__ static int first_row_of_warp() { return (fresh_thread_index() - 32u * T::kProducerWarps) / 32 * 16; }

  __device__ void await_turn() const { barrier_sync<kConsumerThreads>(kFirstConsumersTurn + index_); }
  __device__ void pass_turn() const { barrier_arrive<kConsumerThreads>(kSecondConsumersTurn - index_); }

  // The polynomial is fitted to one scale, and a float8 cache has one for each head.
  __device__ decltype(auto) polynomial() const {
    if constexpr (T::kScaled) {
      return nullptr;
    } else {
      return (polynomial_);
    }
  }

  // While the scores' wgmma runs.
  __device__ void look_at_mask(const QueuedJob<T>& job, int step) {
    is_masked_ = __any_sync(kAllLanes, job.mask.hides_any(job.first_key(step)));
  }

  __device__ void mask(const QueuedJob<T>& job, int step, Scores& scores) const {
    job.mask.apply(p_, job, first_row_of_warp(), job.first_key(step), scores);
  }

  __device__ void issue_scores(Scores& scores) const {
    const uint64_t queries = queries_.descriptor();
    const uint64_t keys = shared_.keys[step_ % T::kStages].descriptor();
    wgmma_fence();
#pragma unroll
    for (int at = 0; at < T::kKeyChannels; at += 16) {
      wgmma_ss<Operand, kKMajor>(scores, queries + T::QueryTile::column_offset(at),
                                 keys + T::KeyTile::column_offset(at), at > 0);
    }
    wgmma_commit();
  }

  __device__ void issue_values(Accumulator& accumulator, const uint32_t* weights, uint32_t step, bool adds) const {
    const uint64_t values = shared_.values[step % T::kStages].descriptor();
    shared_.value_pipeline.await_full(step);
    wgmma_fence();
#pragma unroll
    for (int key = 0; key < T::kKeys; key += 16) {
      wgmma_rs<Operand, kNMajor>(accumulator, weights + key / 4, values + T::ValueTile::row_offset(key),
                                 adds || key > 0);
    }
    wgmma_commit();
  }

  // After the last step of a strip, or of a job that has none.
  __device__ void store(const QueuedJob<T>& job, const Softmax& softmax, Accumulator& accumulator, unsigned position,
                        bool ends_job) const {
    float2 rows[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) rows[r] = {softmax.row_max[r], sum_over<4>(softmax.row_sum[r])};
    const int row = first_row_of_warp() + fresh_thread_index() % 32 / 4;
    finish_strip(p_, job, row, 0, accumulator, rows, position, ends_job);
  }

  const Batch<T>& p_;
  const CapPolynomial& polynomial_;
  Shared<T>& shared_;
  const Queries<T> queries_;
  const int index_;
  uint32_t step_ = 0;  // through all of the block's jobs
  bool is_masked_;     // of the latest scores
};

}  // namespace opreg::hopper
