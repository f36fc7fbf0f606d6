// The kernels of rotations, of the chain, and of a body's skeleton, for both devices.
#pragma once

#include "skinning/kinematics/chain.h"
#include "skinning/kinematics/rotations.h"

namespace geomops {

// With `upstream`, this fills the gradient by the source.
template <class Conversion, class T>
void convert_each(const T* source, int64_t count, const T* upstream, T* target) {
  constexpr int kInputs = Conversion::kInputs, kOutputs = Conversion::kOutputs, kTasks = kShares<Conversion>;
  if (upstream) {
    launch(
        count * kTasks, 40 * (1 + Conversion::kSlopes), GEOMOPS_BODY(int64_t task) {
          const int64_t joint = task / kTasks;
          pull_back<Conversion>(source + joint * kInputs, upstream + joint * kOutputs, task % kTasks,
                                target + joint * kInputs);
        });
  } else {
    launch(
        count, 40, GEOMOPS_BODY(int64_t joint) {
          convert<Conversion>(source + joint * kInputs, target + joint * kOutputs);
        });
  }
}

// The size of the last axis says which conversion is meant.
template <class T>
void convert_joints(const Tensor& source, const Tensor& upstream, const Tensor& out) {
  const bool is_vector = source.size(-1) == 3;
  const auto run =
      is_vector ? convert_each<AxisAngleToMatrix<T>, T> : convert_each<RigidToDualQuaternion<T>, T>;
  run(source.data<T>(), source.items(is_vector ? 1 : 2), upstream.data<T>(), out.output<T>());
}

// Skeletons whose rotations and rest positions are given.
template <class T>
struct GivenJoints {
  const T *rotations, *rest;

  GEOMOPS_INLINE void read(int64_t place, Joint<T>& joint) const {
    // All loads come before the stores, which the compiler must assume could change them.
    const T* source = rotations + 9 * place;
    const Vec3<T> rows[3] = {read3<T>(source), read3<T>(source + 3), read3<T>(source + 6)};
    write3(joint.rest, read3<T>(rest + 3 * place));
    for (int i = 0; i < 3; ++i) write3(joint.rotation + 3 * i, rows[i]);
  }
};

template <class T>
void kinematic_chain(const Tensor& rotations, const Tensor& rest, const Tensor& links, const Tensor& levels,
                     const Tensor& scratch, const Tensor& posed, const Tensor& transforms) {
  const Chain<T> chain(links, levels, scratch);
  const GivenJoints<T> given{rotations.data<T>(), rest.data<T>()};
  T *positions = posed.output<T>(), *motions = transforms.output<T>();
  chain.launch(
      rest.items(2), 60, GEOMOPS_BODY(Team team, int64_t item) {
        Joint<T>* all = chain.joints_of(team, item);
        const int64_t first = item * chain.joints;
        const auto read = [&](int j, Joint<T>& joint) { given.read(first + j, joint); };
        chain.compose(team, all, read, positions + 3 * first, motions + 16 * first);
      });
}

template <class T>
void kinematic_chain_backward(const Tensor& rotations, const Tensor& rest, const Tensor& links,
                              const Tensor& levels, const Tensor& scratch, const Tensor& grad_posed,
                              const Tensor& grad_transforms, const Tensor& grad_rotations,
                              const Tensor& grad_rest) {
  const Chain<T> chain(links, levels, scratch);
  const GivenJoints<T> given{rotations.data<T>(), rest.data<T>()};
  const T *by_posed = grad_posed.data<T>(), *by_transforms = grad_transforms.data<T>();
  T *by_rotations = grad_rotations.output<T>(), *by_rest = grad_rest.output<T>();
  chain.launch(
      rest.items(2), 200, GEOMOPS_BODY(Team team, int64_t item) {
        Joint<T>* all = chain.joints_of(team, item);
        const int64_t first = item * chain.joints;
        chain.compose(team, all, [&](int j, Joint<T>& joint) {
          given.read(first + j, joint);
          Chain<T>::read_upstream(by_posed, by_transforms, first + j, joint);
        });
        chain.pull_back(team, all);
        team.each(chain.joints, [&](int j) {
          for (int k = 0; by_rotations && k < 9; ++k) by_rotations[9 * (first + j) + k] = all[j].rotation[k];
          if (by_rest) write3(by_rest + 3 * (first + j), read3<T>(all[j].rest));
        });
      });
}

// Skeletons whose rotations come from an axis-angle pose, and whose rest positions are linear in the betas.
template <class T>
struct BodyJoints {
  using Rotation = AxisAngleToMatrix<T>;
  const T *pose, *betas, *pose_mean, *joint_template, *joint_basis;
  int64_t joints, coefficients;

  BodyJoints(const Tensor& pose_tensor, const Tensor& beta_tensor, const Tensor& mean_tensor,
             const Tensor& template_tensor, const Tensor& basis_tensor)
      : pose(pose_tensor.data<T>()),
        betas(beta_tensor.data<T>()),
        pose_mean(mean_tensor.data<T>()),
        joint_template(template_tensor.data<T>()),
        joint_basis(basis_tensor.data<T>()),
        joints(template_tensor.size(0)),
        coefficients(beta_tensor.size(-1)) {}

  // An item's features are R - I of each joint but the first, and then its betas.
  GEOMOPS_INLINE int64_t features() const { return 9 * (joints - 1) + coefficients; }

  GEOMOPS_INLINE void axis_angle(int64_t item, int joint, T (&vector)[3]) const {
    for (int k = 0; k < 3; ++k)
      vector[k] = pose[3 * (item * joints + joint) + k] + (pose_mean ? pose_mean[3 * joint + k] : 0);
  }

