// Spiral convolution as an implicit GEMM: rows are gathered into a tile in cache, and multiplied there.
#pragma once

#include <optional>

#include "common/gemm.h"
#include "spiral/activation.h"
#include "spiral/lists.h"

namespace geomops {

constexpr int kTileDepth = 288;
constexpr int kTilePitch = kTileDepth + 16;  // An odd number of cache lines spreads the rows over the cache.

// A weight or its gradient, seen as (slot, channel of the gathered side, channel of the other side).
template <class T>
struct WeightView {
  T* data;
  int64_t slots, gathered, other, slot_stride, gathered_stride, other_stride;
  bool in_pairs =
      false;  // If set, each float of the weight and of the gathered side holds two bfloat16 channels.

  static WeightView forward(T* data, int64_t slots, int64_t in, int64_t out) {
    return {data, slots, in, out, in, 1, slots * in};
  }
  WeightView flipped() const {
    return {data, slots, other, gathered, slot_stride, other_stride, gathered_stride};
  }

  static std::vector<int64_t> offsets(int64_t outer, int64_t outer_stride, int64_t inner,
                                      int64_t inner_stride) {
    std::vector<int64_t> result(outer * inner);
    for (int64_t i = 0; i < outer; ++i) {
      for (int64_t j = 0; j < inner; ++j) result[i * inner + j] = i * outer_stride + j * inner_stride;
    }
    return result;
  }
  std::vector<int64_t> gathered_offsets(bool with_slots) const {
    return offsets(with_slots ? slots : 1, slot_stride, gathered, gathered_stride);
  }
  std::vector<int64_t> other_offsets(bool with_slots) const { return flipped().gathered_offsets(with_slots); }

  // Copies a (slots * gathered, other) matrix into the view, one of whose two channel strides must be 1.
  void assign(const T* matrix, int64_t pitch) const {
    using V = Vec<T>;
    const int64_t blocks = ceil_div(gathered, kLanes<V>);
    parallel_for(slots * blocks, 4 * other, [&](int64_t task) {
      const int64_t slot = task / blocks, first = task % blocks * kLanes<V>;
      const int count = std::min<int64_t>(kLanes<V>, gathered - first);
      const T* source = matrix + (slot * gathered + first) * pitch;
      T* target = data + slot * slot_stride + first * gathered_stride;
      if (other_stride == 1) {
        for (int k = 0; k < count; ++k) std::copy_n(source + k * pitch, other, target + k * gathered_stride);
        return;
      }
      for_vectors<V>(other, [&](int64_t n, auto columns) GEOMOPS_LAMBDA {
        transpose_block<V>(
            columns, count, [&](int k) { return source + k * pitch + n; },
            [&](int i) { return target + (n + i) * other_stride; });
      });
    });
  }
};

// c (+)= tile weight[first : first + depth], for the columns left .. right.
template <class T>
__attribute__((noinline)) void multiply_by_weight(const T* tile, int rows, const Panels<T>& weight,
                                                  int64_t first, int depth, T* c, bool add,
                                                  [[maybe_unused]] bool in_pairs = false, int64_t left = 0,
                                                  int64_t right = INT64_MAX) {
  right = std::min(right, weight.width);
#ifdef GEOMOPS_AVX512
  if constexpr (std::is_same_v<T, float>) {
    if (in_pairs)
      return multiply_tile<kTilePitch, 1, true>(tile, rows, weight, first, depth, c, add, left, right);
  }
#endif
  multiply_tile<kTilePitch, 1>(tile, rows, weight, first, depth, c, add, left, right);
}

// c += tile^T partners. It rounds its rows up, so the tile's next kSpareRows columns must be zero.
template <class T>
__attribute__((noinline)) void add_transposed_product(const T* tile, int columns, const Panels<T>& partners,
                                                      int rows, T* c) {
  multiply_tile<1, kTilePitch>(tile, columns, partners, 0, rows, c, true, 0, partners.width);
}

// Puts `width` channels of one slot into the tile. The caller zeroes the tile first if the lists have gaps.
template <class Lists, class T>
void gather_slot(const Lists& lists, int64_t slot, int64_t begin, int64_t end, const T* source,
                 int64_t channels, int width, T* tile) {
  using V = Vec<T>;
  // Storing whole vectors is safe: the lanes past `width` are zero, and the next slot comes later.
  if (width <= 4) {
    using Narrow = Vec<T, 4>;
    // The sum stays in a register, which is faster than reading the tile back.
    Narrow sum{};
    int64_t previous = -1;
    return lists.for_each(slot, begin, end, [=, &sum, &previous](int64_t row, int64_t from) GEOMOPS_LAMBDA {
      const Narrow value = load_first<Narrow>(source + from * channels, width);
      sum = Lists::kRepeatsRows ? Narrow(Bits<Narrow>(sum) & -Lane<Bits<Narrow>>(row == previous)) + value
                                : value;
      previous = row;
      store(tile + row * kTilePitch, sum);
    });
  }
  const auto move = [&](auto size) GEOMOPS_LAMBDA {
    lists.for_each(slot, begin, end, [=](int64_t row, int64_t from) GEOMOPS_LAMBDA {
      for_vectors<V>(size, [=](int64_t c, auto count) GEOMOPS_LAMBDA {
        T* target = tile + row * kTilePitch + c;
        const V value = load_first<V>(source + from * channels + c, count);
        store(target, Lists::kRepeatsRows ? load<V>(target) + value : value);
      });
    });
  };
  if (width == 16) return move(std::integral_constant<int, 16>{});
  if (width == 32) return move(std::integral_constant<int, 32>{});
  move(width);
}

// The same for all slots of at most four channels. Going row by row reads the indices in order.
template <class T>
void gather_short_rows(const SpiralLists& lists, int64_t begin, int64_t end, const T* source, int channels,
                       T* tile) {
  using Narrow = Vec<T, 4>;
  const int64_t slots = lists.slots;
  const int32_t* indices = lists.indices;
  lists.for_items(begin, end, [=](int64_t base, int64_t from, int64_t to, int64_t shift) GEOMOPS_LAMBDA {
    const T* item = source + base * channels;
    for (int64_t row = from; row < to; ++row) {
      T* target = tile + (row + shift) * kTilePitch;
      for (const int32_t *index = indices + row * slots, *last = index + slots; index < last;
           ++index, target += channels)
        store(target,
              *index < 0 ? Narrow{} : load_first<Narrow>(item + int64_t{*index} * channels, channels));
    }
  });
}

// Asks for memory that will be used after the next product, which hides the wait for it.
template <class T>
GEOMOPS_INLINE void prefetch_range(const T* begin, const T* end) {
  for (; begin < end; begin += 64 / sizeof(T)) __builtin_prefetch(begin, 0, 2);
}

// One worker's tile, and the walk over the column blocks of the gathered matrix.
template <class T>
class Gatherer {
 public:
  explicit Gatherer(int rows) : tile_((rows + kSpareRows) * kTilePitch, 0) {}

