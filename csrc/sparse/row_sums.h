// The sparse product of compressed rows, which reads its sources where they lie.
#pragma once

#include "sparse/product.h"

namespace geomops {

// `Vectors` vectors of the channels from `first`, of which `lanes` are used.
template <bool Differences, bool ScalesInput, bool Weighted, int Vectors, class T, class Lanes>
void sum_slice(const Pattern pattern, int64_t begin, int64_t end, const Item<T> item, int64_t channels,
               int64_t first, Lanes lanes) {
  using V = Vec<T>;
  const T one = Differences && !ScalesInput ? unit_weight<T>() : 1;
  const auto read = [&](int64_t row, int v) GEOMOPS_LAMBDA {
    return load_first<V>(item.x + first + row * channels + v * kLanes<V>, lanes);
  };
  const auto read_scaled = [&](int64_t row, int v) GEOMOPS_LAMBDA {
    return ScalesInput ? read(row, v) * item.input_scale[row] : read(row, v);
  };
  for (int64_t row = begin; row < end; ++row) {
    V sums[Vectors] = {}, own[Vectors];
    if constexpr (Differences) unroll<Vectors>([&](auto v) GEOMOPS_LAMBDA { own[v] = read_scaled(row, v); });
    for (int64_t entry = pattern.starts[row], last = pattern.starts[row + 1]; entry < last; ++entry) {
      unroll<Vectors>([&](auto v) GEOMOPS_LAMBDA {
        V term = read_scaled(pattern.columns[entry], v);
        if constexpr (Differences) term = own[v] - term;
        sums[v] += term * (Weighted ? item.weights[entry] : one);
      });
    }
    const T factor = Differences && item.output_scale ? item.scale * item.output_scale[row] : item.scale;
    unroll<Vectors>([&](auto v) GEOMOPS_LAMBDA {
      const V sum = Differences && item.adds_input ? sums[v] * factor + read(row, v) : sums[v] * factor;
      store_first(item.out + first + row * channels + v * kLanes<V>, sum, lanes);
    });
  }
}

// Any product, with the lanes across its channels.
template <bool Differences, bool ScalesInput, bool Weighted, class T>
void sum_wide_rows(const Pattern& pattern, int64_t begin, int64_t end, const Item<T>& item,
                   int64_t channels) {
  constexpr Constant<kLanes<Vec<T>>> kWhole;
  const auto sum = [&](auto vectors, int64_t first, auto lanes) {
    sum_slice<Differences, ScalesInput, Weighted, vectors>(pattern, begin, end, item, channels, first, lanes);
  };
  if (channels < kWhole) return sum(Constant<1>{}, 0, int(channels));
  int64_t first = 0;
  for (; first + 4 * kWhole <= channels; first += 4 * kWhole) sum(Constant<4>{}, first, kWhole);
  for (; first + 2 * kWhole <= channels; first += 2 * kWhole) sum(Constant<2>{}, first, kWhole);
  // The last vector overlaps the one before it, which costs less than a mask.
  for (; first < channels; first += kWhole) sum(Constant<1>{}, std::min(first, channels - kWhole), kWhole);
}

// Plain sums of one or three channels, for `Items` batch items that share the walk along each row.
template <int Items, int Channels, bool Weighted, class T>
void sum_narrow_rows(const Pattern pattern, int64_t begin, int64_t end, const Item<T>* items) {
  using V = std::conditional_t<Channels == 1, T, Vec<T, 4>>;
  const Item<T> item = items[0];
  T scales[Items];
  for (int s = 0; s < Items; ++s) scales[s] = items[s].scale;
  for (int64_t row = begin; row < end; ++row) {
    V sums[Items] = {};
    for (int64_t entry = pattern.starts[row], last = pattern.starts[row + 1]; entry < last; ++entry) {
      unroll<Items>([&](auto s) GEOMOPS_LAMBDA {
        const T* source = item.x + (s * pattern.sources + pattern.columns[entry]) * Channels;
        const T weight = Weighted ? item.weights[entry] : 1;
        if constexpr (Channels == 1) {
          sums[s] += *source * weight;
        } else {
          sums[s] += load_first<V>(source, Channels) * weight;
        }
      });
    }
    unroll<Items>([&](auto s) GEOMOPS_LAMBDA {
      T* target = item.out + (s * pattern.rows + row) * Channels;
      if constexpr (Channels == 1) {
        *target = sums[s] * scales[s];
      } else {
        store_row(target, sums[s] * scales[s], Channels);
      }
    });
  }
}

}  // namespace geomops
