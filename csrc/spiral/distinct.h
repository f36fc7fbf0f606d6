// Spiral convolution that multiplies each vertex once per slot, however many spirals hold it there.
//
// On a triangle mesh a slot holds only about 70% of the vertices, some of them twice or more, and the spirals
// of a pooled level hold far fewer. So these products have fewer rows than those of dense.h.
#pragma once

#include "spiral/dense.h"

namespace geomops {

// The rows of a tile that some spiral holds in one slot, numbered consecutively.
struct UsedRows {
  static constexpr int kMost = 192;
  int count;
  int32_t rows[kMost], places[kMost];  // Each is the inverse of the other.

  UsedRows(const InverseLists& lists, int64_t slot, int64_t begin, int64_t end) {
    int found = 0;
    const int32_t* starts = lists.starts + slot * lists.rows;
    lists.for_items(begin, end, [&](int64_t, int64_t from, int64_t to, int64_t shift) GEOMOPS_LAMBDA {
      for (int64_t row = from; row < to; ++row) {
        rows[found] = row + shift;
        places[row + shift] = found;
        found += starts[row] != starts[row + 1];
      }
    });
    count = found;
  }
};

// Copies whole vectors, so the target must be padded to them.
template <class T>
__attribute__((noinline)) void copy_chosen_rows(const T* source, int64_t source_pitch, const int32_t* rows,
                                                int count, int width, T* target, int64_t pitch) {
  using V = Vec<T>;
  int c = 0;
  for (; c + 2 * kLanes<V> <= width; c += 2 * kLanes<V>) {
    for (int i = 0; i < count; ++i) {
      const T* row = source + rows[i] * source_pitch + c;
      const V low = load<V>(row), high = load<V>(row + kLanes<V>);
      store(target + i * pitch + c, low);
      store(target + i * pitch + c + kLanes<V>, high);
    }
  }
  for (; c < width; c += kLanes<V>) {
    const int lanes = std::min(kLanes<V>, width - c);
    for (int i = 0; i < count; ++i)
      store(target + i * pitch + c, load_first<V>(source + rows[i] * source_pitch + c, lanes));
  }
}

// target = base + source. It reads and writes whole vectors of `base` and `target`.
template <class T>
GEOMOPS_INLINE void add_row(const T* base, const T* source, int64_t width, T* target) {
  using V = Vec<T>;
  constexpr int kStep = 4 * kLanes<V>;
  int64_t c = 0;
  for (; c + kStep <= width; c += kStep) {
    unroll<4>([&](auto i) GEOMOPS_LAMBDA {
      const int64_t at = c + i * kLanes<V>;
      store(target + at, load<V>(base + at) + load<V>(source + at));
    });
  }
  for (; c + kLanes<V> <= width; c += kLanes<V>) store(target + c, load<V>(base + c) + load<V>(source + c));
  if (c < width) store(target + c, load<V>(base + c) + load_first<V>(source + c, width - c));
}

// A worker of the forward takes whole items, so that no other adds to its rows. Small items go together, to
// fill the tiles, and few items are divided by panels of output channels.
template <class T>
struct ScatterTasks {
  int64_t items_each, panels, count;

