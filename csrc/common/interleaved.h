// Moves between consecutive (x, y, z) triples in memory and one vector per coordinate, and other
// transpositions.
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
  return __builtin_shuffle(low, c,
                           Bits<V>{(Source::of(Index) < 2 * N ? int(Index) : Source::of(Index) - N)...});
#endif
}

template <int Axis>
struct FromTriples {
  static constexpr int of(int lane) { return 3 * lane + Axis; }
};

template <int Part, int N, int Axes = 3>
struct FromAxes {
  static constexpr int of(int lane) { return (Part * N + lane) % Axes * N + (Part * N + lane) / Axes; }
};

// Within each block of four lanes, takes runs of `Run` lanes in turn from the same half of two vectors.
template <int Run, int Half, int N>
struct ZipInBlocks {
  static constexpr int of(int lane) {
    return lane / Run % 2 * N + lane / 4 * 4 + 2 * Half + (Run == 1 ? lane % 4 / 2 : lane % 2);
  }
};

// The first `count` triples; zeros in the other lanes.
template <class V>
GEOMOPS_INLINE Vec3<V> load_triples(const Lane<V>* source, int count) {
  constexpr int N = kLanes<V>;
  V part[3];
  unroll<3>([&](auto i) GEOMOPS_LAMBDA {
    part[i] = count == N ? load<V>(source + i * N)
                         : load_first<V>(source + i * N, std::clamp(3 * count - i * N, 0, N));
  });
  const auto axis = [&](auto source) GEOMOPS_LAMBDA {
    return shuffle_three(part[0], part[1], part[2], source, std::make_index_sequence<N>{});
  };
  return {axis(FromTriples<0>{}), axis(FromTriples<1>{}), axis(FromTriples<2>{})};
}

#ifdef __AVX2__
template <class V>
constexpr bool kGathersQuads = std::is_same_v<Lane<V>, float> && kLanes<V> >= 8;

// Lane i of out[k] is entry k of quad(i). Row r holds quads r, r + 4, ..., one in each 128-bit block, so that
// the loads do the moves between blocks, which are slow as shuffles.
template <class V, class Quad>
GEOMOPS_INLINE void gather_quads(Quad quad, V (&out)[4]) {
  const auto pair = [&](int i) GEOMOPS_LAMBDA { return _mm256_set_m128(quad(i + 4), quad(i)); };
  V rows[4];
  unroll<4>([&](auto r) GEOMOPS_LAMBDA {
    if constexpr (kLanes<V> == 8) rows[r] = pair(r);
#ifdef GEOMOPS_AVX512
    if constexpr (kLanes<V> == 16)
      rows[r] = _mm512_insertf32x8(_mm512_castps256_ps512(pair(r)), pair(r + 8), 1);
#endif
  });
  const auto zip = [](V a, V b, auto pattern) GEOMOPS_LAMBDA {
    return shuffle_three(a, b, V{}, pattern, std::make_index_sequence<kLanes<V>>{});
  };
  unroll<2>([&](auto half) GEOMOPS_LAMBDA {
    const V first = zip(rows[0], rows[1], ZipInBlocks<1, half, kLanes<V>>{}),
            second = zip(rows[2], rows[3], ZipInBlocks<1, half, kLanes<V>>{});
    out[2 * half] = zip(first, second, ZipInBlocks<2, 0, kLanes<V>>{});
    out[2 * half + 1] = zip(first, second, ZipInBlocks<2, 1, kLanes<V>>{});
  });
}
#else
template <class V>
constexpr bool kGathersQuads = false;

template <class V, class Quad>
void gather_quads(Quad quad, V (&out)[4]);
#endif

// Lane i is the triple at addresses[i]. One load per triple and a transposition beat three loads and inserts.
template <class V>
GEOMOPS_INLINE Vec3<V> gather_triples(const Lane<V>* const* addresses) {
  if constexpr (kGathersQuads<V>) {
    V axes[4];
    gather_quads([&](int lane) GEOMOPS_LAMBDA { return load_first<Vec<float, 4>>(addresses[lane], 3); },
                 axes);
    return {axes[0], axes[1], axes[2]};
  } else {
    return gather3<V>([&](int lane) GEOMOPS_LAMBDA { return addresses[lane]; });
  }
}

