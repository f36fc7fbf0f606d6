// The CPU search for the nearest face, by distance or along a ray. A wave of queries advances in rounds, and
// in each round every query tests the 16 boxes of one node or the 16 triangles of one leaf. The queries do
// not depend on each other and no step branches, so the processor overlaps their cache misses and mispredicts
// nothing, however they are ordered.
#pragma once

#include "common/half.h"
#include "mesh_query/distances.h"

namespace geomops {

constexpr int kPacket = 1024;  // The most queries that a worker holds at a time.
constexpr int kWave = 128;

// Updates the least measure so far of each lane, and its face. Ties go to the lowest face, and -1 is no face.
template <class V>
GEOMOPS_INLINE void keep_nearer(V measure, Bits<V> face, V& best, Bits<V>& winner) {
  // Floats that are not negative order as their bits do, and a comparison gives -1 where it holds.
  winner = Bits<V>(vabs(measure)) + (face < winner) < Bits<V>(best) ? face : winner;
  best = vmin(measure, best);
}

// The nodes and leaves that the queries of a wave test in the next round.
class Visits {
 public:
  struct Visit {
    int32_t lane, index;  // The query's place in the wave, and the leaf or the node, counted over all levels.
  };

  explicit Visits(const Mesh& mesh) : depth(mesh.depth()) {
    for (int level = 0; level <= kMaxDepth; ++level)
      firsts_[level] = mesh.nodes_below(level), lasts_[level] = mesh.count(level) - 1;
  }

  // Any geometry can arrive through torch.ops, so a child that does not exist becomes the last that does.
  GEOMOPS_INLINE int32_t index(int level, int32_t within_level) const {
    return firsts_[level] + vmin(within_level, lasts_[level]);
  }

  const int depth;
  Visit nodes[kWave + 1], leaves[kWave + 1];

 private:
  int32_t firsts_[kMaxDepth + 1], lasts_[kMaxDepth + 1];
};

template <class T>
class Wavefront {
  using V = Vec<T>;
  using Keys = Vec<uint32_t>;
  static constexpr int kParts = kWidth / kLanes<V>, kKeyParts = kWidth / kLanes<Keys>;

 public:
  // Each listed query q lowers best[q] to the least probe.triangles(leaf, first, q), and sets faces[q] to
  // that face. Ties go to the lowest face. probe.boxes(node, first, q) bounds what each box holds from below.
  // Neither is ever negative. If probe.any_serves(), a query ends on the first face that lowers its best.
  // Returns how many nodes and leaves the queries visited.
  template <class Probe>
  __attribute__((noinline)) int search(const Tree<T>& tree, const Probe& probe, const uint16_t* list,
                                       int count, T* best, int32_t* faces) {
    Visits visits(tree.mesh);
    const Node<T>* const nodes = tree.nodes;
    const Leaf<T>* const leaves = tree.leaves;
    int total = 0;
    for (; count > 0; count -= kWave, list += kWave) {
      int node_count = std::min(count, kWave), leaf_count = 0;
      for (int lane = 0; lane < node_count; ++lane) {
        Walk& walk = walks_[lane];
        std::fill_n(walk.next, kLevels, kNever);
        walk.level = visits.depth - 1, walk.position = 0, walk.limit = limit_key(best[list[lane]]);
        visits.nodes[lane] = {lane, visits.index(visits.depth, 0)};
      }
      while (node_count + leaf_count > 0) {
        int32_t lanes[kWave];
        for (int i = 0; i < node_count; ++i) {
          const auto [lane, index] = visits.nodes[i];
          const Node<T>& node = nodes[index];
          const int q = list[lanes[i] = lane];
          open(lane, [&](int first) GEOMOPS_LAMBDA { return probe.boxes(node, first, q); });
        }
        for (int i = 0; i < leaf_count; ++i) {
          const auto [lane, index] = visits.leaves[i];
          const Leaf<T>& leaf = leaves[index];
          const int q = list[lanes[node_count + i] = lane];
          keep_nearest(leaf, best[q], faces[q],
                       [&](int first) GEOMOPS_LAMBDA { return probe.triangles(leaf, first, q); });
          walks_[lane].limit = limit_key(best[q]) & -uint32_t(!(probe.any_serves() & (faces[q] >= 0)));
        }
        const int active = node_count + leaf_count;
        node_count = leaf_count = 0, total += active;
        for (int i = 0; i < active; ++i) {
          const int level = advance(lanes[i]);
          const int32_t index = visits.index(level, walks_[lanes[i]].position >> 4 * level);
          visits.nodes[node_count] = visits.leaves[leaf_count] = {lanes[i], index};
          node_count += unsigned(level - 1) < kMaxDepth - 1, leaf_count += level == 0;
        }
      }
    }
    return total;
  }

 private:
  static constexpr int kLevels = kMaxDepth + 1;
  static constexpr uint32_t kNever = INT32_MAX, kChildBits = kWidth - 1;

