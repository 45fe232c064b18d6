// The whole test framework of the C++ tests. Unlike assert, these checks stay in an optimised build.
#pragma once

#include <cstdio>
#include <cstdlib>

#define CHECK(...)                                                                         \
  do {                                                                                     \
    if (!(__VA_ARGS__)) {                                                                  \
      std::fprintf(stderr, "%s:%d: check failed: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::abort();                                                                        \
    }                                                                                      \
  } while (false)

#define CHECK_THROWS(Error, ...)                     \
  do {                                               \
    bool thrown = false;                             \
    try {                                            \
      __VA_ARGS__;                                   \
    } catch (const Error&) {                         \
      thrown = true;                                 \
    }                                                \
    CHECK(thrown && #__VA_ARGS__ " throws " #Error); \
  } while (false)
