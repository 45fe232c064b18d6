#include "tokenizer/added_tokens.h"

#include <algorithm>
#include <numeric>

#include "tokenizer/unicode.h"

namespace gpt2rt::bpe {
namespace {

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty()) {
    const size_t last = previous_char(text, text.size());
    if (char_at(text, last).type() != kSpace) break;
    text = text.substr(0, last);
  }
  return text;
}

std::string_view without_leading_space(std::string_view text) {
  while (!text.empty() && char_at(text, 0).type() == kSpace) text.remove_prefix(char_at(text, 0).size);
  return text;
}

}  // namespace

RefusedToken::RefusedToken(const std::string& content)
    : std::invalid_argument("the text contains the disallowed special token '" + content +
                            "': name it in allowed_special to get its id, or pass disallowed_special=() to encode it "
                            "as plain text") {}

AddedTokens::AddedTokens(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)), sorted_(tokens_.size()) {
  std::iota(sorted_.begin(), sorted_.end(), 0);
  std::sort(sorted_.begin(), sorted_.end(), [&](auto a, auto b) { return tokens_[a].content < tokens_[b].content; });
  std::string_view previous;
  for (const uint32_t index : sorted_) {
    const std::string& content = tokens_[index].content;
    if (content == previous) throw std::invalid_argument("an added token is empty or listed twice");
    is_first_byte_[static_cast<uint8_t>(content[0])] = true;
    previous = content;
  }
  share_first_byte_ = std::count(is_first_byte_.begin(), is_first_byte_.end(), true) == 1;
}

template <class Wanted>
std::optional<AddedTokens::Match> AddedTokens::find(std::string_view text, Wanted wanted) const {
  for (size_t start = 0; start < text.size(); ++start) {
    if (share_first_byte_ && (start = text.find(tokens_[0].content[0], start)) == text.npos) break;
    if (!is_first_byte_[static_cast<uint8_t>(text[start])]) continue;

    // [first, last) are the tokens that match `depth` bytes and have more.
    const AddedToken* longest = nullptr;
    auto first = sorted_.begin(), last = sorted_.end();
    for (size_t depth = 0; first != last && start + depth < text.size(); ++depth) {
      const uint8_t byte = text[start + depth];
      const auto byte_of = [&](uint32_t index) -> uint8_t { return tokens_[index].content[depth]; };
      first = std::partition_point(first, last, [&](uint32_t index) { return byte_of(index) < byte; });
      last = std::partition_point(first, last, [&](uint32_t index) { return byte_of(index) == byte; });
      if (first != last && tokens_[*first].content.size() == depth + 1) {
        if (wanted(*first)) longest = &tokens_[*first];
        ++first;
      }
    }
    if (longest) return Match{start, longest};
  }
  return std::nullopt;
}

AddedTokens::Plan AddedTokens::plan(std::span<const Treatment> treatments) const {
  Plan plan{treatments};
  for (size_t index = 0; index < size(); ++index) {
    plan.refuses |= treatments[index] == Treatment::kRefuse;
    plan.matches[tokens_[index].normalized] |= treatments[index] == Treatment::kToken;
  }
  return plan;
}

void AddedTokens::cut(std::string_view text, const Plan& plan, std::vector<Segment>& segments) const {
  const auto refused = [&](uint32_t index) { return plan.treatments[index] == Treatment::kRefuse; };
  if (const auto match = plan.refuses ? find(text, refused) : std::nullopt) throw RefusedToken(match->token->content);
  cut_pass({text}, plan, false, segments);
}

void AddedTokens::cut_pass(Segment rest, const Plan& plan, bool normalized, std::vector<Segment>& segments) const {
  const auto wanted = [&](uint32_t index) {
    return plan.treatments[index] == Treatment::kToken && tokens_[index].normalized == normalized;
  };
  const auto emit = [&](Segment segment) {
    normalized ? segments.push_back(segment) : cut_pass(segment, plan, true, segments);
  };
  while (const auto match = plan.matches[normalized] ? find(rest.text, wanted) : std::nullopt) {
    const AddedToken& token = *match->token;
    const std::string_view before = rest.text.substr(0, match->start);
    const std::string_view after = rest.text.substr(match->start + token.content.size());
    emit({token.lstrip ? without_trailing_space(before) : before, token.id});
    rest.text = token.rstrip ? without_leading_space(after) : after;
  }
  emit(rest);
}

}  // namespace gpt2rt::bpe
