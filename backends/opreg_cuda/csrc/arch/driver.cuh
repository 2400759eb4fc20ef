// The few functions of CUDA's driver API that we need. A module does not link to the driver, so that it also
// builds and loads on a machine without one. Looking a function up makes no context.
#pragma once

#include <cuda.h>
#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace opreg {

template <class Function>
Function* driver_function(const char* name) {
  void* const library = dlopen("libcuda.so.1", RTLD_LAZY);
  void* const function = library ? dlsym(library, name) : nullptr;
  if (!function) throw std::runtime_error(std::string("the CUDA driver is missing, or has no ") + name);
  return reinterpret_cast<Function*>(function);
}

inline void check(CUresult status, const char* name) {
  if (status != CUDA_SUCCESS) throw std::runtime_error(std::string(name) + ": error " + std::to_string(status));
}

// Null in a thread that has not yet used CUDA.
inline CUcontext current_context() {
  static const auto get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext context = nullptr;
  check(get(&context), "cuCtxGetCurrent");
  return context;
}

inline CUresult set_current_context(CUcontext context) {
  static const auto set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  return set(context);
}

}  // namespace opreg
