// sample_features on CPU. Adjacent channels are taken with one channel per lane, and all others with one
// point per lane.
#include "field/interpolation/runs.h"
#include "field/sample_features/block.h"

namespace geomops {
namespace {

template <class V, class Stored>
GEOMOPS_INLINE V load_channels(const Stored* source) {
  if constexpr (std::is_same_v<Stored, Lane<V>>) {
    return load<V>(source);
  } else {
    Lane<V> wide[kLanes<V>];
    widen_row(source, 1, kLanes<V>, wide);
    return load<V>(wide);
  }
}

template <class V, class Stored>
GEOMOPS_INLINE void store_channels(Stored* target, V value) {
  if constexpr (std::is_same_v<Stored, Lane<V>>) {
    store(target, value);
  } else {
    Lane<V> wide[kLanes<V>];
    store(wide, value);
    narrow_row(wide, kLanes<V>, target, 1);
  }
}

template <class V, class Mask>
GEOMOPS_INLINE V masked(V value, Mask mask) {
  return V(Bits<V>(value) & mask);
}

// Requests the first lines of a row of channels. The hardware follows longer rows by itself.
template <class Stored>
GEOMOPS_INLINE void prefetch_row(const Stored* row, int64_t channels) {
  __builtin_prefetch(row);
  if (channels * sizeof(Stored) > 64) __builtin_prefetch(reinterpret_cast<const char*>(row) + 64);
}

constexpr int kTileChannels = 4;

// Where the rows of some points lie in an array that has `pitch` numbers per point.
struct Rows {
  const int32_t* listed;  // Null if they are consecutive.
  int64_t first, pitch;

  GEOMOPS_INLINE int64_t operator[](int n) const { return (listed ? listed[first + n] : first + n) * pitch; }
};

// Copies up to kTileChannels numbers of each row into a tile that has one channel per line, or back.
template <bool ToTile, class Stored, class T>
__attribute__((noinline)) void transpose_tile(Stored* __restrict array, Rows rows, int count, int width,
                                              T* __restrict tile, int64_t line) {
  with_constant<1, kTileChannels>(width, [&](auto channels) GEOMOPS_LAMBDA {
    const auto copy = [&](Stored* row, int64_t n) GEOMOPS_LAMBDA {
      unroll<channels>([&](auto c) GEOMOPS_LAMBDA {
        if constexpr (ToTile) {
          tile[c * line + n] = widen(row[c]);
        } else {
          narrow(tile[c * line + n], row[c]);
        }
      });
    };
    if (rows.listed || rows.pitch != channels) {
      for (int n = 0; n < count; ++n) copy(array + rows[n], n);
    } else {
      // With a constant pitch, the compiler vectorises this loop.
      for (int64_t n = 0; n < count; ++n) copy(array + (rows.first + n) * channels, n);
    }
  });
}

template <class T, int Axes, int Taps>
__attribute__((noinline)) void add_to_channel(const Block<T, Axes, Taps>& block,
                                              const Window<Axes, Taps> window, const T* upstream,
                                              T* channel) {
  using V = Vec<T>;
  for (int at = 0, count = block.count; at < count; at += kLanes<V>) {
    for (int row = 0; row < window.kRows; ++row) {
      V terms[Taps];
      unroll<Taps>([&](auto column) GEOMOPS_LAMBDA {
        const int node = row * Taps + column;
        terms[column] = masked(load<V>(block.weights[node] + at) * load<V>(upstream + at),
                               load<Bits<V>>(block.masks[node] + at));
      });
      window.add_row(channel, block.corners + at, std::min(kLanes<V>, count - at), row, terms);
    }
  }
}

// Applies the weights of one block to the maps, and to their gradient.
template <class T, class Stored, int Axes, int Taps>
struct BlockPass {
  using Weighed = Block<T, Axes, Taps>;
  using Gradient = T[Axes][Weighed::kPoints];
  static constexpr int kNodes = Weighed::kNodes, kPoints = Weighed::kPoints;

  const Window<Axes, Taps> window;
  const Stored* values;  // Both these and the pass's `grad_nodes` start at the item.
  Pass<T, Stored> pass;
  int64_t channel_stride;
  Rows rows;

  GEOMOPS_INLINE int64_t offset(int node) const {
    return window.rows[node / Taps] + window.columns[node % Taps];
  }

  GEOMOPS_INLINE void prefetch_point(int64_t corner, int n) const {
    if (rows.listed) prefetch_row(pass.upstream + rows[n], rows.pitch);
    if (rows.listed && pass.out) prefetch_row(pass.out + rows[n], rows.pitch);
    if constexpr (kNodes <= 16) {
      for (int node = 0; values && node < kNodes; ++node)
        prefetch_row(values + corner + offset(node), rows.pitch);
      for (int node = 0; pass.grad_nodes && !rows.listed && node < kNodes; ++node)
        prefetch_row(pass.grad_nodes + corner + offset(node), rows.pitch);
    }
  }

