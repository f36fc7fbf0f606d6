// Deals queries out to warps. The queries of a packet meet the same tree.
#pragma once

#include "mesh_query/queries.h"
#include "mesh_query/warp.h"

namespace geomops::warp {

template <class T>
struct Packet {
  int64_t tree;
  PerLane<int64_t> places;  // Among the results, or -1 for a lane that has no query.
  PerLane<Vec3<T>> points;

  GEOMOPS_INLINE unsigned finite_lanes() const {
    return lanes_where([&](int lane) { return places[lane] >= 0 && is_finite(points[lane]); });
  }
};

// A warp takes its queries one after another, so few queries are spread over many warps.
inline int packet_size_for(int64_t queries) {
  constexpr int64_t kWarpsWanted = 4096;
  int size = 1;
  while (size < kSize && queries > size * kWarpsWanted) size *= 2;
  return size;
}

// Runs of `size` points, in the order given or in that of a QueryOrder.
template <class T>
class PointPackets {
 public:
  PointPackets(const Queries<T>& queries, int size, const int32_t* order = nullptr)
      : queries_(queries), order_(order), size_(size), per_set_(ceil_div(queries.per_set, size)) {}

  int64_t count() const { return queries_.sets * per_set_; }

  GEOMOPS_INLINE Packet<T> operator[](int64_t i) const {
    const int64_t set = queries_.sets == 1 ? 0 : i / per_set_, first = set * queries_.per_set;
    Packet<T> packet;
    packet.tree = queries_.tree_of_set(set);
    each_lane([&](int lane) {
      const int64_t rank = (i - set * per_set_) * size_ + lane;
      packet.places[lane] = -1, packet.points[lane] = {};
      if (lane >= size_ || rank >= queries_.per_set) return;
      packet.places[lane] =
          first + (order_ ? vmin<uint64_t>(order_[first + rank], queries_.per_set - 1) : rank);
      packet.points[lane] = queries_.point(packet.places[lane]);
    });
    return packet;
  }

 private:
  Queries<T> queries_;
  const int32_t* order_;
  int size_;
  int64_t per_set_;
};

// Bricks of 2 x 4 x 4 nodes of a lattice, for each tree. Smaller packets are parts of a brick.
template <class T>
class BrickPackets {
 public:
  BrickPackets(const Lattice<T>& lattice, int64_t trees, int size)
      : lattice_(lattice),
        bricks_{ceil_div(lattice.size[0], 2), ceil_div(lattice.size[1], 4), ceil_div(lattice.size[2], 4)},
        trees_(trees),
        size_bits_(lowest_bit(size)) {}

  int64_t count() const { return trees_ * bricks_[0] * bricks_[1] * bricks_[2] * kSize >> size_bits_; }

  GEOMOPS_INLINE Packet<T> operator[](int64_t i) const {
    const int64_t brick = (i << size_bits_) / kSize, row = brick / bricks_[2], plane = row / bricks_[1];
    Packet<T> packet;
    packet.tree = trees_ == 1 ? 0 : plane / bricks_[0];
    each_lane([&](int lane) {
      const int node = ((i << size_bits_) + lane) % kSize;
      const int64_t x = (plane - packet.tree * bricks_[0]) * 2 + node / 16,
                    y = (row - plane * bricks_[1]) * 4 + node / 4 % 4,
                    z = (brick - row * bricks_[2]) * 4 + node % 4;
      packet.places[lane] = -1, packet.points[lane] = {};
      if (lane >> size_bits_ || x >= lattice_.size[0] || y >= lattice_.size[1] || z >= lattice_.size[2])
        return;
      packet.places[lane] =
          ((packet.tree * lattice_.size[0] + x) * lattice_.size[1] + y) * lattice_.size[2] + z;
      packet.points[lane] = {lattice_.axes[0][x], lattice_.axes[1][y], lattice_.axes[2][z]};
    });
    return packet;
  }

 private:
  Lattice<T> lattice_;
  int64_t bricks_[3], trees_;
  int size_bits_;
};

}  // namespace geomops::warp
