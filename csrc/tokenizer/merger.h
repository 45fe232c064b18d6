// Byte-pair encoding itself: start from bytes, and apply the merge of lowest rank, leftmost first, until none applies.
#pragma once

#include <string_view>

#include "tokenizer/vocabulary.h"

namespace gpt2rt::bpe {

// Writes the ids of `bytes`, at most one a byte, and returns their end. O(n log n) for n bytes, n below 2^32.
TokenId* merge(const Vocabulary& vocabulary, std::string_view bytes, TokenId* out);

}  // namespace gpt2rt::bpe