  // The adjacent channels from `begin` to `end`, which are whole vectors of V.
  template <class V>
  __attribute__((noinline)) void across_channels(const Weighed& block, const Weighed& next, int64_t begin,
                                                 int64_t end, Gradient& __restrict gradient) const {
    constexpr int kAhead = std::min(8, kPoints);
    const Pass<T, Stored> own = pass;
    int64_t offsets[kNodes];
    for (int node = 0; node < kNodes; ++node) offsets[node] = offset(node);
    for (int n = 0, count = block.count; n < count; ++n) {
      if (begin == 0 && n + kAhead < count + next.count)
        prefetch_point(n + kAhead < count ? block.corners[n + kAhead] : next.corners[n + kAhead - count],
                       n + kAhead);
      const int64_t row = rows[n], corner = block.corners[n];
      const auto value = [&, start = values](int node, int64_t channel) GEOMOPS_LAMBDA {
        return load_channels<V>(start + corner + channel + offsets[node]);
      };
      for (int64_t channel = begin; own.out && channel < end; channel += kLanes<V>) {
        V even{}, odd{};
        for (int node = 0; node < kNodes; node += 2) {
          even += block.weights[node][n] * masked(value(node, channel), block.masks[node][n]);
          odd += block.weights[node + 1][n] * masked(value(node + 1, channel), block.masks[node + 1][n]);
        }
        store_channels(own.out + row + channel, even + odd);
      }
      if (own.grad_points) {
        V by_point[Axes] = {};
        // The products of upstream with a group of nodes stay in registers, and meet the slopes only once.
        constexpr int kGroup = std::min(kNodes, 8);
        for (int first = 0; first < kNodes; first += kGroup) {
          V dots[kGroup] = {};
          for (int64_t channel = begin; channel < end; channel += kLanes<V>) {
            const V upstream = load_channels<V>(own.upstream + row + channel);
            unroll<kGroup>([&](auto k) GEOMOPS_LAMBDA { dots[k] += upstream * value(first + k, channel); });
          }
          unroll<kGroup>([&](auto k) GEOMOPS_LAMBDA {
            const V dot = masked(dots[k], block.masks[first + k][n]);
            for (int axis = 0; axis < Axes; ++axis) by_point[axis] += block.slopes[first + k][axis][n] * dot;
          });
        }
        for (int axis = 0; axis < Axes; ++axis) gradient[axis][n] += reduce_sum(by_point[axis]);
      }
      for (int64_t channel = begin; own.grad_nodes && channel < end; channel += kLanes<V>) {
        const V upstream = load_channels<V>(own.upstream + row + channel);
        for (int node = 0; node < kNodes; ++node) {
          T* target = own.grad_nodes + corner + channel + offsets[node];
          store(target, load<V>(target) + masked(block.weights[node][n] * upstream, block.masks[node][n]));
        }
      }
    }
  }

  // Interpolates one channel into `out`, and adds its part of the gradient by the points.
  __attribute__((noinline)) void read_channel(const Weighed& block, const Stored* channel, const T* upstream,
                                              T* __restrict out, Gradient& __restrict gradient) const {
    using V = Vec<T>;
    const Window<Axes, Taps> own = window;
    const bool with_slopes = pass.grad_points;
    for (int at = 0, count = block.count; at < count; at += kLanes<V>) {
      V sum{}, slopes[Axes] = {};
      for (int row = 0; row < own.kRows; ++row) {
        V nodes[Taps];
        own.read_row(channel, block.corners + at, row, nodes);
        unroll<Taps>([&](auto column) GEOMOPS_LAMBDA {
          const int node = row * Taps + column;
          const V value = masked(nodes[column], load<Bits<V>>(block.masks[node] + at));
          sum += load<V>(block.weights[node] + at) * value;
          for (int axis = 0; with_slopes && axis < Axes; ++axis)
            slopes[axis] += load<V>(block.slopes[node][axis] + at) * value;
        });
      }
      store(out + at, sum);
      for (int axis = 0; with_slopes && axis < Axes; ++axis)
        store(gradient[axis] + at, load<V>(gradient[axis] + at) + slopes[axis] * load<V>(upstream + at));
    }
  }