  // A key is the leading bits of a box's measure, with the box's place in its node as the last four.
  struct alignas(64) Walk {
    uint32_t next[kLevels];  // For each level, the least key on the path that is yet to be entered.
    uint32_t limit;          // Only keys below this are entered.
    uint32_t position;       // The first leaf under what was last entered.
    int32_t level;           // That of the children of the node that was last entered.
  };

  static GEOMOPS_INLINE uint32_t limit_key(T best) {
    using Unsigned = std::make_unsigned_t<Lane<Bits<V>>>;
    return (uint32_t(bit_cast<Unsigned>(search_limit(best)) >> (8 * sizeof(T) - 32)) | kChildBits) + 1;
  }

  static GEOMOPS_INLINE uint32_t least_of(const Keys (&keys)[kKeyParts]) {
    Keys least = keys[0];
    for (int p = 1; p < kKeyParts; ++p) least = vmin(least, keys[p]);
    return least_lane(least);
  }

  template <class Half>
  static GEOMOPS_INLINE uint32_t least_lane(Half keys) {
    if constexpr (kLanes<Half> > 4) {
      Vec<uint32_t, kLanes<Half> / 2> halves[2];
      __builtin_memcpy(halves, &keys, sizeof keys);
      return least_lane(vmin(halves[0], halves[1]));
    } else {
      return reduce_min(keys);
    }
  }

  template <class Measure>
  GEOMOPS_INLINE void open(int lane, Measure measure) {
    Walk& walk = walks_[lane];
    const int level = walk.level;
    Keys keys[kKeyParts];
    unroll<kKeyParts>([&](auto p) GEOMOPS_LAMBDA {
      constexpr int first = p * kLanes<Keys>;
      Keys leading = Keys(measure(first));
      if constexpr (sizeof(T) == 8)
        leading = Keys(alternate_lanes<1>(Vec<int32_t>(leading), Vec<int32_t>(measure(first + kLanes<V>)),
                                          std::make_index_sequence<kLanes<Keys>>{}));
      keys[p] = (leading & (kNever & ~kChildBits)) | (iota<Keys>() + first);
    });
    for (int p = 0; p < kKeyParts; ++p) store(keys_[level][lane] + p * kLanes<Keys>, keys[p]);
    walk.next[level] = least_of(keys);
  }

  template <class Measure>
  static GEOMOPS_INLINE void keep_nearest(const Leaf<T>& leaf, T& best, int32_t& face, Measure measure) {
    V measures[kParts], least;
    unroll<kParts>([&](auto p) GEOMOPS_LAMBDA {
      measures[p] = measure(p * kLanes<V>);
      least = p ? vmin(least, measures[p]) : measures[p];
    });
    least = fold<kLanes<V> / 2>(least, [](V a, V b) { return vmin(a, b); });
    unsigned lanes = 1u << (kWidth - 1);
    for (int p = 0; p < kParts; ++p) lanes |= bits_at_most(measures[p], least) << (p * kLanes<V>);
    // Floats that are not negative order as integers do, which lets this update compile without branches.
    using Unsigned = std::make_unsigned_t<Lane<Bits<V>>>;
    const uint32_t found = leaf.face[lowest_bit(lanes)], known = face;
    const uint32_t better =
        -uint32_t(bit_cast<Unsigned>(least[0]) < bit_cast<Unsigned>(best) + (found < known));
    face = (found & better) | (known & ~better), best = vmin(least[0], best);
  }

  // Enters the nearest box within the limit on the lowest level that has one. Returns that level, or
  // kMaxDepth if the search is over.
  GEOMOPS_INLINE int advance(int lane) {
    Walk& walk = walks_[lane];
    const int level = lowest_bit(levels_within_limit(walk) | 1u << kMaxDepth);
    const uint32_t key = walk.next[level];
    // Subtraction wraps the keys that were entered around to the top.
    Keys rest[kKeyParts];
    for (int p = 0; p < kKeyParts; ++p)
      rest[p] = load<Keys>(keys_[level][lane] + p * kLanes<Keys>) - (key + 1);
    walk.next[level] = vmin<uint64_t>(uint64_t{least_of(rest)} + key + 1, kNever);
    walk.position = ((walk.position >> 4 * level & ~kChildBits) | (key & kChildBits)) << 4 * level;
    walk.level = level - 1;
    return level;
  }

  static GEOMOPS_INLINE unsigned levels_within_limit(const Walk& walk) {
#ifdef __AVX2__
    return _mm256_movemask_ps(Vec<float, 8>(load<Vec<uint32_t, 8>>(walk.next) - walk.limit));
#else
    unsigned bits = 0;
    for (int level = 0; level < kMaxDepth; ++level) bits |= (walk.next[level] < walk.limit) << level;
    return bits;
#endif
  }

  Walk walks_[kWave];
  // The extra row keeps the levels of one query in different sets of the cache.
  alignas(64) uint32_t keys_[kLevels][kWave + 1][kWidth];
};

}  // namespace geomops
