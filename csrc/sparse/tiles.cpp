// Builds the tiles that tiles.h describes. Python has checked the indices.
#include "sparse/tiles.h"

#include <vector>

#include "common/threads.h"

namespace geomops {
namespace {

// The sources of this many rows fit in a first-level cache, with four batch items side by side.
constexpr int kTileRows = 384;
// A tile of long or scattered rows ends early, at this many sources.
constexpr int kEnoughSources = 1024;

class TileBuilder {
 public:
  TileBuilder(const int32_t* starts, const int32_t* columns, int64_t rows)
      : starts_(starts), columns_(columns), row_count_(rows), is_taken_(rows, false), stamps_(rows, -1) {}

  // Chooses the rows of the next tile, breadth first from the lowest row that is left. False when none is.
  bool grow() {
    first_stamp_ += source_count_, source_count_ = 0, entry_count_ = 0, rows_.clear();
    for (int visited = 0; int(rows_.size()) < kTileRows && source_count_ < kEnoughSources;) {
      while (visited < source_count_ && is_taken_[sources_[visited]]) ++visited;
      const bool has_neighbor = visited < source_count_;
      while (!has_neighbor && seed_ < row_count_ && is_taken_[seed_]) ++seed_;
      const int32_t row = has_neighbor ? sources_[visited] : seed_;
      if (row == row_count_ || !has_room(length_of(row))) break;
      // The queue tells which rows come next, and on a shuffled mesh they are not in cache.
      if (visited + 4 < source_count_) __builtin_prefetch(columns_ + starts_[sources_[visited + 4]]);
      add_row(row);
    }
    return !rows_.empty();
  }

  // Writes the tile, and returns its end.
  int32_t* write(int32_t* tile) {
    sort_rows();
    int32_t* run = tile + 3;
    for (const Row& row : rows_) {
      if (run == tile + 3 || run[-2] != row.length) *run++ = row.length, *run++ = 0;
      ++run[-1];
    }
    tile[0] = rows_.size(), tile[1] = source_count_, tile[2] = (run - tile - 3) / 2;
    int32_t *listed = run, *const first_source = run;
    constexpr uint16_t kUnplaced = 1;
    std::fill_n(offset_of_.data(), source_count_, kUnplaced);
    for (const Row& row : rows_) {
      offset_of_[stamps_[row.index] - first_stamp_] = (listed - first_source) * kOffsetStep;
      *listed++ = row.index;
    }
    for (int source = 0; source < source_count_; ++source) {
      const bool is_new = offset_of_[source] == kUnplaced;
      offset_of_[source] = is_new ? (listed - first_source) * kOffsetStep : offset_of_[source];
      *listed = sources_[source], listed += is_new;
    }
    uint16_t* offset = reinterpret_cast<uint16_t*>(listed);
    for (const Row& row : rows_) {
      const uint16_t *entries = entries_.data() + row.first_entry, *offset_of = offset_of_.data();
      for (int k = 0, length = row.length; k < length; ++k) *offset++ = offset_of[entries[k]];
    }
    *offset = 0;
    return listed + ceil_div(entry_count_, 2);
  }

  int source_count() const { return source_count_; }

  // How many rows of the tile are followed, in number, by one of its sources.
  int followed_rows() const {
    return std::count_if(rows_.begin(), rows_.end(), [&](const Row& row) {
      return row.index + 1 < row_count_ && stamps_[row.index + 1] >= first_stamp_;
    });
  }

 private:
  struct Row {
    int32_t index, length, first_entry;
  };

  int32_t length_of(int32_t row) const { return starts_[row + 1] - starts_[row]; }

  bool has_room(int length) const {
    return source_count_ + length < kMostTileSources && entry_count_ + length <= kMostTileEntries;
  }

  void add_row(int32_t row) {
    const int length = length_of(row);
    is_taken_[row] = true, rows_.push_back({row, length, entry_count_});
    const int32_t *const starts = starts_, *const columns = columns_ + starts_[row];
    int32_t* const sources = sources_.data();
    uint16_t* const entries = entries_.data() + entry_count_;
    int64_t *const stamps = stamps_.data(), first_stamp = first_stamp_, count = source_count_;
    // A branch on whether a source is new could not be predicted.
    const auto place_of = [&](int32_t source) {
      const int64_t place = std::min<uint64_t>(stamps[source] - first_stamp, count);
      stamps[source] = first_stamp + place, sources[count] = source, count += place == count;
      __builtin_prefetch(starts + source);
      return place;
    };
    place_of(row);
    for (int k = 0; k < length; ++k) entries[k] = place_of(columns[k]);
    source_count_ = count, entry_count_ += length;
  }

  // By counting, since comparisons would mispredict. The rare long rows share a last bucket.
  void sort_rows() {
    constexpr int kLong = 32;
    int32_t starts[kLong + 2];
    sorted_.resize(rows_.size());
    group_by_key(kLong + 1, starts, sorted_.data(), [&](auto emit) {
      for (const Row& row : rows_) emit(std::min(row.length, kLong), row);
    });
    rows_.swap(sorted_);
  }

  const int32_t *const starts_, *const columns_;
  const int64_t row_count_;
  Buffer<bool> is_taken_;
  // A source's place in the current tile is its stamp less the first, so old stamps need no clearing.
  Buffer<int64_t> stamps_;
  int64_t first_stamp_ = 0;
  int32_t seed_ = 0, source_count_ = 0, entry_count_ = 0;
  std::vector<Row> rows_, sorted_;
  Buffer<uint16_t> entries_{kMostTileEntries};  // The place of each entry's source, in the order of growth.
  Buffer<int32_t> sources_{kMostTileSources + 1};
  Buffer<uint16_t> offset_of_{kMostTileSources};
};

}  // namespace

int64_t build_tiles(const Tensor& starts, const Tensor& columns, const Tensor& array) {
  if (!array) return 0;
  const int32_t* start = starts.data<int32_t>();
  const int64_t rows = starts.numel() - 1;
  for (int64_t row = 0; row < rows; ++row) {
    if (start[row + 1] - start[row] >= kMostTileSources) return 0;
  }
  TileBuilder builder(start, columns.data<int32_t>(), rows);
  int32_t *const first = array.output<int32_t>(), *end = first, most_sources = 0;
  std::vector<int32_t> tile_starts{0};
  int64_t followed_rows = 0;
  while (builder.grow()) {
    followed_rows += builder.followed_rows();
    end = builder.write(end), tile_starts.push_back(end - first);
    most_sources = std::max(most_sources, builder.source_count());
  }
  end = std::copy(tile_starts.begin(), tile_starts.end(), end);
  *end++ = 3 * followed_rows > 2 * rows, *end++ = most_sources, *end++ = tile_starts.size() - 1;
  return end - first;
}

GEOMOPS_KERNEL(build_tiles);

}  // namespace geomops