  // The channels from `begin` on, wherever they lie.
  void across_points(const Weighed& block, int64_t begin, Gradient& gradient) const {
    alignas(64) T upstream[kTileChannels][kPoints], out[kTileChannels][kPoints];
    for (int64_t first = begin; first < rows.pitch; first += kTileChannels) {
      const int width = std::min<int64_t>(kTileChannels, rows.pitch - first);
      if (pass.upstream) {
        for (int c = 0; c < width; ++c)
          store(upstream[c] + (block.count - 1) / kLanes<Vec<T>> * kLanes<Vec<T>>, Vec<T>{});
        transpose_tile<true>(pass.upstream + first, rows, block.count, width, upstream[0], kPoints);
      }
      for (int c = 0; c < width; ++c) {
        const int64_t channel = (first + c) * channel_stride;
        if (pass.out || pass.grad_points)
          read_channel(block, values + channel, upstream[c], out[c], gradient);
        if (pass.grad_nodes) add_to_channel(block, window, upstream[c], pass.grad_nodes + channel);
      }
      if (pass.out) transpose_tile<false>(pass.out + first, rows, block.count, width, out[0], kPoints);
    }
  }
};

// Each block is weighed one step early, so that its nodes can be requested while the one before is applied.
template <class Stored, int Axes, int Taps, class T>
void run_blocks(const FeatureMaps<T>& maps, const Run<T>& run) {
  using V = Vec<T>;
  using Weighed = Block<T, Axes, Taps>;
  constexpr int kNarrow = std::min(kLanes<V>, 4), kPoints = Weighed::kPoints;
  const int64_t item = run.item * maps.item_stride, adjacent = maps.channel_stride == 1 ? maps.channels : 0;
  const int64_t wide_end = adjacent / kLanes<V> * kLanes<V>, narrow_end = adjacent / kNarrow * kNarrow;
  BlockPass<T, Stored, Axes, Taps> apply{
      {maps.size, maps.stride},
      maps.values ? static_cast<const Stored*>(maps.values) + item : nullptr,
      stored_as<Stored>(run.pass),
      maps.channel_stride,
      {run.rows, 0, maps.channels}};
  if (apply.pass.grad_nodes) apply.pass.grad_nodes += item;
  T* const grad_points = run.pass.grad_points;
  const auto weigh = [&](Weighed& block, int64_t first) {
    block.count = std::clamp<int64_t>(run.count - first, 0, kPoints);
    if (block.count == 0) return;
    const T *points = run.points + Axes * first, *directions = run.pass.directions;
    directions ? block.template weigh<true>(maps, points, directions + Axes * first, grad_points)
               : block.template weigh<false>(maps, points, nullptr, grad_points);
  };
  Weighed blocks[2];
  weigh(blocks[0], 0);
  for (int64_t first = 0, step = 0; first < run.count; first += kPoints, ++step) {
    Weighed &block = blocks[step % 2], &next = blocks[1 - step % 2];
    weigh(next, first + kPoints);
    alignas(64) T gradient[Axes][kPoints];
    if (grad_points) std::fill_n(gradient[0], Axes * kPoints, 0);
    apply.rows.first = first;
    if (wide_end > 0) apply.template across_channels<V>(block, next, 0, wide_end, gradient);
    if (narrow_end > wide_end)
      apply.template across_channels<Vec<T, kNarrow>>(block, next, wide_end, narrow_end, gradient);
    apply.across_points(block, narrow_end, gradient);
    for (int at = 0; grad_points && at < block.count; at += kLanes<V>) {
      V by_axis[3] = {}, by_coordinate[3] = {};
      for (int axis = 0; axis < Axes; ++axis) by_axis[axis] = load<V>(gradient[axis] + at);
      for (int k = 0; k < Axes; ++k) by_coordinate[k] = maps.template along<Axes>(by_axis, k);
      store_points<Axes>(grad_points + Axes * (first + at), std::min(kLanes<V>, block.count - at),
                         by_coordinate);
    }
  }
}

template <int Axes, int Taps, class T>
Lookups<T> lookups_of(const FeatureMaps<T>& maps, int stored_bytes) {
  const auto axis = [&](int k) {
    return NodeAxis<T>{maps.x_is_last ? Axes - 1 - k : k,
                       -kInfinity<T>,
                       kInfinity<T>,
                       maps.origin[k],
                       maps.rate[k],
                       maps.size[k]};
  };
  const int64_t sets = maps.count ? maps.count / maps.per_set : 0;
  Lookups<T> lookups{maps.points, maps.index, Axes, Taps, sets, maps.per_set, maps.items, maps.nodes()};
  lookups.channels = maps.channels, lookups.row_bytes = maps.channels * stored_bytes;
  lookups.item_stride = maps.item_stride, lookups.plane_stride = maps.stride[0];
  lookups.first_axes[0] = axis(0), lookups.first_axes[1] = axis(1);
  lookups.cycles = Window<Axes, Taps>::kNodes * (1 + maps.channels / 2.0);
  return lookups;
}

}  // namespace

template <class T, int Axes, int Taps>
struct FeatureKernel {
  template <class Stored>
  static void run_as(const FeatureMaps<T>& maps, const Pass<T, void>& pass) {
    for_runs<T>(lookups_of<Axes, Taps>(maps, sizeof(Stored)), pass,
                [&](const Run<T>& run) { run_blocks<Stored, Axes, Taps>(maps, run); });
  }

  static void run(const FeatureMaps<T>& maps, const Pass<T, void>& pass, DType dtype) {
    if constexpr (std::is_same_v<T, float>) {
      if (dtype == DType::Float16) return run_as<Float16>(maps, pass);
      if (dtype == DType::BFloat16) return run_as<BFloat16>(maps, pass);
    }
    run_as<T>(maps, pass);
  }
};

GEOMOPS_REAL_KERNEL(sample_features);
GEOMOPS_REAL_KERNEL(sample_features_backward);

}  // namespace geomops
