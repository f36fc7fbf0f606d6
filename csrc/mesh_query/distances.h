// Distances to a node's boxes and to a leaf's triangles, as the searches measure and compare them.
#pragma once

#include "mesh_query/tree.h"

namespace geomops {

// How far x lies beyond -half .. half, with its sign.
template <class V>
GEOMOPS_INLINE V excess(V x, V half) {
#ifdef GEOMOPS_AVX512
  if constexpr (std::is_same_v<V, Vec<float>>)
    return x - _mm512_range_ps(x, half, 2);  // Mode 2 gives the smaller size, with the sign of x.
#endif
  return x - vmax(vmin(x, half), -half);
}

// Some of a node's boxes, in registers.
template <class V>
struct Boxes {
  Vec3<V> center, axes[3], half;

  Boxes() = default;
  GEOMOPS_INLINE Boxes(const Node<Lane<V>>& node, int first)
      : center(load3<V>(node.center, first)),
        axes{load3<V>(node.axes[0], first), load3<V>(node.axes[1], first), load3<V>(node.axes[2], first)},
        half(load3<V>(node.half, first)) {}

  GEOMOPS_INLINE V squared_distance(Vec3<V> point) const {
    const Vec3<V> offset = point - center;
    const auto gap = [&](int k) GEOMOPS_LAMBDA { return vmax(vabs(dot(offset, axes[k])) - half[k], V{}); };
    const Vec3<V> gaps{gap(0), gap(1), gap(2)};
    return dot(gaps, gaps);
  }

  // The vector from the closest point of each box to `point`.
  GEOMOPS_INLINE Vec3<V> residual(Vec3<V> point) const {
    const Vec3<V> offset = point - center;
    const auto beyond = [&](int k) GEOMOPS_LAMBDA { return axes[k] * excess(dot(offset, axes[k]), half[k]); };
    return beyond(0) + beyond(1) + beyond(2);
  }
};

// Some of a leaf's triangles, in registers.
template <class V>
struct Triangles {
  Vec3<V> origin, axes[3];
  V height, slant_x[2], slant_y[2], length[2], reach[2];

  Triangles() = default;
  GEOMOPS_INLINE Triangles(const Leaf<Lane<V>>& leaf, int first) {
    read(leaf, [=](const Lane<V>* row) { return load<V>(row + first); });
  }

  // One triangle in every lane.
  static GEOMOPS_INLINE Triangles repeated(const Leaf<Lane<V>>& leaf, int lane) {
    Triangles triangles;
    triangles.read(leaf, [=](const Lane<V>* row) { return splat<V>(row[lane]); });
    return triangles;
  }

  template <class Take>
  GEOMOPS_INLINE void read(const Leaf<Lane<V>>& leaf, Take take) {
    origin = {take(leaf.origin[0]), take(leaf.origin[1]), take(leaf.origin[2])}, height = take(leaf.height);
    GEOMOPS_UNROLL
    for (int k = 0; k < 3; ++k)
      axes[k] = {take(leaf.axes[k][0]), take(leaf.axes[k][1]), take(leaf.axes[k][2])};
    GEOMOPS_UNROLL
    for (int side = 0; side < 2; ++side) {
      slant_x[side] = take(leaf.slant[side].x), slant_y[side] = take(leaf.slant[side].y);
      length[side] = take(leaf.slant[side].length), reach[side] = take(leaf.slant[side].reach);
    }
  }

  struct Parts {
    V square;
    Vec3<V> residual;
  };

  // Whichever of the two is not used compiles to nothing.
  GEOMOPS_INLINE V squared_distance(Vec3<V> point) const { return measure(point).square; }
  GEOMOPS_INLINE Vec3<V> residual(Vec3<V> point) const { return measure(point).residual; }

  // The angles at the longest side are acute, so the signs of x and of y - height pick the nearest side.
  GEOMOPS_INLINE Parts measure(Vec3<V> point) const {
    const Vec3<V> offset = point - origin;
    const V signed_x = dot(offset, axes[0]), y = dot(offset, axes[1]), z = dot(offset, axes[2]),
            x = vabs(signed_x);
    const auto left = signed_x < 0;
    const V along_x = left ? slant_x[0] : slant_x[1], along_y = left ? slant_y[0] : slant_y[1];
    const V along = x * along_x + y * along_y;
    const auto past_base = y > height;
    const V across = past_base ? y - height : vmax(x * along_y - y * along_x, V{});
    const V run = past_base ? x : along,
            beyond = run - vclamp(run, V{},
                                  past_base ? (left ? reach[0] : reach[1]) : (left ? length[0] : length[1]));
    const V out_x = past_base ? beyond : beyond * along_x + across * along_y,
            out_y = past_base ? across : beyond * along_y - across * along_x;
    return {across * across + beyond * beyond + z * z,
            axes[0] * (left ? -out_x : out_x) + axes[1] * out_y + axes[2] * z};
  }
};

// Roughly the area of the faces at one of kAreaSamples places. It takes the smaller of two leaves, since a
// stray face stretches its own without bound.
constexpr int kAreaSamples = 32;
template <class T>
GEOMOPS_INLINE T sampled_face_area(const Tree<T>& tree, int sample) {
  const auto area = [&](int leaf) {
    const Vec3<T> half = load3<T>(tree.node(1, leaf / kWidth).half, leaf % kWidth);
    return vmax(half.x * half.y, vmax(half.x, half.y) * half.z) * T(4.0 / kWidth);
  };
  const int leaves = tree.mesh.leaves(), leaf = leaves * sample / kAreaSamples;
  return vmin(area(leaf), area(leaf + 1 < leaves ? leaf + 1 : 0));
}

// Twice the areas that face each corner, seen along z from the origin.
template <class T>
GEOMOPS_INLINE Vec3<T> facing_areas(Vec3<T> a, Vec3<T> b, Vec3<T> c) {
  return {difference_of_products(b.x, c.y, b.y, c.x), difference_of_products(c.x, a.y, c.y, a.x),
          difference_of_products(a.x, b.y, a.y, b.x)};
}

constexpr uint32_t kNoFace = UINT32_MAX;

// The best face so far, by its squared distance or its depth along a ray. Ties go to the lowest face.
template <class T>
struct Nearest {
  T measure;
  uint32_t face;

  GEOMOPS_INLINE bool accepts(T other_measure, uint32_t other_face) {
    const bool better = (other_measure < measure) | ((other_measure == measure) & (other_face < face));
    if (better) measure = other_measure, face = other_face;
    return better;
  }
};

// The squared distance below which a box may still hold a triangle as close as `best`, despite rounding.
template <class V, class T = Lane<V>>
GEOMOPS_INLINE V search_limit(V best) {
  return best * (1 + 64 * kEpsilon<T>)+2 * kTiny<T>;
}

template <class T>
GEOMOPS_INLINE T initial_best(Working<T> max_distance) {
  return vmin(search_limit(T(max_distance * max_distance)), kHuge<T> / 4);
}

}  // namespace geomops
