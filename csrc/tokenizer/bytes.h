// Unaligned loads, and a hash for short strings.
#pragma once

#include <bit>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace gpt2rt::bpe {

static_assert(std::endian::native == std::endian::little, "words loaded from text hold its first byte lowest");

template <class T>
T load(const void* address) {
  T value;
  std::memcpy(&value, address, sizeof value);
  return value;
}

// Odd multipliers with no pattern: the fractional parts of the golden ratio and of the square root of 3.
inline constexpr uint64_t kMultipliers[] = {0x9E3779B97F4A7C15, 0xBB67AE8584CAA73B};

// Every bit of `value` affects every bit of the result.
inline uint64_t mix(uint64_t value) {
  const auto product = static_cast<unsigned __int128>(value) * kMultipliers[0];
  return static_cast<uint64_t>(product >> 64) ^ static_cast<uint64_t>(product);
}

inline uint64_t hash_bytes(std::string_view bytes) {
  const char* data = bytes.data();
  const size_t size = bytes.size();
  uint64_t state = size * kMultipliers[1];
  if (size >= 8) {
    for (size_t at = 0; at + 8 < size; at += 8) state = mix(state ^ load<uint64_t>(data + at));
    state ^= load<uint64_t>(data + size - 8);
  } else if (size >= 4) {
    state ^= uint64_t{load<uint32_t>(data)} << 32 | load<uint32_t>(data + size - 4);
  } else if (size > 0) {
    state ^= load<uint8_t>(data) << 16 | load<uint8_t>(data + size / 2) << 8 | load<uint8_t>(data + size - 1);
  }
  return mix(state);
}

}  // namespace gpt2rt::bpe
