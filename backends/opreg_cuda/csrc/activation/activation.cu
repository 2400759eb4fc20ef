// Builds the kernels of act_and_mul for the traits that Python gives as macros.

#include "activation/kernel.cuh"

void opreg::run(const Arguments& arguments) {
  launch_act_and_mul<GateTraits<OPREG_DTYPE, Activation::OPREG_ACTIVATION, OPREG_ADJUSTED, OPREG_INTERLEAVED>>(
      arguments);
}
