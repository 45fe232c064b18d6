// Compiles every kernel for one instruction set: that of GPT2RT_AVX512 or GPT2RT_AVX2, or else the baseline.
//
// Everything that other files share is included before the target changes. Otherwise the linker could keep an AVX2
// copy of some inline function, and run it on a processor without AVX2.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <span>
#include <type_traits>

#include "cpu/kernels.h"

#if defined(GPT2RT_AVX512)
#include <immintrin.h>
#define GPT2RT_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni"
#elif defined(GPT2RT_AVX2)
#include <immintrin.h>
#define GPT2RT_TARGET "avx2,fma,f16c"
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define GPT2RT_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define GPT2RT_EXPANDED_PRAGMA(...) GPT2RT_PRAGMA(__VA_ARGS__)
#if defined(GPT2RT_TARGET) && defined(__clang__)
GPT2RT_EXPANDED_PRAGMA(clang attribute push(__attribute__((target(GPT2RT_TARGET))), apply_to = function))
#elif defined(GPT2RT_TARGET)
GPT2RT_EXPANDED_PRAGMA(GCC target(GPT2RT_TARGET))
#endif

#include "cpu/attention.h"
#include "cpu/gumbel.h"
#include "cpu/packing.h"
#include "cpu/product.h"
#include "cpu/rowwise.h"

#if defined(GPT2RT_TARGET) && defined(__clang__)
#pragma clang attribute pop
#endif

namespace gpt2rt::cpu::GPT2RT_ISA {

consteval Kernels table(const char* name) {
  return {name, pack, unpack, multiply, attend, layer_norm, quantize, peak, mass, draw};
}

}  // namespace gpt2rt::cpu::GPT2RT_ISA
