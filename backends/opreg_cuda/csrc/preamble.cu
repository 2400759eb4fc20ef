// rope, mrope, kv_cache_write and rope_kv_write: which kernel takes a call, and on what grid.

#include "preamble_general.cuh"
#include "preamble_vector.cuh"

namespace opreg {

// The lanes of a vector: 16 bytes, or half of that to shorten each thread's work in the smallest launches.
// A norm keeps to one width, so that a token's sum has the same bits in any batch.
constexpr int kWide = 16 / sizeof(Element), kNarrow = kNorm ? kWide : 4;
constexpr int kThreadsPerHead = Split<kWide>::kThreadsPerHead;

static int64_t count_heads(const Preamble& p) {
  return p.tokens * (p.parts[kQuery].from.count + p.parts[kKey].from.count + p.parts[kValue].from.count);
}

static bool has_vectors(const Preamble& p) {
  const Heads<const Angle> table{p.table, 0, 0, 0, p.table_row_stride, 0, 0, p.table_lane_stride};
  bool all =
      table.has_vectors_of(kWide / 2) && p.capacity <= INT32_MAX && count_heads(p) * kThreadsPerHead <= INT32_MAX;
  for (const Part& part : p.parts) {
    const Heads<const float> norm{static_cast<const float*>(part.norm.data), 0, 0, 0, 0, 0, 0, part.norm.stride};
    all = all && part.from.has_vectors_of(kWide) && part.to.has_vectors_of(kWide) && part.cache.has_vectors_of(kWide) &&
          norm.has_vectors_of(4);
  }
  return all;
}

template <int kLanes, int kHeads, bool kGuesses>
static void launch_vectors(const Device& device, const Preamble& p, int block) {
  Grid grid{};
  uint32_t groups = 0;
  for (int role = kQuery; role <= kValue; ++role) {
    grid.first_group[role] = groups;
    groups += ceil_div(p.parts[role].from.count, kHeads);
  }
  grid.groups_per_token = Divisor(groups), grid.inners = Divisor(p.inners), grid.block_size = Divisor(p.block_size);
  grid.threads = p.tokens * groups * Split<kLanes>::kThreadsPerHead;
  constexpr bool kCanGuess = kGuesses && kOverlaps;
  device.launch(vector_preamble<kLanes, kHeads, kCanGuess>, ceil_div(grid.threads, block), block, 0, p, grid);
}

template <class Given>
static Tensor first_tensor(const Given& arguments) {
  if constexpr (kRotaryDim > 0) return arguments.positions;
  return arguments.key;
}

static void run(const Arguments& arguments) {
  const Preamble p = Preamble::of(arguments);
  if (p.tokens == 0) return;
  const Device device(first_tensor(arguments));
  const int sms = device.attribute(cudaDevAttrMultiProcessorCount);
  if constexpr (Split<kWide>::kIsEven) {
    if (has_vectors(p)) {
      // From a sweep on an H100. Until the threads fill the GPU, more of them make a shorter chain, and small
      // blocks spread it over more SMs. Guessing pays while two launches fit on the GPU together, and
      // again, as a prefetch, in the longest rotations.
      constexpr int kFewest = 2 / kVectors;  // heads, which make two vectors
      const int64_t threads_per_sm = count_heads(p) * kThreadsPerHead / kFewest / sms;
      if (threads_per_sm <= 32) return launch_vectors<kNarrow, kFewest, true>(device, p, 128);
      if (threads_per_sm <= 128) return launch_vectors<kWide, kFewest, true>(device, p, 64);
      if (threads_per_sm <= 1536) return launch_vectors<kWide, 2 * kFewest, true>(device, p, 32);
      if (threads_per_sm <= 16384 || kRotaryDim == 0) return launch_vectors<kWide, 2, false>(device, p, 128);
      return launch_vectors<kWide, 2, (kRotaryDim > 0)>(device, p, 128);
    }
  }
  device.launch(general_preamble, std::min<int64_t>(ceil_div(count_heads(p), 4), sms * 16), 128, 0, p);
}

}  // namespace opreg
