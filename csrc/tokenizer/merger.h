// Byte-pair encoding itself: start from bytes, and apply the merge of lowest rank, leftmost first, until none applies.
#pragma once

#include <span>
#include <string_view>

#include "tokenizer/simd.h"
#include "tokenizer/vocabulary.h"

namespace gpt2rt::bpe {

// Writes the ids of `bytes`, at most one a byte, and returns their end. O(n log n) for n bytes, n below 2^32.
TokenId* merge(const Vocabulary& vocabulary, std::string_view bytes, TokenId* out);

struct MergeJob {
  static constexpr size_t kMaxBytes = 16, kMaxJobs = 32;

  std::string_view bytes;  // from 1 to `kMaxBytes`
  TokenId *out, *end;      // `end` is the result
};

// `merge` for up to `kMaxJobs` short words, in less time than one after another.
void merge_all(const Vocabulary& vocabulary, std::span<MergeJob> jobs, Isa isa);

}  // namespace gpt2rt::bpe
