// What must hold for any text and any vocabulary. The tests feed these seeded inputs, and the fuzzer its own.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <map>
#include <string>
#include <vector>

#include "check.h"
#include "tokenizer/encoder.h"
#include "tokenizer/unicode.h"

namespace gpt2rt::bpe {

using Ids = std::vector<TokenId>;
using Merges = std::vector<std::pair<std::string, std::string>>;  // as bytes

// A copy with nothing after it, so that AddressSanitizer sees a read of one byte too many.
struct ExactText {
  std::vector<char> bytes;

  explicit ExactText(std::string_view text) : bytes(text.begin(), text.end()) {}
  operator std::string_view() const { return {bytes.data(), bytes.size()}; }
};

inline std::vector<std::string_view> plain_split(std::string_view text) {
  std::vector<std::string_view> pieces;
  for (; !text.empty(); text.remove_prefix(pieces.back().size())) {
    pieces.push_back(text.substr(0, first_piece_size(text)));
  }
  return pieces;
}

// Valid UTF-8 is split as the rule says, also after a safe cut. Of other bytes, none is lost.
inline void check_splitter(std::string_view bytes) {
  const ExactText copy(bytes);
  const std::string_view text = copy;
  const bool valid = valid_utf8_prefix(text) == text.size();
  for (const Isa isa : {Isa::kPortable, best_isa()}) {
    std::vector<std::string_view> pieces;
    std::string joined;
    const auto keep = [&](std::string_view piece) {
      CHECK(!piece.empty());
      pieces.push_back(piece);
      joined += piece;
    };
    for_each_piece(text, isa, keep);
    CHECK(joined == text && (!valid || pieces == plain_split(text)));

    pieces.clear();
    const size_t cut = next_safe_cut(text, text.size() / 2);
    for_each_piece(text.substr(0, cut), isa, keep);
    for_each_piece(text.substr(cut), isa, keep);
    CHECK(!valid || pieces == plain_split(text));
  }
}

// The 256 bytes, then from `first_id` on the tokens that the merges name, in the order of their first mention.
inline Vocabulary make_vocabulary(const Merges& merges, TokenId first_id = 256) {
  std::map<std::string, int64_t> ids;
  for (int byte = 0; byte < 256; ++byte) ids[spell(std::string(1, byte))] = byte;
  const auto token = [&](const std::string& bytes) -> std::string_view {
    return ids.try_emplace(spell(bytes), first_id + ids.size() - 256).first->first;
  };
  std::vector<SpelledMerge> pairs;
  for (const auto& [left, right] : merges) {
    pairs.push_back({token(left), token(right)});
    token(left + right);
  }
  std::vector<SpelledToken> tokens;
  for (const auto& [spelling, id] : ids) tokens.push_back({spelling, id});
  return Vocabulary(tokens, pairs);
}

// Byte-pair encoding by its definition, in quadratic time.
inline Ids plain_merge(const Vocabulary& vocabulary, std::string_view bytes) {
  Ids ids;
  for (const char byte : bytes) ids.push_back(vocabulary.byte_token(byte));
  while (true) {
    std::pair<Rank, size_t> best = {kNoRank, 0};
    for (size_t at = 1; at < ids.size(); ++at) best = std::min(best, {vocabulary.rank(ids[at - 1], ids[at]), at});
    if (best.first == kNoRank) return ids;
    ids[best.second - 1] = vocabulary.merged(best.first);
    ids.erase(ids.begin() + best.second);
  }
}

inline void check_whole_tokens(const Vocabulary& vocabulary) {
  for (const TokenId id : vocabulary.whole_tokens()) CHECK(plain_merge(vocabulary, vocabulary.bytes(id)) == Ids{id});
}

// `text` is valid UTF-8. The second pass finds in the caches what the first put there.
inline void check_encoder(const Vocabulary& vocabulary, Encoder& encoder, std::string_view text) {
  Ids expected;
  for (const std::string_view piece : plain_split(text)) {
    for (const TokenId id : plain_merge(vocabulary, piece)) expected.push_back(id);
  }
  for (int pass = 0; pass < 2; ++pass) {
    IdBuffer ids;
    encoder.encode(ExactText(text), ids);
    CHECK(Ids(ids.begin(), ids.end()) == expected);
  }
}

// Loads a vocabulary from lines of "TOKEN\tID", "+ADDED\tID" and "LEFT RIGHT". It is refused, or else it works.
// Returns whether it loaded.
inline bool check_loading(std::string_view description) {
  std::deque<ExactText> lines;
  std::vector<SpelledToken> tokens, added;
  std::vector<SpelledMerge> merges;
  try {
    for (size_t start = 0, end; start < description.size(); start = end + 1) {
      end = std::min(description.find('\n', start), description.size());
      const std::string_view line = lines.emplace_back(description.substr(start, end - start));
      if (const size_t tab = line.find('\t'); tab == line.npos) {
        merges.push_back(SpelledMerge::parse(line));
      } else {
        const bool is_added = line[0] == '+';
        const int64_t id = std::strtoll(std::string(line.substr(tab + 1)).c_str(), nullptr, 10);
        (is_added ? added : tokens).push_back({line.substr(is_added, tab - is_added), id});
      }
    }
    const Vocabulary vocabulary(tokens, merges, added);
    check_whole_tokens(vocabulary);
    for (const SpelledToken& token : tokens) CHECK(!vocabulary.decode({&token.id, 1}).empty());
    return true;
  } catch (const std::invalid_argument&) {
    return false;
  }
}

}  // namespace gpt2rt::bpe
