#include "tokenizer/vocabulary.h"

#include <algorithm>
#include <cstdio>
#include <cstring>

#include "tokenizer/string_map.h"
#include "tokenizer/unicode.h"

namespace gpt2rt::bpe {
namespace {

// Visible Latin-1 characters stand for themselves. The other 68 bytes take the code points from 256 on, in order.
struct Alphabet {
  char32_t point_of[256] = {};
  int byte_of[256 + 68] = {};  // -1 where the code point stands for no byte

  constexpr Alphabet() {
    for (int& byte : byte_of) byte = -1;
    for (int byte = 0, spare = 256; byte < 256; ++byte) {
      const bool visible = (byte >= '!' && byte <= '~') || (byte >= 0xA1 && byte != 0xAD);
      point_of[byte] = visible ? byte : spare++;
      byte_of[point_of[byte]] = byte;
    }
  }
};
constexpr Alphabet kAlphabet;

// Sets `bytes` to what `spelling` stands for. False if it has a character from outside the alphabet.
bool unspell(std::string_view spelling, std::string& bytes) {
  bytes.clear();
  for (size_t at = 0; at < spelling.size();) {
    const auto [point, size] = char_at(spelling, at);
    if (point >= std::size(kAlphabet.byte_of) || kAlphabet.byte_of[point] < 0) return false;
    bytes += static_cast<char>(kAlphabet.byte_of[point]);
    at += size;
  }
  return true;
}

// For an error message: cut short, and on one line.
std::string quoted(std::string_view text) {
  constexpr size_t kLongest = 60;
  std::string shown(text.substr(0, valid_utf8_prefix(text.substr(0, kLongest))));
  std::replace_if(shown.begin(), shown.end(), [](uint8_t byte) { return byte < ' '; }, '?');
  return '"' + shown + (shown.size() < text.size() ? "...\"" : "\"");
}

}  // namespace

std::string spell(std::string_view bytes) {
  std::string spelling;
  for (const uint8_t byte : bytes) {
    const char32_t point = kAlphabet.point_of[byte];
    if (point >= 0x80) spelling += static_cast<char>(0xC0 | point >> 6);
    spelling += static_cast<char>(point >= 0x80 ? 0x80 | (point & 0x3F) : point);
  }
  return spelling;
}

std::array<uint8_t, 256> bytes_in_spelling_order() {
  std::array<uint8_t, 256> order;
  std::copy_if(std::begin(kAlphabet.byte_of), std::end(kAlphabet.byte_of), order.begin(),
               [](int byte) { return byte >= 0; });
  return order;
}

SpelledMerge SpelledMerge::parse(std::string_view line) {
  const size_t blank = line.find(' ');
  if (blank == line.npos || blank == 0 || blank + 1 == line.size() || line.find(' ', blank + 1) != line.npos) {
    throw std::invalid_argument("the merge " + quoted(line) + " is not two tokens with a space between");
  }
  return {line.substr(0, blank), line.substr(blank + 1)};
}

Vocabulary::Vocabulary(std::span<const SpelledToken> tokens, std::span<const SpelledMerge> merges,
                       std::span<const SpelledToken> added) {
  if (tokens.empty()) throw std::invalid_argument("the vocabulary is empty");
  if (merges.size() >= kNoRank) throw std::invalid_argument("more than " + std::to_string(kNoRank - 1) + " merges");

  StringMap ids(tokens.size());
  std::string scratch;
  byte_tokens_.fill(kNoToken);
  for (const SpelledToken& token : tokens) {
    // Some files list their added tokens here too, as plain text.
    const bool is_spelled = unspell(token.spelling, scratch);
    define(token, is_spelled ? scratch : token.spelling);
    if (is_spelled && scratch.size() == 1) byte_tokens_[static_cast<uint8_t>(scratch[0])] = token.id;
    ids[token.spelling] = token.id;
  }

  merges_.reserve(merges.size());
  merged_.reserve(merges.size());
  for (const SpelledMerge& merge : merges) {
    const auto id_of = [&](std::string_view spelling) -> TokenId {
      if (const uint64_t* id = ids.find(spelling)) return *id;
      throw std::invalid_argument("merge " + std::to_string(merged_.size() + 1) + " (" + quoted(merge.left) + " + " +
                                  quoted(merge.right) + ") needs " + quoted(spelling) + ", which is not a token");
    };
    const TokenId left = id_of(merge.left), right = id_of(merge.right);
    merged_.push_back(id_of(scratch.assign(merge.left).append(merge.right)));
    merges_.emplace_back(left, right);
  }
  index_merges();
  find_whole_tokens();

  const std::vector<TokenId> unreachable = unreachable_tokens();
  for (const SpelledToken& token : added) {
    if (const uint64_t* id = ids.find(token.spelling)) {
      if (*id != static_cast<uint64_t>(token.id)) {
        throw std::invalid_argument("the token " + quoted(token.spelling) + " has two ids, " + std::to_string(*id) +
                                    " and " + std::to_string(token.id));
      }
      if (!std::binary_search(unreachable.begin(), unreachable.end(), *id)) continue;
      extents_[*id] = {};  // it was plain text all along, in which "é" is not the byte 0xE9
    }
    define(token, token.spelling);
  }
  text_.append(kPadding, '\0');
}

void Vocabulary::define(const SpelledToken& token, std::string_view token_bytes) {
  const auto refuse = [&](const std::string& problem) {
    throw std::invalid_argument("the token " + quoted(token.spelling) + " with id " + std::to_string(token.id) +
                                problem);
  };
  if (token.id < 0 || token.id >= kNoToken) refuse(" is outside 0 to " + std::to_string(kNoToken - 1));
  if (token_bytes.empty()) refuse(" is empty");
  if (text_.size() + token_bytes.size() > INT32_MAX) refuse(" takes the vocabulary past 2 GiB");
  if (static_cast<size_t>(token.id) >= size()) extents_.resize(token.id + 1);
  if (!bytes(token.id).empty()) refuse(" shares that id with " + quoted(spell(bytes(token.id))));
  extents_[token.id] = {static_cast<uint32_t>(text_.size()), static_cast<uint32_t>(token_bytes.size())};
  text_ += token_bytes;
}

void Vocabulary::index_merges() {
  table_ = MergeTable(merges_);
  byte_pair_ranks_.assign(1 << 16, kNoRank);
  for (Rank rank = 0; rank < merges_.size(); ++rank) {
    const auto [left, right] = merges_[rank];
    const uint8_t last = bytes(left).back(), first = bytes(right).front();
    seams_[last | first << 8] = true;
    if (left == byte_tokens_[last] && right == byte_tokens_[first]) byte_pair_ranks_[last | first << 8] = rank;
  }
}

// The bytes of a merge's two sides become its token if each side is whole and no merge reaches across their seam first.
// Undoing the sides' merges, latest first, visits each pair that ever meets at the seam. That takes a few look-ups,
// where merging the bytes would take two for each byte.
void Vocabulary::find_whole_tokens() {
  constexpr int kNotWhole = -2, kByte = -1;
  std::vector<int> made_at(size(), kNotWhole);  // the rank of the merge that completes a token
  for (const TokenId id : byte_tokens_) {
    if (id != kNoToken) made_at[id] = kByte;
  }
  const auto completes = [&](Rank merge) {
    auto [left, right] = merges_[merge];
    if (made_at[left] == kNotWhole || made_at[right] == kNotWhole || rank(left, right) != merge) return false;
    for (int latest; (latest = std::max(made_at[left], made_at[right])) != kByte;) {
      // Of two equal merges, the one on the right came last.
      const bool on_right = made_at[right] == latest;
      left = on_right ? left : merges_[latest].second;
      right = on_right ? merges_[latest].first : right;
      if (rank(left, right) <= static_cast<Rank>(latest)) return false;
    }
    return true;
  };
  for (Rank merge = 0; merge < merges_.size(); ++merge) {
    if (!completes(merge)) continue;
    made_at[merged_[merge]] = merge;
    whole_tokens_.push_back(merged_[merge]);
  }
}

std::string Vocabulary::decode(std::span<const int64_t> ids) const {
  size_t total = 0;
  for (const int64_t id : ids) {
    if (static_cast<uint64_t>(id) >= size() || extents_[id].size == 0) throw UnknownToken(std::to_string(id));
    total += extents_[id].size;
  }
  std::string text(total + kPadding, '\0');
  char* out = text.data();
  for (const int64_t id : ids) {
    const std::string_view token = bytes(id);
    std::memcpy(out, token.data(), kPadding);  // a fixed size is one move, and covers nearly every token
    if (token.size() > kPadding) std::memcpy(out, token.data(), token.size());
    out += token.size();
  }
  text.resize(total);
  return text;
}

std::vector<TokenId> Vocabulary::unreachable_tokens() const {
  std::vector<bool> reached(size());
  for (const TokenId id : merged_) reached[id] = true;
  std::vector<TokenId> ids;
  for (TokenId id = 0; id < size(); ++id) {
    if (!reached[id] && bytes(id).size() > 1) ids.push_back(id);
  }
  return ids;
}

void Vocabulary::throw_missing(uint8_t byte) {
  char message[80];
  std::snprintf(message, sizeof message, "the text has the byte 0x%02X, for which this vocabulary has no token", byte);
  throw std::invalid_argument(message);
}

}  // namespace gpt2rt::bpe
