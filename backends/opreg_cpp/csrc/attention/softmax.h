// The online softmax of one row, in base 2.
#pragma once

#include "floats.h"
#include "tile.h"

namespace opreg {

// A smaller weight becomes 0, since its products could be subnormal, and those are slow.
constexpr int kLightestWeight = -100;

// What turns a row's q.k into its scores.
struct Scoring {
  float scale;
  float slope;  // ALiBi's, in base 2
  int position;
};

// The state of a row after some of its keys.
template <class T>
struct Row {
  static constexpr int kRegisters = round_up(registers_for(T::kValueSize), 2);
  Floats accumulator[kRegisters];
  Floats row_sums;  // the row sum is that of the lanes
  float row_max;

  void clear() {
    for (Floats& elements : accumulator) elements = Floats{};
    row_sums = Floats{};
    row_max = kLowest;
  }

  void raise_max(float new_max) {
    if (row_max > kLowest) {
      const Floats rescale = power_of_two<kLightestWeight>(all(row_max - new_max));
      for (Floats& elements : accumulator) elements *= rescale;
      row_sums *= rescale;
    }
    row_max = new_max;
  }

  // Turns the products with the tile that begins at the key `start` into scores, and raises the row max to them.
  // `positions` are those of the tile's keys, or null if they count up from `start`.
  OPREG_INLINE void score(Floats* scores, KeySpan span, KeySet visible, int start, const Integers* positions,
                          const Scoring& scoring, float cap) {
    const Scoring own = scoring;
    const bool is_plain = own.slope == 0 && (span.keys() & ~visible) == 0;
    const auto scaled = [&](int key) {
      const Floats score = scores[key / kWidth] * own.scale;
      return T::kCapped ? cap * tanh_of(score) : score;
    };
    const auto masked = [&](int key) {
      const Integers position = positions ? positions[key / kWidth] : start + key + lane_numbers();
      const Floats behind = __builtin_convertvector(own.position - position, Floats);
      const Integers shown = static_cast<int32_t>(visible >> key) & 1 << lane_numbers();
      return shown != 0 ? scaled(key) - own.slope * larger_of(behind, -behind) : all(-INFINITY);
    };
    const auto apply = [&](const auto& score_of) {
      Floats largest = all(row_max);
      for (int key = span.first; key < span.stop; key += 2 * kWidth) {
        const Floats low = score_of(key);
        const Floats high = score_of(key + kWidth);
        scores[key / kWidth] = low;
        scores[key / kWidth + 1] = high;
        largest = larger_of(largest, larger_of(low, high));
      }
      return largest;
    };
    const float largest = largest_of(is_plain ? apply(scaled) : apply(masked));
    if (largest > row_max) raise_max(largest);
  }

  // Replaces the scores by their weights, as words of `Operands`.
  template <class Operands>
  OPREG_INLINE void weigh(Floats* scores, KeySpan span) {
    const float largest = row_max;
    Floats sums = {};
    for (int key = span.first; key < span.stop; key += 2 * kWidth) {
      const Floats low = power_of_two<kLightestWeight>(scores[key / kWidth] - largest);
      const Floats high = power_of_two<kLightestWeight>(scores[key / kWidth + 1] - largest);
      sums += low + high;
      Operands::put(scores, key / kWidth, low, high);
    }
    row_sums += sums;
  }

  // `other` covers other keys.
  __attribute__((noinline)) void combine(const Row& other) {
    raise_max(std::max(row_max, other.row_max));
    const Floats weight = power_of_two<kLightestWeight>(all(other.row_max - row_max));
    for (int j = 0; j < kRegisters; ++j) accumulator[j] += weight * other.accumulator[j];
    row_sums += weight * other.row_sums;
  }

  // The job's row `index` has seen all keys of its sequence, or of its run.
  void deliver(const Problem<T>& problem, const Job& job, int index, Row* slots) {
    const Job::Place place = job.place_of(index, problem.group);
    if (job.sequence.first_slot < 0) return finish(problem, job.sequence, place.token, place.head);
    slots[job.sequence.first_slot + int64_t{place.token} * problem.query.count + place.head] = *this;
  }

  // Writes the result and the lse.
  __attribute__((noinline)) void finish(const Problem<T>& problem, const Sequence& sequence, int token, int head) {
    float given_sink = -INFINITY;
    if (problem.sinks.data && sequence.index < problem.sequences) {
      given_sink = problem.sinks[head];
      const float sink = sink_in_base_2(given_sink);
      raise_max(std::max(row_max, sink));
      row_sums[0] += std::exp2(sink - row_max);
    }
    const float row_sum = sum_of(row_sums);
    const float factor = row_sum == 0 ? 0 : problem.v_scale[head / problem.group] / row_sum;
    for (Floats& elements : accumulator) elements *= factor;
    if constexpr (T::kPacked) {
      float* elements = reinterpret_cast<float*>(accumulator);
      unrotate_row<typename T::Values, T::kValueSize>(elements);
      for (int i = 0; i < T::kValueSize; ++i) elements[i] = saturated<typename T::Element>(elements[i]);
    }
    auto* to = problem.out.at(sequence.outer, sequence.q_start + token, head);
    narrow<T::kValueSize>(reinterpret_cast<float*>(accumulator), to, problem.out.element_stride);
    if (problem.lse) {
      const float lse = (row_max + std::log2(row_sum)) / kLog2E;
      problem.lse[problem.number_of(sequence, token) * problem.query.count + head] = at_least_the_sink(lse, given_sink);
    }
  }
};

}  // namespace opreg