  // Also calls more(joint), for whatever else a kernel reads.
  template <class More>
  GEOMOPS_INLINE void read(Team team, int64_t item, Joint<T>* all, More more) const {
    // Whole warps take one kind of work each, so that both kinds run at once.
    const int turns = round_up(joints, 32);
    team.each(turns + joints, [&](int task) {
      if (task < joints) {
        T vector[3];
        axis_angle(item, task, vector);
        convert<Rotation>(vector, all[task].rotation);
      } else if (task >= turns) {
        const int joint = task - turns;
        Vec3<T> sum{};
        GEOMOPS_DEVICE_UNROLL(8)
        for (int k = 0; k < int(coefficients); ++k)
          sum += read3<T>(joint_basis + 3 * (k * joints + joint)) * betas[item * coefficients + k];
        write3(all[joint].rest, sum + read3<T>(joint_template + 3 * joint));
        more(joint);
      }
    });
  }
};

template <class T>
void body_skeleton(const Tensor& pose, const Tensor& betas, const Tensor& translation,
                   const Tensor& pose_mean, const Tensor& joint_template, const Tensor& joint_basis,
                   const Tensor& links, const Tensor& levels, const Tensor& scratch, const Tensor& features,
                   const Tensor& posed, const Tensor& transforms) {
  const Chain<T> chain(links, levels, scratch);
  const BodyJoints<T> body(pose, betas, pose_mean, joint_template, joint_basis);
  const T* shifts = translation.data<T>();
  T *all_features = features.output<T>(), *positions = posed.output<T>(), *motions = transforms.output<T>();
  chain.launch(
      pose.items(1), 120 + 2 * body.coefficients, GEOMOPS_BODY(Team team, int64_t item) {
        Joint<T>* all = chain.joints_of(team, item);
        const Vec3<T> shift = shifts ? read3<T>(shifts + 3 * item) : Vec3<T>{};
        const int64_t first = item * chain.joints;
        const int turns = 9 * (chain.joints - 1);
        body.read(team, item, all, [](int) {});
        team.each(body.features(), [&](int i) {
          all_features[item * body.features() + i] = i < turns
                                                         ? all[1 + i / 9].rotation[i % 9] - (i % 9 % 4 == 0)
                                                         : body.betas[item * body.coefficients + i - turns];
        });
        chain.compose(team, all, [](int, Joint<T>&) {}, positions + 3 * first, motions + 16 * first, shift);
      });
}

template <class T>
void body_skeleton_backward(const Tensor& pose, const Tensor& betas, const Tensor& /* translation */,
                            const Tensor& pose_mean, const Tensor& joint_template, const Tensor& joint_basis,
                            const Tensor& links, const Tensor& levels, const Tensor& scratch,
                            const Tensor& grad_features, const Tensor& grad_posed,
                            const Tensor& grad_transforms, const Tensor& grad_pose, const Tensor& grad_betas,
                            const Tensor& grad_translation) {
  using Rotation = AxisAngleToMatrix<T>;
  const Chain<T> chain(links, levels, scratch);
  const BodyJoints<T> body(pose, betas, pose_mean, joint_template, joint_basis);
  const T *by_features = grad_features.data<T>(), *by_posed = grad_posed.data<T>(),
          *by_transforms = grad_transforms.data<T>();
  T *by_pose = grad_pose.output<T>(), *by_betas = grad_betas.output<T>(),
    *by_shifts = grad_translation.output<T>();
  chain.launch(
      pose.items(1), 400 + 4 * body.coefficients, GEOMOPS_BODY(Team team, int64_t item) {
        Joint<T>* all = chain.joints_of(team, item);
        const int64_t first = item * chain.joints;
        const auto by_feature = [&](int64_t i) {
          return by_features ? by_features[item * body.features() + i] : 0;
        };
        body.read(team, item, all,
                  [&](int j) { Chain<T>::read_upstream(by_posed, by_transforms, first + j, all[j]); });
        team.each_sum<T, 3, 32>(
            by_shifts ? 1 : 0,
            [&](int, int lane, int stride, T* sums) {
              for (int j = lane; j < chain.joints; j += stride)
                write3(sums, read3<T>(sums) + all[j].by_posed + all[j].by_motion.offset());
            },
            [&](int, int axis, T total) { by_shifts[3 * item + axis] = total; });
        chain.compose(team, all, [](int, Joint<T>&) {});
        chain.pull_back(team, all);
        team.each(by_pose ? kShares<Rotation> * chain.joints : 0, [&](int task) {
          const int j = task / kShares<Rotation>;
          T vector[3], by_rotation[9];
          body.axis_angle(item, j, vector);
          for (int k = 0; k < 9; ++k)
            by_rotation[k] = all[j].rotation[k] + (j ? by_feature(9 * (j - 1) + k) : 0);
          pull_back<Rotation>(vector, by_rotation, task % kShares<Rotation>, by_pose + 3 * (first + j));
        });
        team.each_sum<T, 1, 8>(
            by_betas ? body.coefficients : 0,
            [&](int k, int lane, int stride, T* sum) {
              for (int j = lane; j < chain.joints; j += stride)
                *sum += dot(read3<T>(body.joint_basis + 3 * (k * body.joints + j)), read3<T>(all[j].rest));
            },
            [&](int k, int, T total) {
              by_betas[item * body.coefficients + k] = total + by_feature(9 * (body.joints - 1) + k);
            });
      });
}

GEOMOPS_REAL_KERNEL(convert_joints);
GEOMOPS_REAL_KERNEL(kinematic_chain);
GEOMOPS_REAL_KERNEL(kinematic_chain_backward);
GEOMOPS_REAL_KERNEL(body_skeleton);
GEOMOPS_REAL_KERNEL(body_skeleton_backward);

}  // namespace geomops
