// Builds the decode kernel for the traits that attention.py gives as macros.

#include "attention/decode/kernel.cuh"

void opreg::run(const Arguments& arguments) {
  using Base = AttentionTraits<OPREG_DTYPE, OPREG_FORMAT, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE, OPREG_PAGED, OPREG_CAPPED,
                               OPREG_PRECISE, OPREG_QUERY_DTYPE>;
  decode::launch<decode::Traits<RoleTraits<Base, OPREG_ROLE>, OPREG_SMALL_BLOCKS, OPREG_WARPS, OPREG_DEPTH>,
                 OPREG_ROWS>(arguments);
}
