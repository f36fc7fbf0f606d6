// The steps of nearest_points and chamfer_distance. Queries come in the order of a tree of their own.
#pragma once

#include "cloud/packet.h"

namespace geomops::cloud {

// The points of one batch of clouds, paired with the clouds of another.
template <class T>
struct Direction {
  Clouds<T> from, to;
  Broadcast from_items, to_items;

  Direction() = default;
  Direction(const Clouds<T>& a, const Tensor& a_tensor, const Clouds<T>& b, const Tensor& b_tensor)
      : from(a), to(b), from_items(a_tensor, b_tensor), to_items(b_tensor, a_tensor) {}
  GEOMOPS_INLINE int64_t pairs() const { return from_items.pairs; }
};

// The base of both searches. Each call takes one slice of a leaf of queries.
template <class T>
struct SliceOfQueries {
  static constexpr Team kTeam = Team::kWarp;
  static constexpr int kThreads = 128;
  Direction<T> direction;
  int slice_bits = kWidthBits;

  GEOMOPS_INLINE int slices() const { return direction.from.count(0) << (kWidthBits - slice_bits); }
  int64_t count() const { return direction.pairs() * slices(); }

  struct Slice {
    int64_t pair;
    const Leaf<T>& queries;
    Tree<T> tree;
    unsigned lanes, answerable;
  };

  GEOMOPS_INLINE Slice slice(int64_t call) const {
    const Place place(call, slices());
    const int first = place.within << slice_bits;
    const Leaf<T>& queries =
        direction.from.tree(direction.from_items.item(place.item)).leaves[first / kWidth];
    const Tree<T> tree = direction.to.tree(direction.to_items.item(place.item));
    const unsigned lanes = kAllLanes >> (kWidth - (1 << slice_bits)) << first % kWidth;
    const unsigned finite = ballot<T>([&](int p) GEOMOPS_LAMBDA {
      const Vec3<Wide<T>> zero = queries.points(p) * T{};
      return zero.x + zero.y + zero.z == 0;
    });
    return {place.item, queries, tree, lanes, tree.has_non_finite() ? 0 : lanes & finite};
  }
};

template <class T>
struct FindNearest : SliceOfQueries<T> {
  T* distance;     // Null if the distances are not wanted.
  int64_t* index;  // Rows beyond a length are not written.
  double* sums;    // Each slice's part of the mean, or null.
  bool squared;

  double cycles() const { return 5000; }

  GEOMOPS_INLINE void operator()(int64_t call) const {
    const auto slice = this->slice(call);
    const Clouds<T>& from = this->direction.from;
    LaneNeighbors<T> found = find_nearest(slice.tree, slice.queries, slice.answerable);
    Lanes<T> terms = same_lanes(T{});
    each_lane([&](int lane) GEOMOPS_LAMBDA {
      const uint64_t row = slice.queries.index[lane];
      if (!(slice.lanes >> lane & 1) || row >= uint64_t(from.rows)) return;
      const bool exists = slice.answerable >> lane & 1 && own(found.index, lane) != kLargest<T>;
      const T square = exists ? bit_cast<T>(own(found.square, lane)) : kNaN<T>;
      own(terms, lane) = squared ? square : vsqrt(square);
      index[slice.pair * from.rows + row] = exists ? own(found.index, lane) : -1;
      if (distance) distance[slice.pair * from.rows + row] = own(terms, lane);
    });
    if (!sums) return;
    const T sum = total(terms) / from.length(this->direction.from_items.item(slice.pair));
    if (is_leader()) sums[call] = sum;
  }
};

// A search starts with a limit guessed from the last query, which spares it most insertions. One that finds
// too few is followed by another from where it ended, which also gives any number of neighbours beyond 32.
template <class T>
struct FindSeveral : SliceOfQueries<T> {
  T* distance;
  int64_t* index;
  int k;

  double cycles() const { return 2000.0 * k; }

  GEOMOPS_INLINE void operator()(int64_t call) const {
    const auto slice = this->slice(call);
    const int rows = this->direction.from.rows;
    const bool enough = this->direction.to.length(this->direction.to_items.item(slice.pair)) >= k;
    T typical_square = kInfinity<T>;  // A running mean for the k-th neighbour.
    for (unsigned lanes = slice.lanes; lanes; lanes &= lanes - 1) {
      const int query = lowest_bit(lanes);
      const uint64_t row = slice.queries.index[query];
      if (row >= uint64_t(rows)) continue;
      const bool answerable = enough && slice.answerable >> query & 1;
      Found<T> floor{-1, 0};
      bool uses_guess = answerable;
      for (int done = 0; done < k;) {
        const int wanted = vmin(k - done, int{kWidth});
        NearestMany<T> search{{slice.queries.point(query)}, wanted, floor};
        // On a surface, the n-th neighbour's squared distance grows as n, with a deviation of sqrt(n).
        const T reach = T(done + wanted);
        if (uses_guess) search.limit.square = ordered(typical_square * ((reach + 2 * vsqrt(reach)) / k));
        if (answerable) walk(slice.tree, search);
        const unsigned found =
            ballot<T>([&](int p) GEOMOPS_LAMBDA { return search.index[p] != kLargest<T>; });
        const int accepted = uses_guess ? vmin(count_bits(found), wanted) : wanted;
        const int64_t first = (slice.pair * rows + row) * k + done;
        write(search, first, accepted);
        if (accepted) floor = {search.square.at(accepted - 1), search.index.at(accepted - 1)};
        uses_guess = uses_guess && accepted == wanted, done += accepted;
      }
      const T square = bit_cast<T>(floor.square);
      if (answerable) typical_square = typical_square < 4 * square ? (typical_square + square) / 2 : square;
    }
  }

  GEOMOPS_INLINE void write(NearestMany<T>& search, int64_t first, int count) const {
    Lanes<T> roots = from_parts<T>([&](int p) GEOMOPS_LAMBDA {
      return search.index[p] == kLargest<T> ? kNaN<T> : vsqrt(bit_cast<Wide<T>>(search.square[p]));
    });
    each_part<T>([&](int p) GEOMOPS_LAMBDA {
      search.index[p] = search.index[p] == kLargest<T> ? -1 : search.index[p];
    });
    each_lane([&](int lane) GEOMOPS_LAMBDA {
      if (lane < count)
        distance[first + lane] = own(roots, lane), index[first + lane] = own(search.index, lane);
    });
  }
};

// Adds the parts of both directions in a fixed order.
template <class T>
struct SumParts {
  static constexpr Team kTeam = Team::kBlock;
  static constexpr int kThreads = 1024;
  const double* parts[2];
  int64_t each[2], results;
  double scale;
  T* result;

  int64_t count() const { return results; }
  double cycles() const { return 2000 + each[0] + each[1]; }

  GEOMOPS_INLINE void operator()(int64_t index) const {
    GEOMOPS_BLOCK_SHARED double sums[kWidth];
    by_warps(kWidth, [&](int warp) {
      Lanes<double> sum = same_lanes(0.0);
      each_lane([&](int lane) {
        for (int side = 0; side < 2; ++side) {
          for (int64_t i = warp * kWidth + lane; i < each[side]; i += kWidth * kWidth)
            own(sum, lane) += parts[side][index * each[side] + i];
        }
      });
      const double whole = total(sum);
      if (is_leader()) sums[warp] = whole;
    });
    by_warps(1, [&](int) {
      const double whole = total(load_lanes(sums));
      if (is_leader()) result[index] = whole * scale;
    });
  }
};

}  // namespace geomops::cloud
