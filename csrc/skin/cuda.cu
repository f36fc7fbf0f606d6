// Skinning on CUDA. Every gradient is a gather, so its bits repeat.
#include "common/launch.h"
#include "skin/skin.h"

namespace geomops {

template <class Blend, class T>
struct Vertex {
  const T* poses;
  Vec3<T> rest;
  T pivot[4] = {}, blend[Blend::kUsed] = {};

  GEOMOPS_INLINE Vertex(const Rig<T>& rig, int64_t item, int64_t index)
      : poses(rig.poses + item * rig.joints * Blend::kStored),
        rest(read3<T>(rig.vertices + item * rig.vertex_stride + 3 * index)) {
    if constexpr (Blend::kAligns) {
      const T* heaviest = pose(rig.heaviest_joint(index));
      for (int k = 0; k < 4; ++k) pivot[k] = heaviest[k];
    }
    rig.for_entries(index, [&](int64_t entry, int64_t joint) {
      if (rig.weights[entry] == 0) return;
      const T share = signed_as(joint, rig.weights[entry]);
      for (int k = 0; k < Blend::kUsed; ++k) blend[k] += share * pose(joint)[k];
    });
  }

  GEOMOPS_INLINE const T* pose(int64_t joint) const { return poses + joint * Blend::kStored; }
  GEOMOPS_INLINE T signed_as(int64_t joint, T value) const {
    return aligned<Blend>(value, pose(joint), pivot);
  }
};

template <class Blend, class T>
void skin_with(const Rig<T> rig, T* out) {
  launch(
      rig.items * rig.count, 0, GEOMOPS_BODY(int64_t i) {
        const Vertex<Blend, T> vertex(rig, i / rig.count, i % rig.count);
        write3(out + 3 * i, Blend::apply(vertex.blend, vertex.rest));
      });
}

template <class Blend, class T>
void skin_backward_with(const Rig<T> rig, const T* upstream, T* grad_vertices, T* grad_poses, int64_t parts,
                        T* grad_weights) {
  launch(
      grad_vertices ? rig.items * rig.count : 0, 0, GEOMOPS_BODY(int64_t i) {
        const Vertex<Blend, T> vertex(rig, i / rig.count, i % rig.count);
        T by_blend[Blend::kUsed];
        write3(grad_vertices + 3 * i,
               Blend::pull_back(vertex.blend, vertex.rest, read3<T>(upstream + 3 * i), by_blend));
      });
  // Neighbouring threads take different items, so they agree on which vertices use their joint.
  launch(
      grad_poses ? parts * rig.joints * rig.items : 0, 0, GEOMOPS_BODY(int64_t task) {
        const int64_t item = task % rig.items, joint = task / rig.items % rig.joints,
                      part = task / rig.items / rig.joints;
        T sums[Blend::kStored] = {};
        for (int64_t index = rig.count * part / parts, end = rig.count * (part + 1) / parts; index < end;
             ++index) {
          T weight = rig.starts ? 0 : rig.weights[index * rig.joints + joint];
          if (rig.starts)
            rig.for_entries(index, [&](int64_t entry, int64_t other) {
              weight += other == joint ? rig.weights[entry] : 0;
            });
          if (weight == 0) continue;
          const Vertex<Blend, T> vertex(rig, item, index);
          T by_blend[Blend::kUsed];
          Blend::pull_back(vertex.blend, vertex.rest, read3<T>(upstream + 3 * (item * rig.count + index)),
                           by_blend);
          for (int k = 0; k < Blend::kUsed; ++k) sums[k] += vertex.signed_as(joint, weight) * by_blend[k];
        }
        for (int k = 0; k < Blend::kStored; ++k)
          grad_poses[((part * rig.items + item) * rig.joints + joint) * Blend::kStored + k] = sums[k];
      });
  launch(
      grad_weights ? rig.count * rig.joints : 0, 0, GEOMOPS_BODY(int64_t entry) {
        const int64_t index = entry / rig.joints, joint = entry % rig.joints;
        T total = 0;
        for (int64_t item = 0; item < rig.items; ++item) {
          const Vertex<Blend, T> vertex(rig, item, index);
          T by_blend[Blend::kUsed], sum = 0;
          Blend::pull_back(vertex.blend, vertex.rest, read3<T>(upstream + 3 * (item * rig.count + index)),
                           by_blend);
          for (int k = 0; k < Blend::kUsed; ++k) sum += by_blend[k] * vertex.pose(joint)[k];
          total += vertex.signed_as(joint, sum);
        }
        grad_weights[entry] = total;
      });
}

template <class T>
void skin(const Tensor& vertices, const Tensor& poses, const Tensor& weights, const Tensor& starts,
          const Tensor& columns, const Tensor& out) {
  const auto run =
      poses.size(2) == LinearBlend::kStored ? skin_with<LinearBlend, T> : skin_with<DualQuaternionBlend, T>;
  run(Rig<T>(vertices, poses, weights, starts, columns), out.data<T>());
}

template <class T>
void skin_backward(const Tensor& vertices, const Tensor& poses, const Tensor& weights, const Tensor& starts,
                   const Tensor& columns, const Tensor& upstream, const Tensor& grad_vertices,
                   const Tensor& grad_poses, const Tensor& grad_weights) {
  const auto run = poses.size(2) == LinearBlend::kStored ? skin_backward_with<LinearBlend, T>
                                                         : skin_backward_with<DualQuaternionBlend, T>;
  run(Rig<T>(vertices, poses, weights, starts, columns), upstream.data<T>(), grad_vertices.data<T>(),
      grad_poses.data<T>(), grad_poses ? grad_poses.size(0) : 0, grad_weights.data<T>());
}

GEOMOPS_REAL_KERNEL(skin);
GEOMOPS_REAL_KERNEL(skin_backward);

}  // namespace geomops
