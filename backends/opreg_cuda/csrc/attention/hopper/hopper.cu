// Builds Hopper's kernel for the traits that hopper.py gives as macros.
#include "attention/hopper/kernel.cuh"

void opreg::run(const Arguments& arguments) {
  using Base = AttentionTraits<OPREG_DTYPE, OPREG_FORMAT, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE, OPREG_PAGED, OPREG_CAPPED,
                               OPREG_PRECISE, OPREG_QUERY_DTYPE>;
  using Masked = MaskTraits<RoleTraits<Base, OPREG_ROLE>, OPREG_KEY_RANGE, OPREG_TREE_MASK, OPREG_TREE_WINDOW>;
  using Traits = hopper::Traits<Masked, OPREG_KEYS, OPREG_STAGES, OPREG_LOADERS, OPREG_STAGED_UNITS, OPREG_USES_TMA,
                                OPREG_READS_ONCE, OPREG_SCALED, OPREG_STRIP_STEPS>;
  hopper::launch<Traits>(arguments);
}
