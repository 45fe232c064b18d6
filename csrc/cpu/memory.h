// Sizes, aligned storage, and rows of it.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <new>

namespace gpt2rt::cpu {

using Index = std::ptrdiff_t;

inline constexpr Index kCacheLine = 64;
inline constexpr Index kHugePage = 2 << 20;

template <class T>
inline constexpr Index kSizeOf = sizeof(T);

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }

// A row-major array that someone else owns.
template <class T>
struct Rows {
  T* data;
  Index stride;

  T* operator[](Index row) const { return data + row * stride; }
  Rows from(Index row, Index column = 0) const { return {data + row * stride + column, stride}; }
  operator Rows<const T>() const { return {data, stride}; }
};

// Uninitialised storage that only grows. Pages cost nothing until they are touched.
template <class T>
class Buffer {
 public:
  T* data() const { return data_.get(); }

  // Growing loses the contents.
  T* reserve(Index count) {
    if (count > capacity_) {
      data_.reset();
      capacity_ = 0;
      data_.reset(static_cast<T*>(allocate(count * kSizeOf<T>)));
      capacity_ = count;
    }
    return data();
  }

  // Rows lie an odd number of cache lines apart, so that those of a tile fall in different sets of the cache.
  Rows<T> reserve(Index rows, Index columns) {
    const Index stride = (ceil_div(columns * kSizeOf<T>, kCacheLine) | 1) * kCacheLine / kSizeOf<T>;
    return {reserve(rows * stride), stride};
  }

 private:
  struct Free {
    void operator()(T* data) const { std::free(data); }
  };

  static void* allocate(Index bytes) {
    void* data = nullptr;
    if (posix_memalign(&data, bytes < kHugePage ? kCacheLine : kHugePage, bytes)) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
    if (bytes >= kHugePage) madvise(data, bytes, MADV_HUGEPAGE);
#endif
    return data;
  }

  std::unique_ptr<T, Free> data_;
  Index capacity_ = 0;
};

}  // namespace gpt2rt::cpu
