// rope, mrope, kv_cache_write and rope_kv_write: which kernel takes a call, and on what grid.

#include "preamble_general.cuh"
#include "preamble_vector.cuh"

extern "C" { __attribute__((visibility("default"))) int opreg_tune[4] = {0, 0, 0, 0}; }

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
static void launch_vectors(const Device& device, const Preamble& p, int block, int early_threads) {
  Grid grid{};
  uint32_t groups = 0;
  for (int role = kQuery; role <= kValue; ++role) {
    grid.first_group[role] = groups;
    groups += ceil_div(p.parts[role].from.count, kHeads);
  }
  grid.groups_per_token = Divisor(groups), grid.inners = Divisor(p.inners), grid.block_size = Divisor(p.block_size);
  grid.threads = p.tokens * groups * kThreadsPerHead, grid.early_blocks = early_threads / block;
  device.launch(vector_preamble<kHeads>, ceil_div(grid.threads, block), block, 0, p, grid);
}

static void run(const Arguments& arguments) {
  const Preamble p = Preamble::of(arguments);
  if (p.tokens == 0) return;
  const Device device(arguments.tensor(kRotaryDim > 0 ? 0 : 3));
  const int sms = device.attribute(cudaDevAttrMultiProcessorCount);
  if constexpr (kSizesHaveVectors) {
    if (has_vectors(p)) {
      const int64_t threads = count_heads(p) * kThreadsPerHead;
      int heads = threads > sms * 2048 ? 2 : 1, block = threads > sms * 128 ? 128 : 64, early = sms * 1024;
      if (opreg_tune[0]) heads = opreg_tune[0], block = opreg_tune[1], early = sms * opreg_tune[2];
      if (heads == 1) return launch_vectors<1>(device, p, block, early);
      if (heads == 2) return launch_vectors<2>(device, p, block, early);
      return launch_vectors<4>(device, p, block, early);
    }
  }
  device.launch(general_preamble, std::min<int64_t>(ceil_div(count_heads(p), 4), sms * 16), 128, 0, p);
}

}  // namespace opreg
