// Builds the mixed kernel for the traits that attention.py gives as macros.

#include "attention/mixed/kernel.cuh"

void opreg::run(const Arguments& arguments) {
  using Traits = AttentionTraits<OPREG_DTYPE, OPREG_CACHE_DTYPE, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE, OPREG_PAGED,
                                 OPREG_CAPPED, OPREG_PRECISE>;
  mixed::launch<Traits, OPREG_ROWS>(arguments);
}
