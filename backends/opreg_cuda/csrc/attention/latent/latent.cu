// Builds the latent kernel for the traits that latent.py gives as macros.
#include "attention/latent/kernel.cuh"

void opreg::run(const Arguments& arguments) {
  using Base = AttentionTraits<OPREG_DTYPE, OPREG_FORMAT, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE, OPREG_PAGED, OPREG_CAPPED,
                               OPREG_PRECISE, OPREG_QUERY_DTYPE>;
  using Masked = MaskTraits<RoleTraits<Base, OPREG_ROLE>, OPREG_KEY_RANGE, OPREG_TREE_MASK, OPREG_TREE_WINDOW>;
  using Traits = latent::Traits<Masked, OPREG_USES_TMA, OPREG_READS_ONCE, OPREG_STRIP_STEPS>;
  static_assert(Traits::kKeys == OPREG_KEYS);
  latent::launch<Traits>(arguments);
}
