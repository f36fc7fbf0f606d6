// The sparse product of compressed rows, for matrices that have no tiles.
#pragma once

#include "sparse/product.h"

namespace geomops {

// Any product, with the lanes across its channels.
template <bool Differences, class T>
void sum_wide_rows(const Pattern pattern, int64_t begin, int64_t end, const Item<T> item, int64_t channels) {
  using V = Vec<T>;
  const auto sum_vectors = [&](int64_t row, int64_t first, auto vectors, auto lanes) GEOMOPS_LAMBDA {
    const auto read = [&](int64_t source, int v) GEOMOPS_LAMBDA {
      const V value = load_first<V>(item.x + source * channels + first + v * kLanes<V>, lanes);
      return Differences && item.input_scale ? value * item.input_scale[source] : value;
    };
    V sums[vectors] = {}, own[vectors];
    if constexpr (Differences) unroll<vectors>([&](auto v) GEOMOPS_LAMBDA { own[v] = read(row, v); });
    for (int64_t entry = pattern.starts[row], last = pattern.starts[row + 1]; entry < last; ++entry) {
      const T weight = item.weights ? item.weights[entry] : 1;
      unroll<vectors>([&](auto v) GEOMOPS_LAMBDA {
        V term = read(pattern.columns[entry], v);
        if constexpr (Differences) term = own[v] - term;
        sums[v] += term * weight;
      });
    }
    const T factor = Differences && item.output_scale ? item.scale * item.output_scale[row] : item.scale;
    const T* added = Differences && item.adds_input ? item.x + row * channels + first : nullptr;
    T* out = item.out + row * channels + first;
    unroll<vectors>([&](auto v) GEOMOPS_LAMBDA {
      const V sum = sums[v] * factor;
      store_first(out + v * kLanes<V>, added ? sum + load_first<V>(added + v * kLanes<V>, lanes) : sum,
                  lanes);
    });
  };
  constexpr Constant<kLanes<V>> kWhole;
  for (int64_t row = begin; row < end; ++row) {
    if (channels < kWhole) {
      sum_vectors(row, 0, Constant<1>{}, int(channels));
      continue;
    }
    int64_t first = 0;
    for (; first + 4 * kWhole <= channels; first += 4 * kWhole)
      sum_vectors(row, first, Constant<4>{}, kWhole);
    for (; first + 2 * kWhole <= channels; first += 2 * kWhole)
      sum_vectors(row, first, Constant<2>{}, kWhole);
    // The last vector overlaps the one before it, which costs less than a mask.
    for (; first < channels; first += kWhole)
      sum_vectors(row, std::min(first, channels - kWhole), Constant<1>{}, kWhole);
  }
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
