// Learning merges: count the pieces of a corpus, then join the most frequent pair of tokens, again and again.
#pragma once

#include <functional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "tokenizer/added_tokens.h"
#include "tokenizer/string_map.h"

namespace gpt2rt::bpe {

// Not for use by two threads at once. Memory grows with the distinct pieces, not with the corpus.
class Trainer {
 public:
  // Occurrences of `separators` in the corpus are left out, and end the pieces next to them.
  Trainer(const std::vector<std::string>& separators, size_t threads);

  // `documents` are valid UTF-8.
  void count(std::span<const std::string_view> documents);

  // Up to `limit` merges, as the bytes of their two sides; fewer if no pair occurs `min_frequency` times. Ties go to
  // the pair of lowest ids, so the result depends neither on the threads nor on the documents' order. `progress` gets
  // the number of merges now and then, and may throw to stop the work.
  std::vector<std::pair<std::string, std::string>> learn(size_t limit, uint64_t min_frequency,
                                                         const std::function<void(size_t)>& progress);

 private:
  AddedTokens separators_;
  std::vector<StringMap> counts_;  // one for each thread
};

}  // namespace gpt2rt::bpe
