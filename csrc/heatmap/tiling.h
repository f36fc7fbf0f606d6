// Cuts maps of any shape into tiles that fit the L1 cache. Axes count from the fastest: 0 is the width.
#pragma once

#include "common/lanes.h"
#include "common/threads.h"

namespace geomops {

constexpr int kTile = 4096;
constexpr int kTilePadded = kTile + 64;

// A box that is also one run of the flattened map: part of a row, whole rows, or whole planes.
struct Tile {
  int64_t origin[3], start;
  int extent[3], count;
};

// The number of vectors that one step of a loop over periods takes.
constexpr int kStripVectors = GEOMOPS_VECTOR_BYTES < 64 ? 2 : 1;

template <class T>
struct Tiling {
  static constexpr int kStrip = kStripVectors * kLanes<Vec<T>>;

  int ndim, split = 0;  // Tiles are cut along `split`, the slowest axis that varies within one.
  int64_t maps, entries = 1, size[3] = {1, 1, 1}, step, cuts, tiles;
  // Entries that lie `period` apart differ only by `period_step` along `split`, which lets the main loops do
  // without most of the arithmetic on positions. It is 0 where tiles are too small for that to pay.
  int period = 0, period_step = 0;
  // Each entry's position within its tile, so that the loops need not know where rows end.
  alignas(64) T position[3][kTilePadded];

  Tiling(const Tensor& tensor, int ndim) : ndim(ndim), maps(tensor.items(ndim)) {
    for (int axis = 0; axis < ndim; ++axis) entries *= size[axis] = tensor.size(-1 - axis);
    int64_t inner = 1;
    while (split + 1 < ndim && inner * size[split] <= kTile / 2) inner *= size[split++];
    step = ceil_div(size[split], ceil_div(size[split], kTile / inner));
    cuts = ceil_div(size[split], step);
    tiles = entries / (inner * size[split]) * cuts;
    first_ = tile(0);
    fill_positions(first_);
    choose_period(inner);
  }

  Tile tile(int64_t index) const {
    Tile tile{{0, 0, 0}, 0, {1, 1, 1}, 1};
    for (int axis = 0; axis < split; ++axis) tile.count *= tile.extent[axis] = size[axis];
    tile.origin[split] = index % cuts * step;
    index /= cuts;
    for (int axis = split + 1; axis < ndim; index /= size[axis++]) tile.origin[axis] = index % size[axis];
    tile.start = (tile.origin[2] * size[1] + tile.origin[1]) * size[0] + tile.origin[0];
    tile.count *= tile.extent[split] = std::min(step, size[split] - tile.origin[split]);
    return tile;
  }

  // The number of whole periods in a tile.
  int periods(const Tile& tile) const { return period ? tile.count / period : 0; }

  int64_t coordinate(int64_t entry, int axis) const {
    for (int faster = 0; faster < axis; ++faster) entry /= size[faster];
    return entry % size[axis];
  }

  static double cycles(int64_t count) { return 100 + 6.0 * count / kLanes<Vec<T>>; }

  // Merges summarise(tile) over a map, in order. Threads divide the tiles, unless they have divided the maps.
  template <class Summarise, class Merge>
  GEOMOPS_INLINE auto reduce_tiles(Summarise summarise, Merge merge) const {
    if (tiles == 1) return summarise(first_);
    const auto reduce_range = [&](int64_t begin, int64_t end) {
      auto total = summarise(tile(begin));
      for (int64_t index = begin + 1; index < end; ++index) merge(total, summarise(tile(index)));
      return total;
    };
    const int workers = workers_for(tiles, cycles(first_.count));
    if (workers == 1) return reduce_range(0, tiles);
    std::vector<decltype(reduce_range(0, 1))> parts(workers);
    parallel_ranges(tiles, workers,
                    [&](int64_t begin, int64_t end, int w) { parts[w] = reduce_range(begin, end); });
    for (int worker = 1; worker < workers; ++worker) merge(parts[0], parts[worker]);
    return parts[0];
  }

