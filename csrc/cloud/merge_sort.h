// The GPU's sort of the keys. Each key finds its own place by counting the smaller keys in other runs.
#pragma once

#include "cloud/curve.h"

namespace geomops::cloud {

// Moves key i to its place in the merge of `Ways` neighbouring runs, each of 2^bits sorted keys.
template <int Ways>
GEOMOPS_INLINE void merge_key(const Key* source, Key* target, uint32_t size, int bits, uint32_t i) {
  const Key key = source[i];
  const uint32_t run = i >> bits, first_run = run & ~uint32_t{Ways - 1};
  uint32_t start[Ways - 1], at[Ways - 1];
  for (int way = 1; way < Ways; ++way)
    start[way - 1] = at[way - 1] = vmin<uint64_t>(uint64_t{run ^ way} << bits, size);
  const auto advance = [&](uint32_t step) GEOMOPS_LAMBDA {
    for (uint32_t& place : at) place += place + step <= size && source[place + step - 1] < key ? step : 0;
  };
  for (uint32_t step = 1u << bits >> 1; step; step >>= 1) advance(step);
  advance(1);
  uint32_t place = i - ((run - first_run) << bits);
  for (int way = 0; way < Ways - 1; ++way) place += at[way] - start[way];
  target[place] = key;
}

constexpr int kChunkBits = 11, kChunk = 1 << kChunkBits;

// Makes the keys of one chunk of rows, and sorts them in shared memory.
template <class T>
struct SortChunk {
  static constexpr Team kTeam = Team::kBlock;
  static constexpr int kThreads = 1024;
  Build<T> build;

  GEOMOPS_INLINE int chunks() const { return ceil_div(build.clouds.rows, kChunk); }
  int64_t count() const { return build.clouds.items * chunks(); }

  GEOMOPS_INLINE void operator()(int64_t index) const {
    GEOMOPS_BLOCK_SHARED Key keys[2][kChunk];
    GEOMOPS_BLOCK_SHARED Frames<T> frames;
    const Clouds<T>& clouds = build.clouds;
    const Place place(index, chunks());
    const int first = place.within * kChunk, size = vmin(clouds.rows - first, int{kChunk});
    by_warps(1, [&](int) { frames.choose(clouds, place.item, build.format.levels); });
    by_warps(ceil_div(size, kWidth), [&](int group) {
      write_keys(clouds, place.item, frames, build.format, first + group * kWidth, keys[0] + group * kWidth);
    });
    int bits = 0;
    for (; 1 << bits < size; ++bits)
      by_threads(size, [&](int i) { merge_key<2>(keys[bits % 2], keys[1 - bits % 2], size, bits, i); });
    by_threads(size, [&](int i) { build.keys[place.item * clouds.rows + first + i] = keys[bits % 2][i]; });
  }
};

template <class T>
struct MergeRuns {
  static constexpr Team kTeam = Team::kThread;
  static constexpr int kThreads = 256, kWayBits = 2;
  Build<T> build;
  int bits;

  int64_t count() const {
    return build.clouds.rows > int64_t{1} << bits ? build.clouds.items * build.clouds.rows : 0;
  }

  GEOMOPS_INLINE void operator()(int64_t index) const {
    const Place place(index, build.clouds.rows);
    const int64_t first = index - place.within;
    merge_key<1 << kWayBits>(build.keys + first, build.spare + first, build.clouds.rows, bits, place.within);
  }
};

template <class T>
void sort_keys(Build<T>& a, Build<T>& b) {
  launch_both(SortChunk<T>{a}, SortChunk<T>{b});
  for (int bits = kChunkBits;; bits += MergeRuns<T>::kWayBits) {
    const MergeRuns<T> first{a, bits}, second{b, bits};
    if (!first.count() && !second.count()) return;
    launch_both(first, second);
    if (first.count()) std::swap(a.keys, a.spare);
    if (second.count()) std::swap(b.keys, b.spare);
  }
}

}  // namespace geomops::cloud
