// Builds the kernels of mla_cache_write and rope_mla_write for the traits that Python gives as macros.

#include "preamble/latent.cuh"

void opreg::run(const Arguments& arguments) {
  launch_latent<LatentTraits<OPREG_DTYPE, OPREG_CACHE_DTYPE, OPREG_TABLE_DTYPE, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE,
                             OPREG_ROTARY_DIM, OPREG_NEOX, OPREG_NORM>>(arguments);
}
