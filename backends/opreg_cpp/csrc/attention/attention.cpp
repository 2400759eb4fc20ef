// attention and paged_attention: FlashAttention's tiles, for decodes and prefills in one pool of jobs. A thread owns
// a job's rows. Where keys were split, the splits are combined after all jobs. The core has checked the indices.
//
// runs.h finds the prefixes that sequences share, schedule.h cuts the batch into jobs, and worker.h walks a job's tiles
// (tile.h). decode.h or prefill.h multiplies a tile, the latter on the units of multipliers.h, and softmax.h keeps each
// row's state.

#include <omp.h>

#include <memory>

#include "decode.h"
#include "prefill.h"
#include "runs.h"
#include "worker.h"

namespace opreg {

// Each split takes a share of the rows.
template <class T>
static void combine_splits(const Problem<T>& problem, const Job& job, Row<T>* partials, Row<T>* slots) {
  const int count = job.heads * job.rows;
  Row<T>* first = partials + job.partial - job.split * count;
  for (int i = job.split; i < count; i += job.splits) {
    for (int split = 1; split < job.splits; ++split) first[i].combine(first[split * count + i]);
    first[i].deliver(problem, job, i, slots);
  }
}

template <class T>
static void merge_runs(const Problem<T>& problem, const typename Runs<T>::Member& member, Row<T>* slots) {
  const int heads = problem.query.count;
  for (int row = 0; row < member.sequence.queries * heads; ++row) {
    Row<T>& sum = slots[member.first_slots[0] + row];
    for (size_t run = 1; run < member.first_slots.size(); ++run) sum.combine(slots[member.first_slots[run] + row]);
    sum.finish(problem, member.sequence, row / heads, row % heads);
  }
}

template <class T, class Decode, class Prefill>
static void run_with(const Problem<T>& problem, int most_threads) {
  union Workers {
    Worker<T, Decode> decode;
    Worker<T, Prefill> prefill;
  };
  const Runs<T> runs(problem);
  const Schedule<T, Decode, Prefill> schedule(problem, runs.all, most_threads);
  const std::vector<Job>& jobs = schedule.jobs;
  const int threads = std::min<size_t>(schedule.threads, jobs.size());
  const std::unique_ptr<Workers[]> workers(new Workers[threads]);
  const std::unique_ptr<Row<T>[]> partials(new Row<T>[schedule.partial_rows + runs.slots]);
  Row<T>* slots = partials.get() + schedule.partial_rows;
#pragma omp parallel num_threads(threads) if (threads > 1)
  {
    Workers& own = workers[omp_get_thread_num()];
#pragma omp for schedule(dynamic) nowait
    for (size_t i = 0; i < jobs.size(); ++i) {
      if (jobs[i].is_prefill) {
        own.prefill.run(problem, jobs[i], partials.get(), slots);
      } else {
        own.decode.run(problem, jobs[i], partials.get(), slots);
      }
    }
    if (schedule.partial_rows) {
#pragma omp barrier
#pragma omp for schedule(static, 1) nowait
      for (size_t i = 0; i < jobs.size(); ++i) {
        if (jobs[i].splits > 1) combine_splits(problem, jobs[i], partials.get(), slots);
      }
    }
    if (runs.slots) {
#pragma omp barrier
#pragma omp for nowait
      for (size_t i = 0; i < runs.members.size(); ++i) merge_runs(problem, runs.members[i], slots);
    }
  }
}

// Chooses the arithmetic units. Only a bfloat16 query can use those for pairs.
template <class T>
static void run_attention(const Problem<T>& problem, int threads) {
  if (problem.is_empty()) return;
  if constexpr (std::is_same_v<typename T::Element, bfloat16>) {
#if defined(__AVX512BF16__) && defined(__AMX_BF16__)
    // The vector units of these processors gain nothing from pairs.
    if (TileMultiplier::is_permitted()) {
      return run_with<T, Decode<T, Singles>, Prefill<T, TileMultiplier>>(problem, threads);
    }
#elif defined(__AVX512BF16__)
    using KeyOperands = std::conditional_t<T::kNarrow, Singles, Pairs>;
    return run_with<T, Decode<T, KeyOperands>, Prefill<T, VectorMultiplier<Pairs>>>(problem, threads);
#endif
  }
  run_with<T, Decode<T, Singles>, Prefill<T, VectorMultiplier<Singles>>>(problem, threads);
}

static void run(const Arguments& arguments) {
  using Traits = AttentionTraits<OPREG_DTYPE, OPREG_FORMAT, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE, OPREG_PAGED,
                                 OPREG_CAPPED, /*kPrecise=*/true>;
  run_attention(Problem<Traits>(arguments), arguments.threads);
}

}  // namespace opreg
