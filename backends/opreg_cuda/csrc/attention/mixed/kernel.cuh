// The kernel for a batch with prefills, on Hopper, composed of prefill/ and decode/. One block stays on each SM.
//
// Each block also has an equal share of the batch's decodes, which its consumers do as one job. The blocks turn
// to theirs at different times, so that at any moment a few of them use the memory's bandwidth while the rest
// use the tensor cores.
#pragma once

#include "arch/launch.cuh"
#include "attention/decode/decoder.cuh"
#include "attention/prefill/consumer.cuh"
#include "attention/prefill/producer.cuh"

namespace opreg::mixed {

using prefill::Job;
using prefill::kConsumerWarps;

template <class T, int kRows>
using Shared = prefill::Shared<T, decode::Scratch<T, kRows, kConsumerWarps>, decode::State<kRows, kConsumerWarps>>;

// One warp of the producer. If any bounds are invalid there are no prefills, and the decoder fills in NaN.
template <class T>
__device__ void schedule(const Params<T>& p, const decode::Grid& grid, prefill::JobQueue& jobs) {
  prefill::Scheduler<T> scheduler(p, jobs);
  auto& tickets = *reinterpret_cast<prefill::Tickets*>(p.workspace);
  tickets.reset();
  int total = 0;
  bool is_valid = true;
  bool decodes = false;
  for (int i = 0; i <= p.sequences; i += 32) {
    const Sequence s = read_sequence(p, i + threadIdx.x % 32);
    total += scheduler.count_jobs(s);
    is_valid &= s.has_valid_bounds;
    decodes |= s.queries > 0 && is_decode(p, s);
  }
  is_valid = __all_sync(kAllLanes, is_valid);
  total = is_valid ? __reduce_add_sync(kAllLanes, total) : 0;
  decodes = (__any_sync(kAllLanes, decodes) || !is_valid) && blockIdx.x < grid.workers();
  const int blocks = gridDim.x;
  const int split = blockIdx.x / grid.columns;
  // With few jobs to a block, the time after the last is a turn too, or too many would decode at once.
  const int jobs_each = (total + blocks / 2) / blocks;
  const int turns = jobs_each + (jobs_each < 3);
  const int jobs_before_decode = split * turns / grid.splits;
  tickets.is_reset.await();

  for (;;) {
    if (decodes && scheduler.published() == jobs_before_decode) {
      scheduler.publish({Job::kOther});
      decodes = false;
    }
    const int ticket = tickets.draw(total, blocks);
    if (ticket >= total) break;
    scheduler.publish(scheduler.job_of(ticket));
  }
  if (decodes) scheduler.publish({Job::kOther});
  scheduler.publish({Job::kEnd});
}

// Both consumer warpgroups.
template <class T, int kRows>
__device__ void consume(const Params<T>& p, const decode::Grid& grid, const CapPolynomial& polynomial,
                        Shared<T, kRows>& shared, int index) {
  using Decoder = decode::Decoder<T, kRows, kConsumerWarps, true>;
  const Decoder decoder{{p, grid, shared.overlay, shared.extra, kWarpgroupThreads}};
  prefill::Consumer<T, Shared<T, kRows>> consumer(p, polynomial, shared, index);
  for (uint32_t n = 0, kind; (kind = shared.jobs.await_kind(n)) != Job::kEnd;) {
    if (kind == Job::kPrefill) {
      n = consumer.run(n);
    } else {
      decoder.sync();  // the other consumer may still be reading its queries
      decoder.run();
      if (threadIdx.x == kWarpgroupThreads) shared.jobs.wanted.arrive();
      ++n;
    }
  }
  decoder.combine_splits(blockIdx.x);
}

template <class T, int kRows>
__global__ void __launch_bounds__(prefill::kThreads, 1)
    kernel(const __grid_constant__ Params<T> p, const __grid_constant__ decode::Grid grid,
           const __grid_constant__ prefill::TensorMaps maps, const __grid_constant__ CapPolynomial polynomial) {
  extern __shared__ __align__(1024) char memory[];
  auto& shared = *reinterpret_cast<Shared<T, kRows>*>(memory);
  admit_next_kernel();
  if (threadIdx.x == 0) {
    shared.init();
    shared.extra.init();
    await_copies_and_fence();
  }
  __syncthreads();
  await_inputs();

  const int warp = uniform(threadIdx.x / 32);
  if (warp < 4) {
    shrink_registers<prefill::kProducerRegisters>();
    if (warp == 0) schedule(p, grid, shared.jobs);
    if (warp == 1) prefill::produce<false>(p, maps, shared.jobs, shared.key_pipeline, shared.keys);
    if (warp == 2) prefill::produce<true>(p, maps, shared.jobs, shared.value_pipeline, shared.values);
  } else {
    grow_registers<prefill::kConsumerRegisters>();
    consume<T, kRows>(p, grid, polynomial, shared, warp / 4 - 1);
  }
}

// kRows are the (token, query head) pairs of a decode's tile.
template <class T, int kRows>
void launch(const Arguments& arguments) {
  const Params<T> p(arguments);
  if (p.is_empty()) return;
  const Device device(arguments.query);
  const int sms = device.count_sms();
  decode::check_workspace<T, kRows>(arguments.workspace, sms);
  const decode::Grid grid(p, kRows, sms, sms);
  const prefill::TensorMaps maps(p);
  const CapPolynomial polynomial(p.scale, p.cap, std::min(p.keys, p.window));
  device.launch<kernel<T, kRows>, sizeof(Shared<T, kRows>)>(sms, prefill::kThreads, p, grid, maps, polynomial);
}

}  // namespace opreg::mixed
