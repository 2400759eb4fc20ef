// attention and paged_attention: the launch of the decode kernel or, with OPREG_PREFILL, of the one that does both.

#define OPREG_TEXT(name) #name
#define OPREG_TWICE(name) OPREG_TEXT(name) "." OPREG_TEXT(name)
#define OPREG_PTX_TYPES OPREG_TWICE(OPREG_PTX_TYPE)

#if OPREG_PREFILL
#include "attention/prefill.cuh"
#else
#include "attention/decode.cuh"
#endif

namespace opreg {

static void run(const Arguments& arguments) {
  Call call{Attention::of(arguments)};
  if (call.query.outers * call.query.inners == 0) return;
  call.by_group = Divisor(call.group), call.by_block_size = Divisor(call.key.inners);
  call.most_short_queries = arguments.longest_decode.value_or(INT32_MAX);
  call.workspace = arguments.workspace.data<char>();
  const Device device(arguments.query);
  const int sms = device.attribute(cudaDevAttrMultiProcessorCount);
  const int blocks = sms * (OPREG_PREFILL ? 1 : kDecodeBlocksPerSm);
  if (arguments.workspace.size(0) < kWorkspaceHeader + blocks * sizeof(Mailbox)) {
    throw std::logic_error("the workspace is too small");
  }
  const DecodeGrid grid(call, sms, blocks);
#if OPREG_PREFILL
  device.launch(prefill, blocks, kPrefillThreads, sizeof(PrefillShared), call, grid, TensorMaps(call),
                CapPolynomial(call));
#else
  device.launch(decode<kDecodeWarps>, grid.ranges * grid.columns, 32 * kDecodeWarps, 0, call, grid);
#endif
}

}  // namespace opreg
