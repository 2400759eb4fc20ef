// Builds the kernels of attention's backward pass for the traits that attention_backward.py gives as macros.
#include "attention/backward/kernel.cuh"

void opreg::run(const Arguments& arguments) {
  using namespace backward;
  using Base = RoleTraits<
      AttentionTraits<OPREG_DTYPE, Format<OPREG_DTYPE>, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE, false, OPREG_CAPPED, false>,
      kAlone>;
  launch<PassTraits<Base, kOfKeys, OPREG_KEYS_STEP, OPREG_KEYS_STAGES, OPREG_KEYS_OWNED_STAGES>,
         PassTraits<Base, kOfQueries, OPREG_QUERIES_STEP, OPREG_QUERIES_STAGES, OPREG_QUERIES_OWNED_STAGES>>(arguments);
}
