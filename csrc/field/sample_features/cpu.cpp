// sample_features on CPU. Weights are computed with one point per lane. They are applied with one channel per
// lane where channels are adjacent, and to the other channels with one point per lane again.
#include "common/half.h"
#include "common/interleaved.h"
#include "field/sample_features/bands.h"

namespace geomops {
namespace {

// The nodes of as many points as there are lanes. Lanes from `count` on are valid, but unused.
template <class T, int Axes, int Nodes>
struct alignas(64) Block {
  using V = Vec<T>;
  static constexpr int kPoints = kLanes<V>;

  int64_t points[kPoints], offsets[Nodes][kPoints];
  T weights[Nodes][kPoints], slopes[Nodes][Axes][kPoints];
  int count;
  bool consecutive;

  // The Width numbers that each point has in an array, starting at every `pitch`-th entry.
  template <int Width, class Stored>
  GEOMOPS_INLINE void read(const Stored* array, int64_t pitch, V (&values)[3]) const {
    if constexpr (std::is_same_v<Stored, T>) {
      if (consecutive && pitch == Width) {
        if constexpr (Width == 1) return void(values[0] = load_first<V>(array + points[0], count));
        return load_points<Axes>(array + Axes * points[0], count, values);
      }
    }
    for (int k = 0; k < Width; ++k)
      values[k] = gather<V>([&](int lane) GEOMOPS_LAMBDA { return widen(array[points[lane] * pitch + k]); });
  }

