// The second kernel of a chunked prefill, which takes the states through the chunks; chunks.cuh has the formulas.
//
// It computes their transposes, so that the value channels are the rows of every product. Then a warpgroup's 64 rows of
// the state stay in its registers, and each product's result is the next one's left operand, in the same registers.
#pragma once

#include "arch/launch.cuh"
#include "pieces.cuh"
#include "recurrent/loader.cuh"
#include "recurrent/products.cuh"

namespace opreg {

template <class T, bool kAligned>
class StateGroup {
 public:
  __device__ StateGroup(const ScanParams<T>& p, ScanShared<T>& shared)
      : p_(p), shared_(shared), group_(uniform(threadIdx.x / 128 - 1)) {}

  __device__ void run() {
    for (const Task* task = await_task(); uniform(task->tokens) > 0;) {
      const bool has_rows = group_ * kGroupRows < uniform(task->rows);
      if (!has_rows) {
        task = next_task();
        continue;
      }
      load(*task);
      do {
        save(*task, task->before);
        advance(shared_.stage(step_));
        save(*task, task->after);
        task = next_task();
      } while (!uniform(task->is_first));
    }
  }

 private:
  using Element = typename T::Element;
  using Pair = Vector<typename T::State, 2>;
  static constexpr int kOfState = T::kKeySize / 2, kOfChunk = kChunk / 2;  // a thread's elements

  __device__ const Task* await_task() const {
    shared_.meet();
    if constexpr (T::kIsHopper) fence_async_proxy();  // for what cp.async has written
    return &shared_.task(step_);
  }

  __device__ const Task* next_task() {
    if (shared_.kStages == 1) shared_.meet();
    ++step_;
    return await_task();
  }

  // Calls `visit(i, row, column)` for this thread's pairs of elements, with their row in `slot`.
  template <class Visit>
  __device__ void for_pairs(const Task& task, int64_t slot, Visit visit) {
    const int thread = fresh_thread_index() - 128, first = thread / 32 * kBlock + thread % 32 / 4;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first + 8 * half >= task.rows) continue;
      auto* row = p_.rule.state.at(slot, task.first_row + first + 8 * half, task.head);
#pragma unroll
      for (int i = 2 * half; i < kOfState; i += 4) visit(i, row, i / 4 * 8 + thread % 4 * 2);
    }
  }

  __device__ void load(const Task& task) {
#pragma unroll
    for (float& element : state_) element = 0;
    if (task.slot < 0) return;
    for_pairs(task, task.slot, [&](int i, const auto* row, int column) {
      const Pair pair = load_piece<2, kAligned>(row, p_.rule.state.element_stride, column, column + 2);
      state_[i] = pair[0];
      state_[i + 1] = pair[1];
    });
  }

  __device__ void save(const Task& task, int64_t slot) {
    if (slot < 0) return;
    for_pairs(task, slot, [&](int i, auto* row, int column) {
      store_piece<kAligned>(Pair::rounded({state_[i], state_[i + 1]}), row, p_.rule.state.element_stride, column,
                            column + 2);
    });
  }

  template <int kBlocks, class Function>
  __device__ static void round_into(Block<Element> (&blocks)[kBlocks], Function element) {
#pragma unroll
    for (int block = 0; block < kBlocks; ++block) {
      blocks[block] = block_of<Element>([&](int i) { return element(block * kOwnedOfBlock + i); });
    }
  }

  // Pairs of `sums` times their tokens' factors, plus `addends`.
  __device__ static void multiply_add(Block<Element> (&sums)[kBands], const Element* factors,
                                      const Block<Element>* addends) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
      const auto own = Vector<Element, 4>::load(factors + 4 * band);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[band].words[i] =
            fma_pairs<Element>(sums[band].words[i], own.words[i / 2], addends ? addends[band].words[i] : 0);
      }
    }
  }

  __device__ void advance(Stage<T>& stage) {
    const int warp = threadIdx.x / 32 % 4, lane = threadIdx.x % 4;
    auto& values = stage.values[group_];
    const Factors<T>& factors = stage.factors;

    Block<Element> state[T::kKeySize / kBlock], given[kBands], errors[kBands], updates[kBands], to_end[kBands];
    float recalled[kOfChunk], solved[kOfChunk], results[kOfChunk], added[kOfState];
    round_into(state, [&](int i) { return state_[i]; });
    start_product<T, kKMajor, false>(recalled, state, stage.rows[kKeys]);
    start_product<T, kKMajor, false>(results, state, stage.rows[kQueries]);
#pragma unroll
    for (int band = 0; band < kBands; ++band) given[band] = load_block<Element, true>(values, band, warp);

    await_product<T, 1>(recalled);
    if constexpr (kStoresRows<T>) {
      round_into(errors, [&](int i) { return given[i / kOwnedOfBlock][i % kOwnedOfBlock] - recalled[i]; });
    } else {
      round_into(errors, [&](int i) { return recalled[i]; });
      multiply_add(errors, factors.of_keys[lane], given);
    }
    start_product<T, kKMajor, false>(solved, errors, stage.triangles[kSolver]);

    await_product<T, 1>(results);
    if constexpr (!kStoresRows<T>) {
#pragma unroll
      for (int i = 0; i < kOfChunk; ++i) results[i] *= factors.of_queries[lane][i / 4 * 2 + i % 2];
    }

    await_product<T, 0>(solved);
    round_into(updates, [&](int i) { return solved[i]; });
    round_into(to_end, [&](int i) { return solved[i]; });
    if constexpr (!kStoresRows<T>) multiply_add(to_end, factors.of_keys_to_end[lane], nullptr);
    start_product<T, kKMajor, true>(results, updates, stage.triangles[kScores]);
    start_product<T, kNMajor, false>(added, to_end, stage.rows[kStoresRows<T> ? kKeysToEnd : kKeys]);

    await_product<T, 1>(results);
    round_into(given, [&](int i) { return kStoresRows<T> ? p_.rule.scale * results[i] : results[i]; });
    __syncwarp();
#pragma unroll
    for (int band = 0; band < kBands; ++band) store_transposed<T>(values, band, warp, given[band]);

    await_product<T, 0>(added);
#pragma unroll
    for (int i = 0; i < kOfState; ++i) {
      if constexpr (kStoresRows<T>) state_[i] = state_[i] * factors.decays[column_of(i)] + added[i];
      if constexpr (!kStoresRows<T>) state_[i] = state_[i] * factors.decay + added[i];
    }
  }

  const ScanParams<T>& p_;
  ScanShared<T>& shared_;
  const int group_;
  unsigned step_ = 0;
  float state_[kOfState];
};

