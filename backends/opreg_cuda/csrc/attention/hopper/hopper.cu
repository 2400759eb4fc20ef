// Builds Hopper's kernel for the traits that hopper.py gives as macros.
#define TUNE_REGS OPREG_TUNE_REGS
#define TUNE_NARROW (OPREG_TUNE_NARROW * .01f)
#define TUNE_GANG OPREG_TUNE_GANG
#define TUNE_BOX OPREG_TUNE_BOX
#define TUNE_ATONCE OPREG_TUNE_ATONCE
#define TUNE_FENCE OPREG_TUNE_FENCE
#define TUNE_POLY OPREG_TUNE_POLY

#include "attention/hopper/kernel.cuh"

void opreg::run(const Arguments& arguments) {
  using Base = AttentionTraits<OPREG_DTYPE, OPREG_CACHE_DTYPE, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE, OPREG_PAGED,
                               OPREG_CAPPED, OPREG_PRECISE>;
  using Traits = hopper::Traits<Base, OPREG_KEYS, OPREG_STAGES, OPREG_STAGED_STEPS, OPREG_USES_TMA, OPREG_TOKEN_MASKS>;
  hopper::launch<Traits>(arguments);
}
