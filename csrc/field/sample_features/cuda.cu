// sample_features on CUDA. The threads of a point's team take its channels in turn.
#include "field/interpolation/teams.h"
#include "field/sample_features/sample_features.h"

namespace geomops {

// Adjacent channels, which move in one access.
template <class T, int Count>
struct alignas(Count * sizeof(T)) Channels {
  T entries[Count];

  template <class To>
  GEOMOPS_INLINE Channels<To, Count> as() const {
    Channels<To, Count> converted;
    for (int i = 0; i < Count; ++i) converted.entries[i] = To(entries[i]);
    return converted;
  }
  GEOMOPS_INLINE Channels& operator+=(const Channels& other) {
    for (int i = 0; i < Count; ++i) entries[i] += other.entries[i];
    return *this;
  }
  friend GEOMOPS_INLINE Channels operator*(T factor, Channels channels) {
    for (int i = 0; i < Count; ++i) channels.entries[i] *= factor;
    return channels;
  }
};

// A tap that zero padding leaves out has the negative of this offset, which makes its nodes' offsets
// negative.
template <class Offset>
constexpr Offset kOffsetLimit = Offset{1} << (8 * sizeof(Offset) - 3);

// The weights around one point, and its nodes' offsets from the start of its item.
template <class T, int Axes, int Taps, bool Second, class Offset>
struct FeatureStencil : FeatureWeights<T, Axes, Taps, Second> {
  Offset offsets[Axes][Taps];

  GEOMOPS_INLINE FeatureStencil(const FeatureMaps<T>& maps, const T (&point)[3], const T (&direction)[3]) {
    GEOMOPS_EACH_TAP
    for (int axis = 0; axis < Axes; ++axis) {
      const T position = maps.template position_of<Axes>(point, axis);
      const T first = this->set_padded_axis(maps, axis, position, maps.template along<Axes>(direction, axis));
      GEOMOPS_EACH_TAP
      for (int tap = 0; tap < Taps; ++tap) {
        const T node = first + tap, inside = vclamp(node, T(0), maps.last[axis]);
        const bool is_present =
            position == position && (!maps.zeros || node == inside);  // A NaN point has no nodes.
        offsets[axis][tap] = is_present ? int32_t(inside) * Offset(maps.stride[axis]) : -kOffsetLimit<Offset>;
      }
    }
  }

  GEOMOPS_INLINE Offset offset(int plane, int row, int column) const {
    const Offset in_plane = offsets[Axes - 2][row] + offsets[Axes - 1][column];
    return Axes == 3 ? pick(offsets[0], plane) + in_plane : in_plane;
  }
};

template <class T>
GEOMOPS_INLINE int64_t item_of(const FeatureMaps<T>& maps, int64_t point) {
  if (maps.items == 1) return 0;
  const int64_t set = point / maps.per_set;
  return maps.index         ? vmin<uint64_t>(maps.index[set], maps.items - 1)
         : set < maps.items ? set
                            : set % maps.items;
}

template <int Axes, int Taps, bool Second, class Offset, class T>
GEOMOPS_INLINE FeatureStencil<T, Axes, Taps, Second, Offset> stencil_at(const FeatureMaps<T>& maps,
                                                                        const T* directions, int64_t i) {
  T point[3] = {}, direction[3] = {};
  for (int k = 0; k < Axes; ++k) {
    point[k] = maps.points[Axes * i + k];
    if (Second) direction[k] = directions[Axes * i + k];
  }
  return {maps, point, direction};
}

// The forward pass for maps whose channels are adjacent and aligned in fours.
template <class T, class Stored, int Axes, int Taps, class Offset>
void sample_in_fours(const FeatureMaps<T> maps, Stored* out, int log_width) {
  launch(
      maps.count << log_width, 0, GEOMOPS_BODY(int64_t thread) {
        using Four = Channels<T, 4>;
        const int64_t i = thread >> log_width, width = 1 << log_width;
        const auto stencil = stencil_at<Axes, Taps, false, Offset, T>(maps, nullptr, i);
        const int64_t item = item_of(maps, i) * maps.item_stride;
        for (int64_t channel = 4 * (thread & (width - 1)); channel < maps.channels; channel += 4 * width) {
          const Stored* values = static_cast<const Stored*>(maps.values) + item + channel;
          const auto found = stencil.template interpolate<Four>([&](int plane, int row, Four(&nodes)[Taps]) {
            GEOMOPS_EACH_TAP
            for (int column = 0; column < Taps; ++column) {
              const Offset at = stencil.offset(plane, row, column);
              Channels<Stored, 4> stored = {};
              if (at >= 0) stored = *reinterpret_cast<const Channels<Stored, 4>*>(values + at);
              nodes[column] = stored.template as<T>();
            }
          });
          *reinterpret_cast<Channels<Stored, 4>*>(out + i * maps.channels + channel) =
              found.value.template as<Stored>();
        }
      });
}

// This serves every other pass. Adjacent threads take adjacent channels, so that their atomic additions share
// a sector.
template <class T, class Stored, int Axes, int Taps, bool Second, class Offset>
struct FeatureTeam {
  using Sums = TeamSums<T, Axes>;

  FeatureMaps<T> maps;
  Pass<T, Stored> pass;

