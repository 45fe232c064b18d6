// Register tiles: R rows of input times P panels, with every sum in a register from the first input to the last.
//
// Each sum is taken in the order of the inputs, whatever the shape of its tile. That is why a sequence gets the same
// bits alone or in a batch, prefilled or decoded, and on any number of threads.
#pragma once

#include "cpu/vector_math.h"

namespace gpt2rt::cpu::GPT2RT_ISA {

inline constexpr int kVectors = kPanel / kLanes;    // across a panel
inline constexpr int kTileRows = kSums / kVectors;  // in the tallest tile
static_assert(kTileRows <= kMaxTileRows);

// Few rows leave registers for more panels, which gives the adders independent work and the memory several streams.
constexpr int tile_panels(Index rows) { return 4 * rows <= kTileRows ? 4 : 2 * rows <= kTileRows ? 2 : 1; }

// Where a tile prefetches, for its first panel, and how far that moves on for each cache line that it reads.
struct Lookahead {
  std::uintptr_t address;
  Index step;
};

template <class Weight>
using InputOf = std::conditional_t<std::is_same_v<Weight, Block>, std::int16_t, float>;

template <class Weight>
struct Tile {
  Rows<const InputOf<Weight>> input;
  Rows<const Weight> panels;
  Index depth;  // inputs to sum over
  Lookahead ahead;
  Rows<float> sums;  // panel p goes to the columns from 16 p
};

template <int R, int P, class Weight>
GPT2RT_INLINE void accumulate(const Tile<Weight>& tile, Index k, Floats (&sums)[R][P * kVectors]) {
  GPT2RT_UNROLL
  for (int p = 0; p < P; ++p) {
    Floats weights[kVectors];
    GPT2RT_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load(tile.panels[p] + k * kPanel + v * kLanes);
    GPT2RT_UNROLL
    for (int r = 0; r < R; ++r) {
      const Floats x = splat(tile.input[r][k]);
      GPT2RT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][p * kVectors + v] = fma(x, weights[v], sums[r][p * kVectors + v]);
    }
  }
}

template <int P, class Weight>
GPT2RT_INLINE void look_ahead(const Tile<Weight>& tile, std::uintptr_t& address) {
  GPT2RT_UNROLL
  for (int p = 0; p < P; ++p) prefetch(address + p * tile.panels.stride * sizeof(Weight));
  address += tile.ahead.step;
}

template <int R, int P, class Weight>
[[gnu::noinline]] void run_tile(const Tile<Weight>& tile) {
  constexpr int kLine = kCacheLine / (kPanel * sizeof(Weight));  // inputs to a cache line
  Floats sums[R][P * kVectors] = {};
  std::uintptr_t ahead = tile.ahead.address;
  Index k = 0;
  for (; k + 2 <= tile.depth; k += 2) {
    look_ahead<P>(tile, ahead);
    accumulate<R, P>(tile, k, sums);
    if (kLine == 1) look_ahead<P>(tile, ahead);
    accumulate<R, P>(tile, k + 1, sums);
  }
  if (k < tile.depth) accumulate<R, P>(tile, k, sums);
  const Rows<float> output = tile.sums;
  GPT2RT_UNROLL
  for (int r = 0; r < R; ++r) {
    GPT2RT_UNROLL
    for (int v = 0; v < P * kVectors; ++v) store(output[r] + v * kLanes, sums[r][v]);
  }
}

template <int R, int P>
GPT2RT_INLINE void accumulate(const Tile<Block>& tile, Index block, Index pair, Ints (&sums)[R][P * kVectors]) {
  GPT2RT_UNROLL
  for (int p = 0; p < P; ++p) {
    Pairs weights[kVectors];
    GPT2RT_UNROLL
    for (int v = 0; v < kVectors; ++v) weights[v] = load_pairs(tile.panels[p][block].weights[pair][v * kLanes]);
    GPT2RT_UNROLL
    for (int r = 0; r < R; ++r) {
      const Pairs x = splat_pair(tile.input[r] + block * kBlock + 2 * pair);
      GPT2RT_UNROLL
      for (int v = 0; v < kVectors; ++v) sums[r][p * kVectors + v] = dot(x, weights[v], sums[r][p * kVectors + v]);
    }
  }
}

// 8-bit weights times 16-bit inputs. A block's sums are exact integers, which are then scaled and added in memory.
template <int R, int P>
[[gnu::noinline]] void run_tile(const Tile<Block>& tile) {
  static_assert(kBlock * INT8_MAX * -INT16_MIN <= INT32_MAX);
  const Rows<float> output = tile.sums;
  std::uintptr_t ahead = tile.ahead.address;
  for (Index block = 0; block * kBlock < tile.depth; ++block) {
    Ints sums[R][P * kVectors] = {};
    look_ahead<P>(tile, ahead);  // for the line of scales
    for (Index pair = 0; pair < kBlock / 2; pair += 2) {
      look_ahead<P>(tile, ahead);
      accumulate<R, P>(tile, block, pair, sums);
      accumulate<R, P>(tile, block, pair + 1, sums);
    }
    GPT2RT_UNROLL
    for (int v = 0; v < P * kVectors; ++v) {
      const Floats scales = load(tile.panels[v / kVectors][block].scales + v % kVectors * kLanes);
      GPT2RT_UNROLL
      for (int r = 0; r < R; ++r) {
        float* total = output[r] + v * kLanes;
        store(total, fma(to_floats(sums[r][v]), scales, block ? load(total) : Floats{}));
      }
    }
  }
}

// Runs `rows` rows, at most kTileRows, over any number of panels, in tiles as wide as the registers allow.
template <int R = kTileRows, class Weight>
void run_tiles(Tile<Weight> tile, Index rows, Index panels) {
  if constexpr (R > 1) {
    if (rows < R) return run_tiles<R - 1>(tile, rows, panels);
  }
  constexpr int P = tile_panels(R);
  for (Index width; panels > 0; panels -= width) {
    width = panels >= P ? P : 1;
    width == P ? run_tile<R, P>(tile) : run_tile<R, 1>(tile);
    if (panels == width) break;
    tile.panels = tile.panels.from(width);
    tile.ahead.address += width * tile.panels.stride * sizeof(Weight);
    tile.sums = tile.sums.from(0, width * kPanel);
  }
}

}  // namespace gpt2rt::cpu::GPT2RT_ISA
