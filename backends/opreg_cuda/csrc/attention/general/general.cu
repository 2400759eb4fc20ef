// Builds the general kernel for the traits that general.py gives as macros.

#include "attention/general/kernel.cuh"

void opreg::run(const Arguments& arguments) {
  using Base = AttentionTraits<OPREG_DTYPE, OPREG_FORMAT, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE, OPREG_PAGED, OPREG_CAPPED,
                               OPREG_PRECISE, OPREG_QUERY_DTYPE>;
  using Masked = MaskTraits<RoleTraits<Base, OPREG_ROLE>, OPREG_KEY_RANGE, OPREG_TREE_MASK, OPREG_TREE_WINDOW>;
  using Traits = general::Traits<Masked, OPREG_ROWS, OPREG_KEYS, OPREG_SLOTS, OPREG_BLOCKS_PER_SM>;
  static_assert(sizeof(general::Shared<Traits>) == OPREG_SHARED_BYTES);
  general::launch<Traits>(arguments);
}
