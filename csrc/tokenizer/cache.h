// The ids of pieces seen before. Both caches have a fixed size and belong to one thread.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

#include "tokenizer/bytes.h"
#include "tokenizer/memory.h"
#include "tokenizer/simd.h"

namespace gpt2rt::bpe {

// Pieces of up to 16 bytes with up to 7 ids below 65,536, which is nearly all of them. An entry holds both the bytes
// and the ids, so a hit reads one cache line and takes the same instructions whatever the lengths. 8 MiB.
class ShortCache {
 public:
  static constexpr size_t kMaxBytes = 16, kMaxIds = 7;

  // A piece's bytes, inverted and padded with zeros. UTF-8 has no 0xFF, so the padding gives the size.
  // Every piece that is too long has the key zero, which is never found.
  struct Key {
    uint64_t low, high;

    // Reads `kMaxBytes` at `bytes`, whatever `size` is.
    static Key from_padded(const char* bytes, size_t size) {
      const auto& mask = kMasks[std::min(size, kMaxBytes + 1)];
      return {~load<uint64_t>(bytes) & mask[0], ~load<uint64_t>(bytes + 8) & mask[1]};
    }

    // Reads nothing from `limit` on.
    static Key from(const char* bytes, size_t size, const char* limit) {
      if (limit - bytes >= static_cast<ptrdiff_t>(kMaxBytes)) [[likely]] {
        return from_padded(bytes, size);
      }
      char padded[kMaxBytes] = {};
      std::memcpy(padded, bytes, size);
      return from_padded(padded, size);
    }

    bool operator==(const Key& other) const { return ((low ^ other.low) | (high ^ other.high)) == 0; }
  };

  struct Entry {
    Key key;
    uint16_t ids[kMaxIds];
    uint16_t count;

    // Writes `kMaxIds + 1` numbers, and returns the end of those that are ids.
    TokenId* copy_to(TokenId* out) const {
      widen8(ids, out);
      return out + count;
    }
  };

  // The two entries that a key may be in. The one used last is in front.
  struct alignas(64) Bucket {
    Entry front, back;

    const Entry* find(Key key) {
      if (front.key == key) return &front;
      if (back.key != key) return nullptr;
      std::swap(front, back);
      return &front;
    }

    // False if the ids do not fit in an entry.
    bool try_insert(Key key, std::span<const TokenId> ids) {
      if (ids.size() > kMaxIds) return false;
      Entry entry{key, {}, static_cast<uint16_t>(ids.size())};
      for (size_t i = 0; i < ids.size(); ++i) {
        if (ids[i] > UINT16_MAX) return false;
        entry.ids[i] = ids[i];
      }
      back = front;
      front = entry;
      return true;
    }
  };

  ShortCache() {
    // Empty entries have the key zero too. In that key's bucket, they get one that no piece has.
    Bucket& zero = bucket({0, 0});
    zero.front.key = zero.back.key = {0, 1};
  }

  Bucket& bucket(Key key) const {
    return (*buckets_)[(key.low * kMultipliers[0] + key.high * kMultipliers[1]) >> (64 - kBucketBits)];
  }

 private:
  static constexpr int kBucketBits = 17;

  static constexpr auto kMasks = [] {
    std::array<std::array<uint64_t, 2>, kMaxBytes + 2> masks{};
    for (size_t size = 1; size <= kMaxBytes; ++size) {
      masks[size] = masks[size - 1];
      masks[size][(size - 1) / 8] |= uint64_t{0xFF} << (size - 1) % 8 * 8;
    }
    return masks;
  }();

  Mapped<std::array<Bucket, 1 << kBucketBits>> buckets_;
};

// The other pieces of up to 256 bytes: a direct-mapped index into a log of records, which starts again when full. 4
// MiB.
class LongCache {
 public:
  static constexpr size_t kMaxBytes = 256;

  // Empty if the piece is absent.
  std::span<const TokenId> find(std::string_view piece, uint64_t hash) const {
    const Slot slot = store_->index[hash % kSlots];
    if (slot.size != piece.size()) return {};
    const TokenId* ids = &store_->log[slot.start];
    if (std::memcmp(ids + slot.count, piece.data(), piece.size()) != 0) return {};
    return {ids, slot.count};
  }

  void insert(std::string_view piece, uint64_t hash, std::span<const TokenId> ids) {
    const size_t words = ids.size() + (piece.size() + 3) / 4;  // a record is the ids, then the bytes
    if (used_ + words > kLogWords) {
      store_->index.fill({});
      used_ = 0;
    }
    store_->index[hash % kSlots] = {used_, static_cast<uint16_t>(piece.size()), static_cast<uint16_t>(ids.size())};
    std::memcpy(std::copy(ids.begin(), ids.end(), &store_->log[used_]), piece.data(), piece.size());
    used_ += words;
  }

 private:
  static constexpr size_t kSlots = 1 << 16, kLogWords = (1 << 20) - 2 * kSlots;

  struct Slot {
    uint32_t start;
    uint16_t size, count;  // bytes and ids
  };
  struct Store {
    std::array<Slot, kSlots> index;
    std::array<uint32_t, kLogWords> log;
  };

  Mapped<Store> store_;
  uint32_t used_ = 0;
};

}  // namespace gpt2rt::bpe
