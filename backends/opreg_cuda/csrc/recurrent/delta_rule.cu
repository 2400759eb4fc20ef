// gated_delta_rule. With a workspace, prompts go in chunks through `prepare` and `scan`, on tensor cores. All other
// tokens go through `tokenwise`. The kernels tell the two kinds apart, so the launches depend on shapes alone.

#include "kernel.h"
#include "recurrent/tokenwise.cuh"

#if OPREG_CHUNKS
#include "recurrent/prepare.cuh"
#include "recurrent/scan.cuh"
#endif

namespace opreg {

struct Traits : OPREG_RULE_TRAITS {
  static constexpr bool kIsHopper = OPREG_IS_HOPPER;  // so it has wgmma and the TMA
  static constexpr int kSharedBytes = OPREG_SHARED_BYTES;
};

}  // namespace opreg

void opreg::run(const Arguments& arguments) {
  using T = Traits;
  const Rule<T> rule(arguments);
  const StateBatch& batch = rule.batch;
  if (batch.count_with_padding() == 0) return;
  const Device device(arguments.out);
  if (!batch.bounds.data) return launch_tokenwise<Tokens::kOneOfEach>(device, rule, batch.sequences);
  if (!arguments.workspace) return launch_tokenwise<Tokens::kOfSequences>(device, rule, batch.count_with_padding());
#if OPREG_CHUNKS
  const int chunks = first_chunk(batch.sequences, batch.tokens);
  const int64_t count = int64_t{chunks} * rule.heads;
  if (arguments.workspace.size(0) < count * sizeof(Record<T>) + sizeof(Prompts) + batch.sequences * sizeof(Prompt)) {
    throw std::runtime_error("the workspace is too small");
  }
  Record<T>* records = arguments.workspace.data<Record<T>>();
  const Workspace<T> workspace{records, reinterpret_cast<Prompts*>(records + count)};
  launch_prepare(device, rule, workspace, chunks);
  launch_scan(device, rule, workspace, count);
  launch_tokenwise<Tokens::kOfSequences>(device, rule, batch.count_with_padding(), true);
  if (batch.save_slots.data) launch_tokenwise<Tokens::kUpToEarlySaves>(device, rule, chunks);
#endif
}
