// The rows of a square sparse matrix, regrouped once so that products suit the CPU's caches and predictors.
//
// A tile is a few hundred rows that read mostly the same sources: on a mesh, a patch of its surface, however
// the vertices are numbered. Its rows are sorted by length, so that each run of them has one unrolled loop,
// and an entry names its source by a 16-bit offset into the tile's own list.
//
// All tiles lie in one int32 array. Each holds, in order:
//   its counts of rows, sources and runs;
//   each run's row length and row count;
//   its sources, of which its own rows are the first;
//   its offsets, two to a number.
// After them come the start of each tile, the end of the last, and the three numbers that Tiles has.
#pragma once

#include "common/indices.h"
#include "common/tensor.h"

namespace geomops {

// An offset counts the bytes of four floats for each source, which x86 can scale to a wider slot for free.
constexpr int kOffsetStep = 16;
constexpr int kMostTileSources = 65536 / kOffsetStep, kMostTileEntries = 2 * kMostTileSources;

// Returns how much of `array` it filled: 0 if there is none, or if a row is too long for any tile.
int64_t build_tiles(const Tensor& starts, const Tensor& columns, const Tensor& array);

struct Tile {
  int64_t row_count, source_count;
  const int32_t *runs, *sources;  // The runs end where the sources start.
  const uint16_t* offsets;
};

// Reads the array. Anything can reach a kernel through torch.ops, so each tile is checked as it is read.
class Tiles {
 public:
  bool is_well_ordered;  // Whether most rows lie near the row that is numbered next.
  int64_t most_sources, count;

  Tiles(const Tensor& array, int64_t rows) : numbers_(array.data<int32_t>()), rows_(rows) {
    const int64_t size = array.numel();
    require(size >= 4);
    is_well_ordered = numbers_[size - 3], most_sources = numbers_[size - 2], count = numbers_[size - 1];
    end_ = size - 4 - count;
    require(count >= 0 && end_ >= 0 && most_sources >= 0 && most_sources <= kMostTileSources);
  }

  Tile operator[](int64_t index) const {
    const auto [tile, room] = locate(index);
    int64_t rows = 0, entries = 0;
    for (const int32_t* run = tile.runs; run != tile.sources; run += 2) {
      require(uint32_t(run[0]) < kMostTileSources && run[1] >= 0 && run[1] <= tile.row_count);
      rows += run[1], entries += int64_t{run[0]} * run[1];
    }
    require(rows == tile.row_count && entries <= std::min<int64_t>(room, kMostTileEntries));
    uint16_t highest = 0;
    for (int64_t i = 0; i < entries; ++i) highest = std::max(highest, tile.offsets[i]);
    require(entries == 0 || highest <= (tile.source_count - 1) * kOffsetStep);
    check_indices("tiles", tile.sources, tile.source_count, rows_);
    return tile;
  }

  // Its indices may be wrong, which does not matter to a prefetch.
  Tile unchecked(int64_t index) const { return locate(index).first; }

 private:
  static void require(bool holds) {
    if (!holds) fail("tiles must be those that a Topology or a SparseMatrix prepared");
  }

  // The tile, and how many offsets it has room for.
  std::pair<Tile, int64_t> locate(int64_t index) const {
    const int64_t begin = numbers_[end_ + index], end = numbers_[end_ + index + 1];
    require(begin >= 0 && begin + 3 <= end && end <= end_);
    const int32_t* own = numbers_ + begin;
    const int64_t rows = own[0], sources = own[1], runs = own[2], used = 3 + 2 * runs + sources;
    require(runs >= 0 && rows >= 0 && rows <= sources && sources <= most_sources && used <= end - begin);
    const auto* offsets = reinterpret_cast<const uint16_t*>(own + used);
    return {{rows, sources, own + 3, own + 3 + 2 * runs, offsets}, 2 * (end - begin - used)};
  }

  const int32_t* numbers_;
  int64_t rows_, end_;
};

}  // namespace geomops
