#include "tokenizer/merger.h"

#include <algorithm>
#include <functional>
#include <queue>
#include <utility>
#include <vector>

namespace gpt2rt::bpe {
namespace {

// A word of up to `kSize` bytes on its way to tokens. Nothing moves: a token stays at its first byte, and a bit mask
// says which are alive. A merge is three steps with no branch, each of which waits for memory that the one before
// chose.
template <int kSize>
class Word {
 public:
  void start(const Vocabulary& vocabulary, std::string_view bytes) {
    const int size = bytes.size();
    std::fill_n(candidates_, kSize + 1, kNone);
    tokens_[0] = tokens_[size + 1] = kNoToken;
    tokens_[1] = vocabulary.byte_token(bytes[0]);
    for (int at = 1; at < size; ++at) {
      tokens_[at + 1] = vocabulary.byte_token(bytes[at]);
      candidates_[at] = candidate(vocabulary.byte_pair_rank(&bytes[at - 1]), at);
    }
    alive_ = (uint64_t{4} << size) - 1;
  }

  // Picks the next merge. False if there is none.
  bool choose() {
    best_ = least<kSize>(candidates_);
    return best_ < kNone;
  }

  void join(const Vocabulary& vocabulary) {
    const int at = best_ & kPositionMask;
    const uint64_t later = alive_ & ~uint64_t{1} << at;
    const int absorbed = __builtin_ctzll(later);
    tokens_[at] = vocabulary.merged(best_ >> kPositionBits);
    candidates_[absorbed] = kNone;
    alive_ ^= uint64_t{1} << absorbed;
    before_ = 63 - __builtin_clzll(alive_ & ((uint64_t{1} << at) - 1));
    after_ = __builtin_ctzll(later & (later - 1));
  }

  void rank_new_pairs(const Vocabulary& vocabulary) {
    const int at = best_ & kPositionMask;
    candidates_[before_] = candidate(vocabulary.rank(tokens_[before_], tokens_[at]), before_);
    candidates_[at] = candidate(vocabulary.rank(tokens_[at], tokens_[after_]), at);
  }

  TokenId* write(TokenId* out) const {
    for (uint64_t rest = alive_ - 1; rest & (rest - 1); rest &= rest - 1) *out++ = tokens_[__builtin_ctzll(rest)];
    return out;
  }

 private:
  // A candidate is a rank above a position, so that the smallest is the merge to apply.
  static constexpr int kPositionBits = 6, kPositionMask = (1 << kPositionBits) - 1;
  static constexpr int32_t kNone = kNoRank << kPositionBits;
  static int32_t candidate(Rank rank, int at) { return rank << kPositionBits | at; }

  // Positions count from 1. At each end is a token that merges with nothing.
  TokenId tokens_[kSize + 2];
  int32_t candidates_[kSize + 1];  // for the token at a position and the next one alive
  uint64_t alive_;
  int32_t best_;
  int before_, after_;  // the neighbours of the token that was made last
};

template <int kSize>
TokenId* merge_short(const Vocabulary& vocabulary, std::string_view bytes, TokenId* out) {
  Word<kSize> word;
  for (word.start(vocabulary, bytes); word.choose(); word.rank_new_pairs(vocabulary)) word.join(vocabulary);
  return word.write(out);
}

// Takes every word through one step before any takes the next, so that their waits for memory overlap.
void merge_in_step(const Vocabulary& vocabulary, std::span<MergeJob> jobs) {
  Word<MergeJob::kMaxBytes> words[MergeJob::kMaxJobs], *active[MergeJob::kMaxJobs];
  for (size_t i = 0; i < jobs.size(); ++i) (active[i] = &words[i])->start(vocabulary, jobs[i].bytes);
  for (size_t count = jobs.size(); count > 0;) {
    for (auto* word : std::span(active, std::exchange(count, 0))) {
      active[count] = word;
      count += word->choose();
    }
    for (auto* word : std::span(active, count)) word->join(vocabulary);
    for (auto* word : std::span(active, count)) word->rank_new_pairs(vocabulary);
  }
  for (size_t i = 0; i < jobs.size(); ++i) jobs[i].end = words[i].write(jobs[i].out);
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

void merge_all(const Vocabulary& vocabulary, std::span<MergeJob> jobs, Isa isa) {
  run_with(isa, [&] { merge_in_step(vocabulary, jobs); });
}

}  // namespace gpt2rt::bpe
