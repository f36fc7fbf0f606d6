// Tests a Lipschitz bound on every pair of sampled nodes, with a tree of boxes that bounds their values too.
#pragma once

#include "common/launch.h"
#include "common/spread_bits.h"

namespace geomops::steep {

// Turns a node's index in the flattened grid into its position, where a cell has the sides `steps`.
struct Positions {
  int64_t height, length;
  double steps[3];

  Positions(const Numbers& shape, const Numbers& steps)
      : height(shape[1]), length(shape[2]), steps{steps[0], steps[1], steps[2]} {}

  GEOMOPS_INLINE void of(int64_t index, double (&position)[3]) const {
    const int64_t row = index / length;
    position[0] = row / height * steps[0], position[1] = row % height * steps[1];
    position[2] = index % length * steps[2];
  }
};

// Keys along a Morton curve, for positions below 2^20.
inline void order_nodes(const Tensor& indices, const Numbers& shape, const Numbers& steps,
                        const Tensor& keys) {
  const Positions positions(shape, steps);
  const int64_t* index = indices.data<int64_t>();
  int64_t* target = keys.output<int64_t>();
  launch(
      indices.numel(), 50, GEOMOPS_BODY(int64_t n) {
        double position[3];
        positions.of(index[n], position);
        int64_t key = 0;
        for (int axis = 0; axis < 3; ++axis) {
          const int64_t place = position[axis];
          key |= (spread_bits(place >> 10 & 1023) << 30 | spread_bits(place & 1023)) << axis;
        }
        target[n] = key;
      });
}

constexpr int kFanOutBits = 4, kFanOut = 1 << kFanOutBits, kMostLevels = 16;

// Three coordinates and a value, for each of a block's entries.
template <class T>
struct Block {
  T rows[4][kFanOut];
};

// Level 0 holds the samples. Entry n of a higher level bounds block n of the level below, from both sides.
template <class T>
struct Tree {
  int levels = 0;
  int64_t blocks[kMostLevels];
  Block<T>*low[kMostLevels], *high[kMostLevels];

  Tree(int64_t count, const Tensor& memory) {
    Block<T>* next = reinterpret_cast<Block<T>*>(memory.output<T>());
    do {
      count = blocks[levels] = ceil_div(count, kFanOut);
      low[levels] = next, high[levels] = next + (levels ? count : 0);
      next = high[levels++] + count;
    } while (count > 1 || levels < 2);
  }

  // The entries of a block that may hold a sample, no larger in size than this one, that it differs too much
  // from. A pair is thus left to its larger member, so the many samples near the surface search only around
  // themselves.
  template <bool IsLeaf>
  GEOMOPS_INLINE unsigned suspects(int level, int64_t block, const T (&sample)[4], T reach) const {
    using V = Wide<T>;
    const Block<T>&lows = low[level][block], &highs = IsLeaf ? lows : high[level][block];
    const T *farthest = (sample[3] < 0 ? highs : lows).rows[3], sign = sample[3] < 0 ? -1 : 1;
    unsigned found = 0;
    GEOMOPS_UNROLL
    for (int n = 0; n < kFanOut; n += kLanes<V>) {
      V squared{};
      GEOMOPS_UNROLL
      for (int axis = 0; axis < 3; ++axis) {
        V gap = load<V>(lows.rows[axis] + n) - sample[axis];
        if (!IsLeaf) gap = vmax(vmax(gap, sample[axis] - load<V>(highs.rows[axis] + n)), V{});
        squared += gap * gap;
      }
      const V rise = reach - vmax(splat<V>(-vabs(sample[3])), sign * load<V>(farthest + n));
      found |= bits_below(squared, rise * vabs(rise)) << n;
    }
    return found;
  }
};

// A pair is steep if its values differ by more than its distance + tolerance + relative * the larger size.
// Each sample that is the larger of a steep pair gets the place of a steep partner in `partners`, and one in
// no such pair gets -1. Values count times `scale`, and a NaN is in no pair. The nodes are distinct, and the
// search is fast if they follow a Morton curve. `memory` has 5 entries per node and 4096 more.
template <class T>
void find_steep_pairs(const Tensor& values, const Tensor& indices, const Numbers& shape, const Numbers& steps,
                      double scale, double tolerance, double relative, const Tensor& memory,
                      const Tensor& partners) {
  const int64_t count = indices.numel(), *index = indices.data<int64_t>();
  const Positions positions(shape, steps);
  const Tree<T> tree(count, memory);
  const T* value = values.data<T>();
  launch(
      tree.blocks[0] * kFanOut, 40, GEOMOPS_BODY(int64_t n) {
        double position[3];
        positions.of(index[vmin(n, count - 1)], position);
        Block<T>& block = tree.low[0][n / kFanOut];
        for (int axis = 0; axis < 3; ++axis) block.rows[axis][n % kFanOut] = position[axis];
        block.rows[3][n % kFanOut] = n < count ? T(value[n] * scale) : kNaN<T>;
      });
  for (int level = 1; level < tree.levels; ++level) {
    launch(
        tree.blocks[level] * kFanOut, 150, GEOMOPS_BODY(int64_t n) {
          for (int row = 0; row < 4; ++row) {
            T least = kInfinity<T>, most = -kInfinity<T>;
            for (int child = 0; child < kFanOut && n < tree.blocks[level - 1]; ++child) {
              least = vmin(tree.low[level - 1][n].rows[row][child], least);
              most = vmax(tree.high[level - 1][n].rows[row][child], most);
            }
            tree.low[level][n / kFanOut].rows[row][n % kFanOut] = least;
            tree.high[level][n / kFanOut].rows[row][n % kFanOut] = most;
          }
        });
  }
  int64_t* partner = partners.output<int64_t>();
  const T shortest = std::min({steps[0], steps[1], steps[2]});
  launch(
      count, 300, GEOMOPS_BODY(int64_t n) {
        T sample[4];
        for (int row = 0; row < 4; ++row) sample[row] = tree.low[0][n / kFanOut].rows[row][n % kFanOut];
        const T reach = vabs(sample[3]) * T(1 - relative) - T(tolerance);
        partner[n] = -1;
        if (!(reach + vabs(sample[3]) > shortest)) return;
        unsigned pending[kMostLevels];
        int level = tree.levels - 1;
        int64_t block = 0;
        for (;;) {
          unsigned children = tree.template suspects<false>(level, block, sample, reach);
          for (; level == 1 && children; children &= children - 1) {
            const int64_t leaf = block * kFanOut + lowest_bit(children);
            if (const unsigned steep = tree.template suspects<true>(0, leaf, sample, reach)) {
              partner[n] = leaf * kFanOut + lowest_bit(steep);
              return;
            }
          }
          for (; !children; children = pending[level], block >>= kFanOutBits)
            if (++level == tree.levels) return;
          block = block * kFanOut + lowest_bit(children), pending[level--] = children & (children - 1);
        }
      });
}

GEOMOPS_KERNEL(order_nodes);
GEOMOPS_REAL_KERNEL(find_steep_pairs);

}  // namespace geomops::steep
