// The kernel for a batch of decodes. Each block is one worker.
#pragma once

#include "arch/launch.cuh"
#include "attention/decode/decoder.cuh"
#include "attention/prefix/merge.cuh"

namespace opreg::decode {

constexpr int kBlocksPerSm = 2;  // they fill an SM's registers, and each covers the time in which the other combines

template <class T, int kRows, int kWarps>
__global__ void __launch_bounds__(32 * kWarps, kBlocksPerSm)
    kernel(const __grid_constant__ Params<T> p, const __grid_constant__ Grid grid) {
  __shared__ Scratch<T, kRows, kWarps> scratch;
  __shared__ State<kRows, kWarps> state;
  const Decoder<T, kRows, kWarps> decoder{{p, grid, scratch, state}};
  admit_next_kernel();
  if (prefix::merge<false>(p)) return;
  if (threadIdx.x == 0) state.init();
  decoder.run();
}

// kRows are the (token, query head) pairs of a tile.
template <class T, int kRows>
void launch(const Arguments& arguments) {
  constexpr int kWarps = T::kWarps;
  const Params<T> p(arguments);
  if (p.is_empty()) return;
  Device device(arguments.query);
  const int sms = device.count_sms();
  check_workspace<T, kRows>(arguments.workspace, sms * kBlocksPerSm);
  const Grid grid(p, kRows, sms, sms * kBlocksPerSm);
  if constexpr (T::kRole == kPartner) {
    device.keep_l1<kernel<T, kRows, kWarps>>(kBlocksPerSm);
    // The kernel for runs frees the SMs one by one, and a small grid would crowd into the first.
    device.overlaps = grid.workers() > sms;
  }
  device.launch<kernel<T, kRows, kWarps>>(grid.workers(), 32 * kWarps, p, grid);
}

}  // namespace opreg::decode
