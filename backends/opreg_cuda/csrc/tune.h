#pragma once
#include <cstdlib>
#define TUNE_REGS OPREG_TUNE_REGS
#define TUNE_NARROW (p.tune[0])
#define TUNE_GANG (p.tune[1])
#define TUNE_BOX OPREG_TUNE_BOX
#define TUNE_ATONCE OPREG_TUNE_ATONCE
#define TUNE_FENCE OPREG_TUNE_FENCE
#define TUNE_POLY OPREG_TUNE_POLY
#define TUNE_EARLY OPREG_TUNE_EARLY
#define TUNE_SIGNAL OPREG_TUNE_SIGNAL
#define TUNE_PREFETCH OPREG_TUNE_PREFETCH
inline double tune_env(const char* n, double d) { const char* v = getenv(n); return v ? atof(v) : d; }
#if OPREG_TUNE_TRACE
#define TRACE(cond, i) if (cond) { const auto& p = p_; unsigned long long t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t) :: "memory"); p.trace[blockIdx.x * 16 + i] = t; }
#else
#define TRACE(cond, i)
#endif
#define TUNE_EVICT OPREG_TUNE_EVICT
#define TUNE_WARM OPREG_TUNE_WARM
#define TUNE_LOADERS OPREG_TUNE_LOADERS
#ifndef OPREG_TUNE_EVICT
#define OPREG_TUNE_EVICT 0
#endif