  ScatterTasks(const InverseLists& lists, int64_t width)
      : items_each(std::clamp<int64_t>(lists.items / context.threads, 1, ceil_div(512, lists.rows))),
        panels(ceil_div(width, Panels<T>::kWidth)),
        count(ceil_div(lists.items, items_each) * panels) {}
};

// Costs are in multiply-adds of one vector, per vertex, slot and vector of results.
template <class T>
bool scattering_is_faster(const InverseLists& lists, WeightView<const T> weight) {
  if (weight.gathered < 16 || lists.rows == 0 || lists.items * lists.rows < 256) return false;
  // The sums of an item are scratch memory, and adding to them pays only while they stay in cache.
  const int64_t bytes = lists.sources * weight.other * sizeof(T);
  if (bytes > 32 << 20) return false;
  const int scatter_cost = bytes > 2 << 20 ? 6 + sizeof(Vec<T>) / 8 : 6;
  const int64_t tasks = ScatterTasks<T>(lists, weight.other).count;
  const double imbalance = double(round_up(tasks, context.threads)) / tasks;
  return imbalance * (lists.used_fraction() * weight.gathered + scatter_cost) * lists.rows <
         weight.gathered * lists.sources;
}

template <class T>
bool skipping_is_faster(const InverseLists& lists, WeightView<const T> weight) {
  return weight.gathered >= 16 && lists.total_rows() >= 64 &&
         (1 - lists.used_fraction()) * weight.gathered > 3;
}

// The forward: multiplies the vertices of each slot by its weight, and adds each product to its readers.
template <class T>
void multiply_and_scatter(const InverseLists& lists, const T* x, WeightView<const T> weight, Output<T> out) {
  using V = Vec<T>;

  const int64_t channels = weight.gathered, width = weight.other;
  const Panels<T> panels(weight.slots * channels, width);
  panels.gather_from(weight.data, weight.gathered_offsets(true), weight.other_offsets(false));
  const ScatterTasks<T> tasks(lists, width);
  const int64_t pitch = panels.padded_width,
                height = std::min<int64_t>(UsedRows::kMost, tasks.items_each * lists.rows);
  const int workers = workers_for(tasks.count, tasks.items_each * lists.rows * panels.depth);
  parallel_ranges(tasks.count, workers, [&](int64_t task, int64_t last_task, int) {
    const Buffer<T> tile((height + kSpareRows) * kTilePitch, 0), products((height + kSpareRows) * pitch);
    const Buffer<T> sums(tasks.items_each * lists.sources *
                         std::min(pitch, (last_task - task) * Panels<T>::kWidth));
    while (task < last_task) {
      const int64_t item = task / tasks.panels * tasks.items_each, panel = task % tasks.panels,
                    end_item = std::min(item + tasks.items_each, lists.items),
                    taken = std::min(tasks.panels - panel, last_task - task);
      const int64_t left = panel * Panels<T>::kWidth,
                    right = std::min(left + taken * Panels<T>::kWidth, width),
                    span = round_up(right - left, kLanes<V>), first_reader = item * lists.sources;
      task += taken;
      std::fill_n(sums.data(), (end_item - item) * lists.sources * span, 0);
      for (int64_t begin = item * lists.rows; begin < end_item * lists.rows; begin += height) {
        const int64_t end = std::min(begin + height, end_item * lists.rows);
        const T* upcoming = x + end * channels;
        const int64_t share = std::min(height, end_item * lists.rows - end) * channels / lists.slots;
        for (int64_t slot = 0; slot < lists.slots; ++slot, upcoming += share) {
          const UsedRows used(lists, slot, begin, end);
          prefetch_range(upcoming, upcoming + share);
          for (int64_t channel = 0; channel < channels; channel += kTileDepth) {
            const int depth = std::min<int64_t>(kTileDepth, channels - channel);
            copy_chosen_rows(x + begin * channels + channel, channels, used.rows, used.count, depth,
                             tile.data(), kTilePitch);
            multiply_by_weight(tile.data(), used.count, panels, slot * channels + channel, depth,
                               products.data(), channel > 0, weight.in_pairs, left, right);
          }
          const T* source = &products[left];
          T* target = sums.data();
          lists.for_each(slot, begin, end, [=, &used](int64_t row, int64_t reader) GEOMOPS_LAMBDA {
            T* sum = target + (reader - first_reader) * span;
            add_row(sum, source + used.places[row] * pitch, span, sum);
          });
        }
      }
      for (int64_t row = first_reader, end = end_item * lists.sources; row < end; row += 32)
        out.write(&sums[(row - first_reader) * span], span, row, std::min(row + 32, end), left, right);
    }
  });
}

// The backward. It has the results of gather_and_multiply, but skips the rows of G that are empty in a slot.
template <class T>
void gather_and_multiply_used(const InverseLists& lists, const T* source, WeightView<const T> weight,
                              Output<T> out, const T* partner, WeightView<T> gradient) {
  const int64_t channels = weight.gathered, width = weight.other, rows = lists.total_rows();
  const int64_t depth = weight.slots * channels;
  const Panels<T> panels(out.data ? depth : 0, width);
  if (out.data) panels.gather_from(weight.data, weight.gathered_offsets(true), weight.other_offsets(false));
  const int height = tile_rows(UsedRows::kMost, rows);
  const int64_t pitch = panels.padded_width, tiles = ceil_div(rows, height),
                part = gradient.data ? (depth + kSpareRows) * pitch : 0;
  const int workers = workers_for(tiles, height * depth * (0.2 + pitch / 32.0));
  Buffer<T> parts(workers * part);
  // Parts of one mesh differ in how many rows they use, so workers that share an item take its tiles in turn.
  const bool in_turn = lists.items < workers;
  parallel_ranges(tiles, workers, [&](int64_t first_tile, int64_t last_tile, int worker) {
    alignas(64) static constexpr T zeros[kTileDepth] = {};
    const Buffer<T> tile((height + kSpareRows) * kTilePitch, 0), products((height + kSpareRows) * pitch),
        result(height * pitch);
    const Panels<T> partners(gradient.data ? height : 0, width);
    T* sums = &parts[worker * part];
    std::fill_n(sums, part, 0);
    for (int64_t i = in_turn ? worker : first_tile; i < (in_turn ? tiles : last_tile);
         i += in_turn ? workers : 1) {
      const int64_t begin = i * height, end = std::min(begin + height, rows);
      if (out.data) std::fill_n(result.data(), height * pitch, 0);
      for (int64_t slot = 0; slot < lists.slots; ++slot) {
        const UsedRows used(lists, slot, begin, end);
        if (used.count == 0) continue;
        for (int64_t column = 0; gradient.data && column < width; column += Panels<T>::kWidth) {
          copy_chosen_rows(partner + begin * width + column, width, used.rows, used.count,
                           std::min<int64_t>(Panels<T>::kWidth, width - column), partners.at(0, column),
                           partners.pitch(column));
        }
        for (int64_t channel = 0; channel < channels; channel += kTileDepth) {
          const int columns = std::min<int64_t>(kTileDepth, channels - channel);
          const int64_t first = slot * channels + channel;
          T* gathered = tile.data();
          // A row's first term is added to zeros, which saves clearing the tile.
          int64_t previous = -1;
          lists.for_each(slot, begin, end, [=, &used, &previous](int64_t row, int64_t from) GEOMOPS_LAMBDA {
            T* sum = gathered + used.places[row] * kTilePitch;
            const T* bases[] = {zeros, sum};
            add_row(bases[row == previous], source + from * channels + channel, columns, sum);
            previous = row;
          });
          // Only a wider block before this one can have left numbers in the spare columns.
          for (int row = 0; channels > kTileDepth && row < used.count; ++row)
            std::fill_n(gathered + row * kTilePitch + columns, kSpareRows, 0);
          if (out.data)
            multiply_by_weight(gathered, used.count, panels, first, columns, products.data(), channel > 0);
          if (gradient.data)
            add_transposed_product(gathered, columns, partners, used.count, sums + first * pitch);
        }
        for (int row = 0; out.data && row < used.count; ++row) {
          T* sum = &result[used.rows[row] * pitch];
          add_row(sum, &products[row * pitch], pitch, sum);
        }
      }
      if (out.data) out.write(result.data(), pitch, begin, end);
    }
  });
  if (!gradient.data) return;
  sum_parts(parts.data(), workers, part);
  gradient.assign(parts.data(), pitch);
}

}  // namespace geomops