  template <int Width, class Stored>
  GEOMOPS_INLINE void write(Stored* array, int64_t pitch, const V (&values)[3]) const {
    if constexpr (std::is_same_v<Stored, T>) {
      if (consecutive && pitch == Width) {
        if constexpr (Width == 1) return store_first(array + points[0], values[0], count);
        return store_points<Axes>(array + Axes * points[0], count, values);
      }
    }
    for (int lane = 0; lane < count; ++lane) {
      for (int k = 0; k < Width; ++k) narrow(values[k][lane], array[points[lane] * pitch + k]);
    }
  }
};

// `item` is that of all the block's points, or negative if it is not known.
template <int Taps, bool Second, class T, int Axes, int Nodes>
__attribute__((noinline)) void weigh(const FeatureMaps<T>& maps, const Pass<T, void>& pass, int64_t item,
                                     Block<T, Axes, Nodes>& block) {
  using V = Vec<T>;
  V point[3], direction[3] = {};
  block.template read<Axes>(maps.points, Axes, point);
  if (Second) block.template read<Axes>(pass.directions, Axes, direction);
  Offsets<V> item_offsets = splat<Offsets<V>>(item * maps.item_stride);
  for (int lane = 0; item < 0 && lane < kLanes<V>; ++lane)
    item_offsets[lane] = maps.item_of(block.points[lane]) * maps.item_stride;
  const FeatureStencil<V, Axes, Taps, Second> stencil(maps, point, direction, item_offsets);
  stencil.for_nodes([&](int plane, int row, int column) GEOMOPS_LAMBDA {
    const int node = (plane * Taps + row) * Taps + column;
    store(block.offsets[node], stencil.offset(plane, row, column));
    store(block.weights[node], stencil.of_node(plane, row, column));
    if (!pass.grad_points) return;
    GEOMOPS_UNROLL
    for (int axis = 0; axis < Axes; ++axis)
      store(block.slopes[node][axis], stencil.of_node(plane, row, column, axis));
  });
}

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

// One point's channels from `channel` on, as far as whole vectors of V reach. Returns the first that is left.
template <class V, class T, class Stored, int Axes, int Nodes>
GEOMOPS_INLINE int64_t apply_across_channels(const FeatureMaps<T>& maps, const Pass<T, Stored>& pass,
                                             const Block<T, Axes, Nodes>& block, int lane, int64_t channel,
                                             T (&gradient)[Axes][kLanes<Vec<T>>]) {
  if (channel + kLanes<V> > maps.channels) return channel;
  V by_point[Axes] = {};
  for (; channel + kLanes<V> <= maps.channels; channel += kLanes<V>) {
    const int64_t place = block.points[lane] * maps.channels + channel;
    const auto node_value = [&](int node) GEOMOPS_LAMBDA {
      const int64_t at = block.offsets[node][lane];
      return at < 0 ? V{} : load_channels<V>(static_cast<const Stored*>(maps.values) + channel + at);
    };
    if (pass.out) {
      V even{}, odd{};
      for (int node = 0; node < Nodes; node += 2) {
        even += block.weights[node][lane] * node_value(node);
        odd += block.weights[node + 1][lane] * node_value(node + 1);
      }
      store_channels(pass.out + place, even + odd);
    }
    if (!pass.upstream) continue;
    const V upstream = load_channels<V>(pass.upstream + place);
    if (pass.grad_points) {
      V slopes[Axes] = {};
      for (int node = 0; node < Nodes; ++node) {
        const V value = node_value(node);
        for (int axis = 0; axis < Axes; ++axis) slopes[axis] += block.slopes[node][axis][lane] * value;
      }
      for (int axis = 0; axis < Axes; ++axis) by_point[axis] += slopes[axis] * upstream;
    }
    for (int node = 0; pass.sums && node < Nodes; ++node) {
      const int64_t at = block.offsets[node][lane];
      if (at < 0) continue;
      T* target = pass.sums + channel + at;
      store(target, load<V>(target) + block.weights[node][lane] * upstream);
    }
  }
  for (int axis = 0; pass.grad_points && axis < Axes; ++axis)
    gradient[axis][lane] += reduce_sum(by_point[axis]);
  return channel;
}

// One channel of all the block's points.
template <class T, class Stored, int Axes, int Nodes>
GEOMOPS_INLINE void apply_across_points(const FeatureMaps<T>& maps, const Pass<T, Stored>& pass,
                                        const Block<T, Axes, Nodes>& block, int64_t channel,
                                        Vec<T> (&gradient)[3]) {
  using V = Vec<T>;
  V upstream[3] = {};
  if (pass.upstream) block.template read<1>(pass.upstream + channel, maps.channels, upstream);
  if (pass.out || pass.grad_points) {
    const Stored* values = static_cast<const Stored*>(maps.values) + channel * maps.channel_stride;
    V sum[3] = {};
    for (int node = 0; node < Nodes; ++node) {
      const auto offsets = load<Offsets<V>>(block.offsets[node]), absent = offsets >> 63;
      int64_t readable[kLanes<V>];
      store(readable, offsets & ~absent);
      const V found = gather<V>([&](int lane) GEOMOPS_LAMBDA { return widen(values[readable[lane]]); });
      const V value = __builtin_convertvector(absent, Bits<V>) == 0 ? found : V{};
      sum[0] += load<V>(block.weights[node]) * value;
      for (int axis = 0; pass.grad_points && axis < Axes; ++axis)
        gradient[axis] += load<V>(block.slopes[node][axis]) * value * upstream[0];
    }
    if (pass.out) block.template write<1>(pass.out + channel, maps.channels, sum);
  }
  for (int node = 0; pass.sums && node < Nodes; ++node) {
    T terms[kLanes<V>], *sums = pass.sums + channel * maps.channel_stride;
    store(terms, load<V>(block.weights[node]) * upstream[0]);
    for (int lane = 0, count = block.count; lane < count; ++lane) {
      const int64_t at = block.offsets[node][lane];
      if (at >= 0) sums[at] += terms[lane];
    }
  }
}

// Requests the first lines of a row of channels. The hardware follows longer rows by itself.
template <class Stored>
GEOMOPS_INLINE void prefetch_row(const Stored* row, int64_t channels) {
  __builtin_prefetch(row);
  if (channels * sizeof(Stored) > 64) __builtin_prefetch(reinterpret_cast<const char*>(row) + 64);
}

template <class Stored, class T, int Axes, int Nodes>
GEOMOPS_INLINE void prefetch_point(const FeatureMaps<T>& maps, const Pass<T, Stored>& pass,
                                   const Block<T, Axes, Nodes>& block, int lane) {
  if (!block.consecutive) {
    prefetch_row(pass.upstream + block.points[lane] * maps.channels, maps.channels);
    if (pass.grad_points) __builtin_prefetch(pass.grad_points + block.points[lane] * Axes, 1);
    if (pass.out) prefetch_row(pass.out + block.points[lane] * maps.channels, maps.channels);
  }
  for (int node = 0; Nodes <= 16 && maps.values && node < Nodes; ++node) {
    prefetch_row(static_cast<const Stored*>(maps.values) + std::max<int64_t>(block.offsets[node][lane], 0),
                 maps.channels);
  }
}

// Applies one block, while the memory of the next arrives.
template <class Stored, class T, int Axes, int Nodes>
__attribute__((noinline)) void apply(const FeatureMaps<T> maps, const Pass<T, Stored> pass,
                                     const Block<T, Axes, Nodes>& block, const Block<T, Axes, Nodes>& next) {
  using V = Vec<T>;
  constexpr int kNarrow = std::min(kLanes<V>, 4);
  const int64_t adjacent = maps.channel_stride == 1 ? maps.channels / kNarrow * kNarrow : 0;
  T by_lane[Axes][kLanes<V>] = {};
  for (int lane = 0; adjacent > 0 && lane < block.count; ++lane) {
    if (lane < next.count) prefetch_point(maps, pass, next, lane);
    [[maybe_unused]] const int64_t channel = apply_across_channels<V>(maps, pass, block, lane, 0, by_lane);
    if constexpr (kNarrow < kLanes<V>)
      apply_across_channels<Vec<T, kNarrow>>(maps, pass, block, lane, channel, by_lane);
  }
  V gradient[3] = {}, by_coordinate[3] = {};
  for (int axis = 0; axis < Axes; ++axis) gradient[axis] = load<V>(by_lane[axis]);
  for (int64_t channel = adjacent; channel < maps.channels; ++channel)
    apply_across_points(maps, pass, block, channel, gradient);
  for (int k = 0; k < Axes; ++k) by_coordinate[k] = maps.template along<Axes>(gradient, k);
  if (pass.grad_points) block.template write<Axes>(pass.grad_points, Axes, by_coordinate);
}

}  // namespace

template <class T, int Axes, int Taps>
struct FeatureKernel {
  static constexpr int kNodes = Weights<T, Axes, Taps, false>::kNodes, kPoints = kLanes<Vec<T>>;

