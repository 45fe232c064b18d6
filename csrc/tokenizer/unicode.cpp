#include "tokenizer/unicode.h"

#include <span>

#include "tokenizer/bytes.h"

namespace gpt2rt::bpe {

// One byte a code point, 200 KB: a text touches only the few cache lines of its own script.
const std::array<CharClass, kFirstUnclassed + 1> kCharClasses = [] {
  std::array<CharClass, kFirstUnclassed + 1> classes;
  classes.fill(kOther);
  const auto mark = [&](std::span<const CodePointRange> ranges, CharClass type) {
    for (const auto [first, last] : ranges) std::fill(&classes[first], &classes[last + 1], type);
  };
  mark(kLetterRanges, kLetter);
  mark(kNumberRanges, kNumber);
  mark(kSpaceRanges, kSpace);
  return classes;
}();

size_t valid_utf8_prefix(std::string_view text) {
  constexpr char32_t kSmallestOfSize[] = {0, 0, 0x80, 0x800, 0x10000};
  size_t at = 0;
  while (at < text.size()) {
    if (text.size() - at >= 8 && (load<uint64_t>(&text[at]) & 0x8080808080808080) == 0) {
      at += 8;
      continue;
    }
    const auto lead = static_cast<uint8_t>(text[at]);
    const auto [point, size] = char_at(text, at);
    if (lead >= 0x80) {
      const bool is_surrogate = point >= 0xD800 && point <= 0xDFFF;
      if (size == 1 || lead > 0xF4 || point < kSmallestOfSize[size] || point > 0x10FFFF || is_surrogate) break;
      if (!std::all_of(&text[at] + 1, &text[at] + size, is_continuation)) break;
    }
    at += size;
  }
  return at;
}

}  // namespace gpt2rt::bpe
