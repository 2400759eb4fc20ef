// Keys and values reach shared memory through the copy engine, a piece at a time. One warp asks for the keys
// and one for the values, so that neither waits for the other's buffer.
#pragma once

#include "prefill_schedule.cuh"

namespace opreg {

constexpr int kStages = kHeadSize > 64 ? 2 : 3;
constexpr int kComputingWarps = kJobRows / 16;

// Over (lane, row, head, block), in boxes of 64 lanes.
struct TensorMaps {
  CUtensorMap key_pieces, value_pieces, value_rows;

  explicit TensorMaps(const Call& call)
      : key_pieces(map(call.key, kPiece)), value_pieces(map(call.value, kPiece)), value_rows(map(call.value, 1)) {}

  static CUtensorMap map(const Heads<Stored>& cache, uint32_t rows) {
    static const auto encode = [] {
      void* function;
      check(cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault));
      return reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function);
    }();
    const auto wide = [](int64_t n) { return static_cast<cuuint64_t>(n); };
    const auto bytes = [&](int64_t size, int64_t stride) { return wide(size > 1 ? stride * sizeof(Stored) : 16); };
    const cuuint64_t sizes[] = {kHeadSize, wide(cache.inners), wide(cache.count), wide(cache.outers)};
    const cuuint64_t strides[] = {bytes(cache.inners, cache.inner_stride), bytes(cache.count, cache.head_stride),
                                  bytes(cache.outers, cache.outer_stride)};
    const cuuint32_t box[] = {64, rows, 1, 1}, every[] = {1, 1, 1, 1};
    CUtensorMap result;
    const CUresult status = encode(&result, CU_TENSOR_MAP_DATA_TYPE_UINT16, 4, cache.data, sizes, strides, box, every,
                                   CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
                                   CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
    if (status != CUDA_SUCCESS) throw std::runtime_error("cuTensorMapEncodeTiled: error " + std::to_string(status));
    return result;
  }
};

// The barriers of a ring of kStages buffers. Steps count on through all of a block's jobs.
struct Ring {
  Barrier filled[kStages], emptied[kStages];

  __device__ void await_filled(uint32_t step) { filled[step % kStages].await(step / kStages); }
  __device__ void release(uint32_t step) {
    if (threadIdx.x % 32 == 0) emptied[step % kStages].arrive();
  }
};

using StepPanels = Panels<kStepKeys>;

// One warp, of which thread i loads piece i of each step.
template <bool kValues>
__device__ void load_steps(const Call& call, const TensorMaps& maps, Jobs& jobs, Ring& ring,
                           StepPanels (&buffers)[kStages]) {
  constexpr int kNowhere = -1, kStepsOfNotice = 3;
  const int piece = threadIdx.x % 32;
  uint32_t step = 0;
  for (uint32_t n = 0;; ++n) {
    if (jobs.await_kind(n) == Job::kEnd) return;
    const Job& job = jobs[n];
    const Sequence s = job.sequence;
    const int steps = uniform(job.steps.count), start = job.start, stop = job.stop, head = job.kv_head;
#pragma unroll 1
    for (int i = 0; i < steps; ++i, ++step) {
      if (!kValues && piece == 0 && i == max(steps - kStepsOfNotice, 0)) jobs.wanted.arrive();
      const int first = start + i * kStepKeys + piece * kPiece, row = call.row_of(s, first);
      const bool loads = piece < kStepKeys / kPiece;
      const int block = loads && first < stop ? call.block_of(s, first) : kNowhere;
      Barrier& filled = ring.filled[step % kStages];
      ring.emptied[step % kStages].await(step / kStages - 1);
      if (piece == 0) filled.arrive_announcing(sizeof(StepPanels));
      __syncwarp();
      if (!loads) continue;

      const auto copy = [&](const CUtensorMap& map, int offset, int from_block) {
#pragma unroll
        for (int panel = 0; panel < kHeadSize / 64; ++panel) {
          void* to = buffers[step % kStages].places[panel][piece * kPiece + offset];
          copy_box(to, map, 64 * panel, row + offset, head, from_block, filled);
        }
      };
      // A key that no query sees is masked, but such a value must be 0, since 0 x NaN is NaN.
      const Sight seen{call.sight(s, 0).first, s.keys - 1};
      if (kValues && block != kNowhere && !(seen.has(first) && seen.has(first + kPiece - 1))) {
#pragma unroll 1
        for (int j = 0; j < kPiece; ++j) copy(maps.value_rows, j, seen.has(first + j) ? block : kNowhere);
      } else {
        copy(kValues ? maps.value_pieces : maps.key_pieces, 0, block);
      }
    }
  }
}

}  // namespace opreg
