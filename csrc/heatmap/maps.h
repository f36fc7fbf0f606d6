// Presents a batch of maps as contiguous tiles of the computing type, whatever their dtype and strides.
#pragma once

#include "common/half.h"
#include "heatmap/tiling.h"

namespace geomops {

enum class Access { Read, Write };

// The layout of one tensor of maps, which may be absent.
template <class T>
struct Maps {
  const Tensor& tensor;
  const Tiling<T>& tiling;
  Access access;
  bool is_contiguous;
  bool is_direct;                // Each map is contiguous and of type T, so that it needs no copy.
  bool is_evenly_spaced = true;  // One stride leads from each entry of a map to the next.
  int64_t strides[3] = {0, 0, 0};

  Maps(const Tensor& tensor, const Tiling<T>& tiling, Access access = Access::Read)
      : tensor(tensor),
        tiling(tiling),
        access(access),
        is_contiguous(tensor.is_contiguous(tensor.ndim)),
        is_direct(tensor && tensor.is_contiguous(tiling.ndim) && tensor.dtype == dtype_of<T>()) {
    for (int axis = 0; tensor && axis < tiling.ndim; ++axis) {
      strides[axis] = tensor.stride(-1 - axis);
      is_evenly_spaced &= axis == 0 || strides[axis] == strides[axis - 1] * tiling.size[axis - 1];
    }
    if (access == Access::Read) return;
    with_stored_type<T>(tensor, [&](auto* data) { advise_huge_pages(data, tensor.numel() * sizeof *data); });
  }

  int64_t offset(int64_t map) const {
    return is_contiguous ? map * tiling.entries : tensor.item_offset(map, tiling.ndim);
  }

  // How many consecutive maps interleave their entries, as the channels of a channels-last image do.
  int64_t interleaved_channels() const {
    const int axis = tensor.ndim - tiling.ndim - 1;
    const bool interleaves = axis >= 0 && is_evenly_spaced && strides[0] > 1 && tensor.stride(axis) == 1;
    return interleaves ? tensor.size(axis) : 1;
  }
};

// One map of a batch. `data` is null unless its entries lie contiguous, as T, in the tensor or in a copy.
template <class T>
struct Map {
  const Maps<T>& maps;
  int64_t index;
  T* data;

  // With `negate`, every entry but the masks changes sign.
  GEOMOPS_INLINE const T* read(const Tile& tile, T* buffer, bool negate = false) const {
    return data && !negate ? data + tile.start : copy_in(tile, buffer, negate);
  }

  // Where to compute a tile that `write` then puts in place.
  T* destination(const Tile& tile, T* buffer) const { return data ? data + tile.start : buffer; }

  GEOMOPS_INLINE void write(const Tile& tile, const T* values) const {
    if (!data) copy_out(tile, values);
  }

 private:
  template <class Body>
  void for_rows(const Tile& tile, Body body) const {
    with_stored_type<T>(maps.tensor, [&](auto* stored) {
      const int64_t* strides = maps.strides;
      stored += maps.offset(index);
      if (maps.is_evenly_spaced) return body(stored + tile.start * strides[0], strides[0], tile.count, 0);
      for (int axis = 0; axis < 3; ++axis) stored += tile.origin[axis] * strides[axis];
      for (int z = 0, at = 0; z < tile.extent[2]; ++z) {
        for (int y = 0; y < tile.extent[1]; ++y, at += tile.extent[0])
          body(stored + z * strides[2] + y * strides[1], strides[0], tile.extent[0], at);
      }
    });
  }

  __attribute__((noinline)) const T* copy_in(const Tile& tile, T* buffer, bool negate) const {
    if (!data) {
      for_rows(tile, [=](auto* row, int64_t stride, int count, int at) {
        widen_row(row, stride, count, buffer + at);
      });
    }
    if (negate) {
      for_entries(data ? data + tile.start : buffer, 0, tile.count, T(0),
                  [=](Vec<T> h, int64_t first, auto)
                      GEOMOPS_LAMBDA { store(buffer + first, h == -kInfinity<T> ? h : -h); });
    }
    return buffer;
  }