  GEOMOPS_INLINE Sums part(int64_t i, int member, int width) const {
    const auto stencil = stencil_at<Axes, Taps, Second, Offset>(maps, pass.directions, i);
    const int64_t item = item_of(maps, i) * maps.item_stride;
    Sums gradient;
    for (int64_t channel = member; channel < maps.channels; channel += width) {
      const int64_t first = item + channel * maps.channel_stride, place = i * maps.channels + channel;
      const T upstream = pass.upstream ? T(pass.upstream[place]) : 0;
      if (pass.out || pass.grad_points) {
        const Stored* values = static_cast<const Stored*>(maps.values) + first;
        const auto found = stencil.template interpolate<T>([&](int plane, int row, T(&nodes)[Taps]) {
          GEOMOPS_EACH_TAP
          for (int column = 0; column < Taps; ++column) {
            const Offset at = stencil.offset(plane, row, column);
            nodes[column] = at < 0 ? 0 : T(values[at]);
          }
        });
        if (pass.out) pass.out[place] = Stored(result_of(found.value));
        for (int axis = 0; axis < Axes; ++axis)
          gradient.entries[axis] += upstream * result_of(found.gradient[axis]);
      }
      if (pass.grad_nodes && !pass.listed_nodes) {
        T* sums = pass.grad_nodes + first;
        stencil.for_nodes([&](int plane, int row, int column) {
          const Offset at = stencil.offset(plane, row, column);
          if (at >= 0) add_atomically(sums + at, upstream * stencil.of_node(plane, row, column));
        });
      }
    }
    if (pass.listed_nodes && member == 0) {
      stencil.for_nodes([&](int plane, int row, int column) {
        const int64_t at = i * stencil.kNodes + (plane * Taps + row) * Taps + column;
        const Offset node = stencil.offset(plane, row, column);
        pass.listed_nodes[at] = node < 0 ? -1 : item + node;
        pass.listed_weights[at] = stencil.of_node(plane, row, column);
      });
    }
    return gradient;
  }

  GEOMOPS_INLINE void finish(int64_t i, const Sums& gradient) const {
    for (int axis = 0; axis < Axes; ++axis) {
      if (pass.grad_points)
        pass.grad_points[Axes * i + axis] = maps.template along<Axes>(gradient.entries, axis);
    }
  }
};

// The logarithm of the least team that has a thread for each part, up to a warp.
inline int log_team_width(int64_t parts) {
  int log_width = 0;
  while (log_width < 5 && (1 << log_width) < parts) ++log_width;
  return log_width;
}

template <class T, int Axes, int Taps>
struct FeatureKernel {
  template <class Stored>
  static bool is_in_fours(const FeatureMaps<T>& maps) {
    int64_t steps = maps.channels | (maps.items > 1 ? maps.item_stride : 0);
    for (int axis = 0; axis < Axes; ++axis) steps |= maps.size[axis] > 1 ? maps.stride[axis] : 0;
    return maps.channel_stride == 1 && steps % 4 == 0 &&
           reinterpret_cast<uintptr_t>(maps.values) % (4 * sizeof(Stored)) == 0;
  }

  // Each thread computes the whole stencil, so it takes several channels once its team fills a sector.
  static int64_t team_parts(const FeatureMaps<T>& maps) {
    if (maps.channels < 4 && maps.channel_stride != 1) return 1;
    return std::max(std::min<int64_t>(maps.channels, 8), maps.channels / 4);
  }

  template <class Offset, class Stored>
  static void run_as(const FeatureMaps<T>& maps, const Pass<T, Stored>& pass) {
    if constexpr (std::is_same_v<T, float>) {
      if (!pass.upstream && is_in_fours<Stored>(maps))
        return sample_in_fours<T, Stored, Axes, Taps, Offset>(maps, pass.out,
                                                              log_team_width(maps.channels / 4));
    }
    const int log_width = log_team_width(team_parts(maps));
    if (pass.directions)
      return launch_teams(maps.count, log_width,
                          FeatureTeam<T, Stored, Axes, Taps, true, Offset>{maps, pass});
    launch_teams(maps.count, log_width, FeatureTeam<T, Stored, Axes, Taps, false, Offset>{maps, pass});
  }

  static void run(const FeatureMaps<T>& maps, const Pass<T, void>& pass, DType dtype) {
    if (pass.grad_nodes) clear(pass.grad_nodes, maps.items * maps.channels * maps.nodes());
    int64_t last_offset = 0;
    for (int axis = 0; axis < Axes; ++axis) last_offset += (maps.size[axis] - 1) * maps.stride[axis];
    with_device_type<T>(dtype, [&](auto stored) {
      // Addresses take most of a linear lookup's instructions, and far fewer in 32 bits.
      if constexpr (std::is_same_v<T, float> && Taps == 2) {
        if (last_offset < kOffsetLimit<int32_t>)
          return run_as<int32_t>(maps, stored_as<decltype(stored)>(pass));
      }
      run_as<int64_t>(maps, stored_as<decltype(stored)>(pass));
    });
  }
};

GEOMOPS_REAL_KERNEL(sample_features);
GEOMOPS_REAL_KERNEL(sample_features_backward);

}  // namespace geomops
