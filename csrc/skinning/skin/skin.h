// What one vertex does with its blend of the joints' poses, and the gradient of that.
#pragma once

#include "common/kernel.h"
#include "common/vec3.h"

namespace geomops {

// A pose is a row-major 4 x 4 matrix, whose last row is not read.
struct LinearBlend {
  static constexpr int kStored = 16, kUsed = 12;
  static constexpr bool kAligns = false;  // Whether a pose and its negative are the same motion.

  template <class V>
  static GEOMOPS_INLINE Vec3<V> apply(const V (&m)[kUsed], Vec3<V> v) {
    return {m[3] + dot({m[0], m[1], m[2]}, v), m[7] + dot({m[4], m[5], m[6]}, v),
            m[11] + dot({m[8], m[9], m[10]}, v)};
  }

  // Fills the gradient by the blend, and returns that by the vertex.
  template <class V>
  static GEOMOPS_INLINE Vec3<V> pull_back(const V (&m)[kUsed], Vec3<V> v, Vec3<V> upstream,
                                          V (&by_blend)[kUsed]) {
    Vec3<V> by_vertex{};
    GEOMOPS_UNROLL
    for (int row = 0; row < 3; ++row) {
      write3(by_blend + 4 * row, v * upstream[row]), by_blend[4 * row + 3] = upstream[row];
      by_vertex += read3<V>(m + 4 * row) * upstream[row];
    }
    return by_vertex;
  }
};

// A pose is a dual quaternion: (w, x, y, z) of the real part, then of the dual part. The blend is not of unit
// length, so the motion is divided by its squared norm.
struct DualQuaternionBlend {
  static constexpr int kStored = 8, kUsed = 8;
  static constexpr bool kAligns = true;

  template <class V>
  struct Motion {
    Vec3<V> real, dual, inner, shift;
    V inverse_square;

    GEOMOPS_INLINE Motion(const V (&q)[kUsed], Vec3<V> v)
        : real(read3<V>(q + 1)),
          dual(read3<V>(q + 5)),
          inner(cross(real, v) + v * q[0] + dual),
          shift(cross(real, inner) + dual * q[0] - real * q[4]),
          inverse_square(inverse_or_zero(q[0] * q[0] + dot(real, real))) {}
  };

  template <class V>
  static GEOMOPS_INLINE Vec3<V> apply(const V (&q)[kUsed], Vec3<V> v) {
    const Motion<V> motion(q, v);
    return v + motion.shift * (2 * motion.inverse_square);
  }

  template <class V>
  static GEOMOPS_INLINE Vec3<V> pull_back(const V (&q)[kUsed], Vec3<V> v, Vec3<V> upstream,
                                          V (&by_blend)[kUsed]) {
    const Motion<V> motion(q, v);
    const Vec3<V> by_shift = upstream * (2 * motion.inverse_square), by_inner = cross(by_shift, motion.real);
    const V by_norm = -2 * motion.inverse_square * dot(by_shift, motion.shift);
    by_blend[0] = dot(by_inner, v) + dot(by_shift, motion.dual) + by_norm * q[0];
    write3(by_blend + 1,
           cross(motion.inner, by_shift) + cross(v, by_inner) - by_shift * q[4] + motion.real * by_norm);
    by_blend[4] = -dot(by_shift, motion.real);
    write3(by_blend + 5, by_inner + by_shift * q[0]);
    return upstream + by_inner * q[0] + cross(by_inner, motion.real);
  }
};

// The weight, negated where a pose and the vertex's heaviest pose lie on opposite sides of the sphere.
template <class Blend, class V>
GEOMOPS_INLINE V aligned(V weight, const Lane<V>* pose, const V (&pivot)[4]) {
  if constexpr (!Blend::kAligns) return weight;
  return pivot[0] * pose[0] + pivot[1] * pose[1] + pivot[2] * pose[2] + pivot[3] * pose[3] < 0 ? -weight
                                                                                               : weight;
}

// Calls body with the blend that takes these poses.
template <class Body>
void with_blend(const Tensor& poses, Body body) {
  poses.size(-2) == 4 ? body(LinearBlend{}) : body(DualQuaternionBlend{});
}

// Finds the joint with the largest weight. A tie goes to the first one offered.
template <class T>
struct Heaviest {
  int joint = 0;
  T weight = -kInfinity<T>;

  GEOMOPS_INLINE void offer(int other, T other_weight) {
    if (other_weight > weight) weight = other_weight, joint = other;
  }
};

// The inputs of skinning. The weights are compressed rows, or dense where `starts` is null.
template <class T>
struct Rig {
  const T *vertices, *poses, *weights;
  const int32_t *starts, *columns;
  int64_t items, count, joints, entries, vertex_stride;

  // Python has flattened the batch. The items may share their vertices.
  Rig(const Tensor& vertex_tensor, const Tensor& pose_tensor, const Tensor& weight_tensor,
      const Tensor& start_tensor, const Tensor& column_tensor)
      : vertices(vertex_tensor.item<T>(0, 2)),
        poses(pose_tensor.data<T>()),
        weights(weight_tensor.data<T>()),
        starts(start_tensor.data<int32_t>()),
        columns(column_tensor.data<int32_t>()),
        items(vertex_tensor.size(0)),
        count(vertex_tensor.size(1)),
        joints(pose_tensor.size(-3)),
        entries(weight_tensor.numel()),
        vertex_stride(vertex_tensor.stride(0)) {}

  // Calls body(entry, joint), for the entries that lie within the arrays.
  template <class Body>
  GEOMOPS_INLINE void for_entries(int64_t vertex, Body body) const {
    const int64_t begin = starts ? vmax(starts[vertex], 0) : vertex * joints,
                  end = starts ? vmin<int64_t>(starts[vertex + 1], entries) : begin + joints;
#ifdef __CUDA_ARCH__
#pragma unroll 1
#endif
    for (int64_t entry = begin; entry < end; ++entry) {
      const int64_t joint = starts ? uint32_t(columns[entry]) : entry - begin;
      if (joint < joints) body(entry, joint);
    }
  }

  GEOMOPS_INLINE int heaviest_joint(int64_t vertex) const {
    Heaviest<T> heaviest;
    for_entries(vertex, [&](int64_t entry, int joint) { heaviest.offer(joint, weights[entry]); });
    return heaviest.joint;
  }
};

}  // namespace geomops
