// rope, mrope, kv_cache_write and rope_kv_write: which kernel takes a call, and on what grid.

#include "preamble_general.cuh"
#include "preamble_vector.cuh"

namespace opreg {

static int64_t count_heads(const Preamble& p) {
  return p.tokens * (p.parts[kQuery].from.count + p.parts[kKey].from.count + p.parts[kValue].from.count);
}

static bool has_vectors(const Preamble& p) {
  const Heads<const Angle> table{p.table, 0, 0, 0, p.table_row_stride, 0, 0, p.table_lane_stride};
  bool all = table.has_vectors_of(kRun) && p.capacity <= INT32_MAX && count_heads(p) * kThreadsPerHead <= INT32_MAX;
  for (const Part& part : p.parts) {
    const Heads<const float> norm{static_cast<const float*>(part.norm.data), 0, 0, 0, 0, 0, 0, part.norm.stride};
    all = all && part.from.has_vectors_of(kLanes) && part.to.has_vectors_of(kLanes) &&
          part.cache.has_vectors_of(kLanes) && norm.has_vectors_of(4);
  }
  return all;
}

template <int kHeads>
static void launch_vectors(const Device& device, const Preamble& p, bool is_short) {
  Grid grid{};
  uint32_t groups = 0;
  for (int role = kQuery; role <= kValue; ++role) {
    grid.first_group[role] = groups;
    groups += ceil_div(p.parts[role].from.count, kHeads);
  }
  grid.groups_per_token = Divisor(groups), grid.inners = Divisor(p.inners), grid.block_size = Divisor(p.block_size);
  grid.threads = p.tokens * groups * kThreadsPerHead, grid.is_early = is_short;
  const int block = !is_short ? 128 : kCached ? 64 : 32;  // small blocks spread a short launch over more SMs
  device.launch(vector_preamble<kHeads>, ceil_div(grid.threads, block), block, 0, p, grid);
}

static void run(const Arguments& arguments) {
  const Preamble p = Preamble::of(arguments);
  if (p.tokens == 0) return;
  const Device device(arguments.tensor(kRotaryDim > 0 ? 0 : 3));
  const int sms = device.attribute(cudaDevAttrMultiProcessorCount);
  if constexpr (kSizesHaveVectors) {
    if (has_vectors(p)) {
      // From a sweep on an H100. Sharing angles among heads pays once the threads fill the GPU; before that,
      // more threads make a shorter chain, unless the launch only rotates.
      const int64_t threads_per_sm = count_heads(p) * kThreadsPerHead / sms;
      const bool is_short = threads_per_sm <= 1024;
      if (kCached && (is_short || !(kRotaryDim || kQuantised))) return launch_vectors<1>(device, p, is_short);
      if (threads_per_sm <= 8192 || kRotaryDim == 0) return launch_vectors<2>(device, p, is_short);
      return launch_vectors<4>(device, p, is_short);
    }
  }
  device.launch(general_preamble, std::min<int64_t>(ceil_div(count_heads(p), 4), sms * 16), 128, 0, p);
}

}  // namespace opreg
