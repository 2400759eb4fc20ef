// Builds the kernels of rms_norm and add_rms_norm for the traits that Python gives as macros.

#include "norm/kernel.cuh"

void opreg::run(const Arguments& arguments) {
  using Traits =
      NormTraits<OPREG_DTYPE, OPREG_SUM_DTYPE, OPREG_WEIGHT_DTYPE, OPREG_SIZE, OPREG_HAS_WEIGHT, NormGate::OPREG_GATE>;
  // A build with a wider sum serves only add_rms_norm, and one with a gate only rms_norm.
  arguments.residual ? launch_norm<Traits, !Traits::kHasGate>(arguments)
                     : launch_norm<Traits, Traits::kWidens>(arguments);
}
