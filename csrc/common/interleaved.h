// Moves between consecutive (x, y, z) triples in memory and one vector per coordinate.
#pragma once

#include <algorithm>

#include "common/vec3.h"

namespace geomops {

template <class V, class Source, size_t... Index>
GEOMOPS_INLINE V shuffle_three(V a, V b, V c, Source, std::index_sequence<Index...>) {
  constexpr int N = kLanes<V>;
#ifdef __clang__
  const V low = __builtin_shufflevector(a, b, (Source::of(Index) % (2 * N))...);
  return __builtin_shufflevector(low, c, (Source::of(Index) < 2 * N ? int(Index) : Source::of(Index) - N)...);
#else
  const V low = __builtin_shuffle(a, b, Bits<V>{(Source::of(Index) % (2 * N))...});
  return __builtin_shuffle(low, c, Bits<V>{(Source::of(Index) < 2 * N ? int(Index) : Source::of(Index) - N)...});
#endif
}

template <int Axis>
struct FromTriples {
  static constexpr int of(int lane) { return 3 * lane + Axis; }
};

template <int Part, int N>
struct FromAxes {
  static constexpr int of(int lane) { return (Part * N + lane) % 3 * N + (Part * N + lane) / 3; }
};

// The first `count` triples; zeros in the other lanes.
template <class V>
GEOMOPS_INLINE Vec3<V> load_triples(const Lane<V>* source, int count) {
  constexpr int N = kLanes<V>;
  V part[3];
  unroll<3>([&](auto i) GEOMOPS_LAMBDA {
    part[i] = count == N ? load<V>(source + i * N) : load_first<V>(source + i * N, std::clamp(3 * count - i * N, 0, N));
  });
  const auto axis = [&](auto source) GEOMOPS_LAMBDA { return shuffle_three(part[0], part[1], part[2], source, std::make_index_sequence<N>{}); };
  return {axis(FromTriples<0>{}), axis(FromTriples<1>{}), axis(FromTriples<2>{})};
}

template <class V>
GEOMOPS_INLINE void store_triples(Lane<V>* target, Vec3<V> a, int count) {
  constexpr int N = kLanes<V>;
  unroll<3>([&](auto i) GEOMOPS_LAMBDA {
    const V part = shuffle_three(a.x, a.y, a.z, FromAxes<i, N>{}, std::make_index_sequence<N>{});
    count == N ? store(target + i * N, part) : store_first(target + i * N, part, std::clamp(3 * count - i * N, 0, N));
  });
}

}  // namespace geomops
