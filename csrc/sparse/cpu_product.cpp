// Chooses the loop of a sparse product, and shares its tiles or rows among the threads.
#include "sparse/interleaved_items.h"
#include "sparse/row_sums.h"
#include "sparse/tile_sums.h"

namespace geomops {
namespace {

constexpr int kGroup = 4;  // The batch items that share one walk along a row of few channels.

// Prefetching pays where the features do not fit in cache.
constexpr int64_t kLeastPrefetchedBytes = 12 << 20;

// A larger copy of interleaved items is no longer in any cache, and tiles are faster.
constexpr size_t kMostInterleavedBytes = 16 << 20;

template <class T>
struct Product {
  static constexpr Constant<kLanes<Vec<T>>> kWhole{};
  static constexpr int kMostVectors = std::min<int>(4, 128 / sizeof(Vec<T>));  // Of a slice of channels.

  const Tensor &x, &weights, &input_scale, &output_scale, &item_scale;
  const Pattern pattern;
  const bool differences, adds_input;
  T* const out;
  const int64_t items = x.items(2), channels = x.size(-1);
  const bool prefetches = items * pattern.rows * channels * int64_t{sizeof(T)} >= kLeastPrefetchedBytes;

  Item<T> item(int64_t i) const {
    return {x.data<T>() + i * pattern.sources * channels,
            weights.item<T>(i, 1),
            input_scale.item<T>(i, 1),
            output_scale.item<T>(i, 1),
            out + i * pattern.rows * channels,
            item_scale ? item_scale.data<T>()[i] : 1,
            adds_input};
  }

  // Only items that have one matrix can go in groups.
  bool shares_matrix() const {
    const auto is_shared = [&](const Tensor& factor) {
      return !factor || factor.item_offset(items - 1, 1) == 0;
    };
    return is_shared(weights) && is_shared(input_scale) && is_shared(output_scale);
  }

  // A thread's memory for the tile that it is at.
  struct Scratch {
    Buffer<T> slots, weights;
  };

  Tile open_tile(const Tiles& tiles, int64_t index, const Item<T>& own, const Scratch& scratch) const {
    const Tile tile = tiles[index];
    if (own.weights) copy_weights(tile, pattern, own.weights, scratch.weights.data());
    return tile;
  }

  template <class Layout>
  void sum_tile(const Tile& tile, const Layout& layout, const Item<T>& own, const Scratch& scratch) const {
    fill_slots(tile, layout, own.input_scale, scratch.slots.data());
    with_constant<0, 3>(2 * differences + weights.present, [&](auto options) {
      sum_slots<options / 2, options % 2>(tile, layout, own, scratch.slots.data(), scratch.weights.data());
    });
  }

  // Calls body(first item, first tile, end tile, scratch) for each group of items. A thread keeps to few
  // groups.
  template <class Body>
  void for_tile_ranges(const Tiles& tiles, int64_t first_item, int64_t end_item, int group, int slot_size,
                       Body body) const {
    const int64_t tasks = ceil_div(end_item - first_item, group) * tiles.count;
    if (tasks == 0) return;
    // The cost is understated, since threads may have to share the cache lines that they write.
    const double cycles = pattern.cycles_per_row(group * channels) * pattern.rows / tiles.count / 2.5;
    parallel_ranges(tasks, workers_for(tasks, cycles), [&](int64_t begin, int64_t end, int) {
      const Scratch scratch{Buffer<T>(tiles.most_sources * slot_size),
                            Buffer<T>(weights ? kMostTileEntries + kLanes<Vec<T>> : 0)};
      for (int64_t i = begin / tiles.count; i * tiles.count < end; ++i) {
        const int64_t before = i * tiles.count;
        body(first_item + i * group, std::max<int64_t>(begin - before, 0),
             std::min(end - before, tiles.count), scratch);
      }
    });
  }

