// A hash map from byte strings, which it owns, to numbers. Three flat arrays, and no allocation for an entry.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

#include "tokenizer/bytes.h"

namespace gpt2rt::bpe {

class StringMap {
 public:
  explicit StringMap(size_t expected = 0) : slots_(std::bit_ceil(2 * expected + 2)) { entries_.reserve(expected); }

  size_t size() const { return entries_.size(); }

  const uint64_t* find(std::string_view key) const {
    const Slot slot = slots_[probe(key, hash_bytes(key))];
    return slot.number ? &entries_[slot.number - 1].value : nullptr;
  }

  // A new key starts at 0.
  uint64_t& operator[](std::string_view key) {
    if (2 * size() >= slots_.size()) grow();
    const uint32_t hash = hash_bytes(key);
    Slot& slot = slots_[probe(key, hash)];
    if (!slot.number) {
      if (keys_.size() + key.size() > kMaxKeyBytes) throw std::length_error("more than 2 GiB of distinct words");
      entries_.push_back({static_cast<uint32_t>(keys_.size()), static_cast<uint32_t>(key.size()), 0});
      keys_ += key;
      slot = {hash, static_cast<uint32_t>(size())};
    }
    return entries_[slot.number - 1].value;
  }

  // Calls `visit(key, value)` in the order of insertion.
  template <class Visit>
  void for_each(Visit visit) const {
    for (const Entry& entry : entries_) visit(key_of(entry), entry.value);
  }

 private:
  static constexpr size_t kMaxKeyBytes = size_t{1} << 31;

  struct Slot {
    uint32_t hash = 0, number = 0;  // entries are numbered from 1, so 0 is an empty slot
  };
  struct Entry {
    uint32_t start, size;
    uint64_t value;
  };

  std::string_view key_of(const Entry& entry) const { return {keys_.data() + entry.start, entry.size}; }

  // The slot that holds `key`, or the empty one where it belongs.
  size_t probe(std::string_view key, uint32_t hash) const {
    for (size_t at = hash;; ++at) {
      at &= slots_.size() - 1;
      const Slot slot = slots_[at];
      if (!slot.number || (slot.hash == hash && key_of(entries_[slot.number - 1]) == key)) return at;
    }
  }

  void grow() {
    std::vector<Slot> old(2 * slots_.size());
    old.swap(slots_);
    for (const Slot slot : old) {
      if (slot.number) slots_[probe(key_of(entries_[slot.number - 1]), slot.hash)] = slot;
    }
  }

  std::vector<Slot> slots_;
  std::vector<Entry> entries_;
  std::string keys_;
};

}  // namespace gpt2rt::bpe