  // Calls use(tile, first column, columns) for each block of rows begin .. end.
  template <class Lists, class Use>
  void for_blocks(const Lists& lists, int64_t begin, int64_t end, const T* source, int64_t channels,
                  Use use) {
    if constexpr (std::is_same_v<Lists, SpiralLists>) {
      if (channels <= 4 && lists.slots * channels <= kTileDepth) {
        gather_short_rows(lists, begin, end, source, channels, tile_.data());
        return use(tile_.data(), 0, lists.slots * channels);
      }
    }
    const int64_t group = std::max<int64_t>(kTileDepth / channels, 1);
    for (int64_t slot = 0; slot < lists.slots; slot += group) {
      for (int64_t channel = 0; channel < channels; channel += kTileDepth) {
        const int width = std::min<int64_t>(kTileDepth, channels - channel),
                  slots = std::min(group, lists.slots - slot);
        for (int64_t row = 0; lists.has_gaps && row < end - begin; ++row) {
          for (int c = 0; c < slots * width; c += kLanes<Vec<T>>)
            store(&tile_[row * kTilePitch + c], Vec<T>{});
        }
        for (int s = 0; s < slots; ++s)
          gather_slot(lists, slot + s, begin, end, source + channel, channels, width, &tile_[s * width]);
        use(tile_.data(), slot * channels + channel, slots * width);
      }
    }
  }