  template <int Items, class Channels>
  void run_narrow_tiles(const Tiles& tiles, int64_t first_item, int64_t end_item, Channels width) const {
    const int64_t size = pattern.rows * width;
    const auto sum_range = [&](int64_t i, int64_t begin, int64_t end, const Scratch& scratch) {
      const Item<T> first = item(i);
      ItemLayout<T, Items, Channels> layout{width, first.x, first.out, {}, {}, 0};
      for (int s = 0; s < Items; ++s) {
        const int64_t member = std::min<int64_t>(s, end_item - 1 - i);  // Spare lanes repeat the last item.
        layout.item_starts[s] = member * size;
        layout.scales[s] = item(i + member).scale;
      }
      for (int64_t index = begin; index < end; ++index) {
        if (prefetches && i + 2 * Items <= end_item)
          layout.ahead = Items * (size + size * index / tiles.count);
        sum_tile(open_tile(tiles, index, first, scratch), layout, first, scratch);
      }
    };
    for_tile_ranges(tiles, first_item, end_item, Items, 4 * Items, sum_range);
  }

  // A tile takes its channels a slice at a time, so that the slots fit in cache.
  void sum_wide_tile(const Tile& tile, const Tile& following, const Item<T>& own,
                     const Scratch& scratch) const {
    for (int64_t first = 0; first < channels;) {
      const auto sum_slice = [&](auto vectors, auto lanes) {
        const int64_t after = std::min<int64_t>(first + vectors * lanes, channels);
        const int64_t last = after - lanes - first, shift = after % channels - first;
        const Tile next = !prefetches ? Tile{} : after < channels ? tile : following;
        using Layout = ChannelLayout<T, vectors, decltype(lanes)>;
        sum_tile(tile, Layout{lanes, channels, own.x + first, own.out + first, last, own.scale, next, shift},
                 own, scratch);
        first = after;
      };
      if (channels < kWhole) {
        sum_slice(Constant<1>{}, int(channels));
      } else if (channels - first > (kMostVectors - 1) * kWhole) {
        sum_slice(Constant<kMostVectors>{}, kWhole);
      } else if (channels - first > kWhole) {
        sum_slice(Constant<2>{}, kWhole);
      } else {
        sum_slice(Constant<1>{}, kWhole);
      }
    }
  }

  void run_wide_tiles(const Tiles& tiles) const {
    const auto sum_range = [&](int64_t i, int64_t begin, int64_t end, const Scratch& scratch) {
      const Item<T> own = item(i);
      for (int64_t index = begin; index < end; ++index) {
        const Tile following = index + 1 < end ? tiles.unchecked(index + 1) : Tile{};
        sum_wide_tile(open_tile(tiles, index, own, scratch), following, own, scratch);
      }
    };
    for_tile_ranges(tiles, 0, items, 1, kMostVectors * kWhole, sum_range);
  }

  void run_tiles(const Tiles& tiles) const {
    const auto run_narrow = [&](auto width) {
      // A group takes about as long as two single items.
      const int64_t grouped = !shares_matrix() || items == 2 ? 0 : items - (items % kGroup == 1);
      run_narrow_tiles<kGroup>(tiles, 0, grouped, width);
      run_narrow_tiles<1>(tiles, grouped, items, width);
    };
    if (channels == 3) return run_narrow(Constant<3>{});
    if (channels <= 4) return run_narrow(int(channels));
    // A copy of rows of several cache lines gains nothing if they are in cache and in a good order.
    if (tiles.is_well_ordered && !prefetches && channels * sizeof(T) >= 128) return run_rows();
    run_wide_tiles(tiles);
  }

  template <int Channels, bool Weighted>
  void run_narrow_rows() const {
    const bool can_group = shares_matrix();
    pattern.for_blocks(items, kGroup, channels, [&](int64_t first, int64_t last, int64_t begin, int64_t end) {
      Item<T> members[kGroup];
      for (int s = 0; s < kGroup; ++s)
        members[s] = item(std::min(first + s, last - 1));  // Spare ones repeat the last.
      if (can_group && last - first > 1)
        return sum_narrow_rows<kGroup, Channels, Weighted>(pattern, begin, end, members);
      for (int s = 0; s < last - first; ++s)
        sum_narrow_rows<1, Channels, Weighted>(pattern, begin, end, members + s);
    });
  }