  __attribute__((noinline)) void copy_out(const Tile& tile, const T* values) const {
    for_rows(tile, [=](auto* row, int64_t stride, int count, int at) {
      narrow_row(values + at, count, row, stride);
    });
  }
};

// One worker's contiguous copy of a group of channels-last maps. Gathering them one at a time would load each
// cache line once per channel, and one number per instruction. Other layouts pass through with no copy.
template <class T>
class ChannelGroup {
 public:
  static constexpr int kBlock = 4;  // The side of a transposed block, and so the fewest channels of a group.
  static constexpr int kUsual = 16, kMost = 2 * kUsual - 1;

  ChannelGroup(const Maps<T>& maps, int64_t capacity)
      : maps_(maps),
        is_copied_(capacity && maps.interleaved_channels() >= kBlock),
        pitch_(round_up(maps.tiling.entries, 32) + 16),  // An odd number of cache lines avoids set conflicts.
        copy_(is_copied_ ? capacity * pitch_ : 0) {}

  void begin(int64_t first, int64_t count) {
    first_ = first, count_ = count;
    if (is_copied_ && maps_.access == Access::Read) transfer<Access::Read>();
  }

  void end() const {
    if (is_copied_ && maps_.access == Access::Write) transfer<Access::Write>();
  }

  GEOMOPS_INLINE Map<T> operator[](int64_t map) const {
    if (is_copied_) return {maps_, map, &copy_[(map - first_) * pitch_]};
    return {maps_, map,
            maps_.is_direct ? static_cast<T*>(maps_.tensor.pointer) + maps_.offset(map) : nullptr};
  }

 private:
  static constexpr int kPixels = 64;

  // Moves `pixels` entries of each channel between its row of `rows` and the interleaved `image`.
  template <Access access>
  static void transpose(T* image, int64_t stride, int pixels, int channels, T* rows, int64_t pitch) {
    using Line = Vec<T, kBlock>;
    constexpr bool kReads = access == Access::Read;
    const int64_t from_step = kReads ? stride : pitch, to_step = kReads ? pitch : stride;
    const int whole = pixels / kBlock * kBlock;
    for (int next = 0; next < channels; next += kBlock) {
      const int c = std::min(next, channels - kBlock);  // The last block overlaps the one before.
      for (int p = 0; p < whole; p += kBlock) {
        T *mixed = image + p * stride + c, *apart = rows + c * pitch + p;
        Line lines[kBlock];
        unroll<kBlock>(
            [&](auto i) GEOMOPS_LAMBDA { lines[i] = load<Line>((kReads ? mixed : apart) + i * from_step); });
        deinterleave(lines);
        unroll<kBlock>([&](auto i)
                           GEOMOPS_LAMBDA { store((kReads ? apart : mixed) + i * to_step, lines[i]); });
      }
    }
    for (int p = whole; p < pixels; ++p) {
      for (int c = 0; c < channels; ++c) {
        T &mixed = image[p * stride + c], &apart = rows[c * pitch + p];
        kReads ? apart = mixed : mixed = apart;
      }
    }
  }

  template <Access access>
  __attribute__((noinline)) void transfer() const {
    const int64_t entries = maps_.tiling.entries, stride = maps_.strides[0];
    const int channels = count_;
    with_stored_type<T>(maps_.tensor, [&](auto* stored) {
      stored += maps_.offset(first_);
      parallel_for(ceil_div(entries, kPixels), kPixels * channels / 2, [&](int64_t chunk) {
        const int pixels = std::min<int64_t>(kPixels, entries - chunk * kPixels);
        auto* image = stored + chunk * kPixels * stride;
        T* rows = &copy_[chunk * kPixels];
        if constexpr (std::is_same_v<decltype(image), T*>) {
          transpose<access>(image, stride, pixels, channels, rows, pitch_);
        } else {
          alignas(64) T wide[kPixels * kMost];
          const int runs = stride == channels ? 1 : pixels, length = pixels * channels / runs;
          for (int run = 0; access == Access::Read && run < runs; ++run)
            widen_row(image + run * stride, 1, length, wide + run * length);
          transpose<access>(wide, channels, pixels, channels, rows, pitch_);
          for (int run = 0; access == Access::Write && run < runs; ++run)
            narrow_row(wide + run * length, length, image + run * stride, 1);
        }
      });
    });
  }