 private:
  Buffer<T> tile_;
};

// The height, at most `wanted`, that gives each thread as many tiles.
inline int tile_rows(int64_t wanted, int64_t rows) {
  const int64_t tiles = round_up(std::max<int64_t>(ceil_div(rows, wanted), 1), context.threads);
  return std::max<int64_t>(round_up(ceil_div(rows, tiles), 12), 12);
}

// Gathers the rows G of `source` once, for two products: out = G weight if `out.data` is set, and the
// weight's gradient G^T partner if `gradient.data` is set.
template <class Lists, class T>
void gather_and_multiply(const Lists& lists, const T* source, WeightView<const T> weight, Output<T> out,
                         const T* partner, WeightView<T> gradient) {
  const int64_t depth = weight.slots * weight.gathered, width = weight.other, rows = lists.total_rows();
  const Panels<T> panels(out.data ? depth : 0, width);
  if (out.data) panels.gather_from(weight.data, weight.gathered_offsets(true), weight.other_offsets(false));
  // Taller tiles spread the cost of streaming a large weight through the cache.
  const int height = tile_rows(depth * width <= 32768 ? 48 : 192, rows);
  const int64_t pitch = panels.padded_width, tiles = ceil_div(rows, height),
                part = gradient.data ? (depth + kSpareRows) * pitch : 0;
  const int workers = workers_for(tiles, height * depth * (0.2 + pitch / 32.0));
  Buffer<T> parts(workers * part);
  run_workers(workers, [&](int worker) {
    Gatherer<T> gatherer(height);
    const Panels<T> partners(gradient.data ? height : 0, width);
    Buffer<T> result(out.data ? (height + kSpareRows) * pitch : 0);
    T* sums = &parts[worker * part];
    std::fill_n(sums, part, 0);
    for (int64_t tile = tiles * worker / workers; tile < tiles * (worker + 1) / workers; ++tile) {
      const int64_t begin = tile * height, end = std::min(begin + height, rows);
      if (gradient.data) partners.copy_rows(partner + begin * width, end - begin);
      if (gradient.data)
        prefetch_range(partner + end * width, partner + std::min(end + height, rows) * width);
      if (out.data && !out.is_bfloat16) prefetch_range(out.data + begin * width, out.data + end * width);
      gatherer.for_blocks(
          lists, begin, end, source, weight.gathered, [&](T* gathered, int64_t first, int columns) {
            if (out.data)
              multiply_by_weight(gathered, end - begin, panels, first, columns, result.data(), first > 0,
                                 weight.in_pairs);
            if (!gradient.data) return;
            for (int64_t row = 0; row < end - begin; ++row)
              std::fill_n(gathered + row * kTilePitch + columns, kSpareRows, 0);
            add_transposed_product(gathered, columns, partners, end - begin, sums + first * pitch);
          });
      if (out.data) out.write(result.data(), pitch, begin, end);
    }
  });
  if (!gradient.data) return;
  sum_parts(parts.data(), workers, part);
  gradient.assign(parts.data(), pitch);
}

// Whether the result is too narrow to fill the vectors of a gathered product.
template <class T>
bool is_narrow(int64_t source_channels, int64_t result_channels) {
  return result_channels <= std::max(kLanes<Vec<T>> / 2, 2) && source_channels >= 2 * result_channels;
}

// For a narrow result: multiplies each source row by every slot's weight, then gathers the short products.
template <class Lists, class T>
void multiply_and_gather(const Lists& lists, const T* source, WeightView<const T> weight, Output<T> out) {
  constexpr int kHeight = 96;
  const int64_t channels = weight.gathered, width = weight.other;
  const Panels<T> panels(channels, weight.slots * width);
  panels.gather_from(weight.data, weight.gathered_offsets(false), weight.other_offsets(true));
  const int64_t pitch = panels.padded_width, source_tiles = ceil_div(lists.sources, kHeight);
  const double row_cycles = 4 + channels * pitch / 32.0;
  parallel_ranges(
      lists.items, outer_workers(lists.items, lists.sources * row_cycles),
      [&](int64_t first, int64_t last, int) {
        Buffer<T> products((lists.sources + kSpareRows) * pitch + kLanes<Vec<T>>);
        const int workers = workers_for(source_tiles, kHeight * row_cycles);
        std::vector<std::optional<Gatherer<T>>> gatherers(workers);
        for (int64_t item = first; item < last; ++item) {
          parallel_ranges(source_tiles, workers, [&](int64_t from, int64_t to, int worker) {
            if (!gatherers[worker]) gatherers[worker].emplace(kHeight);
            for (int64_t begin = from * kHeight; begin < to * kHeight; begin += kHeight) {
              const int64_t end = std::min(begin + kHeight, lists.sources);
              gatherers[worker]->for_blocks(IdentityLists(lists.sources), begin, end,
                                            source + item * lists.sources * channels, channels,
                                            [&](T* tile, int64_t column, int columns) {
                                              multiply_by_weight(tile, end - begin, panels, column, columns,
                                                                 &products[begin * pitch], column > 0);
                                            });
            }
          });
          parallel_for(ceil_div(lists.rows, kHeight), 3 * kHeight * lists.slots, [&](int64_t tile) {
            const int64_t begin = item * lists.rows + tile * kHeight,
                          end = std::min(begin + kHeight, (item + 1) * lists.rows);
            const auto sum_as = [&](auto vector) {
              using Short = decltype(vector);
              alignas(64) T sums[kHeight * kLanes<Short> + kLanes<Vec<T>>] = {};
              for (int64_t slot = 0; slot < lists.slots; ++slot) {
                const T* base = products.data();
                const int64_t shift = slot * width - item * lists.sources * pitch, step = pitch;
                lists.for_each(slot, begin, end, [&](int64_t row, int64_t from) GEOMOPS_LAMBDA {
                  T* target = sums + row * kLanes<Short>;
                  store(target, load<Short>(target) + load<Short>(base + (from * step + shift)));
                });
              }
              out.write(sums, kLanes<Short>, begin, end);
            };
            width <= 4 ? sum_as(Vec<T, std::min(4, kLanes<Vec<T>>)>{}) : sum_as(Vec<T>{});
          });
        }
      });
}

}  // namespace geomops
