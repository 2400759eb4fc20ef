// A thread's buffers, and its walk through a job: tile by tile, in each KV head by KV head, in each strip by strip.
// `Kernel` is `Decode` or `Prefill`, which differ only in how they multiply.
#pragma once

#include "multipliers.h"
#include "prefetcher.h"
#include "softmax.h"

namespace opreg {

template <class T, class Kernel>
class Worker {
 public:
  // Delivers the job's rows or, if it is a split, leaves them in `partials`.
  void run(const Problem<T>& problem, const Job& job, Row<T>* partials, Row<T>* slots) {
    [[maybe_unused]] const typename Kernel::Multiplier multiplier{};  // configures AMX until the job ends
    read_queries(problem, job);
    attend(problem, job);
    for (int i = 0; i < job.heads * job.rows; ++i) {
      Kernel::put_in_order(totals_[i]);
      if (job.splits > 1) {
        partials[job.partial + i] = totals_[i];
      } else {
        totals_[i].deliver(problem, job, i, slots);
      }
    }
  }

 private:
  using Operands = typename Kernel::Multiplier::Operands;
  static constexpr int kKeys = Kernel::kTileKeys;

  // The multiplier rounds its rows up. Those past the job's are never used, but must not hold slow subnormals.
  static int padded_rows(const Job& job) { return round_up(job.heads * job.rows, Kernel::Multiplier::kRowStep); }

  void read_queries(const Problem<T>& problem, const Job& job) {
    const int count = job.heads * job.rows;
    for (int i = 0; i < count; ++i) {
      const auto [token, kv_head, head] = job.place_of(i, problem.group);
      const auto [outer, inner] = job.sequence.token(token);
      const auto* from = problem.query.at(outer, inner, head);
      if constexpr (T::kPacked) {
        float rotated[T::kHeadSize];
        widen<T::kHeadSize>(from, problem.query.element_stride, rotated);
        rotate_row<typename T::Keys, T::kHeadSize>(rotated);
        Kernel::read_query(rotated, queries_[i]);
      } else {
        typename T::Element gathered[T::kHeadSize];
        Kernel::read_query(consecutive(from, problem.query.element_stride, gathered), queries_[i]);
      }
      const float slope = problem.slopes.data ? problem.slopes[head] * kLog2E : 0;
      const int position = slope == 0 ? 0 : problem.position_of(job.sequence, token, job.sequence.key_of(token));
      scorings_[i] = {problem.scale_of(kv_head), slope, position};
    }
    std::memset(queries_ + count, 0, (padded_rows(job) - count) * sizeof *queries_);
  }

  void attend(const Problem<T>& problem, const Job& job) {
    const int count = padded_rows(job);
    const int stretch = stretch_keys(problem.batch_invariant);
    Tile<T, kKeys>* tile = &tiles_[0];
    Tile<T, kKeys>* next = &tiles_[1];
    tile->find(problem, job, job.first_key);
    Row<T>* rows = totals_;
    do {
      for (int i = 0; i < count; ++i) rows[i].clear();
      for (const int own = tile->start / stretch; tile->seen && tile->start / stretch == own; std::swap(tile, next)) {
        next->find(problem, job, tile->start + job.tile_keys);
        for (int head = 0; head < job.heads; ++head) {
          const bool is_last = head + 1 == job.heads;
          prefetcher_.aim_at(problem, job, is_last ? *next : *tile, job.first_head + (is_last ? 0 : head + 1));
          add_tile(problem, job, *tile, head, rows);
        }
      }
      for (int i = 0; i < count && rows != totals_; ++i) totals_[i].combine(rows[i]);
      rows = stretch_;
    } while (tile->seen);
  }

  void add_tile(const Problem<T>& problem, const Job& job, const Tile<T, kKeys>& tile, int head, Row<T>* rows) {
    keys_.point_at(tile.keys, tile.rows_in_block, tile.span, problem.key, job.first_head + head);
    values_.point_at(tile.values, tile.rows_in_block, tile.span, problem.value, job.first_head + head);
    kernel_.take(keys_, values_, tile.span);
    const bool needs_depths = problem.masks.tree && problem.slopes.data && tile.start + kKeys > job.sequence.key_of(0);
    for (int first = 0; first < job.rows; first += Kernel::kStripRows) {
      const int count = std::min(Kernel::kStripRows, job.rows - first);
      const KeySet seen = union_of(tile.visible + first, count);
      if (!seen) continue;
      const KeySpan span = KeySpan::around(seen);
      const int at = head * job.rows + first;
      kernel_.multiply_keys(queries_ + at, scores_, count, span, prefetcher_);
      for (int i = 0; i < count; ++i) {
        const Integers* positions = needs_depths ? positions_in_chain(problem, job, first + i, tile.start) : nullptr;
        rows[at + i].score(scores_[i], span, tile.visible[first + i], tile.start, positions, scorings_[at + i],
                           problem.cap);
      }
      for (int i = 0; i < count; ++i) rows[at + i].template weigh<Operands>(scores_[i], span);
      kernel_.multiply_values(scores_, rows + at, count, span, prefetcher_);
    }
  }

  // For ALiBi in a tree: those of the keys of the tile from `start`, as the job's row `index` counts them.
  __attribute__((noinline)) const Integers* positions_in_chain(const Problem<T>& problem, const Job& job, int index,
                                                               int start) {
    const Sequence& sequence = job.sequence;
    const int token = job.place_of(index, problem.group).token;
    int position = problem.position_of(sequence, token, start);
    for (int i = 0, key = start; i < kKeys; ++i, ++key) {
      positions_[i / kWidth][i % kWidth] = position;
      const bool may_be_hidden = key >= sequence.key_of(0) && key < sequence.keys && key != sequence.key_of(token);
      position += !may_be_hidden || problem.tree_allows(sequence, token, key);
    }
    return positions_;
  }

  Tile<T, kKeys> tiles_[2];
  Prefetcher<T> prefetcher_;
  typename Kernel::Scores scores_[Kernel::kStripRows];
  Scoring scorings_[kJobRows];
  typename Kernel::Query queries_[kJobRows];
  Row<T> totals_[kJobRows];
  Kernel kernel_;
  KeysOfTile<T, kKeys> keys_;
  ValuesOfTile<T, kKeys> values_;
  Row<T> stretch_[kJobRows];
  Integers positions_[kKeys / kWidth];
};

}  // namespace opreg
