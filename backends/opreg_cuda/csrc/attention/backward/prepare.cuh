// The first kernel. It works out each query row's terms, and two of its warps list the tiles of the two passes.
#pragma once

#include "arch/pdl.cuh"
#include "attention/backward/call.cuh"

namespace opreg::backward {

constexpr int kPrepareThreads = 256;

template <class T>
constexpr int kLanesPerRow = next_power_of_two(T::kValueSize / 8);

// By a whole warp. Rows past the last sequence count as one more, which meets nothing. If any bounds are invalid, that
// one has all rows, and they become NaN. Under a causal mask, a sequence's longest jobs come first.
template <Side kSide, class T>
__device__ void list_tiles(const Call<T>& p) {
  const int lane = threadIdx.x % 32;
  bool is_valid = true;
  for (int i = lane; p.q_bounds.data && i <= p.sequences; i += 32) is_valid &= read_sequence(p, i).has_valid_bounds;
  is_valid = __all_sync(kAllLanes, is_valid);
  int listed = 0;
  for (int first = is_valid ? 0 : p.sequences; first <= p.sequences; first += 32) {
    Sequence s = read_sequence(p, first + lane);
    if (s.index == p.sequences && p.q_bounds.data) {
      if (!is_valid) s = {s.index, 0, p.queries, 0, 0, false, true};
      if (kSide == kOfKeys) s = {s.index, 0, 0, s.k_start, p.keys - s.k_start, is_valid, !is_valid};
    } else if (kSide == kOfKeys && s.index == 0 && p.q_bounds.data) {  // the keys before the first bound
      s = {0, 0, 0, 0, read_sequence(p, 1).k_start, true, false};
    }
    const int count = ceil_div(span_of<kSide>(s).count, kOwnedRows);
    const int end = sum_up_to_lane(count);
    Tile* tiles = p.tiles[kSide] + listed + end - count;
    for (int i = 0; i < count; ++i) tiles[i] = {s, (kSide == kOfKeys ? i : count - 1 - i) * kOwnedRows};
    listed += __shfl_sync(kAllLanes, end, 31);
  }
  if (lane == 0) p.counts[kSide] = {listed, 0};
  for (int head = lane; kSide == kOfQueries && p.sink_terms && head < p.query.count; head += 32) {
    p.sink_terms[int64_t{head} * (p.tokens + 1) + p.tokens] = is_valid ? 0 : NAN;
  }
}

// `row` counts through one head's tokens, then the next's.
template <class T>
__device__ void work_out_terms(const Call<T>& p, uint32_t row) {
  using Piece = Vector<typename T::Element, 8>;
  const int channel = threadIdx.x % kLanesPerRow<T> * 8;
  const int head = p.by_tokens.quotient(row);
  const int token = p.by_tokens.remainder(row);
  const bool stores = head < p.query.count && channel == 0;
  const int64_t by_token = int64_t{token} * p.query.count + head;
  const float lse = stores ? p.lse[by_token] : 0;
  float delta = stores && p.grad_lse ? -p.grad_lse[by_token] : 0;
  if (head < p.query.count && channel < T::kValueSize) {
    const auto piece_of = [&](const auto& rows) {
      return Piece::load(rows.at(p.by_queries.quotient(token), p.by_queries.remainder(token), head) + channel);
    };
    const Piece out = piece_of(p.out);
    const Piece grad_out = piece_of(p.grad_out);
#pragma unroll
    for (int i = 0; i < 8; ++i) delta = fmaf(out[i], grad_out[i], delta);
  }
  delta = sum_over<kLanesPerRow<T>>(delta);
  if (!stores) return;
  p.terms[row] = {lse * kLog2E, delta};
  if (p.sink_terms) p.sink_terms[int64_t{row} + head] = lse == -INFINITY ? 0 : -expf(p.sinks[head] - lse) * delta;
}

template <class T>
__global__ void __launch_bounds__(kPrepareThreads) prepare(const __grid_constant__ Call<T> p) {
  await_inputs();
  if (blockIdx.x == 0 && threadIdx.x / 32 == 0) list_tiles<kOfKeys>(p);
  if (blockIdx.x == 0 && threadIdx.x / 32 == 1) list_tiles<kOfQueries>(p);
  work_out_terms(p, blockIdx.x * (kPrepareThreads / kLanesPerRow<T>)+threadIdx.x / kLanesPerRow<T>);
}

}  // namespace opreg::backward
