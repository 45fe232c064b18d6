// Large arrays whose first touch is cheap. With 4 KB pages, faults take as long as the tokenizing itself.
#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <new>

namespace gpt2rt::bpe {

using TokenId = uint32_t;

inline constexpr size_t kHugePageBytes = size_t{2} << 20;

// A hint, which the system is free to ignore.
inline void prefer_huge_pages([[maybe_unused]] void* address, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t into_page = reinterpret_cast<uintptr_t>(address) % 4096;
  if (bytes >= kHugePageBytes) madvise(static_cast<char*>(address) - into_page, bytes + into_page, MADV_HUGEPAGE);
#endif
}

// A zeroed `T` that starts on a huge page. It takes memory only where it is touched.
template <class T>
class Mapped {
 public:
  Mapped() : base_(mmap(nullptr, kBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)) {
    if (base_ == MAP_FAILED) throw std::bad_alloc();
    void* aligned = base_;
    size_t space = kBytes;
    value_ = new (std::align(kHugePageBytes, sizeof(T), aligned, space)) T;
    prefer_huge_pages(value_, sizeof(T));
  }
  Mapped(const Mapped&) = delete;
  Mapped& operator=(const Mapped&) = delete;
  ~Mapped() { munmap(base_, kBytes); }

  T& operator*() const { return *value_; }
  T* operator->() const { return value_; }

 private:
  static_assert(std::is_trivial_v<T>);
  static constexpr size_t kBytes = sizeof(T) + kHugePageBytes;

  void* base_;
  T* value_;
};

// A growing array of ids. Unlike a vector, it can be written past its size, and shrinks without a copy.
class IdBuffer {
 public:
  size_t size() const { return size_; }
  TokenId* begin() const { return data_.get(); }
  TokenId* end() const { return begin() + size_; }

  // Makes room for `count` more ids and returns where they go. `commit` then says where they ended.
  TokenId* prepare(size_t count) {
    if (count > capacity_ - size_) {
      reallocate(std::max(size_ + count, 2 * capacity_));
      prefer_huge_pages(begin(), capacity_ * sizeof(TokenId));
    }
    return end();
  }
  void commit(const TokenId* end) { size_ = end - begin(); }

  void push_back(TokenId id) {
    *prepare(1) = id;
    ++size_;
  }

  void shrink_to_fit() { reallocate(std::max<size_t>(size_, 1)); }

 private:
  struct Free {
    void operator()(TokenId* data) const { std::free(data); }
  };

  void reallocate(size_t capacity) {
    TokenId* const old = data_.release();
    auto* const moved = static_cast<TokenId*>(std::realloc(old, capacity * sizeof(TokenId)));
    data_.reset(moved ? moved : old);
    if (!moved) throw std::bad_alloc();
    capacity_ = capacity;
  }

  std::unique_ptr<TokenId, Free> data_;
  size_t size_ = 0, capacity_ = 0;
};

}  // namespace gpt2rt::bpe
