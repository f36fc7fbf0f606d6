// The CPU search for neighbouring rays, such as a run of a camera's pixels. They share one walk, which culls
// 16 boxes or triangles at a time against a beam around them all, and tests what is left with one ray per
// lane.
#pragma once

#include "common/frames.h"
#include "mesh_query/ray_cast.h"
#include "mesh_query/wavefront.h"

namespace geomops {

constexpr int kBundle = 16;

// A packet of rays, and what each has met so far.
template <class T>
struct RayRows {
  alignas(64) T origins[3][kPacket], steps[3][kPacket];  // A ray that can meet nothing has no step.
  alignas(64) T depths[kPacket], misses[kPacket];        // The distance of a miss is infinity or NaN.
  int32_t faces[kPacket];                                // -1 for a miss.

  GEOMOPS_INLINE Ray<T> ray(int q) const {
    return Ray<T>::from_step(load3<T>(origins, q), load3<T>(steps, q));
  }
};

template <class T>
class RayBundle {
  using V = Vec<T>;
  using Face = Lane<Bits<V>>;
  static constexpr int kParts = kBundle / kLanes<V>;
  // With more work than this, counted in triangles, the rays are better off on their own.
  static constexpr int kBudget = 250, kBoxesCost = 3;

 public:
  // Whether kBundle rays have the same depth axis, and run the same way along it.
  static bool are_alike(const RayRows<T>& rays, int first) {
    const T* steps = rays.steps[rays.ray(first).axis] + first;
    V differences{};
    for (int i = 0; i < kBundle; i += kLanes<V>) differences += vabs(load<V>(steps + i) - steps[0]);
    return steps[0] != 0 && !bits_below(V{}, differences);
  }

  RayBundle(const Tree<T>& tree, RayRows<T>& rays, int first)
      : tree_(tree), rays_(rays), begin_(first), first_(rays.ray(first)) {
    std::copy_n(rays.depths + first, kBundle, depths_), std::fill_n(faces_, kBundle, -1);
    fit_beam(rays.ray(first + kBundle - 1));
    tighten();
  }

  // Returns false if it gave up.
  bool search() {
    search_below(tree_.mesh.depth(), 0);
    std::copy_n(depths_, kBundle, rays_.depths + begin_), std::copy_n(faces_, kBundle, rays_.faces + begin_);
    return budget_ >= 0;
  }

 private:
  // The beam follows the middle ray. Its first axis runs along the row of rays, and its second across it.
  void fit_beam(const Ray<T>& last) {
    const Vec3<T> step = first_.turned((first_.step + last.step) * T(0.5));
    origin_ = first_.origin * T(0.5) + last.origin * T(0.5);
    const Vec3<T> to_mesh = load3<T>(tree_.node(tree_.mesh.depth(), 0).center, 0) - origin_;
    const Vec3<T> row =
        first_.turned(last.origin - first_.origin + (last.step - first_.step) * max_abs(to_mesh));
    const Vec3<T> flat{row.x - row.z * step.z * step.x, row.y - row.z * step.z * step.y, 0};
    const Vec3<T> unit = direction_or(flat * inverse_or_zero(max_abs(flat)), Vec3<T>{1, 0, 0});
    const auto across = [&](T x, T y) {
      return first_.turned_back(Vec3<T>{x, y, -(x * step.x + y * step.y) * step.z});
    };
    axes_[0] = across(unit.x, unit.y), axes_[1] = across(-unit.y, unit.x);
    axes_[2] = first_.turned_back(Vec3<T>{0, 0, step.z});
    for (int k = 0; k < 3; ++k) slopes_[k] = max3(axes_[k], -axes_[k]);
    V widths[2] = {}, spreads[2] = {}, starts{}, scales{};
    for (int p = 0; p < kParts; ++p) {
      const Vec3<V> offset = load3<V>(rays_.origins, begin_ + p * kLanes<V>) - splat3<V>(origin_);
      const V start = dot(offset, splat3<V>(axes_[2]));
      for (int k = 0; k < 2; ++k) {
        const V spread = dot(load3<V>(rays_.steps, begin_ + p * kLanes<V>), splat3<V>(axes_[k]));
        widths[k] = vmax(vabs(dot(offset, splat3<V>(axes_[k])) - start * spread), widths[k]);
        spreads[k] = vmax(vabs(spread), spreads[k]);
      }
      starts = vmax(vabs(start), starts), scales = vmax(max_abs(offset), scales);
    }
    const T rounding = reduce_max(scales) * kRounding;
    for (int k = 0; k < 2; ++k)
      width_[k] = reduce_max(widths[k]) + rounding, spread_[k] = reduce_max(spreads[k]);
    start_ = reduce_max(starts) + rounding;
  }

  GEOMOPS_INLINE void tighten() {
    V deepest = load<V>(depths_);
    for (int p = 1; p < kParts; ++p) deepest = vmax(deepest, load<V>(depths_ + p * kLanes<V>));
    limit_ = search_limit(reduce_max(deepest)) + start_;
  }

  GEOMOPS_INLINE Vec3<V> in_beam_frame(Vec3<V> a) const {
    return {dot(a, splat3<V>(axes_[0])), dot(a, splat3<V>(axes_[1])), dot(a, splat3<V>(axes_[2]))};
  }

