// The CPU walk of the tree. A packet of queries streams through it: each query tests a node's 16 children at
// once, and the queries that want the same child go there together. So every query takes its own path, while
// branches and cache misses are shared.
#pragma once

#include "common/half.h"
#include "mesh_query/distances.h"

namespace geomops {

constexpr int kPacket = 1024;

template <class T>
class Stream {
  using V = Vec<T>;
  using Key = Lane<Bits<V>>;
  static constexpr int kParts = kWidth / kLanes<V>;

 public:
  // Each listed query q enters the boxes whose probe.measure(boxes, q, plus) is below probe.limit(q), the
  // least first. probe.search_leaf(leaf, list, count) may lower the limits.
  template <class Probe>
  void nearest_first(const Tree<T>& tree, Probe& probe, const uint16_t* list, int count) {
    if (count) search_below(tree, probe, tree.mesh.depth(), 0, list, count);
  }

 protected:
  // What one level of the recursion keeps, by position in its list.
  struct Level {
    alignas(64) T measures[kPacket][kWidth];
    alignas(64) int32_t wanted[kPacket + 64];  // A bit per child.
    T nearest[kPacket];                        // The least measure, with its child in the lowest bits.
    uint16_t buckets[kWidth][kPacket + 32];
  };

  template <class Part, class Make>
  static GEOMOPS_INLINE void load_parts(Part (&parts)[kParts], Make make) {
    unroll<kParts>([&](auto p) GEOMOPS_LAMBDA { parts[p] = make(p * kLanes<V>); });
  }

  template <class Test>
  static GEOMOPS_INLINE unsigned all_bits(Test test) {
    unsigned bits = 0;
    unroll<kParts>([&](auto p) GEOMOPS_LAMBDA { bits |= test(p) << (p * kLanes<V>); });
    return bits;
  }

  // Calls descend(child, queries, count) with the queries that want each child and that `keep` lets through.
  template <class Keep, class Descend>
  GEOMOPS_INLINE void for_wanted(Level& state, unsigned children, const uint16_t* list, int count, Keep keep,
                                 Descend descend) {
    using Flags = Vec<int32_t>;
    for (int i = 0; i < 32; i += kLanes<Flags>) store(state.wanted + count + i, Flags{});
    for (; children; children &= children - 1) {
      const int child = lowest_bit(children);
      int size = 0;
      for (int first = 0; first < count; first += 32) {
        unsigned bits = 0;
        unroll<32 / kLanes<Flags>>([&](auto p) GEOMOPS_LAMBDA {
          bits |= bits_sharing(load<Flags>(state.wanted + first + p * kLanes<Flags>), 1 << child)
                  << (p * kLanes<Flags>);
        });
        for (; bits; bits &= bits - 1) {
          const int i = first + lowest_bit(bits);
          state.buckets[0][size] = list[i];
          size += keep(i, child);
        }
      }
      if (size) descend(child, state.buckets[0], size);
    }
  }

  Level levels[kMaxDepth + 1];

 private:
  template <class Probe>
  void search_below(const Tree<T>& tree, Probe& probe, int level, int index, const uint16_t* list,
                    int count) {
    Level& state = levels[level];
    const Node<T>& node = tree.node(level, index);
    const unsigned present = tree.mesh.children(level, index);
    const auto descend = [&](int child, const uint16_t* members, int size) GEOMOPS_LAMBDA {
      level == 1 ? probe.search_leaf(tree.leaves[index * kWidth + child], members, size)
                 : search_below(tree, probe, level - 1, index * kWidth + child, members, size);
    };
    Boxes<V> boxes[kParts];
    load_parts(boxes, [&](int first) GEOMOPS_LAMBDA { return Boxes<V>(node, first); });
    V missing[kParts];  // The least measure of a child that exists keeps keys normal, and so fast to compare.
    load_parts(missing, [&](int first) GEOMOPS_LAMBDA {
      return load<V>(node.half[0] + first) < 0 ? splat<V>(kInfinity<T>) : splat<V>(kTiny<T>);
    });
    int reached = 0;
    uint16_t members[kPacket];
    for (int i = 0; i < count; ++i) {
      const int q = list[i];
      const V limit = splat<V>(probe.limit(q));
      unsigned within = 0;
      unroll<kParts>([&](auto p) GEOMOPS_LAMBDA {
        const V measures = probe.measure(boxes[p], q, missing[p]);
        store(state.measures[i] + p * kLanes<V>, measures);
        within |= bits_below(measures, limit) << (p * kLanes<V>);
      });
      state.wanted[i] = within;
      members[reached] = i;
      reached += within != 0;
    }

    // Each query first goes to its nearest child, which tightens its limit for the others.
    for (int r = 0; r < reached; ++r) {
      V least;
      unroll<kParts>([&](auto p) GEOMOPS_LAMBDA {
        const V measures = vmin(load<V>(state.measures[members[r]] + p * kLanes<V>), splat<V>(kHuge<T>));
        const V key = V((Bits<V>(measures) & ~Key(kWidth - 1)) | (iota<Bits<V>>() + Key(p * kLanes<V>)));
        least = p ? vmin(least, key) : key;
      });
      state.nearest[r] = reduce_min(least);
    }
    int sizes[kWidth] = {};
    unsigned used = 0;
    for (int r = 0; r < reached; ++r) {
      const int child = bit_cast<Key>(state.nearest[r]) & (kWidth - 1);
      state.buckets[child][sizes[child]++] = list[members[r]];
      state.wanted[members[r]] &= ~(1 << child);
      used |= 1u << child;
    }
    for (used &= present; used; used &= used - 1)
      descend(lowest_bit(used), state.buckets[lowest_bit(used)], sizes[lowest_bit(used)]);

    for (int r = 0; r < reached; ++r) {
      const int i = members[r];
      const V limit = splat<V>(probe.limit(list[i]));
      used |= state.wanted[i] &= all_bits([&](int p) GEOMOPS_LAMBDA {
        return bits_below(load<V>(state.measures[i] + p * kLanes<V>), limit);
      });
    }
    for_wanted(
        state, used & present, list, count,
        [&](int i, int child) GEOMOPS_LAMBDA { return state.measures[i][child] < probe.limit(list[i]); },
        descend);
  }
};

}  // namespace geomops
