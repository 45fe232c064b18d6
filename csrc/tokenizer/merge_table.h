// The rank of the merge that joins two tokens. Cuckoo hashing: a pair is in one of two slots, so a look-up is two
// independent loads and no branch. Whether a pair merges is a coin toss to the branch predictor.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "tokenizer/bytes.h"
#include "tokenizer/memory.h"

namespace gpt2rt::bpe {

using Rank = uint32_t;  // a merge's place in the list: the lowest applies first
using TokenPair = std::pair<TokenId, TokenId>;

// Two ids and a rank share one 64-bit slot.
inline constexpr int kIdBits = 21;
inline constexpr TokenId kNoToken = (1 << kIdBits) - 1;
inline constexpr Rank kNoRank = (1 << kIdBits) - 1;

class MergeTable {
 public:
  // Of a pair that is listed twice the later rank holds, as in the tokenizers library.
  explicit MergeTable(std::span<const TokenPair> merges = {}) {
    size_t slots = std::bit_ceil(merges.size() * 5 / 2 + 2);  // insertion starts to fail when half are full
    for (int attempt = 1; !try_build(merges, slots); ++attempt) {
      for (uint64_t& multiplier : multipliers_) multiplier = mix(multiplier) | 1;
      if (attempt % 8 == 0) slots *= 2;
    }
  }

  Rank find(TokenId left, TokenId right) const {
    const uint64_t key = key_of(left, right);
    // The slot that holds the key leaves only its rank. Any other leaves high bits, and loses the comparison.
    return std::min({slots_[index(key, 0)] ^ key, slots_[index(key, 1)] ^ key, uint64_t{kNoRank}});
  }

 private:
  static constexpr uint64_t kEmpty = ~uint64_t{0};

  static uint64_t key_of(TokenId left, TokenId right) { return (uint64_t{left} << kIdBits | right) << kIdBits; }

  size_t index(uint64_t key, int choice) const { return (key >> kIdBits) * multipliers_[choice] >> shift_; }

  bool try_build(std::span<const TokenPair> merges, size_t slots) {
    slots_.assign(slots, kEmpty);
    shift_ = 64 - std::countr_zero(slots);
    for (Rank rank = merges.size(); rank-- > 0;) {
      const auto [left, right] = merges[rank];
      if (find(left, right) == kNoRank && !try_insert(key_of(left, right) | rank)) return false;
    }
    return true;
  }

  bool try_insert(uint64_t entry) {
    size_t at = index(entry, slots_[index(entry, 0)] != kEmpty);
    for (int evictions = 0; evictions < 200; ++evictions) {
      std::swap(entry, slots_[at]);
      if (entry == kEmpty) return true;
      at ^= index(entry, 0) ^ index(entry, 1);  // the evicted entry's other slot
    }
    return false;
  }

  std::vector<uint64_t> slots_;
  uint64_t multipliers_[2] = {kMultipliers[0], kMultipliers[1]};
  int shift_ = 0;
};

}  // namespace gpt2rt::bpe
