// The kinematic chain of one skeleton. A team takes the joints of one depth together.
#pragma once

#include "common/team.h"
#include "common/vec3.h"

namespace geomops {

// A row of a 4 x 4 matrix. On a CPU it fills one vector register.
#ifdef __CUDACC__
template <class T>
struct Row {
  T values[4];

  GEOMOPS_INLINE T operator[](int k) const { return values[k]; }
  GEOMOPS_INLINE Row operator+(Row b) const {
    return {values[0] + b[0], values[1] + b[1], values[2] + b[2], values[3] + b[3]};
  }
  GEOMOPS_INLINE Row operator*(T b) const {
    return {values[0] * b, values[1] * b, values[2] * b, values[3] * b};
  }
};
#else
template <class T>
using Row = Vec<T, 4>;
#endif

// The top three rows of a rigid motion's matrix.
template <class T>
struct Motion {
  Row<T> rows[3];

  static GEOMOPS_INLINE Motion identity() {
    return {{Row<T>{1, 0, 0, 0}, Row<T>{0, 1, 0, 0}, Row<T>{0, 0, 1, 0}}};
  }

  static GEOMOPS_INLINE Motion read(const T* m) {
    Motion result;
    for (int i = 0; i < 3; ++i) result.rows[i] = Row<T>{m[4 * i], m[4 * i + 1], m[4 * i + 2], m[4 * i + 3]};
    return result;
  }

  // Writes the 4 x 4 matrix of this motion followed by a shift.
  GEOMOPS_INLINE void write(T* m, Vec3<T> shift) const {
    for (int i = 0; i < 4; ++i) {
      const Row<T> row = i < 3 ? rows[i] + Row<T>{0, 0, 0, shift[i]} : Row<T>{0, 0, 0, 1};
      for (int k = 0; k < 4; ++k) m[4 * i + k] = row[k];
    }
  }

  GEOMOPS_INLINE Vec3<T> direction(int i) const { return {rows[i][0], rows[i][1], rows[i][2]}; }
  GEOMOPS_INLINE Vec3<T> column(int k) const { return {rows[0][k], rows[1][k], rows[2][k]}; }
  GEOMOPS_INLINE Vec3<T> offset() const { return column(3); }

  // The product of a row vector with the three rows.
  GEOMOPS_INLINE Row<T> left_product(Vec3<T> v) const {
    return rows[0] * v.x + rows[1] * v.y + rows[2] * v.z;
  }

  GEOMOPS_INLINE Vec3<T> rotate(Vec3<T> v) const {
    return {dot(direction(0), v), dot(direction(1), v), dot(direction(2), v)};
  }
  GEOMOPS_INLINE Vec3<T> rotate_back(Vec3<T> v) const {
    const Row<T> row = left_product(v);
    return {row[0], row[1], row[2]};
  }
};

// What a team keeps of each joint. geomops/ops/skinning/kinematic_chain.py allocates scratch of this size.
template <class T>
struct Joint {
  Motion<T> motion;     // This takes a point from rest to posed.
  Motion<T> by_motion;  // The gradient by the motion, which `pull_back` extends to all descendants.
  T rotation[9], rest[3];
  Vec3<T> by_posed;

  // The joint's rotation about its rest position, without the motion of its ancestors.
  GEOMOPS_INLINE Motion<T> own() const {
    Motion<T> result;
    for (int i = 0; i < 3; ++i) {
      const Vec3<T> row = read3<T>(rotation + 3 * i);
      result.rows[i] = Row<T>{row.x, row.y, row.z, rest[i] - dot(row, read3<T>(rest))};
    }
    return result;
  }
};

template <class T>
struct Chain {
  static constexpr int kThreads = 128;
  // These are a Skeleton's (geomops/prepared/skeleton.py). Each read is clamped, since they may be corrupt.
  const int32_t *links, *levels;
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

  // Runs body(team, item) for each item, at about `cycles` for each joint.
  template <class Body>
  void launch(int64_t items, double cycles, const Body& body) const {
    launch_teams<kThreads>(items, spilled ? 0 : joints * sizeof(Joint<T>), cycles * joints + 1, body);
  }

  GEOMOPS_INLINE Joint<T>* joints_of(Team team, int64_t item) const {
    return spilled ? spilled + item * joints : reinterpret_cast<Joint<T>*>(team.scratch);
  }

  // Finds the motions, once read(index, joint) has given a joint its rotation and rest position. With `posed`
  // and `transforms`, it also writes one item's results there, moved by `shift`.
  template <class Read>
  GEOMOPS_INLINE void compose(Team team, Joint<T>* all, Read read, T* posed = nullptr,
                              T* transforms = nullptr, Vec3<T> shift = {}) const {
    // A GPU reads all joints first, to wait for memory only once. A CPU keeps what it reads in registers.
    if constexpr (kIsCudaModule) team.each(joints, [&](int index) { read(index, all[index]); });
    for (int level = 0; level < depth; ++level) {
      const int first = start_of(level);
      team.each(start_of(level + 1) - first, [&](int i) {
        const int64_t index = joint_at(first + i);
        Joint<T>& joint = all[index];
        if constexpr (!kIsCudaModule) read(index, joint);
        const Motion<T> own = joint.own(), above = motion_above(first + i, all);
        const Vec3<T> position = above.rotate(read3<T>(joint.rest)) + above.offset();
        Motion<T> motion;
        for (int row = 0; row < 3; ++row)
          motion.rows[row] = own.left_product(above.direction(row)) + Row<T>{0, 0, 0, above.rows[row][3]};
        joint.motion = motion;
        if (!posed) return;
        write3(posed + 3 * index, position + shift);
        motion.write(transforms + 16 * index, shift);
      });
    }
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
            const T by_offset = by.rows[row][3], by_position = child.by_posed[row];
            const Vec3<T> by_direction =
                own.rotate(by.direction(row)) + own.offset() * by_offset + read3<T>(child.rest) * by_position;
            sum.rows[row] = sum.rows[row] +
                            Row<T>{by_direction.x, by_direction.y, by_direction.z, by_offset + by_position};
          }
        }
        all[parent].by_motion = sum;
      });
    }
    team.each(joints, [&](int link) {
      Joint<T>& joint = all[joint_at(link)];
      const Motion<T> own = joint.own(), above = motion_above(link, all), by = joint.by_motion;
      const Vec3<T> by_own_offset = above.rotate_back(by.offset()), rest = read3<T>(joint.rest);
      for (int i = 0; i < 3; ++i) {
        write3(joint.rotation + 3 * i, by.rotate_back(above.column(i)) - rest * by_own_offset[i]);
      }
      write3(joint.rest, by_own_offset - own.rotate_back(by_own_offset) + above.rotate_back(joint.by_posed));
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
