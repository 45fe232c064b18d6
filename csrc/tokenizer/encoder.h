// Plain text to ids on one thread: split, look each piece up, and merge only those not seen before.
#pragma once

#include <span>
#include <string_view>
#include <vector>

#include "tokenizer/cache.h"
#include "tokenizer/merger.h"
#include "tokenizer/splitter.h"
#include "tokenizer/vocabulary.h"

namespace gpt2rt::bpe {

class Encoder {
 public:
  Encoder(const Vocabulary& vocabulary, Isa isa);

  // Appends the ids of `text`, which is valid UTF-8.
  void encode(std::string_view text, IdBuffer& ids);

  // How many bytes had to be merged because no cache held them.
  size_t merged_bytes() const { return merged_bytes_; }

 private:
  using Key = ShortCache::Key;

  // Each writes ids to `out` and returns their end. The text that holds the piece ends at `limit`.
  TokenId* encode_pieces(const char* text, const Pieces& pieces, const char* limit, TokenId* out);
  TokenId* encode_or_defer(std::string_view piece, Key key, const char* limit, TokenId* out);
  TokenId* encode_new(std::string_view piece, Key key, const char* limit, TokenId* out);

  // Null if no cache has the piece.
  TokenId* recall(std::string_view piece, Key key, TokenId* out);
  void remember(std::string_view piece, Key key, std::span<const TokenId> ids);

  // Merges the deferred pieces and closes the gaps that they leave before `end`. Returns the new end.
  TokenId* settle(const char* limit, TokenId* end);

  // The size of the first part of `piece` that no merge can join to the rest.
  size_t first_part_size(std::string_view piece) const;

  const Vocabulary& vocabulary_;
  const Isa isa_;
  ShortCache short_cache_;
  LongCache long_cache_;
  std::vector<MergeJob> deferred_;
  size_t merged_bytes_ = 0;
};

}  // namespace gpt2rt::bpe