  void run_rows() const {
    if (!differences && channels <= 3) {
      return with_constant<0, 1>(weights.present, [&](auto weighted) {
        with_constant<1, 3>(channels, [&](auto width) { run_narrow_rows<width, weighted>(); });
      });
    }
    pattern.for_blocks(items, 1, channels, [&](int64_t i, int64_t, int64_t begin, int64_t end) {
      Item<T> own = item(i);
      own.out += begin * channels;
      sum_rows<Vec<T>>(begin, end, own, channels);
    });
  }

  template <class V, class Channels>
  void sum_rows(int64_t begin, int64_t end, const Item<T>& own, Channels width) const {
    with_constant<0, 1>(weights.present, [&](auto weighted) {
      if (!differences) return sum_wide_rows<false, false, weighted, V>(pattern, begin, end, own, width);
      if (input_scale) return sum_wide_rows<true, true, weighted, V>(pattern, begin, end, own, width);
      sum_wide_rows<true, false, weighted, V>(pattern, begin, end, own, width);
    });
  }

  using Group = InterleavedItems<T>;

  int64_t interleaved_size() const { return pattern.sources * channels * Group::kItems; }

  // A thread takes whole groups of items, so there must be enough to keep most lanes and threads busy.
  bool suits_interleaving() const {
    const int workers = workers_for(items, pattern.cycles_per_row(channels) * pattern.rows);
    return channels < Group::kItems && 3 * round_up(items, Group::kItems * workers) <= 4 * items &&
           interleaved_size() * sizeof(T) <= kMostInterleavedBytes && shares_matrix();
  }

  void sum_group(int64_t first_item, T* copy) const {
    constexpr int64_t kRows = 64;
    alignas(64) T sums[kRows * Group::kItems * Group::kItems];
    const Group group{int(std::min<int64_t>(Group::kItems, items - first_item))};
    const Item<T> first = item(first_item);
    group.read(first.x, pattern.sources * channels, copy);
    Item<T> all = first;
    all.x = copy, all.out = sums, all.scale = 1;
    for (int64_t begin = 0; begin < pattern.rows; begin += kRows) {
      const int64_t end = std::min(begin + kRows, pattern.rows), numbers = (end - begin) * channels;
      if (channels == 3) {
        sum_rows<typename Group::V>(begin, end, all, Constant<3 * Group::kItems>{});
      } else {
        sum_rows<typename Group::V>(begin, end, all, channels * Group::kItems);
      }
      if (item_scale) group.scale(sums, numbers, item_scale.data<T>() + first_item);
      group.write(sums, numbers, first.out + begin * channels, pattern.rows * channels);
    }
  }

  void run_interleaved() const {
    const int64_t groups = ceil_div(items, Group::kItems);
    const double cycles = pattern.cycles_per_row(channels) * pattern.rows * Group::kItems;
    parallel_ranges(groups, workers_for(groups, cycles), [&](int64_t begin, int64_t end, int) {
      pattern.check_rows(0, pattern.rows);
      const Buffer<T> copy(interleaved_size());
      for (int64_t group = begin; group < end; ++group) sum_group(group * Group::kItems, copy.data());
    });
  }
};

}  // namespace

void sparse_product(const Tensor& x, const Tensor& starts, const Tensor& columns, const Tensor& tiles,
                    const Tensor& weights, bool differences, bool adds_input, const Tensor& input_scale,
                    const Tensor& output_scale, const Tensor& item_scale, const Tensor& out) {
  if (out.numel() == 0) return;
  dispatch_real(x, [&](auto real) {
    using T = decltype(real);
    const Pattern pattern(starts, columns, x);
    const Product<T> product{x,       weights,     input_scale, output_scale,   item_scale,
                             pattern, differences, adds_input,  out.output<T>()};
    if (product.suits_interleaving()) return product.run_interleaved();
    if (!tiles) return product.run_rows();
    if (pattern.rows != pattern.sources) fail("tiles are only for square matrices");
    product.run_tiles(Tiles(tiles, pattern.rows));
  });
}

GEOMOPS_KERNEL(sparse_product);

}  // namespace geomops
