// Fits a tree's geometry to its vertices.
#pragma once

#include "common/frames.h"
#include "mesh_query/stages.h"
#include "mesh_query/walk.h"

namespace geomops {

template <class V>
GEOMOPS_INLINE void fit_triangles(Leaf<Lane<V>>& leaf, int first, Vec3<V> a, Vec3<V> b, Vec3<V> c) {
  using T = Lane<V>;
  const V size = vmax(max_abs(b - a), max_abs(c - a)), shrink = inverse_or_zero(size);
  const auto squared = [&](Vec3<V> side) { return dot(side * shrink, side * shrink); };
  const V facing_a = squared(c - b), facing_b = squared(a - c), facing_c = squared(b - a);
  const V longest = vmax(facing_a, vmax(facing_b, facing_c));
  const auto from_a = facing_a == longest, from_b = facing_b == longest;
  const Vec3<V> origin = select(from_a, a, select(from_b, b, c));
  const Vec3<V> ends[2] = {(select(from_a, b, select(from_b, c, a)) - origin) * shrink,
                           (select(from_a, c, select(from_b, a, b)) - origin) * shrink};
  const Vec3<V> x = direction_or(ends[1] - ends[0], Vec3<V>{splat<V>(1), V{}, V{}});
  // y is built from two exact perpendiculars, so that the frame is orthonormal even for a sliver.
  const Vec3<V> p = perpendicular(x), q = cross(x, p);
  const Vec3<V> y = direction_or(p * dot(ends[0], p) + q * dot(ends[0], q), p);
  const V height = vmax(dot(ends[0], y), V{});
  store3(leaf.origin, first, origin);
  store3(leaf.axes[0], first, x), store3(leaf.axes[1], first, y), store3(leaf.axes[2], first, cross(x, y));
  store(leaf.height + first, height * size);
  for (int side = 0; side < 2; ++side) {
    const V reach = vmax(dot(ends[side], x) * T(2 * side - 1), V{});
    const Vec3<V> along = direction_or(Vec3<V>{reach, height, V{}}, Vec3<V>{splat<V>(1), V{}, V{}});
    store(leaf.slant[side].x + first, along.x), store(leaf.slant[side].y + first, along.y);
    store(leaf.slant[side].length + first, (reach * along.x + height * along.y) * size);
    store(leaf.slant[side].reach + first, reach * size);
  }
}

// The values must not be negative, since the atomic compares their bits as integers.
GEOMOPS_INLINE void raise_to(float& largest, float value) {
  if (!(value > largest)) return;
#ifdef __CUDA_ARCH__
  atomicMax(reinterpret_cast<int*>(&largest), __float_as_int(value));
#else
  largest = value;
#endif
}

// Fills lanes first .. first + kLanes<V> of a leaf.
template <class V>
GEOMOPS_SHARED void fit_leaf(const Tree<Lane<V>>& tree, const int32_t* slots, int index, int first) {
  using T = Lane<V>;
  Leaf<T>& leaf = tree.leaves[index];
  const T* corners[3][kLanes<V>];
  bool valid = true;
  for (int lane = 0; lane < kLanes<V>; ++lane) {
    const int slot = index * kWidth + first + lane;
    const uint32_t face = uint32_t(slots[slot]) + tree.mesh.first_face;
    leaf.face[first + lane] = face;
    leaf.orientation[first + lane] = slot >= tree.mesh.faces ? 0 : tree.weight(face);
    const int32_t* indices = tree.positions.faces + int64_t{3} * vmin(face, tree.positions.last_face);
    for (int k = 0; k < 3; ++k) {
      valid &= uint32_t(indices[k]) <= tree.positions.last_vertex;
      corners[k][lane] = tree.positions.vertex(indices[k]);
    }
  }
  Vec3<V> corner[3];
  for (int k = 0; k < 3; ++k)
    store3(leaf.corners[k], first, corner[k] = gather3<V>([&](int lane) { return corners[k][lane]; }));
  const Vec3<V> zeros = (corner[1] - corner[0]) * T(0) + (corner[2] - corner[0]) * T(0);
  if (!valid || reduce_sum(zeros.x + zeros.y + zeros.z) != 0) tree.condition->broken = 1;
  fit_triangles(leaf, first, corner[0], corner[1], corner[2]);
  if constexpr (kIsCudaModule)
    raise_to(tree.condition->largest_face,
             vmax(max_abs(corner[1] - corner[0]), max_abs(corner[2] - corner[0])));
}

// Calls on_triangles(leaf, first lane) for the triangles under a child at `level`, if it is a leaf or just
// above them, and otherwise on_boxes(node, first lane) for its grandchildren. Either way at most 256 items,
// which a GPU shares among 16 threads.
template <class V, class OnTriangles, class OnBoxes>
GEOMOPS_INLINE void for_contents(const Tree<Lane<V>>& tree, int level, int index, OnTriangles on_triangles,
                                 OnBoxes on_boxes) {
  const int begin = level ? index * kWidth : index,
            end = level ? vmin(begin + kWidth, tree.mesh.count(level - 1)) : index + 1;
  for (int i = begin; i < end; ++i) {
    for_lanes<V, kWidth>(kWidth, [&](int first) GEOMOPS_LAMBDA {
      level <= 1 ? on_triangles(tree.leaves[i], first) : on_boxes(tree.node(level - 1, i), first);
    });
  }
}

template <class V>
GEOMOPS_INLINE Vec3<Lane<V>> sum_of_contents(Vec3<V> a) {
  return {sum_over_lanes<kWidth>(a.x), sum_over_lanes<kWidth>(a.y), sum_over_lanes<kWidth>(a.z)};
}

template <class V>
GEOMOPS_INLINE Vec3<Lane<V>> least_of_contents(Vec3<V> a) {
  return {least_over_lanes<kWidth>(a.x), least_over_lanes<kWidth>(a.y), least_over_lanes<kWidth>(a.z)};
}

template <class V>
GEOMOPS_SHARED void fit_moments(const Tree<Lane<V>>& tree, int level, int index, Vec3<Lane<V>> center,
                                Node<Lane<V>>& parent) {
  using T = Lane<V>;
  Vec3<V> area{};
  Symmetric<V> moment{};
  for_contents<V>(
      tree, level, index,
      [&](const Leaf<T>& leaf, int first) {
        const Vec3<V> a = load3<V>(leaf.corners[0], first), ab = load3<V>(leaf.corners[1], first) - a,
                      ac = load3<V>(leaf.corners[2], first) - a;
        const Vec3<V> own = cross(ab, ac) * (load<V>(leaf.orientation + first) * T(0.5));
        area += own;
        moment.add_outer(a - splat3<V>(center) + (ab + ac) * T(1.0 / 3), own);
      },
      [&](const Node<T>& node, int first) {
        const Vec3<V> own = load3<V>(node.area, first);
        area += own;
        moment.add_outer(load3<V>(node.center, first) - splat3<V>(center), own);
        moment.diagonal += load3<V>(node.moment[0], first), moment.off += load3<V>(node.moment[1], first);
      });
  store3(parent.area, index % kWidth, sum_of_contents(area));
  store3(parent.moment[0], index % kWidth, sum_of_contents(moment.diagonal));
  store3(parent.moment[1], index % kWidth, sum_of_contents(moment.off));
}

// Compares the volumes of two boxes with a little margin, so that flat ones compare by their areas.
template <class T>
GEOMOPS_INLINE bool is_smaller(Vec3<T> half, Vec3<T> other) {
  const T shrink = inverse_or_zero(max_abs(half));
  const auto volume = [&](Vec3<T> size) {
    return (size.x * shrink + T(0.02)) * (size.y * shrink + T(0.02)) * (size.z * shrink + T(0.02));
  };
  return volume(half) < volume(other);
}

// Fits the box of child `index` at `level`, which is stored in its parent. A missing child has a hugely
// negative size, which puts it infinitely far from every query.
template <class V>
GEOMOPS_SHARED void fit_box(const Tree<Lane<V>>& tree, int level, int index) {
  using T = Lane<V>;
  Node<T>& parent = tree.node(level + 1, index / kWidth);
  const int lane = index % kWidth;
  Vec3<T> center{}, axes[3] = {}, low{kHuge<T>, kHuge<T>, kHuge<T>}, high = -low, half = high;
  if (index >= tree.mesh.count(level)) {
    store3(parent.area, lane, center), store3(parent.moment[0], lane, center);
    store3(parent.moment[1], lane, center);
  } else {
    const Vec3<T> origin = load3<T>(tree.leaves[index << (4 * level)].origin, 0);
    V count{};
    Vec3<V> sum{};
    Symmetric<V> squares{};
    Vec3<V> lows = splat3<V>(low), highs = splat3<V>(high);
    const auto add_point = [&](Vec3<V> offset, V weight) {
      count += weight, sum += offset, squares.add_square(offset);
    };
    for_contents<V>(
        tree, level, index,
        [&](const Leaf<T>& leaf, int first) {
          for (int k = 0; k < 3; ++k) {
            const Vec3<V> corner = load3<V>(leaf.corners[k], first);
            add_point(corner - splat3<V>(origin), splat<V>(1));
            lows = min3(corner, lows), highs = max3(corner, highs);
          }
        },
        [&](const Node<T>& node, int first) {
          const Boxes<V> boxes(node, first);
          const V present = boxes.half.x >= 0 ? splat<V>(1) : V{};
          add_point((boxes.center - splat3<V>(origin)) * present, present);
          for (int k = 0; k < 3; ++k)
            squares.add_square(boxes.axes[k] * (vmax(boxes.half[k], V{}) * T(0.577)));
          lows = min3(load3<V>(node.bounds[0], first), lows),
          highs = max3(load3<V>(node.bounds[1], first), highs);
        });
    low = least_of_contents(lows), high = -least_of_contents(-highs);
    Symmetric<T> spread{sum_of_contents(squares.diagonal), sum_of_contents(squares.off)};
    const Vec3<T> total = sum_of_contents(sum);
    spread.add_outer(total, total * (-1 / sum_over_lanes<kWidth>(count)));
    principal_axes(spread, axes);

    V from[3] = {}, to[3] = {};  // The origin is one of the points.
    const auto cover = [&](int axis, V position, V radius) {
      from[axis] = vmin(position - radius, from[axis]), to[axis] = vmax(position + radius, to[axis]);
    };
    for_contents<V>(
        tree, level, index,
        [&](const Leaf<T>& leaf, int first) {
          for (int k = 0; k < 3; ++k) {
            const Vec3<V> offset = load3<V>(leaf.corners[k], first) - splat3<V>(origin);
            for (int axis = 0; axis < 3; ++axis) cover(axis, dot(offset, splat3<V>(axes[axis])), V{});
          }
        },
        [&](const Node<T>& node, int first) {
          const Boxes<V> boxes(node, first);
          for (int axis = 0; axis < 3; ++axis) {
            const Vec3<V> along = splat3<V>(axes[axis]);
            const Vec3<V> shares{vabs(dot(boxes.axes[0], along)), vabs(dot(boxes.axes[1], along)),
                                 vabs(dot(boxes.axes[2], along))};
            cover(axis, dot(boxes.center - splat3<V>(origin), along),
                  boxes.half.x >= 0 ? dot(shares, boxes.half) : splat<V>(-kInfinity<T>));
          }
        });
    const Vec3<T> lowest = least_of_contents(Vec3<V>{from[0], from[1], from[2]}),
                  highest = -least_of_contents(-Vec3<V>{to[0], to[1], to[2]});
    const Vec3<T> middle = (lowest + highest) * T(0.5);
    center = origin + (axes[0] * middle.x + axes[1] * middle.y + axes[2] * middle.z);
    half = (highest - lowest) * T(0.5);
    // Principal axes lie askew in a mix of flat faces, where those of the mesh often fit better.
    if (const Vec3<T> upright = high * T(0.5) - low * T(0.5); is_smaller(upright, half))
      center = low + upright, half = upright, axes[0] = {1, 0, 0}, axes[1] = {0, 1, 0}, axes[2] = {0, 0, 1};
    const T size = kEpsilon<T> * (max_abs(center) + 32 * max_abs(half));
    const Vec3<T> rounding{size, size, size};
    half += rounding, low += -rounding, high += rounding;
    if (tree.mesh.has_far_field(tree.condition->split) || tree.mesh.is_one_sided)
      fit_moments<V>(tree, level, index, center, parent);
  }
  store3(parent.center, lane, center), store3(parent.half, lane, half);
  store3(parent.bounds[0], lane, low), store3(parent.bounds[1], lane, high);
  for (int k = 0; k < 3; ++k) store3(parent.axes[k], lane, axes[k]);
}

// The sign of the volume, or 0 if the surface is too open to have one.
template <class T>
GEOMOPS_SHARED int volume_sign(const Tree<T>& tree) {
  const Node<T>& root = tree.node(tree.mesh.depth(), 0);
  const Vec3<T> origin = load3<T>(tree.leaves[0].origin, 0);
  Vec3<T> area{};
  T thrice_volume = 0, radius = 0;
  for (int child = 0; child < tree.mesh.count(tree.mesh.depth() - 1); ++child) {
    const Vec3<T> own = load3<T>(root.area, child), offset = load3<T>(root.center, child) - origin;
    area += own, thrice_volume += dot(offset, own) + dot(load3<T>(root.moment[0], child), Vec3<T>{1, 1, 1});
    radius = vmax(norm(offset) + norm(load3<T>(root.half, child)), radius);
  }
  const T doubt = (max_abs(area) + 256 * kEpsilon<T> * radius * radius) * radius;
  return (thrice_volume > doubt) - (thrice_volume < -doubt);
}

// Copies one edge of the boundary in use. Padding has no length, and so adds nothing.
template <class T>
GEOMOPS_SHARED void fit_edge(const Tree<T>& tree, const Structure& structure, int index) {
  const bool split = tree.condition->split;
  const int edges = tree.mesh.edges(split);
  if (!tree.mesh.is_exact(split) || index >= round_up(edges, kWidth)) return;
  const int32_t* pair =
      structure.pair(tree.mesh.first_pair + (split ? tree.mesh.welded_edges : 0) + vmin(index, edges - 1));
  const Vec3<T> from = read3<T>(tree.positions.vertex(pair[0])),
                to = read3<T>(tree.positions.vertex(pair[index < edges]));
  EdgeBlock<T>& block = tree.blocks[index / kWidth];
  store3(block.from, index % kWidth, from), store3(block.to, index % kWidth, to);
  block.length[index % kWidth] = norm(to - from);
}

// Calls body(tree, index within the mesh) for `per_unit` indices of each leaf, node, block or pair.
template <int Threads = 1, class T, class Body>
GEOMOPS_INLINE void each_part(const Forest<T>& forest, int32_t Mesh::* first, int64_t units, int per_unit,
                              double cycles, Body body) {
  stages::each<Threads>(forest.items * units * per_unit, cycles, [&](int64_t i) GEOMOPS_LAMBDA {
    const int64_t item = forest.items == 1 ? 0 : i / per_unit / units, position = i - item * units * per_unit,
                  mesh = forest.structure.owner(first, position / per_unit);
    if (!forest.structure.fits(forest.structure.mesh(mesh))) return;
    const Tree<T> tree = forest.tree(item, mesh);
    const int64_t index = position - int64_t{tree.mesh.*first} * per_unit;
    if (index >= 0) body(tree, index);
  });
}

// Calls body(the snapshot in `geometry`, the vertices, count) on runs of their coordinates.
template <class T, class Body>
GEOMOPS_INLINE void each_snapshot_run(const Forest<T>& forest, uint8_t* geometry, Body body) {
  constexpr int64_t kRun = kIsCudaModule ? 3 : 4096;
  const int64_t numbers = 3 * forest.structure.vertex_count, runs = ceil_div(numbers, kRun);
  stages::each(forest.items * runs, kRun / 4.0, [&](int64_t i) GEOMOPS_LAMBDA {
    const int64_t item = i / runs, first = (i - item * runs) * kRun;
    body(reinterpret_cast<T*>(geometry + item * forest.layout.row_bytes + forest.layout.snapshot_offset) +
             first,
         forest.vertices + item * numbers + first, kIsCudaModule ? kRun : vmin(kRun, numbers - first));
  });
}

// Marks the cache stale unless it was fitted to these very vertices.
template <class T>
GEOMOPS_INLINE void compare_with_cache(const Forest<T>& forest) {
  stages::each(1, 1, [&](int64_t) { *forest.stale = 0; });
  stages::wait();
  each_snapshot_run(forest, forest.cached, [&](const T* snapshot, const T* vertices, int count) {
    int differs = 0;
    for (int i = 0; i < count; ++i) differs |= snapshot[i] != vertices[i];
    if (differs) *forest.stale = 1;
  });
  stages::wait();
}

template <class T>
GEOMOPS_INLINE void fit_forest(const Forest<T>& forest) {
  using V = Wide<T>;
  const Structure& structure = forest.structure;
#ifndef __CUDACC__
  advise_huge_pages(forest.fitted, forest.items * forest.layout.row_bytes);
#endif
  each_snapshot_run(forest, forest.fitted, [](T* snapshot, const T* vertices, int count) {
    for (int i = 0; i < count; ++i) snapshot[i] = vertices[i];
  });
  stages::each(forest.trees(), 10, [&](int64_t i) { *forest.tree(i).condition = {}; });
  stages::wait();

  each_part(forest, &Mesh::first_pair, structure.pairs, 1, 30, [&](const Tree<T>& tree, int64_t index) {
    const int64_t seam = index - tree.mesh.welded_edges - tree.mesh.open_edges;
    if (seam < 0 || seam >= tree.mesh.seams) return;
    const int32_t* pair = structure.pair(tree.mesh.first_pair + index);
    if (max_abs(read3<T>(tree.positions.vertex(pair[0])) - read3<T>(tree.positions.vertex(pair[1]))) != 0)
      tree.condition->split = 1;
  });
  constexpr int kParts = kWidth / kLanes<V>;
  each_part(forest, &Mesh::first_leaf, structure.leaves, kParts, 400,
            [&](const Tree<T>& tree, int64_t index) {
              const int32_t* slots = structure.slots() + int64_t{tree.mesh.first_leaf} * kWidth;
              if (index / kParts < tree.mesh.leaves())
                fit_leaf<V>(tree, slots, index / kParts, index % kParts * kLanes<V>);
            });
  stages::wait();

  each_part(forest, &Mesh::first_block, structure.blocks, kWidth, 50,
            [&](const Tree<T>& tree, int64_t index) {
              if (index < int64_t{tree.mesh.blocks()} * kWidth) fit_edge(tree, structure, index);
            });
  // Two levels per stage, since a box is fitted to its grandchildren.
  for (int lower = 0; lower < structure.depth; lower += 2) {
    if (lower > 0) stages::wait();
    // A lone mesh has its levels in order, so the later stages skip most of its nodes.
    const int64_t skipped = structure.meshes == 1 && lower > 0 ? structure.leaves / kWidth : 0;
    each_part<kWidth>(
        forest, &Mesh::first_node, structure.nodes - skipped, kWidth, 600,
        [&](const Tree<T>& tree, int64_t index) {
          int64_t child = index + kWidth * (skipped - tree.mesh.nodes_below(lower + 1));
          const bool is_upper = child >= int64_t{kWidth} * tree.mesh.count(lower + 1);
          const int level = lower + is_upper;
          child -= is_upper * int64_t{kWidth} * tree.mesh.count(lower + 1);
          if (level < tree.mesh.depth() && child >= 0 && child < int64_t{kWidth} * tree.mesh.count(level + 1))
            fit_box<V>(tree, level, child);
        });
  }
  stages::wait();
  stages::each(forest.trees(), 100, [&](int64_t i) {
    if (forest.has(i) && forest.tree(i).mesh.is_one_sided)
      forest.tree(i).condition->inner_sign = volume_sign(forest.tree(i));
  });
}

// Fits `fitted`, unless `cached` already fits. On CUDA that choice is made on the device, through `stale`.
template <class T>
Forest<T> fitted_forest(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
                        const Tensor& fitted, const Tensor& cached) {
  const Forest<T> forest = Forest<T>(vertices, faces, tree, sizes).with_geometry(fitted, cached);
  if (forest.items == 0) return forest;
  stages::launch<2>(
      forest.items * forest.structure.nodes * kWidth * kWidth, GEOMOPS_BODY() {
        if (forest.cached) compare_with_cache(forest);
        if (!forest.uses_cache()) fit_forest(forest);
      });
  for (int64_t i = 0; !kIsCudaModule && !forest.uses_cache() && i < forest.trees(); ++i) {
    if (!forest.is_usable(i))
      fail("vertices must be finite, and faces must index them; mesh ", i, " breaks this");
  }
  return forest;
}

template <class T>
void mesh_refit(const Tensor& vertices, const Tensor& faces, const Tensor& tree, const Numbers& sizes,
                const Tensor& fitted, const Tensor& cached) {
  fitted_forest<T>(vertices, faces, tree, sizes, fitted, cached);
}

}  // namespace geomops
