// The CPU's sort of the keys. It stops at runs that are much shorter than a leaf, whose order hardly matters.
#pragma once

#include <vector>

#include "cloud/curve.h"

namespace geomops::cloud {

constexpr int kUnsortedRun = 12;

inline int bit_length(uint64_t value) { return value ? 64 - __builtin_clzll(value) : 0; }

// The bits in which some keys differ from `other`.
inline Key differing_bits(const Key* keys, int64_t count, Key other) {
  Key bits = 0;
  for (int64_t i = 0; i < count; ++i) bits |= keys[i] ^ other;
  return bits;
}

// Sorts by the two highest digits that differ, and then the long runs that tie on both.
inline void sort_in_cache(Key* keys, Key* spare, int count, int row_bits) {
  constexpr int kMaxDigit = 11;
  const int top = bit_length(differing_bits(keys, count, keys[0]));
  if (top <= row_bits) return;
  const int digit = std::min({bit_length(count) * 3 / 4 + 1, kMaxDigit, (top - row_bits + 1) / 2});
  const int shift = top - 2 * digit, size = 1 << digit;
  const auto low = [=](Key key) { return key >> shift & (size - 1); };
  const auto high = [=](Key key) { return key >> (shift + digit) & (size - 1); };
  {
    int lows[1 << kMaxDigit], highs[1 << kMaxDigit];
    std::fill_n(lows, size, 0), std::fill_n(highs, size, 0);
    for (int i = 0; i < count; ++i) ++lows[low(keys[i])], ++highs[high(keys[i])];
    for (int value = 0, low_total = 0, high_total = 0; value < size; ++value)
      low_total += std::exchange(lows[value], low_total),
          high_total += std::exchange(highs[value], high_total);
    for (int i = 0; i < count; ++i) spare[lows[low(keys[i])]++] = keys[i];
    for (int i = 0; i < count; ++i) keys[highs[high(spare[i])]++] = spare[i];
  }
  for (int first = 0; first + kUnsortedRun < count; ++first) {
    const Key prefix = keys[first] >> shift;
    if (keys[first + kUnsortedRun] >> shift != prefix) continue;
    int end = first + kUnsortedRun;
    while (end < count && keys[end] >> shift == prefix) ++end;
    sort_in_cache(keys + first, spare + first, end - first, row_bits);
    first = end - 1;
  }
}

// The threads share one pass over the highest digit, and then take a bucket each.
inline void sort_on_threads(Key* keys, Key* spare, int count, int row_bits) {
  constexpr int kInCache = 1 << 15, kDigit = 12, kBuckets = 1 << kDigit;
  if (count <= kInCache) return sort_in_cache(keys, spare, count, row_bits);
  const int workers = workers_for(count, 4);
  std::atomic<Key> differing{0};
  parallel_ranges(count, workers, [&](int64_t begin, int64_t end, int) {
    differing |= differing_bits(keys + begin, end - begin, keys[0]);
  });
  if (bit_length(differing) <= row_bits) return;
  const int shift = bit_length(differing) - kDigit;
  std::vector<int> places(workers * kBuckets), starts(kBuckets + 1);
  const auto each_key = [&](auto body) {
    parallel_ranges(count, workers, [&, keys, shift](int64_t begin, int64_t end, int worker) {
      int* own = &places[worker * kBuckets];
      for (int64_t i = begin; i < end; ++i) body(keys[i], own[keys[i] >> shift & (kBuckets - 1)]);
    });
  };
  each_key([](Key, int& size) { ++size; });
  for (int bucket = 0, total = 0; bucket < kBuckets; starts[++bucket] = total) {
    for (int worker = 0; worker < workers; ++worker)
      total += std::exchange(places[worker * kBuckets + bucket], total);
  }
  each_key([spare](Key key, int& place) { spare[place++] = key; });

  const auto finish = [&](int bucket, bool is_large) {
    const int first = starts[bucket], size = starts[bucket + 1] - first;
    if (size == 0 || is_large != (size > std::max(count / (2 * workers), kInCache))) return;
    std::copy_n(spare + first, size, keys + first);
    if (size > kUnsortedRun) sort_on_threads(keys + first, spare + first, size, row_bits);
  };
  for (int bucket = 0; bucket < kBuckets; ++bucket) finish(bucket, true);
  constexpr int kPerTask = 8;
  parallel_queue(kBuckets / kPerTask, workers, [&](int64_t task, int) {
    for (int i = 0; i < kPerTask; ++i) finish(task * kPerTask + i, false);
  });
}

template <class T>
void sort_keys(const Build<T>& build, int64_t item) {
  const Clouds<T>& clouds = build.clouds;
  const int length = clouds.length(item);
  Key* keys = build.keys + item * clouds.rows;
  Frames<T> frames;
  frames.choose(clouds, item, build.format.levels);
  launch(ceil_div(length, kWidth), 8 * kWidth, [&](int64_t group) {
    write_keys(clouds, item, frames, build.format, group * kWidth, keys + group * kWidth);
  });
  if (length > kWidth) sort_on_threads(keys, build.spare + item * clouds.rows, length, build.format.row_bits);
}

template <class T>
void sort_keys(Build<T>& a, Build<T>& b) {
  const int64_t first = a.clouds.items, items = first + b.clouds.items;
  const auto sort_item = [&](int64_t i, int) { i < first ? sort_keys(a, i) : sort_keys(b, i - first); };
  const auto sort_items = [&](int64_t begin, int64_t end, int rows) {
    parallel_queue(end - begin, outer_workers(end - begin, 25.0 * rows),
                   [&](int64_t i, int) { sort_item(begin + i, 0); });
  };
  // Clouds of like sizes share the threads as one batch.
  const auto [fewer, more] = std::minmax(a.clouds.rows, b.clouds.rows);
  if (fewer > more * 0.75) return sort_items(0, items, more);
  sort_items(0, first, a.clouds.rows), sort_items(first, items, b.clouds.rows);
}

}  // namespace geomops::cloud
