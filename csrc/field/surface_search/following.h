// Follows a surface through a volume of which only some nodes are known. A node whose inside bit is set, but
// not its known bit, has been requested already, or its value was NaN.
#pragma once

#include "field/marching_cubes/node_bits.h"

namespace geomops::cubes {

// Each returns the earlier word. Only a GPU runs the bodies in this file at once.
GEOMOPS_INLINE uint64_t set_bits(uint64_t* word, uint64_t bits) {
#ifdef __CUDA_ARCH__
  return atomicOr(reinterpret_cast<unsigned long long*>(word), bits);
#else
  return std::exchange(*word, *word | bits);
#endif
}
GEOMOPS_INLINE uint64_t clear_bits(uint64_t* word, uint64_t bits) {
#ifdef __CUDA_ARCH__
  return atomicAnd(reinterpret_cast<unsigned long long*>(word), ~bits);
#else
  return std::exchange(*word, *word & ~bits);
#endif
}

// Neighbouring nodes share words, so on a CPU one thread is faster than several with atomic operations.
template <class Body>
void launch_on_shared_words(int64_t count, Body body) {
#ifdef __CUDACC__
  launch(count, 0, body);
#else
  for (int64_t n = 0; n < count; ++n) body(n);
#endif
}

struct Node {
  int64_t at[3];

  GEOMOPS_INLINE static Node of(const NodeBits& nodes, int64_t index) {
    const int64_t row = index / nodes.size[2];
    return {{row / nodes.size[1], row % nodes.size[1], index % nodes.size[2]}};
  }
  GEOMOPS_INLINE uint64_t* pair(const NodeBits& nodes) const {
    return nodes.row(at[0], at[1]).pairs + 2 * (at[2] >> 6);
  }
  GEOMOPS_INLINE uint64_t bit() const { return uint64_t{1} << (at[2] & 63); }
};

// `sides` has 0 for each of these nodes that is outside, 1 for one inside, and 2 for a NaN.
inline void record_nodes(const Tensor& bits, const Numbers& shape, const Tensor& indices,
                         const Tensor& sides) {
  const NodeBits nodes(bits, shape);
  const int64_t* index = indices.data<int64_t>();
  const uint8_t* side = sides.data<uint8_t>();
  launch_on_shared_words(
      indices.numel(), GEOMOPS_BODY(int64_t n) {
        const Node node = Node::of(nodes, index[n]);
        uint64_t* pair = node.pair(nodes);
        clear_bits(pair, node.bit()), set_bits(pair, node.bit() * (side[n] != 0));
        if (side[n] == 2) {
          *nodes.has_nan() = 1;
        } else {
          set_bits(pair + 1, node.bit());
        }
      });
}

// The 27 nodes around one. Bit 9 a + 3 b + c stands for the node at an offset of (a - 1, b - 1, c - 1).
struct Neighbourhood {
  static constexpr uint32_t kAll = (1 << 27) - 1, kCenter = 13;
  uint32_t inside = 0, known = 0, in_grid = kAll;

  // The nine nodes that lie one step down, or up, along an axis.
  GEOMOPS_INLINE static uint32_t layer(int axis, bool up) {
    return axis == 0 ? 0x1FF << 18 * up : axis == 1 ? 0x1C0E07 << 6 * up : 0x1249249 << 2 * up;
  }

  GEOMOPS_INLINE Neighbourhood(const NodeBits& nodes, const Node& node) {
    const int64_t first = vmax<int64_t>(node.at[2] - 1, 0), shift = first & 63;
    GEOMOPS_UNROLL
    for (int r = 0; r < 9; ++r) {
      const BitRow row =
          nodes.row(vmax<int64_t>(node.at[0] + r / 3 - 1, 0), vmax<int64_t>(node.at[1] + r % 3 - 1, 0));
      const auto three = [&](const uint64_t* word) {
        return uint32_t((word[0] >> shift | word[2] << 1 << (63 - shift)) << (node.at[2] == 0) & 7) << 3 * r;
      };
      inside |= three(row.pairs + 2 * (first >> 6)), known |= three(row.pairs + 2 * (first >> 6) + 1);
    }
    GEOMOPS_UNROLL
    for (int axis = 0; axis < 3; ++axis) {
      if (node.at[axis] == 0) in_grid &= ~layer(axis, false);
      if (node.at[axis] == nodes.size[axis] - 1) in_grid &= ~layer(axis, true);
    }
    known &= in_grid;
  }

  // The corners of the cells around the center's crossed edges, and with `close` around a center in a cap.
  GEOMOPS_INLINE uint32_t needed(bool close) const {
    if (!(known >> kCenter & 1)) return 0;
    const uint32_t is_inside = inside >> kCenter & 1, other_side = (inside ^ -is_inside) & known;
    if (close && is_inside && in_grid != kAll) return in_grid;
    uint32_t found = 0;
    GEOMOPS_UNROLL
    for (int axis = 0, step = 9; axis < 3; ++axis, step /= 3) {
      found |= -(other_side >> (kCenter + step) & 1) & ~layer(axis, false);
      found |= -(other_side >> (kCenter - step) & 1) & ~layer(axis, true);
    }
    return found & in_grid;
  }
};

// Lists the nodes that these need and that have not been requested. `wanted` has room for 26 for each.
inline void request_neighbours(const Tensor& bits, const Numbers& shape, const Tensor& indices, bool close,
                               const Tensor& wanted, const Tensor& count) {
  const NodeBits nodes(bits, shape);
  const int64_t* index = indices.data<int64_t>();
  int64_t* listed = wanted.data<int64_t>();
  int32_t* length = count.data<int32_t>();
  clear(length, 1);
  launch_on_shared_words(
      indices.numel(), GEOMOPS_BODY(int64_t n) {
        const Node node = Node::of(nodes, index[n]);
        const Neighbourhood around(nodes, node);
        for (uint32_t left = around.needed(close) & ~(around.inside | around.known); left; left &= left - 1) {
          const int place = lowest_bit(left);
          const Node other{
              {node.at[0] + place / 9 - 1, node.at[1] + place / 3 % 3 - 1, node.at[2] + place % 3 - 1}};
          if (set_bits(other.pair(nodes), other.bit()) & other.bit()) continue;  // Another thread was first.
          listed[add_atomically(length, 1)] =
              (other.at[0] * nodes.size[1] + other.at[1]) * nodes.size[2] + other.at[2];
        }
      });
}

GEOMOPS_KERNEL(record_nodes);
GEOMOPS_KERNEL(request_neighbours);

}  // namespace geomops::cubes
