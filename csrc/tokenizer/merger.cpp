#include "tokenizer/merger.h"

#include <algorithm>
#include <bit>
#include <functional>
#include <queue>
#include <vector>

namespace gpt2rt::bpe {
namespace {

// A word of up to `kSize` bytes. Nothing moves: a token stays at its first byte, and a bit mask says which are alive.
// The loop's exit is its only branch.
template <int kSize>
TokenId* merge_short(const Vocabulary& vocabulary, std::string_view bytes, TokenId* out) {
  // A candidate is a rank above a position, so that the smallest is the merge to apply.
  constexpr int kPositionBits = 6;
  constexpr uint32_t kNone = kNoRank << kPositionBits;
  const int size = bytes.size();

  // Positions count from 1. At each end is a token that merges with nothing.
  TokenId tokens[kSize + 2];
  uint32_t candidates[kSize + 1];  // for the token at a position and the next one alive
  std::fill_n(candidates, kSize + 1, kNone);
  tokens[0] = tokens[size + 1] = kNoToken;
  tokens[1] = vocabulary.byte_token(bytes[0]);
  uint32_t best = kNone;
  for (int at = 1; at < size; ++at) {
    tokens[at + 1] = vocabulary.byte_token(bytes[at]);
    candidates[at] = vocabulary.byte_pair_rank(&bytes[at - 1]) << kPositionBits | at;
    best = std::min(best, candidates[at]);
  }

  uint64_t alive = (uint64_t{4} << size) - 1;
  while (best < kNone) {
    const int at = best % (1 << kPositionBits);
    const TokenId token = tokens[at] = vocabulary.merged(best >> kPositionBits);
    const uint64_t later = alive & ~uint64_t{1} << at;
    const int before = std::bit_width(alive & ((uint64_t{1} << at) - 1)) - 1;
    const int absorbed = std::countr_zero(later), after = std::countr_zero(later & (later - 1));
    alive ^= uint64_t{1} << absorbed;

    // The scan of the untouched candidates does not wait for the two look-ups, and runs while they are in flight.
    const uint32_t left = vocabulary.rank(tokens[before], token) << kPositionBits | before;
    const uint32_t right = vocabulary.rank(token, tokens[after]) << kPositionBits | at;
    candidates[before] = candidates[at] = candidates[absorbed] = kNone;
    best = kNone;
    for (int i = 1; i < kSize; ++i) best = std::min(best, candidates[i]);
    candidates[before] = left;
    candidates[at] = right;
    best = std::min({best, left, right});
  }
  for (alive ^= uint64_t{2} << size | 1; alive; alive &= alive - 1) *out++ = tokens[std::countr_zero(alive)];
  return out;
}

// Any size: a linked list of tokens, and a heap of candidates from which stale ones drop out as they surface.
TokenId* merge_long(const Vocabulary& vocabulary, std::string_view bytes, TokenId* out) {
  struct Node {
    TokenId token;
    Rank rank;  // of the merge with the next node
    uint32_t previous, next;
  };
  const uint32_t end = bytes.size() + 1;
  std::vector<Node> nodes(end + 1, {kNoToken, kNoRank, 0, 1});  // the first and last merge with nothing
  std::priority_queue<uint64_t, std::vector<uint64_t>, std::greater<>> candidates;
  const auto propose = [&](uint32_t at) {
    Node& node = nodes[at];
    node.rank = vocabulary.rank(node.token, nodes[node.next].token);
    if (node.rank != kNoRank) candidates.push(uint64_t{node.rank} << 32 | at);
  };

  for (uint32_t at = 1; at < end; ++at) nodes[at] = {vocabulary.byte_token(bytes[at - 1]), kNoRank, at - 1, at + 1};
  for (uint32_t at = 1; at < end; ++at) propose(at);
  while (!candidates.empty()) {
    const Rank rank = candidates.top() >> 32;
    const auto at = static_cast<uint32_t>(candidates.top());
    candidates.pop();
    Node& node = nodes[at];
    if (node.rank != rank) continue;
    Node& absorbed = nodes[node.next];
    absorbed.rank = kNoRank;
    node.token = vocabulary.merged(rank);
    node.next = absorbed.next;
    nodes[node.next].previous = at;
    propose(node.previous);
    propose(at);
  }
  for (uint32_t at = 1; at != end; at = nodes[at].next) *out++ = nodes[at].token;
  return out;
}

}  // namespace

TokenId* merge(const Vocabulary& vocabulary, std::string_view bytes, TokenId* out) {
  if (bytes.empty()) return out;
  if (bytes.size() <= 16) return merge_short<16>(vocabulary, bytes, out);
  if (bytes.size() <= 60) return merge_short<60>(vocabulary, bytes, out);
  return merge_long(vocabulary, bytes, out);
}

}  // namespace gpt2rt::bpe
