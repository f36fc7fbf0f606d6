// How a team on the GPU reads a rig: one vertex per thread, in several batch items at once, so that the items
// share the reading of the weights.
#pragma once

#include "common/team.h"
#include "skinning/skin/skin.h"

namespace geomops {

constexpr int kTileVertices = 128;
// The most joints whose weights are in shared memory at once.
template <class T>
constexpr int kTileJoints = 256 / sizeof(T) - 1;

template <class T, int Count>
struct alignas(16) Packet {
  T values[Count];
};

// Adds to a sum that several threads add to. The old value is not returned, so the GPU need not wait for it.
template <class T>
GEOMOPS_INLINE void add_to(T* sum, T term) {
#ifdef __CUDA_ARCH__
  atomicAdd(sum, term);
#else
  *sum += term;
#endif
}

// A set of a tile's joints, which several threads add to.
struct JointSet {
  unsigned halves[2];

  GEOMOPS_INLINE int count() const { return count_bits(halves[0]) + count_bits(halves[1]); }

  // The member that has `rank` others below it.
  GEOMOPS_INLINE int member(int rank) const {
    const bool is_high = rank >= count_bits(halves[0]);
    const unsigned bits = is_high ? halves[1] : halves[0];
    rank -= is_high ? count_bits(halves[0]) : 0;
    int place = 0;
    for (int step = 16; step; step /= 2)
      place += count_bits(bits & ((1u << (place + step)) - 1)) <= rank ? step : 0;
    return 32 * is_high + place;
  }

  GEOMOPS_INLINE void add(uint64_t joints) {
    for (int half = 0; half < 2; ++half) {
#ifdef __CUDA_ARCH__
      atomicOr(halves + half, unsigned(joints >> 32 * half));
#else
      halves[half] |= joints >> 32 * half;
#endif
    }
  }
};

// A tile of several items reads poses in packets, so those must be aligned.
template <class Blend, class T, int Items>
struct Tile {
  static constexpr int kItems = Items;
  using Pose = Packet<T, Blend::kUsed>;

  const Rig<T>& rig;
  int64_t first_vertex, first_item;
  int vertices, items;
  T* staged;  // The tile's weights in shared memory, as a dense (vertex, joint) array.

  GEOMOPS_INLINE Tile(const Rig<T>& rig, int64_t tile, int64_t group, T* staged)
      : rig(rig),
        first_vertex(tile * kTileVertices),
        first_item(group * kItems),
        vertices(vmin<int64_t>(kTileVertices, rig.count - first_vertex)),
        items(vmin<int64_t>(kItems, rig.items - first_item)),
        staged(staged) {}

  // An odd pitch spreads the rows over the banks of shared memory.
  static GEOMOPS_INLINE int pitch(const Rig<T>& rig) { return vmin<int64_t>(rig.joints, kTileJoints<T>) | 1; }

  // Neighbouring threads would read dense rows far apart, so those go through shared memory if they fit.
  static GEOMOPS_INLINE bool blends_from_staged(const Rig<T>& rig) {
    return !rig.starts && rig.joints <= kTileJoints<T>;
  }

  // Copies the weights of the joints from `first` on, and adds those that are not all zero to `used`.
  GEOMOPS_INLINE void stage(Team team, int first, JointSet* used) const {
    const int width = vmin<int64_t>(kTileJoints<T>, rig.joints - first), step = pitch(rig);
    team.each(kTileVertices, [&](int thread) {
      uint64_t found = 0;
      if (!rig.starts) {
        for (int joint = thread % 32; joint < width; joint += 32) {
          const T* column = rig.weights + first_vertex * rig.joints + first + joint;
          bool is_used = false;
          GEOMOPS_DEVICE_UNROLL(16)
          for (int vertex = thread / 32; vertex < kTileVertices; vertex += kTileVertices / 32) {
            const T weight = vertex < vertices ? column[vertex * rig.joints] : 0;
            staged[vertex * step + joint] = weight, is_used |= weight != 0;
          }
          found |= uint64_t{is_used} << joint;
        }
      } else if (thread < vertices) {
        T* row = staged + thread * step;
        for (int joint = 0; joint < width; ++joint) row[joint] = 0;
        rig.for_entries(first_vertex + thread, [&](int64_t entry, int joint) {
          if (joint < first || joint >= first + width) return;
          row[joint - first] += rig.weights[entry], found |= uint64_t{1} << (joint - first);
        });
      }
      if (used) used->add(found);
    });
  }

  // Calls body(item) with items that the compiler knows, so that arrays over them stay in registers. Items
  // past the end of the batch repeat the last one: without a branch, the loads of all items overlap.
  template <class Body>
  GEOMOPS_INLINE void for_items(Body body) const {
    GEOMOPS_DEVICE_UNROLL()
    for (int item = 0; item < kItems; ++item) body(item);
  }

  GEOMOPS_INLINE int64_t in_batch(int item) const { return first_item + vmin(item, items - 1); }

  GEOMOPS_INLINE Pose pose(int item, int joint) const {
    const T* source = rig.poses + in_batch(item) * rig.joints * Blend::kStored + joint * Blend::kStored;
    Pose result;
    if constexpr (Items > 1) {
      result = *reinterpret_cast<const Pose*>(source);
    } else {
      for (int k = 0; k < Blend::kUsed; ++k) result.values[k] = source[k];
    }
    return result;
  }

  // The offset of a vertex in a contiguous (items, vertices, 3) array.
  GEOMOPS_INLINE int64_t place(int item, int vertex) const {
    return 3 * (in_batch(item) * rig.count + first_vertex + vertex);
  }

  // One vertex in each of the items.
  struct Vertex {
    Vec3<T> rest[kItems];
    T pivot[kItems][4], blend[kItems][Blend::kUsed];
  };

  GEOMOPS_INLINE Vertex blended(int vertex) const {
    Vertex result{};
    for_items([&](int item) {
      result.rest[item] =
          read3<T>(rig.vertices + in_batch(item) * rig.vertex_stride + 3 * (first_vertex + vertex));
    });
    if constexpr (Blend::kAligns) {
      Heaviest<T> heaviest;
      for_weights(vertex, [&](int joint, T weight) { heaviest.offer(joint, weight); });
      for_items([&](int item) {
        const Pose own = pose(item, heaviest.joint);
        for (int k = 0; k < 4; ++k) result.pivot[item][k] = own.values[k];
      });
    }
    for_weights(vertex, [&](int joint, T weight) {
      if (weight == 0) return;
      for_items([&](int item) {
        const Pose own = pose(item, joint);
        const T signed_weight = aligned<Blend>(weight, own.values, result.pivot[item]);
        for (int k = 0; k < Blend::kUsed; ++k) result.blend[item][k] += signed_weight * own.values[k];
      });
    });
    return result;
  }

 private:
  template <class Body>
  GEOMOPS_INLINE void for_weights(int vertex, Body body) const {
    if (blends_from_staged(rig)) {
      const T* row = staged + vertex * pitch(rig);
      GEOMOPS_DEVICE_UNROLL(1)
      for (int joint = 0; joint < int(rig.joints); ++joint) body(joint, row[joint]);
    } else {
      rig.for_entries(first_vertex + vertex,
                      [&](int64_t entry, int joint) { body(joint, rig.weights[entry]); });
    }
  }
};

}  // namespace geomops
