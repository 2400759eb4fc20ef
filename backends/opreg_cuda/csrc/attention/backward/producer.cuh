// The warp that draws a block's jobs and loads their tiles through the TMA.
#pragma once

#include "attention/backward/pass.cuh"

namespace opreg::backward {

template <class T>
class Producer {
 public:
  __device__ Producer(const Call<typename T::Base>& p, const Pass<T>& pass, Shared<T>& shared)
      : p_(p), pass_(pass), shared_(shared) {}

  __device__ void run() {
    const int tiles = p_.counts[T::kSide].tiles;
    for (uint32_t n = 0;; ++n) {
      const Job job = draw(tiles);
      publish(n, job);
      if (job.steps < 0) return;
#pragma unroll 1
      for (int i = 0; i < job.steps; ++i) {
        const int first = job.streamed_at<T>(i);
        if constexpr (T::kOwnsKeys) {
#pragma unroll 1
          for (int member = 0; member < p_.group; ++member) stream(job.sequence, job.head * p_.group + member, first);
        } else {
          stream(job.sequence, p_.by_group.quotient(job.head), first);
        }
      }
    }
  }

 private:
  __device__ static int lane() { return threadIdx.x % 32; }

  // Tickets count through the parts, a section's heads, the tiles, and then the sections.
  __device__ Job draw(int tiles) const {
    const unsigned ticket = uniform(lane() == 0 ? atomicAdd(&p_.counts[T::kSide].tickets, 1) : 0);
    const unsigned unit = ticket / pass_.parts;
    if (unit >= tiles * pass_.heads) return {{}, 0, 0, 0, -1};
    const unsigned in_sections = unit / pass_.section;
    Job job{p_.tiles[T::kSide][in_sections % tiles]};
    job.head = in_sections / tiles * pass_.section + unit % pass_.section;
    job.part = ticket % pass_.parts;
    const int last = min(job.first + kOwnedRows, span_of<T::kSide>(job.sequence).count) - 1;
    const KeyRange met = {partners_of<T::kSide>(p_.mask(), job.sequence, job.first).first,
                          partners_of<T::kSide>(p_.mask(), job.sequence, last).last};
    const unsigned steps = met.is_empty() ? 0 : (met.last - met.first) / T::kStep + 1;
    const int each = ceil_div(steps, pass_.parts);
    job.first_streamed = met.first + job.part * each * T::kStep;
    job.steps = max(min(each, static_cast<int>(steps) - job.part * each), 0);
    return job;
  }

  __device__ void publish(uint32_t n, const Job& job) const {
    shared_.owned_pipeline.await_empty(n);
    if (lane() != 0) return;
    Mbarrier& full = shared_.owned_pipeline.full[n % T::kOwnedStages];
    auto& tiles = shared_.owned[n % T::kOwnedStages];
    shared_.job(n) = job;
    if (job.steps <= 0) return full.arrive();
    const int row = span_of<T::kSide>(job.sequence).start + job.first;
    load(tiles.factors, pass_.owned_factors, row, job.head, outer_of(p_, job.sequence), full);
    load(tiles.mates, pass_.owned_mates, row, job.head, outer_of(p_, job.sequence), full);
    full.arrive_and_expect(sizeof(tiles));
  }

  __device__ void stream(const Sequence& s, int head, int first) {
    const Span span = span_of<T::kStreamed>(s);
    const int rows = min(span.count - first, T::kStep);
    const int stage = step_ % T::kStages;
    float2 terms[ceil_div(T::kStep, 32)] = {};
#pragma unroll
    for (int i = 0; T::kOwnsKeys && 32 * i < T::kStep; ++i) {
      if (32 * i + lane() < rows) terms[i] = p_.terms_of(s, head)[first + 32 * i + lane()];
    }
    shared_.streamed_pipeline.await_empty(step_++);
    Mbarrier& full = shared_.streamed_pipeline.full[stage];
    auto& tiles = shared_.streamed[stage];
    if (lane() == 0) {
      const int row = p_.q_bounds.data ? T::kStep - rows : first;  // see Pass::streamed_map
      const int outer = p_.q_bounds.data ? span.start + first + rows : s.index;
      load(tiles.factors, pass_.streamed_factors, row, head, outer, full);
      load(tiles.mates, pass_.streamed_mates, row, head, outer, full);
    }
#pragma unroll
    for (int i = 0; T::kOwnsKeys && 32 * i < T::kStep; ++i) {
      if (32 * i + lane() >= T::kStep) break;
      shared_.terms[stage].log_sums[32 * i + lane()] = terms[i].x;
      shared_.terms[stage].deltas[32 * i + lane()] = terms[i].y;
    }
    full.arrive_and_expect(lane() == 0 ? sizeof(tiles) : 0);
  }

  template <class Tile>
  __device__ static void load(Tile& tile, const CUtensorMap& map, int row, int head, int outer, Mbarrier& full) {
#pragma unroll
    for (int panel = 0; panel < Tile::kPanels; ++panel) {
      tma_load(tile.vectors[panel], map, 64 * panel, row, head, outer, full);
    }
  }

  const Call<typename T::Base>& p_;
  const Pass<T>& pass_;
  Shared<T>& shared_;
  uint32_t step_ = 0;  // through all of the block's jobs
};

}  // namespace opreg::backward
