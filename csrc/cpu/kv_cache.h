// Keys and values, as [slot][layer][head], each in the panels that `Attention` describes.
#pragma once

#include <cstring>
#include <stdexcept>

#include "cpu/weights.h"

namespace gpt2rt::cpu {

class KvCache {
 public:
  explicit KvCache(const Config& config)
      : heads_(config.layers() * config.heads),
        head_size_(config.head_size()),
        value_bytes_(config.float_format() == Format::fp16 ? kSizeOf<Half> : kSizeOf<float>) {}

  Index slots() const { return slots_; }
  Index length() const { return length_; }
  Index capacity() const { return round_up(length_, kPanel); }
  Index token_bytes() const { return heads_ * head_bytes(); }

  void reserve(Index slots, Index length) {
    slots_ = length_ = 0;
    Index bytes;
    if (__builtin_mul_overflow(slots, round_up(length, kPanel) * token_bytes(), &bytes)) throw std::bad_alloc();
    storage_.reserve(bytes);
    slots_ = slots;
    length_ = length;
  }

  // `head` counts through all layers.
  std::byte* keys(Index slot, Index head) const {
    return storage_.data() + (slot * heads_ + head) * capacity() * head_bytes();
  }
  std::byte* values(Index slot, Index head) const { return keys(slot, head) + capacity() * head_size_ * value_bytes_; }

  void copy(Index source, Index target, Index length, ThreadPool& pool) {
    if (source == target || length == 0) return;
    pool.run(heads_, [&](Index head, int) {
      std::memcpy(keys(target, head), keys(source, head), round_up(length, kPanel) * head_size_ * value_bytes_);
      for (Index channel = 0; channel < head_size_; channel += kPanel) {
        const Index panel = channel * capacity() * value_bytes_;
        std::memcpy(values(target, head) + panel, values(source, head) + panel, length * kPanel * value_bytes_);
      }
    });
  }

 private:
  Index head_bytes() const { return (head_size_ + round_up(head_size_, kPanel)) * value_bytes_; }  // for one token

  Index heads_, head_size_, value_bytes_;
  Index slots_ = 0, length_ = 0;
  Buffer<std::byte> storage_;
};

}  // namespace gpt2rt::cpu
