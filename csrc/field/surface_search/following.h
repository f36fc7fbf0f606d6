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

// Bit 9 a + 3 b + c of a neighbourhood stands for the node at an offset of (a - 1, b - 1, c - 1).
constexpr uint32_t kNeighbourhood = (1 << 27) - 1;
GEOMOPS_INLINE uint32_t neighbours_towards(int axis, bool up) {
  return axis == 0 ? 0x1FF << 18 * up : axis == 1 ? 0x1C0E07 << 6 * up : 0x1249249 << 2 * up;
}

// Lists the corners, not yet requested, of the cells around each crossed edge from one of these nodes to a
// known one. With `close`, it adds those around an inside node on the border. `wanted` has room for 26 per
// node.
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
        if (!(node.pair(nodes)[1] & node.bit())) return;
        const bool inside = node.pair(nodes)[0] & node.bit();
        uint32_t needed = 0, in_grid = kNeighbourhood;
        GEOMOPS_UNROLL
        for (int direction = 0; direction < 6; ++direction) {
          const int axis = direction / 2, up = direction % 2;
          Node other = node;
          other.at[axis] += up ? 1 : -1;
          if (other.at[axis] < 0 || other.at[axis] == nodes.size[axis]) {
            in_grid &= ~neighbours_towards(axis, up);
            if (close && inside) needed = kNeighbourhood;
          } else {
            const uint64_t* pair = other.pair(nodes);
            const bool crossed = (pair[0] ^ -uint64_t(inside)) & pair[1] & other.bit();
            needed |= -uint32_t(crossed) & ~neighbours_towards(axis, !up);
          }
        }
        for (needed &= in_grid; needed; needed &= needed - 1) {
          const int place = lowest_bit(needed);
          const Node other{
              {node.at[0] + place / 9 - 1, node.at[1] + place / 3 % 3 - 1, node.at[2] + place % 3 - 1}};
          uint64_t* pair = other.pair(nodes);
          if ((pair[0] | pair[1]) & other.bit() || set_bits(pair, other.bit()) & other.bit()) continue;
          listed[add_atomically(length, 1)] =
              (other.at[0] * nodes.size[1] + other.at[1]) * nodes.size[2] + other.at[2];
        }
      });
}

GEOMOPS_KERNEL(record_nodes);
GEOMOPS_KERNEL(request_neighbours);

}  // namespace geomops::cubes
