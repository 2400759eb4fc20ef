// What one thread of the vector preamble does to its elements. It owns two vectors of a head, one from each half
// of the rotated elements. Elements that pass through are halved and shared out likewise, among further threads.
// Where nothing rotates, it owns one vector, so that a warp's accesses are adjacent.
#pragma once

#include <algorithm>

#include "arch/sm80.cuh"
#include "arch/warp.cuh"
#include "preamble/rotation.cuh"

namespace opreg {

// A rotation in place, and nothing else, leaves the other elements alone.
template <class T>
constexpr int kMoved = T::kInplace && !T::kCached ? T::kRotaryDim : std::max(T::kHeadSize, T::kValueSize);

template <class T>
constexpr int kVectors = T::kRotaryDim > 0 ? 2 : 1;  // that a thread owns of a head

// A head's threads work together for a norm's sum, and for a packed row's rotation and range.
template <class T>
constexpr bool kShuffles = T::kNorm || T::kPacked;

// How vectors of kWidth elements divide a head.
template <class T, int kWidth>
struct HeadSplit {
  static constexpr int kOwned = kVectors<T> * kWidth;
  static constexpr int kRotating = T::kPairs / kWidth;  // threads of a head that rotate
  static constexpr int kBusy = std::max(1, kMoved<T> / kOwned);
  static constexpr int kThreadsPerHead = kShuffles<T> ? next_power_of_two(kBusy) : kBusy;
  static constexpr bool kIsEven = T::kRotaryDim % kOwned == 0 && T::kValueSize % kOwned == 0 &&
                                  (kMoved<T> == T::kRotaryDim && !T::kCached || T::kHeadSize % kOwned == 0) &&
                                  (!kShuffles<T> || kThreadsPerHead <= 32);
};

template <class Element, int N>
__device__ void unpack(const Element* from, float (&elements)[N]) {
  const auto vector = Vector<Element, N>::load(from);
#pragma unroll
  for (int i = 0; i < N; ++i) elements[i] = vector[i];
}

// The angles of a thread's pairs, in two runs of frequencies.
template <class T, int kWidth>
struct Angles {
  static constexpr int kRun = kWidth / 2;
  static constexpr bool kRunsShareARow =
      T::kAxes == 1 || (!T::kInterleaved && T::kHeight % kRun == 0 && T::kWidth % kRun == 0);
  static constexpr bool kRunsAdjoin = T::kNeox && T::kAxes == 1;
  static constexpr int kReads = kRunsShareARow ? 1 : kRun;  // of a run's cosines

  // Where the cosines lie.
  struct Source {
    const typename T::Angle* cosines[2][kReads];
    bool exists;

    __device__ Source(const Preamble<T>& p, const TableRows<T>& rows, int thread, bool is_needed)
        : exists(is_needed && rows.exist(p)) {
#pragma unroll
      for (int i = 0; i < 2 * kReads; ++i) {
        const int run = i / kReads;
        const int at = (T::kNeox ? (2 * thread + run) * kRun : thread * kRun + run * T::kPairs / 2) + i % kReads;
        cosines[run][i % kReads] = kRunsAdjoin && run ? cosines[0][0] + kRun : computed_now(rows.row_of(p, at) + at);
      }
    }

    __device__ void prefetch_all() const {
#pragma unroll
      for (int run = 0; run < (kRunsAdjoin ? 1 : 2); ++run) {
#pragma unroll
        for (int i = 0; i < min(kReads, 2); ++i) {
          if (exists) {
            prefetch(cosines[run][i]);
            prefetch(cosines[run][i] + T::kPairs);
          }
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
        unpack(from[0], cos[run]);
        unpack(from[0] + T::kPairs, sin[run]);
      } else {
#pragma unroll
        for (int i = 0; i < kRun; ++i) {
          cos[run][i] = from[i][0];
          sin[run][i] = from[i][T::kPairs];
        }
      }
    }
  }

  __device__ void rotate_all(float (&elements)[2][kWidth]) const {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
#pragma unroll
      for (int i = 0; i < kRun; ++i) {
        float& x = T::kNeox ? elements[0][run * kRun + i] : elements[run][2 * i];
        float& y = T::kNeox ? elements[1][run * kRun + i] : elements[run][2 * i + 1];
        rotate(x, y, cos[run][i], sin[run][i]);
      }
    }
  }
};

// A thread's norm weights.
template <class T, int kWidth>
struct Norm {
  using Element = typename T::Element;
  static constexpr int kThreadsPerHead = HeadSplit<T, kWidth>::kThreadsPerHead;
  float weights[2][kWidth];

  __device__ void load(const Weights<Element>& norm, const int (&first_element)[2]) {
    const auto take = [&](auto* data) {
      unpack(data + first_element[0], weights[0]);
      unpack(data + first_element[1], weights[1]);
    };
    norm.is_float ? take(static_cast<const float*>(norm.data)) : take(static_cast<const Element*>(norm.data));
  }

  // All threads of the head call this together; those without elements bring zeros.
  __device__ void apply(float (&elements)[2][kWidth], float eps, float weight_offset) const {
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kWidth; ++i) squares += elements[0][i] * elements[0][i] + elements[1][i] * elements[1][i];
    const unsigned head = team_of<kThreadsPerHead>();
    const float factor = inverse_rms(sum_over<kThreadsPerHead>(squares, head), T::kHeadSize, eps);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      for (int v = 0; v < 2; ++v) elements[v][i] = elements[v][i] * factor * (weight_offset + weights[v][i]);
    }
  }
};

// x / scale to the last bit, for less than half of a division's instructions: a product with the reciprocal,
// corrected by its exact remainder. That needs a scale far from the ends of float32's range.
template <class T, class Element, int kWidth>
__device__ void divide(const Preamble<T>& p, const Vector<Element, kWidth>& elements, float scale,
                       float (&quotients)[kWidth]) {
  constexpr float kBeyondFloat8 = 1 << 20;  // keeps the remainder of an infinity from being NaN
  const float reciprocal = __frcp_rn(scale);
  if (scale > 0x1p-40f && scale < 0x1p40f) {
#pragma unroll
    for (int i = 0; i < kWidth; ++i) {
      const float rough = fminf(fmaxf(elements[i] * reciprocal, -kBeyondFloat8), kBeyondFloat8);
      quotients[i] = __fmaf_rn(__fmaf_rn(rough, scale, -elements[i]), -reciprocal, rough);
    }
  } else {
    p.check_scale(scale);
#pragma unroll
    for (int i = 0; i < kWidth; ++i) quotients[i] = __fdiv_rn(elements[i], scale);
  }
}

template <class T, class Element, int kWidth, class Stored>
__device__ void store_in_cache(const Preamble<T>& p, const Vector<Element, kWidth>& elements, Stored* to, float scale) {
  if constexpr (T::kFloat8) {
    float quotients[kWidth];
    divide(p, elements, scale, quotients);
    Vector<Stored, kWidth>::rounded(quotients).store(to);
  } else {
    elements.store(reinterpret_cast<Element*>(to));
  }
}

}  // namespace opreg
