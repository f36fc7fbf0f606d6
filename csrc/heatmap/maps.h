// Walks a batch of maps in tiles that fit the L1 cache, whatever their dtype, strides and shape.
// Axes count from the fastest: 0 is the width.
#pragma once

#include "common/exp_log.h"
#include "common/half.h"
#include "common/threads.h"

namespace geomops {

constexpr int kTile = 4096;
constexpr int kTilePadded = kTile + 64;

// A box that is also one run of the flattened map: part of a row, whole rows, or whole planes.
struct Tile {
  int64_t origin[3], start;
  int extent[3], count;
};

template <class T>
struct Tiling {
  int ndim, split = 0;  // Tiles are cut along `split`, the slowest axis that varies within one.
  int64_t maps, entries = 1, size[3] = {1, 1, 1}, step, cuts, tiles;
  // Each entry's position within its tile, so that the loops need not know where rows end.
  alignas(64) T position[3][kTilePadded];

  Tiling(const Tensor& tensor, int ndim) : ndim(ndim), maps(tensor.items(ndim)) {
    for (int axis = 0; axis < ndim; ++axis) entries *= size[axis] = tensor.size(-1 - axis);
    int64_t inner = 1;
    while (split + 1 < ndim && inner * size[split] <= kTile) inner *= size[split++];
    step = ceil_div(size[split], ceil_div(size[split], kTile / inner));
    cuts = ceil_div(size[split], step);
    tiles = entries / (inner * size[split]) * cuts;
    fill_positions(tile(0));
  }

  Tile tile(int64_t index) const {
    Tile tile{{0, 0, 0}, 0, {1, 1, 1}, 1};
    for (int axis = 0; axis < split; ++axis) tile.count *= tile.extent[axis] = size[axis];
    if (index) {
      tile.origin[split] = index % cuts * step;
      index /= cuts;
      for (int axis = split + 1; axis < ndim; index /= size[axis++]) tile.origin[axis] = index % size[axis];
      tile.start = (tile.origin[2] * size[1] + tile.origin[1]) * size[0] + tile.origin[0];
    }
    tile.count *= tile.extent[split] = std::min(step, size[split] - tile.origin[split]);
    return tile;
  }

  int64_t coordinate(int64_t entry, int axis) const {
    for (int faster = 0; faster < axis; ++faster) entry /= size[faster];
    return entry % size[axis];
  }

  // Threads take whole maps when there are enough, and share the tiles of each otherwise.
  template <class Body>
  void for_maps(Body body) const {
    parallel_ranges(maps, outer_workers(maps, cycles(entries)), [&](int64_t begin, int64_t end, int) {
      for (int64_t map = begin; map < end; ++map) body(map);
    });
  }

  // Merges summarise(tile) over a map, in order.
  template <class Summarise, class Merge>
  GEOMOPS_INLINE auto reduce_tiles(Summarise summarise, Merge merge) const {
    const auto reduce_range = [&](int64_t begin, int64_t end) {
      auto total = summarise(tile(begin));
      for (int64_t index = begin + 1; index < end; ++index) merge(total, summarise(tile(index)));
      return total;
    };
    const int workers = tiles == 1 ? 1 : workers_for(tiles, cycles(kTile));
    if (workers == 1) return reduce_range(0, tiles);
    std::vector<decltype(reduce_range(0, 1))> parts(workers);
    parallel_ranges(tiles, workers,
                    [&](int64_t begin, int64_t end, int w) { parts[w] = reduce_range(begin, end); });
    for (int worker = 1; worker < workers; ++worker) merge(parts[0], parts[worker]);
    return parts[0];
  }

 private:
  static double cycles(int64_t count) { return 100 + 8.0 * count / kLanes<Vec<T>>; }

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
};

// A batch of maps, read and written as contiguous tiles of T.
template <class T>
class Maps {
 public:
  Maps(const Tensor& tensor, const Tiling<T>& tiling)
      : tensor_(tensor), tiling_(tiling), packed_(tensor.is_contiguous(tensor.ndim)) {
    direct_ = tensor && tensor.is_contiguous(tiling.ndim) && tensor.dtype == dtype_of<T>();
    for (int axis = 0; tensor && axis < tiling.ndim; ++axis) {
      strides_[axis] = tensor.stride(-1 - axis);
      one_run_ &= axis == 0 || strides_[axis] == strides_[axis - 1] * tiling.size[axis - 1];
    }
  }

  static Maps output(const Tensor& tensor, const Tiling<T>& tiling) {
    with_stored_type<T>(tensor, [&](auto* data) { advise_huge_pages(data, tensor.numel() * sizeof *data); });
    return Maps(tensor, tiling);
  }