  const Maps<T>& maps_;
  bool is_copied_;
  int64_t pitch_, first_ = 0, count_ = 0;
  Buffer<T> copy_;
};

// Calls body(index, one Map of each tensor) for every map. Threads take whole maps where there are enough.
template <class T, class Body, class... Tensors>
void for_maps(const Tiling<T>& tiling, Body body, const Tensors&... tensors) {
  using Group = ChannelGroup<T>;
  constexpr int64_t kGroupBytes = 4 << 20;
  if (tiling.maps == 0) return;
  const int64_t channels = std::max({tensors.interleaved_channels()...});
  const int64_t least = std::min<int64_t>(kGroupBytes / (tiling.entries * sizeof(T)), Group::kUsual);
  const bool is_grouped = std::min(channels, least) >= Group::kBlock;
  // Each image is cut into groups of at least `least` channels. Without groups, the batch is one image.
  const int64_t image = is_grouped ? channels : tiling.maps;
  const int64_t cuts = is_grouped ? std::max<int64_t>(channels / least, 1) : 1;
  const int64_t groups = tiling.maps / image * cuts, capacity = is_grouped ? ceil_div(image, cuts) : 0;
  const double cycles = tiling.cycles(tiling.entries);
  const auto run = [&](int64_t first_group, int64_t last_group, auto... views) {
    for (int64_t group = first_group; group < last_group; ++group) {
      const int64_t first = group * image / cuts, count = (group + 1) * image / cuts - first;
      (views.begin(first, count), ...);
      parallel_ranges(count, outer_workers(count, cycles), [&](int64_t begin, int64_t end, int) {
        for (int64_t map = first + begin; map < first + end; ++map) body(map, views[map]...);
      });
      (views.end(), ...);
    }
  };
  parallel_ranges(groups, outer_workers(groups, capacity * cycles),
                  [&](int64_t begin, int64_t end, int) { run(begin, end, Group(tensors, capacity)...); });
}

// The affine map from indices to the user's coordinates, and the order in which the user lists the axes.
struct Frame {
  const Numbers& affine;  // A scale and an offset per axis.
  int ndim;
  bool reversed;

  double scale(int axis) const { return affine[2 * axis]; }
  double offset(int axis) const { return affine[2 * axis + 1]; }
  double pixels_per_unit(int axis) const { return scale(axis) == 0 ? 0 : 1 / scale(axis); }
  int slot(int axis) const { return reversed ? ndim - 1 - axis : axis; }

  // One coordinate of a map's entry in a (..., ndim) tensor of points.
  template <class T>
  T coordinate(const Tensor& points, int64_t map, int axis) const {
    return points.strided<T>()[points.item_offset(map, 1) + slot(axis) * points.stride(-1)];
  }
};

// A map's entry in a tensor of the batch's shape.
template <class T>
T value_of_map(const Tensor& values, int64_t map) {
  return values.strided<T>()[values.item_offset(map, 0)];
}

// `statistics` holds one record per map, which only the backward on the same device reads. So each device
// lays its records out as it likes, and only their size has to agree with the tensor that Python allocates.
template <class Record>
Record* records_in(const Tensor& statistics) {
  if (statistics.size(-1) * sizeof(double) != sizeof(Record))
    fail("statistics has records of the wrong size");
  return reinterpret_cast<Record*>(statistics.data<double>());
}

}  // namespace geomops
