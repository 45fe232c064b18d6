// Tokens that are matched as whole strings before the text is split, such as <|endoftext|>.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/merge_table.h"

namespace gpt2rt::bpe {

// The flags are those of tokenizer.json.
struct AddedToken {
  std::string content;
  TokenId id;
  bool lstrip = false, rstrip = false;  // takes the white space on that side with it
  bool normalized = false;              // is looked for only in what the other tokens leave
};

// What one call makes of an added token's content.
enum class Treatment : uint8_t { kText, kToken, kRefuse };

struct RefusedToken : std::invalid_argument {
  explicit RefusedToken(const std::string& content);
};

// Plain text, and the token that follows it, if any.
struct Segment {
  std::string_view text;
  TokenId then = kNoToken;
};

class AddedTokens {
 public:
  // Throws std::invalid_argument if a content is empty or repeated.
  explicit AddedTokens(std::vector<AddedToken> tokens);

  size_t size() const { return tokens_.size(); }

  // The treatments of one call, and which searches they need: some vocabularies add tens of thousands of tokens.
  struct Plan {
    std::span<const Treatment> treatments;
    bool refuses = false;
    bool matches[2] = {};  // by `normalized`
  };

  // `treatments` has one entry a token.
  Plan plan(std::span<const Treatment> treatments) const;

  // Appends `text` as one or more segments; the last has no token. Matches are leftmost, then longest.
  // Throws RefusedToken.
  void cut(std::string_view text, const Plan& plan, std::vector<Segment>& segments) const;

 private:
  struct Match {
    size_t start;
    const AddedToken* token;
  };

  // The first token in `text` whose index `wanted` accepts.
  template <class Wanted>
  std::optional<Match> find(std::string_view text, Wanted wanted) const;

  void cut_pass(Segment rest, const Plan& plan, bool normalized, std::vector<Segment>& segments) const;

  std::vector<AddedToken> tokens_;
  std::vector<uint32_t> sorted_;  // indices by content: each prefix is a range, so this serves as a trie
  std::array<bool, 256> is_first_byte_ = {};
  bool share_first_byte_ = false;
};

}  // namespace gpt2rt::bpe