  // One item's points of these indices, or without them any consecutive points from `first`.
  static void run_points(const FeatureMaps<T>& maps, const Pass<T, void>& pass, DType dtype, int64_t item,
                         const int64_t* listed, int64_t first, int64_t count) {
    using V = Vec<T>;
    Block<T, Axes, kNodes> blocks[2];
    for (int64_t step = 0, at = 0, set_end = 0; at < count + kPoints; ++step, at += kPoints) {
      auto &next = blocks[step % 2], &block = blocks[1 - step % 2];
      next.count = std::clamp<int64_t>(count - at, 0, kPoints), next.consecutive = !listed;
      if (next.count > 0) {
        store(next.points, as_offsets(vmin(iota<V>(), splat<V>(next.count - 1))) + (first + at));
        for (int lane = 0; listed && lane < kPoints; ++lane) {
          const int64_t later = listed[std::min(next.points[lane] + kPoints, count - 1)];
          __builtin_prefetch(maps.points + Axes * later);
          if (pass.directions) __builtin_prefetch(pass.directions + Axes * later);
          next.points[lane] = listed[next.points[lane]];
        }
        if (!listed && first + at >= set_end)
          item = maps.item_of(first + at), set_end = round_up(first + at + 1, maps.per_set);
        const int64_t shared = listed || maps.items == 1 || first + at + next.count <= set_end ? item : -1;
        pass.directions ? weigh<Taps, true>(maps, pass, shared, next)
                        : weigh<Taps, false>(maps, pass, shared, next);
      }
      if (step == 0) continue;
      if constexpr (std::is_same_v<T, float>) {
        if (dtype == DType::Float16) apply(maps, stored_as<Float16>(pass), block, next);
        if (dtype == DType::BFloat16) apply(maps, stored_as<BFloat16>(pass), block, next);
      }
      if (dtype == dtype_of<T>()) apply(maps, stored_as<T>(pass), block, next);
    }
  }

  static void run(const FeatureMaps<T>& maps, const Pass<T, void>& pass, DType dtype) {
    if (maps.count == 0) return;
    const int workers = workers_for(maps.count, kNodes * (2 + maps.channels / 2.0));
    // Threads can add to the same sums without a sort if each takes whole items.
    const bool sets_are_items = !maps.index && maps.count == maps.items * maps.per_set;
    const int64_t run = !pass.sums ? 1 : sets_are_items ? maps.per_set : maps.count, runs = maps.count / run;
    // A sort takes as long as a pass over several channels, and otherwise repays that only by its threads.
    const bool is_long = maps.channels * kNodes >= 64 && maps.count > 4096;
    if (pass.sums && (is_long || workers > 3 * runs)) {
      return Bands<T, Axes, Taps>(maps, workers)
          .for_each([&](int64_t item, const int64_t* listed, int64_t count) {
            run_points(maps, pass, dtype, item, listed, 0, count);
          });
    }
    parallel_ranges(runs, std::min<int64_t>(workers, runs), [&](int64_t begin, int64_t end, int) {
      run_points(maps, pass, dtype, 0, nullptr, begin * run, (end - begin) * run);
    });
  }
};

GEOMOPS_REAL_KERNEL(sample_features);
GEOMOPS_REAL_KERNEL(sample_features_backward);

}  // namespace geomops
