#ifdef __x86_64__

#define GPT2RT_AVX2
#include "cpu/kernel_table.h"

constinit const gpt2rt::cpu::Kernels gpt2rt::cpu::kAvx2Kernels = avx2::table("AVX2");

#endif
