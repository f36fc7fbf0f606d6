// The sparse product of compressed rows, which reads its sources where they lie.
#pragma once

#include "sparse/product.h"

namespace geomops {

// `Vectors` vectors of the channels from `first`, of which `lanes` are used. The last starts `last` channels
// further on, and may overlap the one before, which costs less than a mask. `item.out` points to row `begin`.
template <bool Differences, bool ScalesInput, bool Weighted, int Vectors, class V, class T, class Channels,
          class Last, class Lanes>
void sum_slice(const Pattern pattern, int64_t begin, int64_t end, const Item<T> item, Channels channels,
               int64_t first, Last last, Lanes lanes) {
  const T one = Differences && !ScalesInput ? unit_weight<T>() : 1, *const x = item.x + first;
  const auto start = [&](int v) GEOMOPS_LAMBDA { return v == Vectors - 1 ? int64_t{last} : v * kLanes<V>; };
  const auto read = [&](int64_t row, int v)
                        GEOMOPS_LAMBDA { return load_first<V>(x + row * channels + start(v), lanes); };
  const auto read_scaled = [&](int64_t row, int v) GEOMOPS_LAMBDA {
    return ScalesInput ? read(row, v) * item.input_scale[row] : read(row, v);
  };
  T* target = item.out + first;
  for (int64_t row = begin; row < end; ++row, target += channels) {
    V sums[Vectors] = {}, own[Vectors];
    if constexpr (Differences) unroll<Vectors>([&](auto v) GEOMOPS_LAMBDA { own[v] = read_scaled(row, v); });
    for (int64_t entry = pattern.starts[row], stop = pattern.starts[row + 1]; entry < stop; ++entry) {
      unroll<Vectors>([&](auto v) GEOMOPS_LAMBDA {
        V term = read_scaled(pattern.columns[entry], v);
        if constexpr (Differences) term = own[v] - term;
        sums[v] += term * (Weighted ? item.weights[entry] : one);
      });
    }
    const T factor = Differences && item.output_scale ? item.scale * item.output_scale[row] : item.scale;
    unroll<Vectors>([&](auto v) GEOMOPS_LAMBDA {
      const V sum = Differences && item.adds_input ? sums[v] * factor + read(row, v) : sums[v] * factor;
      store_first(target + start(v), sum, lanes);
    });
  }
}

// Any product, with the lanes of V across its channels. Their count may be a constant of a few whole vectors.
template <bool Differences, bool ScalesInput, bool Weighted, class V, class T, class Channels>
void sum_wide_rows(const Pattern& pattern, int64_t begin, int64_t end, const Item<T>& item,
                   Channels channels) {
  constexpr Constant<kLanes<V>> kWhole;
  const auto sum = [&](auto vectors, auto vector, int64_t first, auto last, auto lanes) {
    sum_slice<Differences, ScalesInput, Weighted, vectors, decltype(vector)>(pattern, begin, end, item,
                                                                             channels, first, last, lanes);
  };
  if constexpr (!std::is_integral_v<Channels>) {
    sum(Constant<Channels::value / kWhole>{}, V{}, 0, Constant<Channels::value - kWhole>{}, kWhole);
  } else if (channels >= kWhole) {
    for (int64_t first = 0; first < channels; first += 4 * kWhole) {
      const int64_t width = std::min<int64_t>(channels - first, 4 * kWhole);
      with_constant<1, 4>(ceil_div(width, kWhole),
                          [&](auto vectors) { sum(vectors, V{}, first, width - kWhole, kWhole); });
    }
  } else if (2 * channels >= kWhole) {
    sum(Constant<2>{}, Vec<T, kWhole / 2>{}, 0, int64_t{channels - kWhole / 2}, Constant<kWhole / 2>{});
  } else {
    sum(Constant<1>{}, V{}, 0, Constant<0>{}, int(channels));
  }
}

// Plain sums of up to three channels, for `Items` batch items that share the walk along each row.
template <int Items, int Channels, bool Weighted, class T>
void sum_narrow_rows(const Pattern pattern, int64_t begin, int64_t end, const Item<T>* items) {
  using V = std::conditional_t<Channels == 1, T, Vec<T, 4>>;
  const Item<T> item = items[0];
  T scales[Items];
  const T* inputs[Items];
  T* outputs[Items];
  for (int s = 0; s < Items; ++s)
    scales[s] = items[s].scale, inputs[s] = items[s].x, outputs[s] = items[s].out;
  for (int64_t row = begin; row < end; ++row) {
    V sums[Items] = {};
    for (int64_t entry = pattern.starts[row], last = pattern.starts[row + 1]; entry < last; ++entry) {
      unroll<Items>([&](auto s) GEOMOPS_LAMBDA {
        const T* source = inputs[s] + int64_t{pattern.columns[entry]} * Channels;
        const T weight = Weighted ? item.weights[entry] : 1;
        if constexpr (Channels == 1) {
          sums[s] += *source * weight;
        } else {
          sums[s] += load_first<V>(source, Channels) * weight;
        }
      });
    }
    unroll<Items>([&](auto s) GEOMOPS_LAMBDA {
      T* target = outputs[s] + row * Channels;
      if constexpr (Channels == 1) {
        *target = sums[s] * scales[s];
      } else {
        store_row(target, sums[s] * scales[s], Channels);
      }
    });
  }
}

}  // namespace geomops
