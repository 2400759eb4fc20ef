// kv_cache_append. A thread owns whole tasks.

#include "append.h"

#include "kernel.h"
#include "numbers.h"

void opreg::run(const Arguments& arguments) {
  const Append<OPREG_DTYPE, OPREG_CACHE_DTYPE> append(arguments);
  const int64_t tasks = append.count_tasks();
  const int threads = threads_for(tasks * append.key_size, arguments.threads);
  for (int64_t sequence = 0; sequence < append.keys.sequences; ++sequence) append.finish_sequence(sequence);

#pragma omp parallel for num_threads(threads) if (threads > 1)
  for (int64_t task = 0; task < tasks; ++task) append.run_task(task, 0, 1);
}
