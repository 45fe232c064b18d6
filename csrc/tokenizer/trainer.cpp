#include "tokenizer/trainer.h"

#include <queue>

#include "tokenizer/tasks.h"
#include "tokenizer/vocabulary.h"

namespace gpt2rt::bpe {
namespace {

// The distinct pieces as linked lists of tokens, with the count and the places of every adjacent pair. A merge visits
// only its own pair's places, so all merges together take time in proportion to the pieces' bytes, however long one is.
class Corpus {
 public:
  Corpus(const StringMap& pieces, const std::array<TokenId, 256>& byte_tokens, uint64_t min_frequency)
      : min_frequency_(std::max<uint64_t>(min_frequency, 1)) {
    size_t nodes = 1;
    pieces.for_each([&](std::string_view piece, uint64_t) { nodes += piece.size() + 1; });
    nodes_.reserve(nodes);
    nodes_.push_back({});
    std::vector<uint32_t> byte_pairs(1 << 16, kNoPair);
    pieces.for_each([&](std::string_view piece, uint64_t frequency) {
      const uint32_t first = nodes_.size();
      for (const uint8_t byte : piece) {
        const uint32_t at = nodes_.size();
        nodes_.push_back({frequency, byte_tokens[byte], at - 1, at + 1});
        if (at > first) record(at - 1, byte_pairs[nodes_[at - 1].token << 8 | nodes_[at].token]);
      }
      nodes_.push_back({});
    });
    offer_new_pairs(0);
  }

  // Replaces the most frequent pair by `token`, the next unused id, and returns it.
  std::optional<TokenPair> merge_best(TokenId token) {
    while (!candidates_.empty()) {
      const Candidate best = candidates_.top();
      candidates_.pop();
      if (best.count == pairs_[best.pair].count) {
        merge(best.pair, token);
        return best.tokens;
      }
      offer(best.pair);  // a count only ever falls, so it is enough to correct it when it comes to the top
    }
    return std::nullopt;
  }

 private:
  static constexpr uint32_t kNoPair = UINT32_MAX;

  // Between two pieces is a node without a token.
  struct Node {
    uint64_t frequency = 0;  // of its piece
    TokenId token = kNoToken;
    uint32_t previous = 0, next = 0;
    uint32_t pair = kNoPair;  // that it forms with the next node
  };
  struct Pair {
    TokenPair tokens;
    uint64_t count = 0;
    std::vector<uint32_t> places = {};  // from left to right; some have since been merged away
  };
  struct Candidate {
    uint64_t count;
    TokenPair tokens;
    uint32_t pair;

    bool operator<(const Candidate& other) const {
      return count != other.count ? count < other.count : tokens > other.tokens;
    }
  };

  // Counts the pair that starts at node `at`. `pair` is its index, and is set if this is the first of its kind.
  void record(uint32_t at, uint32_t& pair) {
    Node& node = nodes_[at];
    if (pair == kNoPair) {
      pair = pairs_.size();
      pairs_.push_back({{node.token, nodes_[node.next].token}});
    }
    node.pair = pair;
    pairs_[pair].count += node.frequency;
    pairs_[pair].places.push_back(at);
  }

  void forget(Node& node) {
    if (node.pair != kNoPair) pairs_[std::exchange(node.pair, kNoPair)].count -= node.frequency;
  }

  void offer(uint32_t index) {
    Pair& pair = pairs_[index];
    if (pair.count >= min_frequency_) {
      candidates_.push({pair.count, pair.tokens, index});
    } else {
      pair.places = std::vector<uint32_t>();
    }
  }

  void offer_new_pairs(size_t first) {
    for (size_t index = first; index < pairs_.size(); ++index) offer(index);
  }

  void merge(uint32_t pair, TokenId token) {
    // Every new pair has `token` on one side, so the other side is enough to index it: no hashing.
    pair_with_left_.resize(token + 1, kNoPair);
    pair_with_right_.resize(token + 1, kNoPair);
    const size_t first_new = pairs_.size();
    const std::vector<uint32_t> places = std::move(pairs_[pair].places);
    for (size_t i = 0; i < places.size(); ++i) {
      __builtin_prefetch(&nodes_[places[std::min(i + 8, places.size() - 1)]]);
      const uint32_t at = places[i];
      Node& node = nodes_[at];
      if (node.pair != pair) continue;
      Node &before = nodes_[node.previous], &absorbed = nodes_[node.next], &after = nodes_[absorbed.next];
      forget(before);
      forget(node);
      forget(absorbed);
      node.token = token;
      node.next = absorbed.next;
      after.previous = at;
      if (before.token != kNoToken) record(node.previous, pair_with_left_[before.token]);
      if (after.token != kNoToken) record(at, pair_with_right_[after.token]);
    }
    for (size_t index = first_new; index < pairs_.size(); ++index) {
      const auto [left, right] = pairs_[index].tokens;
      pair_with_left_[left] = pair_with_right_[right] = kNoPair;
    }
    offer_new_pairs(first_new);
  }

  const uint64_t min_frequency_;
  std::vector<Node> nodes_;
  std::vector<Pair> pairs_;
  std::priority_queue<Candidate> candidates_;
  std::vector<uint32_t> pair_with_left_, pair_with_right_;  // by the other token, during one merge
};

std::vector<AddedToken> as_tokens(const std::vector<std::string>& contents) {
  std::vector<AddedToken> tokens;
  for (const std::string& content : contents) tokens.push_back({content, kNoToken});
  return tokens;
}

}  // namespace

Trainer::Trainer(const std::vector<std::string>& separators, size_t threads)
    : separators_(as_tokens(separators)), counts_(std::max<size_t>(threads, 1)) {}

void Trainer::count(std::span<const std::string_view> documents) {
  const Tasks tasks(documents, separators_, std::vector(separators_.size(), Treatment::kToken));
  parallel_for(tasks.size(), counts_.size(), [&](size_t thread, size_t task) {
    for (const Segment& segment : tasks[task]) {
      for_each_piece(segment.text, best_isa(), [&](std::string_view piece) {
        if (piece.size() > 1) ++counts_[thread][piece];
      });
    }
  });
}

std::vector<std::pair<std::string, std::string>> Trainer::learn(size_t limit, uint64_t min_frequency,
                                                                const std::function<void(size_t)>& progress) {
  for (size_t thread = 1; thread < counts_.size(); ++thread) {
    std::exchange(counts_[thread], StringMap()).for_each([&](std::string_view piece, uint64_t frequency) {
      counts_[0][piece] += frequency;
    });
  }

  std::vector<std::string> tokens;
  std::array<TokenId, 256> byte_tokens;
  for (const uint8_t byte : bytes_in_spelling_order()) {
    byte_tokens[byte] = tokens.size();
    tokens.emplace_back(1, static_cast<char>(byte));
  }

  Corpus corpus(counts_[0], byte_tokens, min_frequency);
  std::vector<std::pair<std::string, std::string>> merges;
  while (merges.size() < limit && tokens.size() < kNoToken) {
    if (merges.size() % 256 == 0) progress(merges.size());
    const std::optional<TokenPair> pair = corpus.merge_best(tokens.size());
    if (!pair) break;
    const auto& [left, right] = merges.emplace_back(tokens[pair->first], tokens[pair->second]);
    tokens.push_back(left + right);
  }
  return merges;
}

}  // namespace gpt2rt::bpe
