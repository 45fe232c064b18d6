#ifdef __x86_64__

#define GPT2RT_AVX512
#include "cpu/kernel_table.h"

constinit const gpt2rt::cpu::Kernels gpt2rt::cpu::kAvx512Kernels = avx512::table("AVX-512");

#endif
