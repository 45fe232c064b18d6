// UTF-8, and the four classes of character that GPT-2's splitting rule tells apart.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string_view>

#include "tokenizer/unicode_ranges.h"

namespace gpt2rt::bpe {

enum CharClass : uint8_t { kOther, kLetter, kNumber, kSpace };

// No code point from here on is a letter, a number or a space.
inline constexpr char32_t kFirstUnclassed =
    1 + std::max({std::rbegin(kLetterRanges)->last, std::rbegin(kNumberRanges)->last, std::rbegin(kSpaceRanges)->last});

extern const std::array<CharClass, kFirstUnclassed + 1> kCharClasses;

inline CharClass class_of(char32_t point) { return kCharClasses[std::min(point, kFirstUnclassed)]; }

inline bool is_continuation(char byte) { return (byte & 0xC0) == 0x80; }

// The code point of a sequence that is known to have `kSize` bytes, from 2 to 4.
template <int kSize>
char32_t decode(const char* bytes) {
  char32_t point = bytes[0] & (0x7F >> kSize);
  for (int i = 1; i < kSize; ++i) point = point << 6 | (bytes[i] & 0x3F);
  return point;
}

struct Char {
  char32_t point;
  size_t size;  // bytes

  CharClass type() const { return class_of(point); }
};

// The character that starts at `text[at]`. Invalid UTF-8 gives a meaningless one, but is never read past its end.
inline Char char_at(std::string_view text, size_t at) {
  const char* bytes = text.data() + at;
  const auto lead = static_cast<uint8_t>(*bytes);
  const size_t size = lead < 0xC0 ? 1 : lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  if (size == 1 || size > text.size() - at) return {lead, 1};
  return {size == 2 ? decode<2>(bytes) : size == 3 ? decode<3>(bytes) : decode<4>(bytes), size};
}

// Where the character before `text[at]` starts. `at` is not 0.
inline size_t previous_char(std::string_view text, size_t at) {
  size_t start = at - 1;
  while (start > 0 && at - start < 4 && is_continuation(text[start])) --start;
  return start;
}

// The size of the longest prefix that is valid UTF-8.
size_t valid_utf8_prefix(std::string_view text);

}  // namespace gpt2rt::bpe
