// Documents to ids, on as many threads as asked. Any number of threads may call one Tokenizer at once.
#pragma once

#include <array>
#include <atomic>
#include <memory>
#include <span>
#include <string_view>
#include <vector>

#include "tokenizer/added_tokens.h"
#include "tokenizer/encoder.h"

namespace gpt2rt::bpe {

struct EncodeOptions {
  std::span<const Treatment> treatments;  // one for each added token
  size_t threads = 1;
  TokenId end = kNoToken;  // follows each document
};

class Tokenizer {
 public:
  static constexpr size_t kMaxThreads = 32;  // of one call; also the most caches that are kept between calls

  Tokenizer(Vocabulary vocabulary, AddedTokens added, Isa isa = best_isa());
  ~Tokenizer();

  const Vocabulary& vocabulary() const { return vocabulary_; }
  Isa isa() const { return isa_; }

  // The ids of all `documents`, which are valid UTF-8, end to end. Sets `lengths[i]` to the number from document i.
  IdBuffer encode(std::span<const std::string_view> documents, const EncodeOptions& options,
                  std::span<int64_t> lengths) const;

 private:
  struct GiveBack {
    const Tokenizer* owner;
    void operator()(Encoder* encoder) const;
  };
  using Loan = std::unique_ptr<Encoder, GiveBack>;

  Loan borrow_encoder() const;
  IdBuffer encode_here(std::span<const std::string_view> documents, size_t bytes, const EncodeOptions& options,
                       std::span<int64_t> lengths) const;
  IdBuffer encode_on_threads(std::span<const std::string_view> documents, size_t bytes, const EncodeOptions& options,
                             std::span<int64_t> lengths) const;

  const Vocabulary vocabulary_;
  const AddedTokens added_;
  const Isa isa_;

  // Encoders, with their warm caches, between calls. There is no lock that a fork could copy while it is held: the
  // child merely lacks the encoders that were on loan.
  mutable std::array<std::atomic<Encoder*>, kMaxThreads> idle_ = {};
};

}  // namespace gpt2rt::bpe