  struct Meeting {
    V depth;           // The least of the box, or infinity if the beam misses it.
    V half_x, half_y;  // Of the beam, at its widest beside the box.
  };

  // For boxes in the beam's frame.
  GEOMOPS_INLINE Meeting meet(Vec3<V> middle, Vec3<V> half) const {
    const V rounding = (max_abs(middle) + max_abs(half)) * kRounding, depth = vabs(middle.z) + half.z;
    const V half_x = depth * spread_[0] + (width_[0] + rounding),
            half_y = depth * spread_[1] + (width_[1] + rounding);
    const V gap = vmax(vmax(vabs(middle.x) - half.x - half_x, vabs(middle.y) - half.y - half_y),
                       -start_ - (middle.z + half.z + rounding));
    return {gap <= 0 ? middle.z - half.z - rounding : splat<V>(kInfinity<T>), half_x, half_y};
  }

  void search_below(int level, int index) {
    const Node<T>& node = tree_.node(level, index);
    alignas(64) T depths[kWidth];
    unsigned entered = 0;
    for (int first = 0; first < kWidth; first += kLanes<V>) {
      const Vec3<V> low = load3<V>(node.bounds[0], first),
                    half = (load3<V>(node.bounds[1], first) - low) * T(0.5);
      const auto width = [&](int k) GEOMOPS_LAMBDA { return dot(half, splat3<V>(slopes_[k])); };
      const V depth =
          meet(in_beam_frame(low - splat3<V>(origin_) + half), {width(0), width(1), width(2)}).depth;
      store(depths + first, depth);
      entered |= bits_at_most(depth, splat<V>(limit_)) << first;
    }
    for (entered &= tree_.mesh.children(level, index); entered && (budget_ -= kBoxesCost) >= 0;) {
      int child = lowest_bit(entered);
      for (unsigned rest = entered & (entered - 1); rest; rest &= rest - 1)
        child = depths[lowest_bit(rest)] < depths[child] ? lowest_bit(rest) : child;
      if (depths[child] > limit_) return;
      entered &= ~(1u << child);
      level == 1 ? search_leaf(tree_.leaves[index * kWidth + child])
                 : search_below(level - 1, index * kWidth + child);
    }
  }

  GEOMOPS_INLINE void search_leaf(const Leaf<T>& leaf) {
    unsigned reached = 0;
    for (int first = 0; first < kWidth; first += kLanes<V>) {
      const auto corner = [&](int k) GEOMOPS_LAMBDA {
        return in_beam_frame(load3<V>(leaf.corners[k], first) - splat3<V>(origin_));
      };
      const Vec3<V> a = corner(0), b = corner(1), c = corner(2), low = min3(a, min3(b, c)),
                    high = max3(a, max3(b, c));
      const Meeting meeting = meet((low + high) * T(0.5), (high - low) * T(0.5));
      // A beam that lies wholly to the left of one side and to the right of another misses a thin triangle.
      V left{}, right{};
      const auto compare = [&](Vec3<V> from, Vec3<V> to) GEOMOPS_LAMBDA {
        const Vec3<V> side = to - from;
        const V area = from.x * side.y - from.y * side.x,
                slack = vabs(side.y) * meeting.half_x + (vabs(side.x) * meeting.half_y + kTiny<T>);
        left = vmax(area - slack, left), right = vmin(area + slack, right);
      };
      compare(a, b), compare(b, c), compare(c, a);
      reached |= (bits_at_most(meeting.depth, splat<V>(limit_)) & ~bits_below(V{}, vmin(left, -right)))
                 << first;
    }
    if (!reached) return;
    budget_ -= count_bits(reached);
    const Vec3<int> rows = first_.turned(Vec3<int>{0, 1, 2});
    for (int first = 0; first < kBundle; first += kLanes<V>) {
      const auto turned = [&](const T(&values)[3][kPacket]) GEOMOPS_LAMBDA {
        const int q = begin_ + first;
        return Vec3<V>{load<V>(values[rows.x] + q), load<V>(values[rows.y] + q), load<V>(values[rows.z] + q)};
      };
      const Shear<V> shear{turned(rays_.origins), turned(rays_.steps), rows};
      V best = load<V>(depths_ + first);
      Bits<V> winner = load<Bits<V>>(faces_ + first);
      for (unsigned left = reached; left; left &= left - 1) {
        const int lane = lowest_bit(left);
        const V depth = shear.hit_depth([&](int k, int row)
                                            GEOMOPS_LAMBDA { return splat<V>(leaf.corners[k][row][lane]); });
        const Bits<V> face = Bits<V>{} + leaf.face[lane];
        keep_nearer(depth, face, best, winner);
      }
      store(depths_ + first, best), store(faces_ + first, winner);
    }
    tighten();
  }

  static constexpr T kRounding = 128 * kEpsilon<T>;

  const Tree<T>& tree_;
  RayRows<T>& rays_;
  const int begin_;
  const Ray<T> first_;
  alignas(64) T depths_[kBundle];
  alignas(64) Face faces_[kBundle];
  // At depth z, the rays lie within width + |z| spread of the middle along the first two axes. They start
  // within `start` of depth 0, and no hit beyond `limit` matters.
  Vec3<T> origin_, axes_[3], slopes_[3];  // The slopes are the sizes of the axes' coordinates.
  T width_[2], spread_[2], start_, limit_;
  int budget_ = kBudget;
};

}  // namespace geomops
