// The warpgroup of `scan` that finds the block's tasks, copies their operands in and copies their results out.
//
// A job is some rows of one head's state, through one prompt. Jobs are dealt to the blocks back and forth, the longest
// first. So neighbours work on the same tokens at the same time, and L2 serves what they have in common.
#pragma once

#include "recurrent/stages.cuh"

namespace opreg {

template <class T>
class Loader {
 public:
  __device__ Loader(const ScanParams<T>& p, ScanShared<T>& shared)
      : params_(p), p_(p.rule), prompts_(*p.workspace.prompts), shared_(shared) {
    // Two warpgroups share a chunk's operands. But while SMs are idle, one finishes the longest prompt sooner.
    const int64_t work = prompts_.tokens * p_.heads * ceil_div(p_.value_size, kGroupRows);
    const bool has_idle_sms = prompts_.count && work <= int64_t{prompts_[0].sequence.length()} * gridDim.x;
    job_rows_ = has_idle_sms ? kGroupRows : kStateGroups<T> * kGroupRows;
    start_job();
  }

  __device__ void run() {
    constexpr int kBehind = kStages > 1, kAhead = kStages - kBehind;  // of the step that is being computed
    for (int step = 0; step < kAhead; ++step) load(step);
    for (unsigned step = 0;; ++step) {
      cp_async_wait<kAhead - 1>();
      shared_.arrivals[step % kStages].await(step / kStages);
      shared_.meet();
      const bool is_over = shared_.task(step).tokens == 0;
      if (!kBehind && !is_over) shared_.meet();
      if (step >= kBehind) store_results(step - kBehind);
      if (is_over) return;
      load(step + kAhead);
    }
  }

  // The blocks above the triangles' diagonals stay 0.
  __device__ static void set_up(ScanShared<T>& shared) {
    for (Arrival<T>& arrival : shared.arrivals) arrival.init();
    for (Stage<T>& stage : shared.stages) {
      for (auto& tile : stage.triangles) {
        for (int i = threadIdx.x; i < kChunk * 8; i += 128) {
          if (i % 8 / 2 > i / 8 / kBlock) *tile.at(0, i / 8, i % 8) = {};
        }
      }
    }
  }

 private:
  using Element = typename T::Element;
  static constexpr int kStages = ScanShared<T>::kStages;

  __device__ void start_job() {
    const int parts = ceil_div(p_.value_size, job_rows_);
    const uint32_t job = round_ * gridDim.x + (round_ % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    const uint32_t rank = job / parts / p_.heads;
    const Prompt prompt = rank < prompts_.count ? prompts_[rank] : Prompt{};
    chunk_ = {prompt.sequence, prompt.sequence.begin};
    head_ = job / parts % p_.heads;
    key_head_ = head_ / p_.group;
    first_row_ = job % parts * job_rows_;
    record_ = prompt.first_chunk * p_.heads + head_;
    ++round_;
  }

  __device__ void load(unsigned step) {
    const Sequence& sequence = chunk_.sequence;
    const int tokens = chunk_.tokens(), rows = min(p_.value_size - first_row_, job_rows_);
    Task task{chunk_.begin, tokens, head_, first_row_, rows, chunk_.begin == sequence.begin};
    task.slot = sequence.resumes ? sequence.slot : -1;
    task.before = EarlySaves::of(p_.batch, chunk_).first_slot;
    task.after = tokens > 0 ? p_.batch.target(sequence, chunk_.begin + tokens - 1) : -1;
    if (threadIdx.x == 0) shared_.task(step) = task;

    Arrival<T>& arrival = shared_.arrivals[step % kStages];
    const int of_rows = tokens == kChunk || (kStoresRows<T> && tokens > 0) ? sizeof(Stage<T>::rows) : 0;
    const int of_values = tokens == kChunk ? ceil_div(rows, kGroupRows) * sizeof(Stage<T>::values[0]) : 0;
    arrival.open(of_rows + of_values);
    if (tokens > 0) {
      copy_rows(shared_.stage(step), tokens, rows, arrival);
      copy_record(shared_.stage(step));
      if (task.is_first && sequence.resumes) prefetch_state(rows);
      chunk_.begin += tokens;
      record_ += p_.heads;
      if (chunk_.begin == sequence.end) start_job();
    }
    cp_async_commit();
  }

  __device__ void copy_rows(Stage<T>& stage, int tokens, int rows, Arrival<T>& arrival) const {
#pragma unroll
    for (int kind = 0; kind < sizeof(stage.rows) / sizeof(stage.rows[0]); ++kind) {
      if constexpr (kStoresRows<T>) {
        params_.rows[0].copy(stage.rows[kind], record_, 0, kind, 0, kChunk, arrival);
      } else {
        params_.rows[kind].copy(stage.rows[kind], 0, chunk_.begin, key_head_, 0, tokens, arrival);
      }
    }
#pragma unroll
    for (int group = 0; group < kStateGroups<T>; ++group) {
      const int first = group * kGroupRows;
      if (first < rows)
        params_.values.copy(stage.values[group], 0, chunk_.begin, head_, first_row_ + first, tokens, arrival);
    }
  }

  __device__ void copy_record(Stage<T>& stage) const {
    const Record<T>& record = params_.workspace.records[record_];
    const unsigned warp = threadIdx.x / 32;
    // A long row of one triangle, and a short row of the other.
#pragma unroll
    for (int i = 0; i <= kBands; ++i) {
      const unsigned triangle = i > warp, row = triangle ? kBands - 1 - warp : warp,
                     column = triangle ? i - 1 - warp : i;
      record.triangles[triangle][place_in_triangle(row, column)].copy_to(stage.triangles[triangle], row, column);
    }
    if (threadIdx.x < sizeof(Factors<T>) / sizeof(uint4)) {
      const auto* factors = reinterpret_cast<const uint4*>(&record.factors);
      cp_async_or_zero<128>(reinterpret_cast<uint4*>(&stage.factors) + threadIdx.x, factors + threadIdx.x, true);
    }
  }

  __device__ void prefetch_state(int rows) const {
    if (threadIdx.x >= rows) return;
    const auto* row = p_.state.at(chunk_.sequence.slot, first_row_ + threadIdx.x, head_);
    for (int i = 0; i < T::kKeySize; i += 128 / sizeof(*row)) prefetch(row + i * p_.state.element_stride);
  }

  // A thread takes the vectors over which it will copy the next values.
  __device__ void store_results(unsigned step) const {
    const Task task = shared_.task(step);
#pragma unroll
    for (int group = 0; group < kStateGroups<T>; ++group) {
      const int first = group * kGroupRows;
      const auto store = [&](const uint4& results, int token, int column, Element* to) {
        if (token < task.tokens && first + column < task.rows) __stwb(reinterpret_cast<uint4*>(to), results);
      };
      Element* out = p_.out.at(0, task.begin, task.head) + task.first_row + first;
      if (first < task.rows) for_own_vectors(shared_.stage(step).values[group], out, p_.out.inner_stride, store);
    }
  }

  const ScanParams<T>& params_;
  const Rule<T>& p_;
  Prompts& prompts_;
  ScanShared<T>& shared_;
  int job_rows_, round_ = 0;
  Chunk chunk_;  // the next to be loaded
  int head_, key_head_, first_row_, record_;
};

}  // namespace opreg
