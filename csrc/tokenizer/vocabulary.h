// A byte-level BPE vocabulary: the bytes of each token, and the merges. Immutable, so threads share it.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/merge_table.h"

namespace gpt2rt::bpe {

// Vocabulary files write each byte as one visible character, so that " the" is spelled "Ġthe".
std::string spell(std::string_view bytes);

// The 256 bytes in the order of their characters, which is the order of GPT-2's first 256 ids.
std::array<uint8_t, 256> bytes_in_spelling_order();

struct SpelledToken {
  std::string_view spelling;
  int64_t id;
};

struct SpelledMerge {
  std::string_view left, right;

  // From "left right", a line of merges.txt. Throws std::invalid_argument.
  static SpelledMerge parse(std::string_view line);
};

struct UnknownToken : std::out_of_range {
  explicit UnknownToken(const std::string& id) : std::out_of_range("token id " + id + " is not in the vocabulary") {}
};

class Vocabulary {
 public:
  static constexpr size_t kPadding = 16;

  // Ids may have gaps and need not follow the merges' order. `added` tokens are plain text, not spellings, and may
  // repeat entries of `tokens`. Throws std::invalid_argument if the three do not fit together.
  Vocabulary(std::span<const SpelledToken> tokens, std::span<const SpelledMerge> merges,
             std::span<const SpelledToken> added = {});

  // One more than the largest id.
  size_t size() const { return extents_.size(); }

  // Empty if no token has this id. At least `kPadding` bytes may be read from its start.
  std::string_view bytes(TokenId id) const { return {text_.data() + extents_[id].start, extents_[id].size}; }

  // Throws UnknownToken.
  std::string decode(std::span<const int64_t> ids) const;

  std::span<const TokenPair> merges() const { return merges_; }

  // The tokens of several bytes that no merge produces.
  std::vector<TokenId> unreachable_tokens() const;

  // Tokens whose own bytes are known to merge into them and nothing else, in the order of their merges.
  std::span<const TokenId> whole_tokens() const { return whole_tokens_; }

  // Throws std::invalid_argument if the vocabulary lacks this byte.
  TokenId byte_token(uint8_t byte) const {
    if (byte_tokens_[byte] == kNoToken) [[unlikely]] {
      throw_missing(byte);
    }
    return byte_tokens_[byte];
  }

  Rank rank(TokenId left, TokenId right) const { return table_.find(left, right); }
  Rank byte_pair_rank(const char* pair) const { return byte_pair_ranks_[load<uint16_t>(pair)]; }
  TokenId merged(Rank rank) const { return merged_[rank]; }

  // Whether any merge joins a token that ends in `pair[0]` to one that starts with `pair[1]`.
  bool can_join(const char* pair) const { return seams_[load<uint16_t>(pair)]; }

 private:
  struct Extent {
    uint32_t start = 0, size = 0;
  };

  [[noreturn]] static void throw_missing(uint8_t byte);
  void define(const SpelledToken& token, std::string_view bytes);
  void index_merges();
  void find_whole_tokens();

  std::string text_;             // the bytes of all tokens
  std::vector<Extent> extents_;  // by id
  std::array<TokenId, 256> byte_tokens_;
  std::vector<TokenPair> merges_;  // by rank
  std::vector<TokenId> merged_;    // by rank
  std::vector<TokenId> whole_tokens_;
  MergeTable table_;
  std::vector<Rank> byte_pair_ranks_;  // every merging starts with these, so they skip the hashing
  std::bitset<1 << 16> seams_;
};

}  // namespace gpt2rt::bpe
