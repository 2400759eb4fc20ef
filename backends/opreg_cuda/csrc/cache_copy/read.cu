// Builds the kernels of kv_cache_read for the traits that Python gives as macros.

#include "cache_copy/read.cuh"

void opreg::run(const Arguments& arguments) { launch_cache_read<OPREG_CACHE_DTYPE, OPREG_DTYPE>(arguments); }
