// libFuzzer's entry point. The first byte chooses the splitter, the loading of a vocabulary, or the encoder.
#include "tokenizer_checks.h"

namespace gpt2rt::bpe {
namespace {

// Pairs of bytes choose which earlier tokens to merge, up to a zero. The rest is a text over their few letters.
void fuzz_encoder(std::string_view input) {
  std::vector<std::string> tokens = {"a", "b", " "};
  Merges merges;
  for (; input.size() >= 2 && input[0] && merges.size() < 64; input.remove_prefix(2)) {
    const auto pick = [&](uint8_t byte) { return tokens[byte % tokens.size()].substr(0, 12); };
    const auto& [left, right] = merges.emplace_back(pick(input[0]), pick(input[1]));
    tokens.push_back(left + right);
  }
  std::string text;
  for (const uint8_t byte : input.substr(0, 100)) text += tokens[byte % tokens.size()].substr(0, 12);

  const Vocabulary vocabulary = make_vocabulary(merges);
  Encoder encoder(vocabulary, input.size() % 2 ? best_isa() : Isa::kPortable);
  check_whole_tokens(vocabulary);
  check_encoder(vocabulary, encoder, text);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  if (size == 0) return 0;
  const std::string_view input(reinterpret_cast<const char*>(data) + 1, size - 1);
  if (data[0] == 'v') {
    check_loading(input);
  } else if (data[0] == 'e') {
    fuzz_encoder(input);
  } else {
    check_splitter(input);
    check_splitter(input.substr(0, valid_utf8_prefix(input)));
  }
  return 0;
}

}  // namespace gpt2rt::bpe
