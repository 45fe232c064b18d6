#include "tokenizer/encoder.h"

#include "tokenizer/merger.h"

namespace gpt2rt::bpe {

void Encoder::encode(std::string_view text, IdBuffer& ids) {
  const char* limit = text.data() + text.size();
  for (Pieces pieces; !text.empty(); text.remove_prefix(pieces.bytes())) {
    split_some(text, isa_, pieces);
    TokenId* out = ids.prepare(pieces.bytes() + ShortCache::kMaxIds);  // an id a byte, and what `copy_to` overshoots
    ids.commit(encode_pieces(text.data(), pieces, limit, out));
  }
}

// Two passes, so that all the buckets are on their way from memory before the first is needed.
TokenId* Encoder::encode_pieces(const char* text, const Pieces& pieces, const char* limit, TokenId* out) {
  const size_t count = pieces.count;
  const uint32_t* bounds = pieces.bounds;
  Key keys[Pieces::kCapacity];
  ShortCache::Bucket* buckets[Pieces::kCapacity];
  for (size_t i = 0; i < count; ++i) {
    keys[i] = Key::from(text + bounds[i], bounds[i + 1] - bounds[i], limit);
    buckets[i] = &short_cache_.bucket(keys[i]);
    __builtin_prefetch(buckets[i]);
  }
  for (size_t i = 0; i < count; ++i) {
    if (const ShortCache::Entry& entry = buckets[i]->front; entry.key == keys[i]) [[likely]] {
      out = entry.copy_to(out);
    } else {
      out = encode_rare({text + bounds[i], bounds[i + 1] - bounds[i]}, keys[i], limit, out);
    }
  }
  return out;
}

[[gnu::noinline]] TokenId* Encoder::encode_rare(std::string_view piece, Key key, const char* limit, TokenId* out) {
  ShortCache::Bucket& bucket = short_cache_.bucket(key);
  if (const ShortCache::Entry* entry = bucket.find(key)) return entry->copy_to(out);
  if (piece.size() > LongCache::kMaxBytes) return encode_new(piece, limit, out);

  const uint64_t hash = hash_bytes(piece);
  if (const auto ids = long_cache_.find(piece, hash); !ids.empty()) return std::copy(ids.begin(), ids.end(), out);

  TokenId* end = encode_new(piece, limit, out);
  if (piece.size() > ShortCache::kMaxBytes || !bucket.try_insert(key, {out, end})) {
    long_cache_.insert(piece, hash, {out, end});
  }
  return end;
}

// Where no merge joins two bytes, the parts on either side are independent. In a script that the vocabulary hardly
// knows, that is after nearly every character, and so a new word is made of parts that are in the cache already.
TokenId* Encoder::encode_new(std::string_view piece, const char* limit, TokenId* out) {
  for (size_t start = 0, end; start < piece.size(); start = end) {
    for (end = start + 1; end < piece.size() && vocabulary_.can_join(&piece[end - 1]);) ++end;
    const std::string_view part = piece.substr(start, end - start);
    if (part.size() == piece.size()) {
      merged_bytes_ += piece.size();
      return merge(vocabulary_, piece, out);
    }
    const Key key = Key::from(part.data(), part.size(), limit);
    const ShortCache::Entry& entry = short_cache_.bucket(key).front;
    out = entry.key == key ? entry.copy_to(out) : encode_rare(part, key, limit, out);
  }
  return out;
}

}  // namespace gpt2rt::bpe
