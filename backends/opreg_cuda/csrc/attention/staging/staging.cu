// Builds the kernel that stages a prefill's keys, for the traits that staging.py gives as macros.
#include "attention/staging/kernel.cuh"

void opreg::run(const Arguments& arguments) {
  staging::launch<staging::Traits<OPREG_DTYPE, OPREG_FORMAT, OPREG_HEAD_SIZE, OPREG_VALUE_SIZE, OPREG_KEYS>>(arguments);
}
