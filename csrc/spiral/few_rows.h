// The forward of a spiral convolution that has so few rows that laying out its weight would take longer than
// the product. Each result is a dot product with one row of the weight, which is read where it lies.
#pragma once

#include "spiral/dense.h"

namespace geomops {

constexpr int kFewRows = 96;
constexpr int kDotRows = kSpareRows, kDotChannels = kVectorRegisters == 32 ? 4 : 3;

template <class T>
bool has_few_rows(const SpiralLists& lists, WeightView<const T> weight) {
  return lists.total_rows() <= kFewRows && weight.slots * weight.gathered >= 16 * kLanes<Vec<T>>;
}

// Adds the products of kDotRows rows of a tile with `channels` rows of the weight to `sums`.
template <class T>
__attribute__((noinline)) void add_dots(const T* tile, int depth, const T* weight, int64_t weight_pitch,
                                        int channels, T* sums, int64_t pitch) {
  using V = Vec<T>;
  constexpr int N = kLanes<V>, kSums = round_up(kDotRows * kDotChannels, N);
  V dots[kSums];
  unroll<kSums>([&](auto i) GEOMOPS_LAMBDA { dots[i] = V{}; });
  for_vectors<V>(depth, [&](int64_t at, auto lanes) GEOMOPS_LAMBDA {
    V filters[kDotChannels];
    unroll<kDotChannels>([&](auto n) GEOMOPS_LAMBDA {
      filters[n] = load_first<V>(weight + std::min<int>(n, channels - 1) * weight_pitch + at, lanes);
    });
    unroll<kDotRows>([&](auto m) GEOMOPS_LAMBDA {
      const V row = load_first<V>(tile + m * kTilePitch + at, lanes);
      unroll<kDotChannels>([&](auto n) GEOMOPS_LAMBDA { dots[m * kDotChannels + n] += row * filters[n]; });
    });
  });
  T totals[kSums];
  unroll<kSums / N>([&](auto i) GEOMOPS_LAMBDA { store(totals + i * N, sum_each<N>(dots + i * N)); });
  unroll<kDotRows * kDotChannels>(
      [&](auto i) GEOMOPS_LAMBDA { sums[i / kDotChannels * pitch + i % kDotChannels] += totals[i]; });
}

// Threads divide the output channels, and each gathers all rows.
template <class T>
void gather_and_dot(const SpiralLists& lists, const T* x, WeightView<const T> weight, Output<T> out) {
  const int64_t rows = lists.total_rows(), depth = weight.slots * weight.gathered;
  const int workers = workers_for(weight.other, (4 + rows) * depth / (2.0 * kLanes<Vec<T>>));
  parallel_ranges(weight.other, workers, [&](int64_t left, int64_t right, int) {
    const int64_t pitch = round_up(right - left + kDotChannels, kLanes<Vec<T>>);
    const Buffer<T> sums((rows + kDotRows) * pitch, 0);
    Gatherer<T>(rows).for_blocks(
        lists, 0, rows, x, weight.gathered, [&](T* tile, int64_t first, int columns) {
          for (int64_t channel = left; channel < right; channel += kDotChannels) {
            for (int64_t row = 0; row < rows; row += kDotRows) {
              add_dots(tile + row * kTilePitch, columns, weight.data + channel * depth + first, depth,
                       std::min<int64_t>(kDotChannels, right - channel), &sums[row * pitch + channel - left],
                       pitch);
            }
          }
        });
    out.write(sums.data(), pitch, 0, rows, left, right);
  });
}

}  // namespace geomops