// Lane i is triple indices[i * step]. Lanes from `count` on repeat the first.
template <class V>
GEOMOPS_INLINE Vec3<V> gather_indexed(const Lane<V>* triples, const int32_t* indices, int step, int count) {
  const Lane<V>* addresses[kLanes<V>];
  unroll<kLanes<V>>([&](auto lane) GEOMOPS_LAMBDA {
    addresses[lane] = triples + int64_t{3} * indices[lane < count ? step * lane : 0];
  });
  return gather_triples<V>(addresses);
}

template <class V>
GEOMOPS_INLINE void store_triples(Lane<V>* target, Vec3<V> a, int count) {
  constexpr int N = kLanes<V>;
  unroll<3>([&](auto i) GEOMOPS_LAMBDA {
    const V part = shuffle_three(a.x, a.y, a.z, FromAxes<i, N>{}, std::make_index_sequence<N>{});
    count == N ? store(target + i * N, part)
               : store_first(target + i * N, part, std::clamp(3 * count - i * N, 0, N));
  });
}

// Entry Count * i + k of the target is lane i of values[k], for a Count of 2 or 4.
template <class V, int Count>
GEOMOPS_INLINE void store_interleaved(Lane<V>* target, const V (&values)[Count]) {
  const auto zip = [](V a, V b, auto part) GEOMOPS_LAMBDA {
    return shuffle_three(a, b, V{}, FromAxes<part, kLanes<V>, 2>{}, std::make_index_sequence<kLanes<V>>{});
  };
  unroll<2>([&](auto half) GEOMOPS_LAMBDA {
    if constexpr (Count == 2) {
      store(target + half * kLanes<V>, zip(values[0], values[1], half));
    } else {
      store_interleaved(target + 2 * half * kLanes<V>,
                        {zip(values[0], values[2], half), zip(values[1], values[3], half)});
    }
  });
}

// Reads `columns` runs of `rows` numbers at source(i), and writes `rows` runs of `columns` at target(i).
template <class V, class Rows, class Columns, class Source, class Target>
GEOMOPS_INLINE void transpose_block(Rows rows, Columns columns, Source source, Target target) {
  constexpr int N = kLanes<V>;
  if constexpr (kGathersQuads<V> && N == 8) {
    if (rows == N && columns == N) {
      return unroll<2>([&](auto half) GEOMOPS_LAMBDA {
        V lines[4];
        gather_quads([&](int i) GEOMOPS_LAMBDA { return load<Vec<float, 4>>(source(i) + 4 * half); }, lines);
        unroll<4>([&](auto i) GEOMOPS_LAMBDA { store(target(4 * half + i), lines[i]); });
      });
    }
  }
  V lines[N];
  unroll<N>([&](auto i) GEOMOPS_LAMBDA {
    lines[i] = i >= columns ? V{} : rows == N ? load<V>(source(i)) : load_first<V>(source(i), int(rows));
  });
  deinterleave(lines);
  unroll<N>([&](auto i) GEOMOPS_LAMBDA {
    if (i < rows) store_first(target(i), lines[i], columns);
  });
}

// The same for points of two or three coordinates.
template <int Axes, class V>
GEOMOPS_INLINE void load_points(const Lane<V>* source, int count, V (&point)[3]) {
  if constexpr (Axes == 3) {
    const Vec3<V> triples = load_triples<V>(source, count);
    point[0] = triples.x, point[1] = triples.y, point[2] = triples.z;
  } else if (count == kLanes<V>) {
    V pairs[2];
    load_deinterleaved(source, pairs);
    point[0] = pairs[0], point[1] = pairs[1];
  } else {
    for (int axis = 0; axis < 2; ++axis)
      point[axis] =
          gather<V>([&](int lane) GEOMOPS_LAMBDA { return source[2 * std::min(lane, count - 1) + axis]; });
  }
}

template <int Axes, class V>
GEOMOPS_INLINE void store_points(Lane<V>* target, int count, const V (&point)[3]) {
  if constexpr (Axes == 3) return store_triples(target, Vec3<V>{point[0], point[1], point[2]}, count);
  if (count == kLanes<V>) return store_interleaved(target, {point[0], point[1]});
  for (int lane = 0; lane < kLanes<V> && lane < count; ++lane)
    target[2 * lane] = point[0][lane], target[2 * lane + 1] = point[1][lane];
}

}  // namespace geomops
