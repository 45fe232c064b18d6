#include "cpu/kernel_table.h"

constinit const gpt2rt::cpu::Kernels gpt2rt::cpu::kPortableKernels = portable::table("portable");
