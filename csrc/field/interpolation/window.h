// Reads and adds to the window of Taps nodes per axis that each lane of a CPU vector has.
#pragma once

#include "common/half.h"
#include "common/interleaved.h"

namespace geomops {

// Takes the first or second of each pair, without leaving the blocks of 128 bits that x86 shuffles fastest.
template <int Second, int N>
struct FromPairs {
  static constexpr int of(int lane) { return lane % 4 / 2 * N + lane / 4 * 4 + lane % 2 * 2 + Second; }
};

// Lane i of `pair` gets the two numbers at start + corners[i], in one load where their size allows it.
template <class V, class Stored>
GEOMOPS_INLINE void read_pairs(const Stored* start, const int64_t* corners, V* pair) {
  constexpr int N = kLanes<V>;
  if constexpr (sizeof(Stored) == 2) {
    Stored stored[2 * N];
    store(reinterpret_cast<uint32_t*>(stored), gather<Vec<uint32_t>>([&](int lane) GEOMOPS_LAMBDA {
            uint32_t both;
            __builtin_memcpy(&both, start + corners[lane], sizeof both);
            return both;
          }));
    float wide[2 * N];
    widen_row(stored, 1, 2 * N, wide);
    V parts[2];
    load_deinterleaved(wide, parts);
    pair[0] = parts[0], pair[1] = parts[1];
  } else if constexpr (sizeof(Stored) == 4) {
    const auto half = [&](int first) GEOMOPS_LAMBDA {
      return V(gather<Vec<double>>([&](int k) GEOMOPS_LAMBDA {
        double both;
        __builtin_memcpy(&both, start + corners[k / 2 * 4 + k % 2 + first], sizeof both);
        return both;
      }));
    };
    const V a = half(0), b = half(2);
    pair[0] = shuffle_three(a, b, V{}, FromPairs<0, N>{}, std::make_index_sequence<N>{});
    pair[1] = shuffle_three(a, b, V{}, FromPairs<1, N>{}, std::make_index_sequence<N>{});
  } else {
    for (int k = 0; k < 2; ++k)
      pair[k] = gather<V>([&](int lane) GEOMOPS_LAMBDA { return start[corners[lane] + k]; });
  }
}

// A window is placed by the offset of its corner. An axis with fewer nodes than taps repeats its last node.
template <int Axes, int Taps>
struct Window {
  static constexpr int kRows = Axes == 3 ? Taps * Taps : Taps, kNodes = kRows * Taps;

  int64_t rows[kRows], columns[Taps];  // Offsets from the corner.
  bool has_adjacent_columns;

  Window(const int64_t* size, const int64_t* stride)
      : has_adjacent_columns(stride[Axes - 1] == 1 && size[Axes - 1] >= Taps) {
    const auto step = [&](int axis, int64_t tap) { return std::min(tap, size[axis] - 1) * stride[axis]; };
    for (int row = 0; row < kRows; ++row) rows[row] = step(0, row / Taps) + step(Axes - 2, row % Taps);
    for (int column = 0; column < Taps; ++column) columns[column] = step(Axes - 1, column);
  }

  template <class V, class Stored>
  GEOMOPS_INLINE void read_row(const Stored* values, const int64_t* corners, int row,
                               V (&nodes)[Taps]) const {
    const Stored* start = values + rows[row];
    if (has_adjacent_columns) {
      unroll<Taps / 2>([&](auto k) GEOMOPS_LAMBDA { read_pairs(start + 2 * k, corners, nodes + 2 * k); });
      return;
    }
    unroll<Taps>([&](auto k) GEOMOPS_LAMBDA {
      nodes[k] = gather<V>([&, column = start + columns[k]](int lane)
                               GEOMOPS_LAMBDA { return widen(column[corners[lane]]); });
    });
  }

  // Adds the first `count` lanes, one after another, since their windows may overlap.
  template <class V>
  GEOMOPS_INLINE void add_row(Lane<V>* sums, const int64_t* corners, int count, int row,
                              const V (&terms)[Taps]) const {
    using Row = Vec<Lane<V>, Taps>;
    Lane<V> by_lane[Taps * kLanes<V>], *start = sums + rows[row];
    store_interleaved(by_lane, terms);
    if (has_adjacent_columns && count == kLanes<V>) {
      GEOMOPS_UNROLL
      for (int lane = 0; lane < kLanes<V>; ++lane) {
        Lane<V>* target = start + corners[lane];
        store(target, load<Row>(target) + load<Row>(by_lane + Taps * lane));
      }
      return;
    }
    _Pragma("GCC unroll 1") for (int lane = 0; lane < count; ++lane) {
      for (int k = 0; k < Taps; ++k) start[corners[lane] + columns[k]] += by_lane[Taps * lane + k];
    }
  }
};

}  // namespace geomops
