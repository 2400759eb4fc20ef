// Builds the kernels of rms_norm and add_rms_norm for the traits that Python gives as macros.

#include "norm/kernel.cuh"

void opreg::run(const Arguments& arguments) {
  using Traits = NormTraits<OPREG_DTYPE, OPREG_WEIGHT_DTYPE, OPREG_SIZE>;
  arguments.residual ? launch_norm<Traits, true>(arguments) : launch_norm<Traits, false>(arguments);
}