 private:
  Tile first_;

  void fill_positions(const Tile& tile) {
    using V = Vec<T>;
    int row = 0;
    for (int z = 0; z < tile.extent[2]; ++z) {
      for (int y = 0; y < tile.extent[1]; ++y, row += tile.extent[0]) {
        for (int x = 0; x < tile.extent[0] + kLanes<V>; x += kLanes<V>) {
          store(position[0] + row + x, iota<V>() + T(x));
          store(position[1] + row + x, splat<V>(y));
          store(position[2] + row + x, splat<V>(z));
        }
      }
    }
  }

  // Costs are in entries of the loop over periods. The entries after the last whole period go through the
  // slower flat loop. Rounding errors grow with the number of periods, so that is limited.
  void choose_period(int inner) {
    constexpr int kMostPeriods = 16;
    constexpr float kFlatCost = 1.25, kSetupCost = 0.4;
    const int count = first_.count, least = std::max(ceil_div(step, kMostPeriods), ceil_div(kStrip, inner));
    float best = kFlatCost * count;
    for (int steps = least; steps < least + kStrip && 2 * steps <= step; ++steps) {
      const int length = steps * inner, whole = count / length;
      const float cost =
          (whole + kSetupCost) * round_up(length, kStrip) + kFlatCost * (count - whole * length);
      if (cost < best) best = cost, period = length, period_step = steps;
    }
  }
};

// The part of a box that lies in one tile. All its entries are among begin .. end, though not only they.
template <class T>
struct TileBox {
  int begin = 0, end = 0;
  T low[3] = {}, high[3] = {};

  GEOMOPS_INLINE auto contains(const Tiling<T>& tiling, int64_t first) const {
    auto inside = Vec<T>{} == 0;
    unroll<3>([&](auto i) GEOMOPS_LAMBDA {
      const Vec<T> position = load<Vec<T>>(tiling.position[i] + first);
      inside &= (position >= low[i]) & (position <= high[i]);
    });
    return inside;
  }
};

// The entries from `low` to `high` along each axis, both included. It may reach beyond the map.
struct Box {
  double low[3] = {}, high[3] = {kInfinity<double>, kInfinity<double>, kInfinity<double>};

  template <class T>
  GEOMOPS_INLINE TileBox<T> within(const Tile& tile) const {
    TileBox<T> part;
    for (int i = 2; i >= 0; --i) {
      const double first = std::max(low[i] - tile.origin[i], 0.0);
      const double last = std::min<double>(high[i] - tile.origin[i], tile.extent[i] - 1);
      if (!(first <= last)) return {};
      part.low[i] = first, part.high[i] = last;
      part.begin = part.begin * tile.extent[i] + int(first), part.end = part.end * tile.extent[i] + int(last);
    }
    ++part.end;
    return part;
  }
};

// Calls body(entries, first, count) for entries begin .. end of a tile. Lanes past the end read as `fill`.
template <class T, class Body>
GEOMOPS_INLINE void for_entries(const T* values, int begin, int end, T fill, Body body) {
  for_vectors<Vec<T>>(end - begin, [&](int64_t offset, auto count) GEOMOPS_LAMBDA {
    body(load_first<Vec<T>>(values + begin + offset, count, splat<Vec<T>>(fill)), begin + offset, count);
  });
}

// The first `count` lanes, and zeros in the rest.
template <class V, class Count>
GEOMOPS_INLINE V keep_first(V value, Count count) {
  return count == kLanes<V> ? value : iota<V>() < Lane<V>(count) ? value : V{};
}

template <int Count>
struct Sums {
  double values[Count] = {};
  double& operator[](int index) { return values[index]; }
  static void merge(Sums& total, const Sums& part) {
    for (int i = 0; i < Count; ++i) total.values[i] += part.values[i];
  }
};

}  // namespace geomops