  // With `negate`, every entry but the masks changes sign.
  GEOMOPS_INLINE const T* read(int64_t map, const Tile& tile, T* buffer, bool negate = false) const {
    return direct_ && !negate ? address(map, tile) : copy_in(map, tile, buffer, negate);
  }

  // Where to compute a tile that `write` then puts in place.
  T* destination(int64_t map, const Tile& tile, T* buffer) const {
    return direct_ ? address(map, tile) : buffer;
  }

  void write(int64_t map, const Tile& tile, const T* values) const {
    if (direct_) return;
    for_rows(map, tile, [&](auto* row, int64_t stride, int count, int at) {
      narrow_row(values + at, count, row, stride);
    });
  }

 private:
  int64_t offset(int64_t map) const {
    return packed_ ? map * tiling_.entries : tensor_.item_offset(map, tiling_.ndim);
  }
  T* address(int64_t map, const Tile& tile) const {
    return static_cast<T*>(tensor_.pointer) + offset(map) + tile.start;
  }

  template <class Body>
  void for_rows(int64_t map, const Tile& tile, Body body) const {
    with_stored_type<T>(tensor_, [&](auto* data) {
      data += offset(map);
      if (one_run_) return body(data + tile.start * strides_[0], strides_[0], tile.count, 0);
      for (int axis = 0; axis < 3; ++axis) data += tile.origin[axis] * strides_[axis];
      for (int z = 0, at = 0; z < tile.extent[2]; ++z) {
        for (int y = 0; y < tile.extent[1]; ++y, at += tile.extent[0]) {
          body(data + z * strides_[2] + y * strides_[1], strides_[0], tile.extent[0], at);
        }
      }
    });
  }

  __attribute__((noinline)) const T* copy_in(int64_t map, const Tile& tile, T* buffer, bool negate) const {
    for_rows(map, tile, [&](auto* row, int64_t stride, int count, int at) {
      widen_row(row, stride, count, buffer + at);
    });
    for (int i = 0; negate && i < tile.count; ++i)
      buffer[i] = buffer[i] == -kInfinity<T> ? buffer[i] : -buffer[i];
    return buffer;
  }

  const Tensor& tensor_;
  const Tiling<T>& tiling_;
  bool packed_, direct_, one_run_ = true;  // One run: evenly strided, as channels-last maps are.
  int64_t strides_[3] = {0, 0, 0};
};

// Calls body(values, first, count) over a tile. Lanes past its end read as `fill`.
template <class T, class Body>
GEOMOPS_INLINE void for_entries(const T* values, int size, T fill, Body body) {
  for_vectors<Vec<T>>(size, [&](int64_t first, auto count) GEOMOPS_LAMBDA {
    body(load_first<Vec<T>>(values + first, count, splat<Vec<T>>(fill)), first, count);
  });
}

// The largest entry that is not NaN.
template <class T>
GEOMOPS_INLINE T largest(const T* values, int size) {
  using V = Vec<T>;
  V top[4];
  unroll<4>([&](auto i) GEOMOPS_LAMBDA { top[i] = splat<V>(-kInfinity<T>); });
  int first = 0;
  for (; first + 4 * kLanes<V> <= size; first += 4 * kLanes<V>) {
    unroll<4>([&](auto i) GEOMOPS_LAMBDA { top[i] = vmax(load<V>(values + first + i * kLanes<V>), top[i]); });
  }
  for_entries(values + first, size - first, -kInfinity<T>,
              [&](V h, auto, auto) GEOMOPS_LAMBDA { top[0] = vmax(h, top[0]); });
  return reduce_max(vmax(vmax(top[0], top[1]), vmax(top[2], top[3])));
}

// The first entry that reaches the maximum `top`.
template <class T>
GEOMOPS_INLINE int first_maximum(const T* values, int size, T top) {
  using V = Vec<T>;
  for (int first = 0; first < size; first += kLanes<V>) {
    const V h = load_first<V>(values + first, std::min(kLanes<V>, size - first), splat<V>(kNaN<T>));
    if (const unsigned hits = bits_at_most(splat<V>(top), h)) return first + lowest_bit(hits);
  }
  return 0;
}

template <int Count>
struct Sums {
  double values[Count] = {};
  double& operator[](int index) { return values[index]; }
  static void merge(Sums& total, const Sums& part) {
    for (int i = 0; i < Count; ++i) total.values[i] += part.values[i];
  }
};

// The affine map from indices to the user's coordinates, and the order in which the user lists the axes.
struct Frame {
  const Numbers& affine;  // A scale and an offset per axis.
  int ndim;
  bool reversed;

  double scale(int axis) const { return affine[2 * axis]; }
  double offset(int axis) const { return affine[2 * axis + 1]; }
  int slot(int axis) const { return reversed ? ndim - 1 - axis : axis; }
};

}  // namespace geomops
