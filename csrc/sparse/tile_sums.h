// The sparse product of one tile.
//
// Its sources are first copied, and scaled, into aligned slots that stay in the first-level cache. So each is
// fetched once, however the vertices are numbered. A layout says what a slot holds, and where its sums go.
#pragma once

#include "sparse/product.h"
#include "sparse/tiles.h"

namespace geomops {

// Up to four channels of each of `Items` batch items, which share their matrix.
template <class T, int Items, class Channels>
struct ItemLayout {
  using Row = Vec<T, 4>;
  using V = std::conditional_t<Items == 1, Row, Vec<T>>;
  static constexpr int kParts = Items, kVectors = 4 * Items / kLanes<V>;

  Channels channels;
  const T* x;
  T* out;
  int64_t item_starts[Items];
  T scales[Items];
  // Where to prefetch the next group of items, at the pace of this one. 0 if the batch fits in cache.
  int64_t ahead;

  GEOMOPS_INLINE Row read(int64_t source, int item) const {
    return load_first<Row>(x + (item ? item_starts[item] : 0) + source * channels, channels);
  }
  GEOMOPS_INLINE T scale(int item) const { return scales[item]; }

  template <bool AddsInput>
  GEOMOPS_INLINE void write(int64_t position, int64_t row, const V (&sums)[kVectors]) const {
    if (Items > 1 && ahead) {
      __builtin_prefetch(x + ahead + position * Items * channels, 0, 2);
      __builtin_prefetch(out + ahead + position * Items * channels, 0, 2);
    }
    unroll<Items>([&](auto item) GEOMOPS_LAMBDA {
      Row sum;
      if constexpr (kLanes<V> >= 4) {
        const V whole = sums[4 * item / kLanes<V>];
        sum = load<Row>(reinterpret_cast<const T*>(&whole) + 4 * item % kLanes<V>);
      } else {
        sum = load<Row>(reinterpret_cast<const T*>(sums) + 4 * item);
      }
      store_row(out + (item ? item_starts[item] : 0) + row * channels,
                AddsInput ? sum + read(row, item) : sum, channels);
    });
  }
};

// `Vectors` vectors of one item's channels, of which `lanes` are used.
template <class T, int Vectors, class Lanes>
struct ChannelLayout {
  using V = Vec<T>;
  static constexpr int kParts = Vectors, kVectors = Vectors;

  Lanes lanes;
  int64_t channels;
  const T* x;
  T* out;
  int64_t last;  // Where the last vector starts. It may overlap the one before, which costs less than a mask.
  T item_scale;
  // What the next slots will hold, `shift` channels further on. No prefetcher could guess these rows.
  Tile next;
  int64_t shift;

  GEOMOPS_INLINE int64_t start(int v) const { return v == Vectors - 1 ? last : v * kLanes<V>; }
  GEOMOPS_INLINE V read(int64_t source, int v) const {
    return load_first<V>(x + source * channels + start(v), lanes);
  }
  GEOMOPS_INLINE T scale(int) const { return item_scale; }

