// The nearest point to each of up to 32 queries that lie close together, found in one walk of the tree.
#pragma once

#include "cloud/search.h"

namespace geomops::cloud {

constexpr int kFewestInPacket = 8;
// A leaf that this many queries want is compared with all of them at once, and any other with one at a time.
constexpr int kManyLanes = 12;

template <class T>
struct LaneNeighbors {
  using I = Integer<T>;
  Lanes<I> square = same_lanes(nothing_found<T>().square), index = same_lanes(kLargest<T>);

  GEOMOPS_INLINE WideFound<T> operator[](int p) const { return {square[p], index[p]}; }
  GEOMOPS_INLINE void set(int lane, Found<T> found) {
    each_part<T>([&](int p) GEOMOPS_LAMBDA {
      const auto chosen = lane_numbers<I>(p) == lane;
      square[p] = chosen ? found.square : square[p], index[p] = chosen ? found.index : index[p];
    });
  }
  GEOMOPS_INLINE void keep_nearer(int p, WideFound<T> other) {
    const auto nearer = other < (*this)[p];
    square[p] = nearer ? other.square : square[p], index[p] = nearer ? other.index : index[p];
  }
};

// Four aligned numbers, which a GPU reads in one load.
template <class T>
struct Four {
#ifdef __CUDACC__
  struct alignas(16) Numbers {
    T at[4];
  } numbers;
  GEOMOPS_INLINE explicit Four(const T* source) : numbers(*reinterpret_cast<const Numbers*>(source)) {}
  GEOMOPS_INLINE T operator[](int i) const { return numbers.at[i]; }
#else
  const T* numbers;
  GEOMOPS_INLINE explicit Four(const T* source) : numbers(source) {}
  GEOMOPS_INLINE T operator[](int i) const { return numbers[i]; }
#endif
};

template <class T>
class Packet {
  using I = Integer<T>;

 public:
  Found<T> limit = nothing_found<T>();  // No lane's best is beyond it.
  LaneNeighbors<T> best;
  int budget;  // How many more boxes it may try.

  GEOMOPS_INLINE Packet(const Leaf<T>& queries, unsigned lanes, int given_budget)
      : budget(given_budget), queries_(queries) {
    // Unused lanes copy a query, so as not to widen the region, and get a best that nothing beats.
    const Vec3<T> any = queries.point(lowest_bit(lanes));
    each_part<T>([&](int p) GEOMOPS_LAMBDA {
      const auto used = (splat<Wide<I>>(lanes) >> lane_numbers<I>(p) & 1) != 0;
      points_.set(p, select(used, queries.points(p), splat3<Wide<T>>(any)));
      best.square[p] = used ? best.square[p] : -1, best.index[p] = used ? best.index[p] : -1;
    });
    const auto& [x, y, z] = points_.axis;
    region_ = {{least(x), least(y), least(z)}, {greatest(x), greatest(y), greatest(z)}};
  }

  GEOMOPS_INLINE Box<T> region() const { return region_; }

  GEOMOPS_INLINE bool wants(const Node<T>& node, int child) {
    if (--budget < 0) {
      limit = {-1, -1};  // This ends the walk.
      return false;
    }
    const Box<Wide<T>> box = widen(node.box(child));
    const Wide<I> min_index = splat<Wide<I>>(node.min_index[child]);
    wanting_ = ballot<T>([&](int p) GEOMOPS_LAMBDA {
      return WideFound<T>{ordered(box.squared_distance({points_[p], points_[p]})), min_index} < best[p];
    });
    return wanting_;
  }

  GEOMOPS_INLINE void visit(const Leaf<T>& leaf) {
    if (count_bits(wanting_) >= kManyLanes) {
      each_part<T>([&](int p) GEOMOPS_LAMBDA {
        if (part_bits<T>(wanting_, p)) best.keep_nearer(p, lanes_across_queries(leaf, p));
      });
    } else {
      LaneNeighbors<T> found;
      for (unsigned lanes = wanting_; lanes; lanes &= lanes - 1) {
        const Lanes<I> square = squares_to(leaf, queries_.point(lowest_bit(lanes)));
        found.set(lowest_bit(lanes), first_with(square, least(square), leaf));
      }
      each_part<T>([&](int p) GEOMOPS_LAMBDA { best.keep_nearer(p, found[p]); });
    }
    limit = {greatest(best.square), greatest(best.index)};
  }

 private:
  GEOMOPS_INLINE WideFound<T> lanes_across_queries(const Leaf<T>& leaf, int p) const {
    WideFound<T> found{splat<Wide<I>>(kLargest<T>), splat<Wide<I>>(kLargest<T>)};
    for (int first = 0; first < kWidth; first += 4) {
      const Four<T> x(leaf.position[0] + first), y(leaf.position[1] + first), z(leaf.position[2] + first);
      const Four<I> index(leaf.index + first);
      GEOMOPS_UNROLL
      for (int i = 0; i < 4; ++i) {
        const Wide<I> square = ordered(squared_length(splat3<Wide<T>, T>({x[i], y[i], z[i]}) - points_[p]));
        found.index = square < found.square ? index[i] : found.index;
        found.square = vmin(found.square, square);
      }
    }
    return found;
  }

  const Leaf<T>& queries_;
  LanePoints<T> points_;
  Box<T> region_;
  unsigned wanting_ = 0;
};

// The nearest point to each of a leaf's queries in `lanes`.
template <class T>
GEOMOPS_INLINE LaneNeighbors<T> find_nearest(const Tree<T>& tree, const Leaf<T>& queries, unsigned lanes) {
  LaneNeighbors<T> found;
  for (bool is_first = count_bits(lanes) >= kFewestInPacket; lanes; is_first = false) {
    const int lane = lowest_bit(lanes);
    NearestOne<T> search{{queries.point(lane)}};
    walk(tree, search);
    found.set(lane, search.limit);
    if (is_first) {
      // Scattered queries share no boxes. The first one's search shows what it costs to take them one by one.
      Packet<T> packet(queries, lanes, search.boxes * count_bits(lanes) / 2);
      walk(tree, packet);
      if (packet.budget >= 0) return packet.best;
    }
    lanes &= lanes - 1;
  }
  return found;
}

}  // namespace geomops::cloud
