// Builds the kernels of rope, mrope, kv_cache_write and rope_kv_write for the traits that Python gives as macros.

#include "preamble/launch.cuh"

void opreg::run(const Arguments& arguments) {
  using Axes = Sections<OPREG_AXES, OPREG_HEIGHT, OPREG_WIDTH, OPREG_INTERLEAVED>;
  using Traits = PreambleTraits<OPREG_DTYPE, OPREG_FORMAT, OPREG_TABLE_DTYPE, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE,
                                OPREG_ROTARY_DIM, OPREG_NEOX, OPREG_INPLACE, OPREG_NORM, Axes>;
  launch_preamble<Traits>(arguments);
}
