// The depthwise form, whose weight is (channels, slots).
#pragma once

#include "spiral/activation.h"
#include "spiral/lists.h"

namespace geomops {

// If `out.data` is set, writes each row's sum over its slots of weight * source. If `gradient` is set, writes
// the weight's gradient: each slot's sum over the rows of source * partner.
template <class Lists, class T>
void depthwise(const Lists& lists, const T* source, const T* weight, Output<T> out, const T* partner,
               T* gradient) {
  using V = Vec<T>;
  const int64_t channels = out.channels, slots = lists.slots, pitch = round_up(channels, kLanes<V>),
                rows = lists.total_rows();
  const int64_t height = std::clamp<int64_t>(4096 / pitch, 16, 128), tiles = ceil_div(rows, height);
  Buffer<T> by_slot(slots * pitch, 0);
  for (int64_t i = 0; i < channels * slots; ++i) by_slot[i % slots * pitch + i / slots] = weight[i];
  const int workers = workers_for(tiles, height * slots * (2 + pitch / 8.0));
  Buffer<T> parts(workers * slots * pitch, 0);
  parallel_ranges(tiles, workers, [&](int64_t first, int64_t last, int worker) {
    Buffer<T> result(height * pitch);
    for (int64_t begin = first * height; begin < last * height; begin += height) {
      const int64_t end = std::min(begin + height, rows);
      std::fill_n(result.data(), out.data ? (end - begin) * pitch : 0, 0);
      for (int64_t slot = 0; slot < slots; ++slot) {
        for_vectors<V>(channels, [&](int64_t c, auto count) GEOMOPS_LAMBDA {
          const V factor = load<V>(&by_slot[slot * pitch + c]);
          const T *values = source + c, *partners = gradient ? partner + begin * channels + c : nullptr;
          T* targets = out.data ? &result[c] : nullptr;
          V sum{};
          lists.for_each(slot, begin, end, [&, channels, pitch](int64_t row, int64_t from) GEOMOPS_LAMBDA {
            const V value = load_first<V>(values + from * channels, count);
            if (targets) store(targets + row * pitch, load<V>(targets + row * pitch) + factor * value);
            if (partners) sum += value * load_first<V>(partners + row * channels, count);
          });
          T* part = &parts[(worker * slots + slot) * pitch + c];
          store(part, load<V>(part) + sum);
        });
      }
      if (out.data) out.write(result.data(), pitch, begin, end);
    }
  });
  sum_parts(parts.data(), workers, slots * pitch);
  for (int64_t i = 0; gradient && i < channels * slots; ++i)
    gradient[i] = parts[i % slots * pitch + i / slots];
}

}  // namespace geomops