template <class T, bool kAligned>
__global__ void __launch_bounds__(kScanThreads<T>, 1) scan(const __grid_constant__ ScanParams<T> p) {
  auto& shared = dynamic_shared<ScanShared<T>>();
  if (threadIdx.x < 128) {
    if constexpr (T::kIsHopper) shrink_registers<72>();
    Loader<T>::set_up(shared);
    await_inputs();
    admit_next_kernel();  // only now, since that one does not wait
    Loader<T>(p, shared).run();
  } else {
    if constexpr (T::kIsHopper) grow_registers<216>();
    await_inputs();
    admit_next_kernel();
    StateGroup<T, kAligned>(p, shared).run();
  }
}

template <class T>
void launch_scan(const Device& device, const Rule<T>& rule, const Workspace<T>& workspace, int64_t records) {
  const ScanParams<T> p = [&]() -> ScanParams<T> {
    const Source<T> values{rule.value, rule.value_size};
    if constexpr (kStoresRows<T>) {
      constexpr int64_t kApart = sizeof(Record<T>) / sizeof(typename T::Element);
      auto* first = workspace.records->rows[0][0];
      const Heads<typename T::Element> rows{
          first, records, kChunk, kRowKinds, kApart, T::kKeySize, kChunk * T::kKeySize, 1};
      return {rule, workspace, values, {{rows, T::kKeySize}}};
    } else {
      return {rule, workspace, values, {{rule.key, T::kKeySize}, {rule.query, T::kKeySize}}};
    }
  }();
  constexpr size_t kBytes = sizeof(ScanShared<T>);
  if (rule.state.has_vectors_of(2)) return device.launch<scan<T, true>, kBytes>(device.count_sms(), kScanThreads<T>, p);
  device.launch<scan<T, false>, kBytes>(device.count_sms(), kScanThreads<T>, p);
}

}  // namespace opreg
