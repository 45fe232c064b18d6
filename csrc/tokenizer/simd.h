// All of the tokenizer's vector code, and the choice of instruction set.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>

#include "tokenizer/bytes.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define GPT2RT_BPE_AVX2 gnu::target("avx2,bmi,bmi2,lzcnt,popcnt")
#endif

namespace gpt2rt::bpe {

enum class Isa { kPortable, kAvx2 };

inline Isa best_isa() {
#ifdef GPT2RT_BPE_AVX2
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2")) {
    return Isa::kAvx2;
  }
#endif
  return Isa::kPortable;
}

inline constexpr size_t kBlockBytes = 64;

// A block turns 64 bytes of text into one bit a byte. This one uses the compiler's generic vectors: SSE2 or NEON.
struct PortableBlock {
  const char* bytes;

  // Bit i says whether first <= (bytes[i] | set) <= last.
  uint64_t between(uint8_t first, uint8_t last, uint8_t set = 0) const {
    using Bytes = uint8_t __attribute__((vector_size(16)));
    using Words = uint64_t __attribute__((vector_size(16)));
    uint64_t bits = 0;
    for (size_t at = 0; at < kBlockBytes; at += 16) {
      const Bytes above_first = (load<Bytes>(bytes + at) | set) - first;
      const Words flags = std::bit_cast<Words>(above_first <= static_cast<uint8_t>(last - first)) & 0x0101010101010101;
      // The product gathers the low bits of eight bytes in its top byte.
      for (int half : {0, 1}) bits |= (flags[half] * 0x0102040810204080 >> 56) << (at + 8 * half);
    }
    return bits;
  }

  uint64_t equal(uint8_t value) const { return between(value, value); }
  uint64_t non_ascii() const { return between(0x80, 0xFF); }
};

#ifdef GPT2RT_BPE_AVX2
struct Avx2Block {
  const char* bytes;

  [[GPT2RT_BPE_AVX2]] uint64_t between(uint8_t first, uint8_t last, uint8_t set = 0) const {
    // Comparisons are signed, so the range is moved to start at -128.
    const __m256i bits = splat(set), shift = splat(0x80 - first), limit = splat(0x80 + last - first + 1);
    return top_bits(_mm256_cmpgt_epi8(limit, _mm256_add_epi8(_mm256_or_si256(half(0), bits), shift)),
                    _mm256_cmpgt_epi8(limit, _mm256_add_epi8(_mm256_or_si256(half(1), bits), shift)));
  }

  [[GPT2RT_BPE_AVX2]] uint64_t equal(uint8_t value) const {
    return top_bits(_mm256_cmpeq_epi8(half(0), splat(value)), _mm256_cmpeq_epi8(half(1), splat(value)));
  }

  [[GPT2RT_BPE_AVX2]] uint64_t non_ascii() const { return top_bits(half(0), half(1)); }

 private:
  [[GPT2RT_BPE_AVX2]] __m256i half(int index) const {
    return _mm256_loadu_si256(reinterpret_cast<const __m256i*>(bytes) + index);
  }
  [[GPT2RT_BPE_AVX2]] static __m256i splat(int value) { return _mm256_set1_epi8(static_cast<char>(value)); }
  [[GPT2RT_BPE_AVX2]] static uint64_t top_bits(__m256i low, __m256i high) {
    return static_cast<uint32_t>(_mm256_movemask_epi8(low)) | static_cast<uint64_t>(_mm256_movemask_epi8(high)) << 32;
  }
};
#endif

// For each value of a byte, the positions of its set bits and how many there are.
struct BitPositions {
  alignas(32) uint32_t positions[256][8] = {};
  uint8_t counts[256] = {};

  constexpr BitPositions() {
    for (int byte = 0; byte < 256; ++byte) {
      for (int bit = 0; bit < 8; ++bit) {
        if (byte >> bit & 1) positions[byte][counts[byte]++] = bit;
      }
    }
  }
};
inline constexpr BitPositions kBitPositions;

// Writes `base` plus the position of each set bit, and returns how many there are. The rest of the 64 numbers at `out`
// may get rubbish: that is the price of having no branch, where the count is a surprise every time.
inline size_t write_positions(uint64_t bits, uint32_t base, uint32_t* out) {
  using Eight = uint32_t __attribute__((vector_size(32)));
  Eight bases = Eight{} + base, positions;
  size_t count = 0;
  for (int shift = 0; shift < 64; shift += 8, bases += 8) {
    const uint8_t byte = bits >> shift;
    std::memcpy(&positions, kBitPositions.positions[byte], sizeof positions);
    positions += bases;
    std::memcpy(out + count, &positions, sizeof positions);
    count += kBitPositions.counts[byte];
  }
  return count;
}

// The least of `kCount` numbers, a multiple of 4.
template <int kCount>
int32_t least(const int32_t* values) {
  using Four = int32_t __attribute__((vector_size(16)));
  const auto min = [](Four a, Four b) { return a < b ? a : b; };
  Four best = load<Four>(values);
  for (int at = 4; at < kCount; at += 4) best = min(best, load<Four>(values + at));
  best = min(best, __builtin_shufflevector(best, best, 2, 3, 0, 1));
  return min(best, __builtin_shufflevector(best, best, 1, 0, 3, 2))[0];
}

#ifdef GPT2RT_BPE_AVX2
template <class Work>
[[GPT2RT_BPE_AVX2, gnu::flatten]] auto run_avx2(Work work) {
  return work();
}
#endif

// Runs `work()`, which is compiled once for each instruction set together with all that it can inline.
template <class Work>
auto run_with([[maybe_unused]] Isa isa, Work work) {
#ifdef GPT2RT_BPE_AVX2
  if (isa == Isa::kAvx2) return run_avx2(work);
#endif
  return work();
}

// Copies eight 16-bit numbers to eight 32-bit ones.
inline void widen8(const void* from, uint32_t* to) {
  using Narrow = uint16_t __attribute__((vector_size(16)));
  const Narrow values = load<Narrow>(from), zeros = {};
  const Narrow low = __builtin_shufflevector(values, zeros, 0, 8, 1, 9, 2, 10, 3, 11);
  const Narrow high = __builtin_shufflevector(values, zeros, 4, 12, 5, 13, 6, 14, 7, 15);
  std::memcpy(to, &low, sizeof low);
  std::memcpy(to + 4, &high, sizeof high);
}

}  // namespace gpt2rt::bpe