  template <bool AddsInput>
  GEOMOPS_INLINE void write(int64_t position, int64_t row, const V (&sums)[Vectors]) const {
    if (position < next.row_count) {
      unroll<ceil_div(sizeof sums, 64)>([&](auto line) GEOMOPS_LAMBDA {
        __builtin_prefetch(x + next.sources[position] * channels + shift + line * 64 / sizeof(T), 0, 2);
        __builtin_prefetch(out + next.sources[position] * channels + shift + line * 64 / sizeof(T), 0, 2);
      });
    }
    unroll<Vectors>([&](auto v) GEOMOPS_LAMBDA {
      store_first(out + row * channels + start(v), AddsInput ? sums[v] + read(row, v) : sums[v], lanes);
    });
  }
};

template <class Layout>
constexpr int kSlotSize = Layout::kVectors * kLanes<typename Layout::V>;

template <class Layout, class T>
void fill_slots(const Tile tile, const Layout layout, const T* input_scale, T* slots) {
  const auto fill = [&](auto scaled) GEOMOPS_LAMBDA {
#pragma GCC unroll 2
    for (int64_t i = 0; i < tile.source_count; ++i) {
      const int64_t source = tile.sources[i];
      decltype(layout.read(0, 0)) parts[Layout::kParts];
      unroll<Layout::kParts>([&](auto p)
                                 GEOMOPS_LAMBDA { parts[p] = scaled(layout.read(source, p), source, p); });
      unroll<Layout::kParts>([&](auto p) GEOMOPS_LAMBDA {
        store(slots + i * kSlotSize<Layout> + p * (kSlotSize<Layout> / Layout::kParts), parts[p]);
      });
    }
  };
  bool has_item_scale = false;
  unroll<Layout::kParts>([&](auto p) GEOMOPS_LAMBDA { has_item_scale |= layout.scale(p) != 1; });
  if (has_item_scale) {
    fill([&](auto part, int64_t source, int p)
             GEOMOPS_LAMBDA { return (input_scale ? part * input_scale[source] : part) * layout.scale(p); });
  } else if (input_scale) {
    fill([&](auto part, int64_t source, int) GEOMOPS_LAMBDA { return part * input_scale[source]; });
  } else {
    fill([](auto part, int64_t, int) GEOMOPS_LAMBDA { return part; });
  }
}

// Weights may change with each call, so they come in the order of the compressed rows. This copies them into
// that of the tile, a whole vector at a time, so `copied` needs room for one beyond its entries.
template <class T>
void copy_weights(const Tile tile, const Pattern pattern, const T* weights, T* copied) {
  using V = Vec<T>;
  const int32_t* row = tile.sources;
  for (const int32_t* run = tile.runs; run != tile.sources; run += 2) {
    const int64_t length = run[0], last_whole = pattern.entries - round_up(length, kLanes<V>);
    for (const int32_t* end = row + run[1]; row != end; ++row, copied += length) {
      const int64_t first = uint32_t(pattern.starts[*row]);
      if (first <= last_whole) {
        for (int64_t k = 0; k < length; k += kLanes<V>) store(copied + k, load<V>(weights + first + k));
      } else {
        if (first + length > pattern.entries) fail("starts must match the tiles");
        std::copy_n(weights + first, length, copied);
      }
    }
  }
}

// Calls body with a row's length, as a constant if that is a usual one. float64 is worth less code.
template <class T, class Body>
GEOMOPS_INLINE void with_length(int length, Body body) {
  constexpr int kShortest = std::is_same_v<T, float> ? 4 : 5, kLongest = std::is_same_v<T, float> ? 8 : 7;
  if (length >= kShortest && length <= kLongest) return with_constant<kShortest, kLongest>(length, body);
  body(length);
}

template <class Length, class Body>
GEOMOPS_INLINE void for_entries(Length length, Body body) {
  if constexpr (std::is_integral_v<Length>) {
    for (int k = 0; k < length; ++k) body(k);
  } else {
    unroll<Length::value>(body);
  }
}

template <bool Differences, bool Weighted, class Layout, class T>
void sum_slots(const Tile tile, const Layout layout, const Item<T> item, const T* slots, const T* weights) {
  using V = typename Layout::V;
  constexpr int kVectors = Layout::kVectors;
  const T one = unit_weight<T>();
  const uint16_t* offsets = tile.offsets;
  int64_t position = 0;
  const auto sum_row = [&](auto length) GEOMOPS_LAMBDA {
    const int64_t row = tile.sources[position];
    V sums[kVectors] = {}, own[kVectors];
    if constexpr (Differences) {
      unroll<kVectors>(
          [&](auto v) GEOMOPS_LAMBDA { own[v] = load<V>(slots + (position * kVectors + v) * kLanes<V>); });
    }
    for_entries(length, [&](int k) GEOMOPS_LAMBDA {
      const size_t bytes = offsets[k] * (kVectors * sizeof(V) / kOffsetStep);
      const T* slot = reinterpret_cast<const T*>(reinterpret_cast<const char*>(slots) + bytes);
      unroll<kVectors>([&](auto v) GEOMOPS_LAMBDA {
        V term = load<V>(slot + v * kLanes<V>);
        if constexpr (Differences) term = own[v] - term;
        const bool is_first = !Weighted && !std::is_integral_v<decltype(length)> && k == 0;
        sums[v] = is_first ? term : sums[v] + term * (Weighted ? weights[k] : one);
      });
    });
    if (Differences && item.output_scale)
      unroll<kVectors>([&](auto v) GEOMOPS_LAMBDA { sums[v] *= item.output_scale[row]; });
    if (Differences && item.adds_input) return layout.template write<true>(position, row, sums);
    layout.template write<false>(position, row, sums);
  };
  for (const int32_t* run = tile.runs; run != tile.sources; run += 2) {
    with_length<T>(run[0], [&](auto length) GEOMOPS_LAMBDA {
      for (const int64_t end = position + run[1]; position < end; ++position, offsets += length) {
        sum_row(length);
        if constexpr (Weighted) weights += length;
      }
    });
  }
}

}  // namespace geomops
