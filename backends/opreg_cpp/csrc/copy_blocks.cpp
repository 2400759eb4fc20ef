// copy_blocks, on caches [blocks, a, b, c, run]. A thread owns whole runs. The core has checked the pairs.

#include "kernel.h"
#include "numbers.h"
#include "views.h"

namespace opreg {

constexpr int kBytes = OPREG_ITEMSIZE;

static char* start_of(Tensor cache, int64_t block, int64_t run) {
  int64_t offset = block * cache.stride(0);
  for (int dim = 3; dim > 0; --dim) {
    offset += run % cache.size(dim) * cache.stride(dim);
    run /= cache.size(dim);
  }
  return cache.data<char>() + offset * kBytes;
}

static void run(const Arguments& arguments) {
  const Tensor source = arguments.source;
  const Tensor target = arguments.target;
  const Indices pairs = Indices::of(arguments.pairs);
  const int64_t runs = target.size(1) * target.size(2) * target.size(3);  // of a block
  const int64_t all_runs = arguments.pairs.size(0) * runs;
  const int64_t size = target.size(4);
  const int threads = threads_for(all_runs * size, arguments.threads);

#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t number = 0; number < all_runs; ++number) {
    const char* from = start_of(source, pairs.read(pairs.offset(number / runs, 0)), number % runs);
    char* to = start_of(target, pairs.read(pairs.offset(number / runs, 1)), number % runs);
    if (source.stride(4) == 1 && target.stride(4) == 1) {
      std::memmove(to, from, size * kBytes);  // a block may be copied to itself
      continue;
    }
    for (int64_t i = 0; i < size; ++i) {
      std::memmove(to + i * target.stride(4) * kBytes, from + i * source.stride(4) * kBytes, kBytes);
    }
  }
}

}  // namespace opreg
