// The CPU search for neighbouring rays, such as a run of a camera's pixels. They share one walk, which culls
// 16 boxes or triangles at a time against a beam around them all, and tests what is left with one ray per
// lane.
#pragma once

#include "common/frames.h"
#include "mesh_query/ray_cast.h"

namespace geomops {

constexpr int kBundle = 16;

template <class T>
class RayBundle {
  using V = Vec<T>;
  using Face = Lane<Bits<V>>;
  static constexpr int kParts = kBundle / kLanes<V>;
  // With more work than this, counted in triangles, the rays are better off on their own.
  static constexpr int kBudget = 400, kBoxesCost = 3;

 public:
  // Whether kBundle rays have the same depth axis, and run the same way along it.
  static bool are_alike(const Ray<T>* rays) {
    bool alike = true;
    for (int i = 1; i < kBundle; ++i)
      alike &= (rays[i].axis == rays[0].axis) & (rays[i].step[rays[0].axis] == rays[0].step[rays[0].axis]);
    return alike;
  }

  RayBundle(const Tree<T>& tree, const Ray<T>* rays, const Nearest<T>* nearest)
      : tree_(tree), first_(rays[0]) {
    for (int i = 0; i < kBundle; ++i) {
      store3(origins_, i, rays[i].origin), store3(steps_, i, rays[i].step);
      depths_[i] = nearest[i].measure, faces_[i] = -1;
    }
    fit_beam(rays[kBundle - 1]);
    tighten();
  }

  // Returns false if it gave up.
  bool search(Nearest<T>* nearest) {
    search_below(tree_.mesh.depth(), 0);
    for (int i = 0; budget_ >= 0 && i < kBundle; ++i) nearest[i] = {depths_[i], uint32_t(faces_[i])};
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
    V widths[2] = {}, spreads[2] = {}, starts{}, scales{};
    for (int p = 0; p < kParts; ++p) {
      const Vec3<V> offset = load3<V>(origins_, p * kLanes<V>) - splat3<V>(origin_);
      const V start = dot(offset, splat3<V>(axes_[2]));
      for (int k = 0; k < 2; ++k) {
        const V spread = dot(load3<V>(steps_, p * kLanes<V>), splat3<V>(axes_[k]));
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

  // The least depth of each box of the beam's frame, or infinity for one that the beam misses.
  GEOMOPS_INLINE V reached_at(Vec3<V> middle, Vec3<V> half) const {
    const V rounding = (max_abs(middle) + max_abs(half)) * kRounding, depth = vabs(middle.z) + half.z;
    const V gap = vmax(vmax(vabs(middle.x) - half.x - (width_[0] + depth * spread_[0]),
                            vabs(middle.y) - half.y - (width_[1] + depth * spread_[1])),
                       -start_ - (middle.z + half.z));
    return gap <= rounding ? middle.z - half.z - rounding : splat<V>(kInfinity<T>);
  }

  void search_below(int level, int index) {
    const Node<T>& node = tree_.node(level, index);
    alignas(64) T depths[kWidth];
    unsigned entered = 0;
    for (int first = 0; first < kWidth; first += kLanes<V>) {
      const Boxes<V> boxes(node, first);
      Vec3<V> half{};
      GEOMOPS_UNROLL
      for (int k = 0; k < 3; ++k) {
        const Vec3<V> axis = in_beam_frame(boxes.axes[k]);
        half += Vec3<V>{vabs(axis.x), vabs(axis.y), vabs(axis.z)} * boxes.half[k];
      }
      const V depth = reached_at(in_beam_frame(boxes.center - splat3<V>(origin_)), half);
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
      reached |= bits_at_most(reached_at((low + high) * T(0.5), (high - low) * T(0.5)), splat<V>(limit_))
                 << first;
    }
    if (!reached) return;
    budget_ -= count_bits(reached);
    const Vec3<int> rows = first_.turned(Vec3<int>{0, 1, 2});
    for (int first = 0; first < kBundle; first += kLanes<V>) {
      const auto turned = [&](const T(&values)[3][kBundle]) GEOMOPS_LAMBDA {
        return Vec3<V>{load<V>(values[rows.x] + first), load<V>(values[rows.y] + first),
                       load<V>(values[rows.z] + first)};
      };
      const Shear<V> shear{turned(origins_), turned(steps_), rows};
      V best = load<V>(depths_ + first);
      Bits<V> winner = load<Bits<V>>(faces_ + first);
      for (unsigned left = reached; left; left &= left - 1) {
        const int lane = lowest_bit(left);
        const V depth = shear.hit_depth([&](int k, int row)
                                            GEOMOPS_LAMBDA { return splat<V>(leaf.corners[k][row][lane]); });
        const Bits<V> face = Bits<V>{} + leaf.face[lane];
        winner = depth < best ? face : depth == best ? (winner < 0 ? face : vmin(face, winner)) : winner;
        best = vmin(depth, best);
      }
      store(depths_ + first, best), store(faces_ + first, winner);
    }
    tighten();
  }

  static constexpr T kRounding = 128 * kEpsilon<T>;

  const Tree<T>& tree_;
  const Ray<T> first_;
  alignas(64) T origins_[3][kBundle], steps_[3][kBundle], depths_[kBundle];
  alignas(64) Face faces_[kBundle];
  // At depth z, the rays lie within width + |z| spread of the middle along the first two axes. They start
  // within `start` of depth 0, and no hit beyond `limit` matters.
  Vec3<T> origin_, axes_[3];
  T width_[2], spread_[2], start_, limit_;
  int budget_ = kBudget;
};

}  // namespace geomops
