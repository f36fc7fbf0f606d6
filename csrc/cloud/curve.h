// The order of points in a tree: along a Hilbert curve, whose runs of any length are compact.
#pragma once

#include "cloud/tree.h"
#include "common/spread_bits.h"

namespace geomops::cloud {

// From the high bits down, a key holds a frame, a place on its curve, and the row, which makes it unique.
using Key = uint64_t;
constexpr int kFrameBits = 4;

struct KeyFormat {
  int row_bits = 0, levels = 0;

  KeyFormat() = default;
  explicit KeyFormat(int rows) {
    while (int64_t{1} << row_bits < rows) ++row_bits;
    levels = std::min((64 - kFrameBits - row_bits) / 3, row_bits + 1);
  }
  GEOMOPS_INLINE int row(Key key) const { return key & ((Key{1} << row_bits) - 1); }
};

// The cubes that curves fill, chosen from a sample. One cube around everything would lose all its resolution
// to a far outlier, or to a second cluster. A point belongs to the first cube that holds it. The choice
// affects only the speed.
template <class T>
struct Frames {
  static constexpr int kMost = (1 << kFrameBits) - 1;
  int count;
  Vec3<T> origin, corner[kMost];
  T cells_per_unit[kMost];

  GEOMOPS_INLINE void choose(const Clouds<T>& clouds, int64_t item, int levels) {
    const uint64_t length = clouds.length(item);
    LanePoints<T> samples = LanePoints<T>::from([&](int lane) GEOMOPS_LAMBDA {
      const uint32_t golden = uint32_t(lane + 1) * 0x9E3779B9u;
      return clouds.point(item, golden * length >> 32);
    });
    const auto distances_to = [&](Vec3<T> point) GEOMOPS_LAMBDA {
      return from_parts<T>([&](int p)
                               GEOMOPS_LAMBDA { return max_abs(samples[p] - splat3<Wide<T>>(point)); });
    };
    Lanes<T> spacing = same_lanes(kInfinity<T>);  // The distance to the nearest other sample.
    for (int other = 0; other < kWidth; ++other) {
      const Lanes<T> distance = distances_to(samples.at(other));
      each_part<T>([&](int p) GEOMOPS_LAMBDA {
        spacing[p] = ((distance[p] > 0) & (distance[p] < spacing[p])) ? distance[p] : spacing[p];
      });
    }
    const Vec3<T> any = samples.at(0);
    if (is_leader()) origin = any;
    int chosen = 0;
    // The densest sample that has no cube yet gets one, for all that lie within 200 of its spacings.
    for (T densest; chosen < kMost && (densest = least(spacing)) < kInfinity<T>; ++chosen) {
      const Vec3<T> seed =
          samples.at(lowest_bit(ballot<T>([&](int p) GEOMOPS_LAMBDA { return spacing[p] == densest; })));
      Lanes<T> distance = distances_to(seed);
      each_part<T>([&](int p) GEOMOPS_LAMBDA {
        const auto near = distance[p] <= 200 * densest;
        spacing[p] = near ? kInfinity<T> : spacing[p], distance[p] = near ? distance[p] : 0;
      });
      // Five twelfths keep a flat cloud off the boundaries of cells, where noise would split it in two
      // sheets.
      const T side = 4 * greatest(distance), margin = side * (T(5) / 12);
      if (!is_leader()) continue;
      if (chosen == 0) origin = seed;
      corner[chosen] = seed - Vec3<T>{margin, margin, margin}, cells_per_unit[chosen] = T(1 << levels) / side;
    }
    if (is_leader()) count = chosen;
  }
};

// Points outside every cube share a last frame, whose cells grow with their distance from the origin.
GEOMOPS_INLINE int32_t logarithmic_cell(float offset, int levels) {
  return (flip_if_negative(bit_cast<int32_t>(offset)) ^ 1u << 31) >> (32 - levels);
}

// Skilling's transform ("Programming the Hilbert curve", 2004), as the low 30 bits and those above them.
template <class I>
GEOMOPS_INLINE void hilbert_code(Vec3<I> cell, int levels, I& low, I& high) {
  I x = cell.x, y = cell.y, z = cell.z;
  for (int bit = 1 << (levels - 1); bit > 1; bit >>= 1) {
    const I below = I{} + (bit - 1);
    const auto turn = [&](I& other) GEOMOPS_LAMBDA {
      const I swapped = (other & bit) != 0 ? I{} : (x ^ other) & below;
      x ^= (other & bit) != 0 ? below : swapped;
      other ^= swapped;
    };
    x ^= (x & bit) != 0 ? below : I{};
    turn(y), turn(z);
  }
  y ^= x, z ^= y;
  I parity = z >> 1;
  for (int shift = 1; shift < 32; shift *= 2) parity ^= parity >> shift;
  x ^= parity, y ^= parity, z ^= parity;
  low = spread_bits(x & 1023) << 2 | spread_bits(y & 1023) << 1 | spread_bits(z & 1023);
  high = spread_bits(x >> 10) << 2 | spread_bits(y >> 10) << 1 | spread_bits(z >> 10);
}

// Writes the keys of up to 32 rows from `first` on. Rows beyond the length sort last.
template <class T>
GEOMOPS_INLINE void write_keys(const Clouds<T>& clouds, int64_t item, const Frames<T>& frames,
                               KeyFormat format, int first, Key* keys) {
  const int length = clouds.length(item), count = frames.count;
  const T cells = T(1 << format.levels);
  LanePoints<T> points = LanePoints<T>::from(
      [&](int lane) GEOMOPS_LAMBDA { return clouds.point(item, vmin(first + lane, clouds.rows - 1)); });
  LanePoints<T> place{};
  Lanes<T> frame = same_lanes(T(count));
  for (int i = count - 1; i >= 0; --i) {
    each_part<T>([&](int p) GEOMOPS_LAMBDA {
      const Vec3<Wide<T>> at = (points[p] - splat3<Wide<T>>(frames.corner[i])) * frames.cells_per_unit[i];
      const auto inside = (at.x >= 0) & (at.y >= 0) & (at.z >= 0) & (max_abs(at) < cells);
      place.set(p, select(inside, at, place[p])), frame[p] = inside ? T(i) : frame[p];
    });
  }
  Lanes<int32_t> cell[3], low, high;
  for (int axis = 0; axis < 3; ++axis)
    each_lane([&](int lane) GEOMOPS_LAMBDA { own(cell[axis], lane) = own(place.axis[axis], lane); });
  if (ballot<T>([&](int p) GEOMOPS_LAMBDA { return frame[p] == T(count); })) {
    each_lane([&](int lane) GEOMOPS_LAMBDA {
      for (int axis = 0; axis < 3 && own(frame, lane) == T(count); ++axis)
        own(cell[axis], lane) =
            logarithmic_cell(own(points.axis[axis], lane) - frames.origin[axis], format.levels);
    });
  }
  each_part<int32_t>([&](int p) GEOMOPS_LAMBDA {
    hilbert_code<Wide<int32_t>>({cell[0][p], cell[1][p], cell[2][p]}, format.levels, low[p], high[p]);
  });
  const int rows = clouds.rows;
  each_lane([&](int lane) GEOMOPS_LAMBDA {
    const int row = first + lane;
    const Key code =
        Key(int(own(frame, lane))) << 3 * format.levels | Key(own(high, lane)) << 30 | own(low, lane);
    if (row < rows) keys[lane] = (row < length ? code : ~Key{0}) << format.row_bits | row;
  });
}

// The state for building a batch of trees. The default one has no items, and builds nothing.
template <class T>
struct Build {
  Clouds<T> clouds;
  KeyFormat format;
  Key *keys = nullptr, *spare = nullptr;  // Each has one per row.
  bool sorts = true;                      // Otherwise the leaves take the rows in their given order.

  Build() = default;
  Build(const Clouds<T>& given, Scratch& scratch)
      : clouds(given),
        format(given.rows),
        // Whole cache lines keep the trees that follow aligned.
        keys(scratch.take<Key>(round_up(2 * given.items * given.rows, 16))),
        spare(keys + given.items * given.rows) {}
};

// Finds room for the trees of clouds that came without.
template <class T>
Build<T> build_if_missing(Clouds<T>& clouds, Scratch& scratch) {
  if (clouds.trees || !clouds.rows) return {};
  clouds.trees = scratch.take<char>(clouds.items * clouds.tree_bytes);
  return {clouds, scratch};
}

}  // namespace geomops::cloud
