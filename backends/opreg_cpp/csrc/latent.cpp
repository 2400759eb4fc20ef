// mla_cache_write and rope_mla_write.

#include "latent.h"

#include "preamble_kernel.h"

void opreg::run(const Arguments& arguments) {
  using Traits = LatentTraits<OPREG_DTYPE, OPREG_CACHE_DTYPE, OPREG_TABLE_DTYPE, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE,
                              OPREG_ROTARY_DIM, OPREG_NEOX, OPREG_NORM>;
  run_preamble(latent_preamble<Traits>(arguments), arguments.threads);
}
