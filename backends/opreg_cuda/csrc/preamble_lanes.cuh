// What one thread of the vector preamble does to its lanes. It owns two vectors of a head, one from each half
// of the rotated lanes. Lanes that pass through are halved and shared out likewise, among further threads.
// Where nothing rotates, it owns one vector, so that a warp's accesses are adjacent.
#pragma once

#include <algorithm>

#include "launch.cuh"
#include "rotation.cuh"

namespace opreg {

// A rotation in place, and nothing else, leaves the other lanes alone.
constexpr int kMoved = kInplace && !kCached ? kRotaryDim : std::max(kHeadSize, kValueSize);

constexpr int kVectors = kRotaryDim > 0 ? 2 : 1;  // that a thread owns of a head

constexpr int next_power_of_two(int n) { return n <= 1 ? 1 : 2 * next_power_of_two((n + 1) / 2); }

// How vectors of kLanes lanes divide a head.
template <int kLanes>
struct Split {
  static constexpr int kOwned = kVectors * kLanes;
  static constexpr int kRotating = kPairs / kLanes;  // threads of a head that rotate
  static constexpr int kBusy = std::max(1, kMoved / kOwned);
  static constexpr int kThreadsPerHead = kNorm ? next_power_of_two(kBusy) : kBusy;  // a norm is summed by shuffles
  static constexpr bool kIsEven = kRotaryDim % kOwned == 0 && kValueSize % kOwned == 0 &&
                                  (kMoved == kRotaryDim && !kCached || kHeadSize % kOwned == 0) &&
                                  (!kNorm || kThreadsPerHead <= 32);
};

template <class T, int N>
__device__ void unpack(const T* from, float (&lanes)[N]) {
  const auto vector = Vector<T, N>::load(from);
#pragma unroll
  for (int i = 0; i < N; ++i) lanes[i] = vector[i];
}

// The angles of a thread's pairs, in two runs of frequencies.
template <int kLanes>
struct Angles {
  static constexpr int kRun = kLanes / 2;
  static constexpr bool kRunsShareARow = kAxes == 1 || (!kInterleaved && kHeight % kRun == 0 && kWidth % kRun == 0);
  static constexpr bool kRunsAdjoin = kNeox && kAxes == 1;
  static constexpr int kReads = kRunsShareARow ? 1 : kRun;  // of a run's cosines

  // Where the cosines lie.
  struct Source {
    const Angle* cosines[2][kReads];
    bool exists;

    __device__ Source(const Preamble& p, const TableRows& rows, int thread, bool is_needed)
        : exists(is_needed && rows.exist(p)) {
#pragma unroll
      for (int i = 0; i < 2 * kReads; ++i) {
        const int run = i / kReads;
        const int at = (kNeox ? (2 * thread + run) * kRun : thread * kRun + run * kPairs / 2) + i % kReads;
        cosines[run][i % kReads] = kRunsAdjoin && run ? cosines[0][0] + kRun : settled(rows.row_of(p, at) + at);
      }
    }

    __device__ void prefetch_all() const {
#pragma unroll
      for (int run = 0; run < (kRunsAdjoin ? 1 : 2); ++run) {
#pragma unroll
        for (int i = 0; i < min(kReads, 2); ++i) {
          if (exists) prefetch(cosines[run][i]), prefetch(cosines[run][i] + kPairs);
        }
      }
    }
  };

  float cos[2][kRun], sin[2][kRun];

  __device__ void load(const Source& source) {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto& from = source.cosines[run];
#pragma unroll
      for (int i = 0; i < kRun; ++i) cos[run][i] = sin[run][i] = NAN;
      if (!source.exists) continue;
      if constexpr (kRunsShareARow) {
        unpack(from[0], cos[run]), unpack(from[0] + kPairs, sin[run]);
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i) cos[run][i] = from[i][0], sin[run][i] = from[i][kPairs];
      }
    }
  }

  __device__ void turn(float (&lanes)[2][kLanes]) const {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        float& x = kNeox ? lanes[0][run * kRun + i] : lanes[run][2 * i];
        float& y = kNeox ? lanes[1][run * kRun + i] : lanes[run][2 * i + 1];
        rotate(x, y, cos[run][i], sin[run][i]);
      }
    }
  }
};

// A thread's norm weights.
template <int kLanes>
struct Norm {
  static constexpr int kThreadsPerHead = Split<kLanes>::kThreadsPerHead;
  float weights[2][kLanes];

  __device__ void load(const Weights<Element>& norm, const int (&first_lane)[2]) {
    const auto take = [&](auto* data) {
      unpack(data + first_lane[0], weights[0]), unpack(data + first_lane[1], weights[1]);
    };
    norm.is_float ? take(static_cast<const float*>(norm.data)) : take(static_cast<const Element*>(norm.data));
  }

  // All threads of the head call this together; those without lanes bring zeros.
  __device__ void apply(float (&lanes)[2][kLanes], float eps) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kLanes; ++i) squares += lanes[0][i] * lanes[0][i] + lanes[1][i] * lanes[1][i];
    const unsigned head = ~0u >> (32 - kThreadsPerHead) % 32 << threadIdx.x % 32 / kThreadsPerHead * kThreadsPerHead;
    const float factor = inverse_rms(sum_over<kThreadsPerHead>(squares, head), eps);
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      for (int v = 0; v < 2; ++v) lanes[v][i] = lanes[v][i] * factor * weights[v][i];
    }
  }
};

// x / scale to the last bit, for less than half of a division's instructions: a product with the reciprocal,
// corrected by its exact remainder. That needs a scale far from the ends of float32's range.
template <int kLanes>
__device__ void divide(const Vector<Element, kLanes>& lanes, float scale, float (&quotients)[kLanes]) {
  constexpr float kBeyondFloat8 = 1 << 20;  // keeps the remainder of an infinity from being NaN
  const float reciprocal = __frcp_rn(scale);
  if (scale > 0x1p-40f && scale < 0x1p40f) {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) {
      const float rough = fminf(fmaxf(lanes[i] * reciprocal, -kBeyondFloat8), kBeyondFloat8);
      quotients[i] = __fmaf_rn(__fmaf_rn(rough, scale, -lanes[i]), -reciprocal, rough);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kLanes; ++i) quotients[i] = __fdiv_rn(lanes[i], scale);
  }
}

template <int kLanes>
__device__ void store_in_cache(const Vector<Element, kLanes>& lanes, Stored* to, float scale) {
  if constexpr (kQuantised) {
    float quotients[kLanes];
    divide(lanes, scale, quotients);
    Vector<Stored, kLanes>::rounded(quotients).store(to);
  } else {
    lanes.store(reinterpret_cast<Element*>(to));
  }
}

}  // namespace opreg
