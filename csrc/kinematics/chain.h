// The kinematic chain of one skeleton. A team takes the joints of one depth together.
#pragma once

#include "common/team.h"
#include "common/vec3.h"

namespace geomops {

// The three rows of a rigid motion, each as a direction and an offset.
template <class T>
struct Motion {
  Vec3<T> rows[3], offset;

  static GEOMOPS_INLINE Motion identity() { return {{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}, {}}; }

  static GEOMOPS_INLINE Motion read(const T* m) {
    return {{read3<T>(m), read3<T>(m + 4), read3<T>(m + 8)}, {m[3], m[7], m[11]}};
  }

  GEOMOPS_INLINE void write(T* m) const {
    for (int i = 0; i < 3; ++i) write3(m + 4 * i, rows[i]), m[4 * i + 3] = offset[i];
    m[12] = m[13] = m[14] = 0, m[15] = 1;
  }

  GEOMOPS_INLINE Vec3<T> turn(Vec3<T> v) const { return {dot(rows[0], v), dot(rows[1], v), dot(rows[2], v)}; }
  GEOMOPS_INLINE Vec3<T> turn_back(Vec3<T> v) const { return rows[0] * v.x + rows[1] * v.y + rows[2] * v.z; }
};

// What a team keeps of each joint. ops/kinematics.py knows its size.
template <class T>
struct Joint {
  T rotation[9], rest[3];
  Motion<T> motion;     // From rest to posed.
  Motion<T> by_motion;  // The gradient by it, through all descendants too.
  Vec3<T> by_posed;
  T padding[2];  // An odd size spreads the joints over the banks of shared memory.

  // The turn about the joint.
  GEOMOPS_INLINE Motion<T> own() const {
    Motion<T> result{{read3<T>(rotation), read3<T>(rotation + 3), read3<T>(rotation + 6)}, {}};
    result.offset = read3<T>(rest) - result.turn(read3<T>(rest));
    return result;
  }
};

template <class T>
struct Chain {
  static constexpr int kThreads = 128;
  const int32_t *links, *levels;  // As in prepared/skeleton.py. Corrupt ones stay within the joints.
  int joints, depth;
  Joint<T>* spilled;  // The joints of all items, where those of one do not fit in a team's scratch.

  Chain(const Tensor& link_tensor, const Tensor& level_tensor, const Tensor& scratch)
      : links(link_tensor.data<int32_t>()),
        levels(level_tensor.data<int32_t>()),
        joints(link_tensor.size(0)),
        depth(level_tensor.size(0) - 1),
        spilled(reinterpret_cast<Joint<T>*>(scratch.data<T>())) {
    if (scratch && scratch.size(-1) * sizeof(T) != sizeof(Joint<T>)) fail("scratch has the wrong size");
  }

  // body(team, item) for each item, at about `cycles` for each joint.
  template <class Body>
  void launch(int64_t items, double cycles, const Body& body) const {
    launch_teams<kThreads>(items, spilled ? 0 : joints * sizeof(Joint<T>), cycles * joints + 1, body);
  }

  GEOMOPS_INLINE Joint<T>* joints_of(Team team, int64_t item) const {
    return spilled ? spilled + item * joints : reinterpret_cast<Joint<T>*>(team.scratch);
  }

  // Finds the motions from the rotations and the rest positions.
  GEOMOPS_INLINE void compose(Team team, Joint<T>* all) const {
    for (int level = 0; level < depth; ++level) {
      const int first = start_of(level);
      team.each(start_of(level + 1) - first, [&](int i) {
        Joint<T>& joint = all[joint_at(first + i)];
        const Motion<T> own = joint.own(), above = motion_above(first + i, all);
        Motion<T> motion{{}, above.turn(own.offset) + above.offset};
        for (int row = 0; row < 3; ++row) motion.rows[row] = own.turn_back(above.rows[row]);
        joint.motion = motion;
      });
    }
  }

  // Writes one item's results, moved by `shift`.
  GEOMOPS_INLINE void write(Team team, const Joint<T>* all, Vec3<T> shift, T* posed, T* transforms) const {
    team.each(joints, [&](int link) {
      const int index = joint_at(link);
      const Motion<T> above = motion_above(link, all);
      Motion<T> motion = all[index].motion;
      motion.offset += shift;
      motion.write(transforms + int64_t{16} * index);
      write3(posed + int64_t{3} * index, above.turn(read3<T>(all[index].rest)) + above.offset + shift);
    });
  }

  // Reads the gradients by the results, either of which may be absent, for the joint at `place` in the batch.
  static GEOMOPS_INLINE void read_upstream(const T* by_posed, const T* by_transforms, int64_t place,
                                           Joint<T>& joint) {
    joint.by_posed = by_posed ? read3<T>(by_posed + 3 * place) : Vec3<T>{};
    joint.by_motion = by_transforms ? Motion<T>::read(by_transforms + 16 * place) : Motion<T>{};
  }

  // After `compose`, replaces each joint's rotation and rest position with the gradient by it.
  GEOMOPS_INLINE void pull_back(Team team, Joint<T>* all) const {
    for (int level = depth - 1; level > 0; --level) {
      const int first = start_of(level), end = start_of(level + 1);
      team.each(end - first, [&](int i) {
        // The first child adds for all its siblings, so that the order of the sum is fixed.
        const int parent = parent_at(first + i);
        if (parent < 0 || (i && parent_at(first + i - 1) == parent)) return;
        Motion<T> sum = all[parent].by_motion;
        for (int link = first + i; link < end && parent_at(link) == parent; ++link) {
          const Joint<T>& child = all[joint_at(link)];
          const Motion<T> own = child.own(), by = child.by_motion;
          for (int row = 0; row < 3; ++row) {
            sum.rows[row] +=
                own.turn(by.rows[row]) + own.offset * by.offset[row] + read3<T>(child.rest) * child.by_posed[row];
          }
          sum.offset += by.offset + child.by_posed;
        }
        all[parent].by_motion = sum;
      });
    }
    team.each(joints, [&](int link) {
      Joint<T>& joint = all[joint_at(link)];
      const Motion<T> own = joint.own(), above = motion_above(link, all), by = joint.by_motion;
      const Vec3<T> by_own_offset = above.turn_back(by.offset), rest = read3<T>(joint.rest);
      for (int i = 0; i < 3; ++i) {
        write3(joint.rotation + 3 * i,
               by.turn_back({above.rows[0][i], above.rows[1][i], above.rows[2][i]}) - rest * by_own_offset[i]);
      }
      write3(joint.rest, by_own_offset - own.turn_back(by_own_offset) + above.turn_back(joint.by_posed));
    });
  }

 private:
  GEOMOPS_INLINE int start_of(int level) const { return vmin<uint32_t>(levels[level], joints); }
  GEOMOPS_INLINE int joint_at(int64_t link) const { return vmin<uint32_t>(links[2 * link], joints - 1); }
  GEOMOPS_INLINE int parent_at(int64_t link) const {
    return uint32_t(links[2 * link + 1]) < uint32_t(joints) ? links[2 * link + 1] : -1;
  }
  GEOMOPS_INLINE Motion<T> motion_above(int link, const Joint<T>* all) const {
    const int parent = parent_at(link);
    return parent < 0 ? Motion<T>::identity() : all[parent].motion;
  }
};

}  // namespace geomops
