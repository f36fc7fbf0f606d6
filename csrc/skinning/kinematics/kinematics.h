// The kernels of rotations, of the chain, and of a body's skeleton, for both devices.
#pragma once

#include "skinning/kinematics/chain.h"
#include "skinning/kinematics/rotations.h"

namespace geomops {

// Fills `target` with the conversions, or, given `upstream`, with the gradient by the source.
template <class Conversion, class T>
void convert_each(const T* source, int64_t count, const T* upstream, T* target) {
  constexpr int kInputs = Conversion::kInputs, kOutputs = Conversion::kOutputs, kTasks = kPasses<Conversion>;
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

template <class T>
GEOMOPS_INLINE void read_rotation(const T* source, Joint<T>& joint) {
  // All loads come before the stores, which the compiler must assume could change them.
  const Vec3<T> rows[3] = {read3<T>(source), read3<T>(source + 3), read3<T>(source + 6)};
  for (int i = 0; i < 3; ++i) write3(joint.rotation + 3 * i, rows[i]);
}

// Skeletons whose rotations and rest positions are given.
template <class T>
struct GivenJoints {
  const T *rotations, *rest;

  GEOMOPS_INLINE void read(int64_t place, Joint<T>& joint) const {
    const Vec3<T> position = read3<T>(rest + 3 * place);
    read_rotation(rotations + 9 * place, joint);
    write3(joint.rest, position);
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

// Skeletons whose rest positions are linear in the betas and the expression. Their rotations are given, or
// come from an axis-angle pose.
template <class T>
struct BodyJoints {
  using Rotation = AxisAngleToMatrix<T>;
  const T *betas, *expression, *pose, *rotations, *pose_mean, *joint_template, *joint_basis;
  int64_t joints, num_betas, num_expressions, expression_start, num_pose_features;

  BodyJoints(const Tensor& beta_tensor, const Tensor& expression_tensor, const Tensor& pose_tensor,
             const Tensor& rotation_tensor, const Tensor& mean_tensor, const Tensor& template_tensor,
             const Tensor& basis_tensor, int64_t expression_start, bool pose_features)
      : betas(beta_tensor.data<T>()),
        expression(expression_tensor.data<T>()),
        pose(pose_tensor.data<T>()),
        rotations(rotation_tensor.data<T>()),
        pose_mean(mean_tensor.data<T>()),
        joint_template(template_tensor.data<T>()),
        joint_basis(basis_tensor.data<T>()),
        joints(template_tensor.size(0)),
        num_betas(beta_tensor.size(-1)),
        num_expressions(expression_tensor ? expression_tensor.size(-1) : 0),
        expression_start(expression_start),
        num_pose_features(pose_features ? 9 * (joints - 1) : 0) {}

  // The coefficients are numbered through the betas, and then through the expression.
  GEOMOPS_INLINE int coefficients() const { return num_betas + num_expressions; }

  // Coefficient k of an item, in a pair of arrays that are shaped like the betas and the expression.
  template <class Number>
  GEOMOPS_INLINE Number* coefficient(Number* like_betas, Number* like_expression, int64_t item, int k) const {
    return k < num_betas ? like_betas + item * num_betas + k
                         : like_expression + item * num_expressions + k - num_betas;
  }

  // The (J, 3) directions in which coefficient k moves the joints.
  GEOMOPS_INLINE const T* directions(int k) const {
    return joint_basis + 3 * joints * (k < num_betas ? k : expression_start + k - num_betas);
  }

  // An item's features are its expression backwards, its pose features, and its betas.
  GEOMOPS_INLINE int64_t first_pose_feature(int64_t item) const {
    return item * (coefficients() + num_pose_features) + num_expressions;
  }
  GEOMOPS_INLINE int64_t feature_of_coefficient(int64_t item, int k) const {
    return first_pose_feature(item) + (k < num_betas ? num_pose_features + k : num_betas - 1 - k);
  }

  GEOMOPS_INLINE void axis_angle(int64_t item, int joint, T (&vector)[3]) const {
    for (int k = 0; k < 3; ++k)
      vector[k] = pose[3 * (item * joints + joint) + k] + (pose_mean ? pose_mean[3 * joint + k] : 0);
  }

  // Gives each joint its rotation and rest position, and calls more(joint) for whatever else a kernel reads.
  template <class More>
  GEOMOPS_INLINE void read(Team team, int64_t item, Joint<T>* all, More more) const {
    // Whole warps take either rotations or positions, so that the two run at once.
    const int rotation_tasks = round_up(joints, 32);
    team.each(rotation_tasks + joints, [&](int task) {
      if (task >= rotation_tasks) {
        const int joint = task - rotation_tasks;
        Vec3<T> sum = shift_of(joint, betas + item * num_betas, num_betas, 0);
        if (expression)
          sum += shift_of(joint, expression + item * num_expressions, num_expressions, expression_start);
        write3(all[joint].rest, sum + read3<T>(joint_template + 3 * joint));
        more(joint);
      } else if (task < joints && rotations) {
        read_rotation(rotations + 9 * (item * joints + task), all[task]);
      } else if (task < joints) {
        T vector[3];
        axis_angle(item, task, vector);
        convert<Rotation>(vector, all[task].rotation);
      }
    });
  }

 private:
  GEOMOPS_INLINE Vec3<T> shift_of(int joint, const T* amounts, int count, int64_t first_row) const {
    Vec3<T> sum{};
    GEOMOPS_DEVICE_UNROLL(8)
    for (int k = 0; k < count; ++k)
      sum += read3<T>(joint_basis + 3 * ((first_row + k) * joints + joint)) * amounts[k];
    return sum;
  }
};

template <class T>
void body_skeleton(const Tensor& betas, const Tensor& expression, const Tensor& pose, const Tensor& rotations,
                   const Tensor& translation, const Tensor& pose_mean, const Tensor& joint_template,
                   const Tensor& joint_basis, const Tensor& links, const Tensor& levels,
                   int64_t expression_start, bool pose_features, const Tensor& scratch,
                   const Tensor& features, const Tensor& posed, const Tensor& transforms) {
  const Chain<T> chain(links, levels, scratch);
  const BodyJoints<T> body(betas, expression, pose, rotations, pose_mean, joint_template, joint_basis,
                           expression_start, pose_features);
  const T* shifts = translation.data<T>();
  T *all_features = features.output<T>(), *positions = posed.output<T>(), *motions = transforms.output<T>();
  chain.launch(
      betas.items(1), 120 + 2 * body.coefficients(), GEOMOPS_BODY(Team team, int64_t item) {
        Joint<T>* all = chain.joints_of(team, item);
        const Vec3<T> shift = shifts ? read3<T>(shifts + 3 * item) : Vec3<T>{};
        const int64_t first = item * chain.joints;
        body.read(team, item, all, [](int) {});
        team.each(body.num_pose_features + body.coefficients(), [&](int i) {
          const int k = i - body.num_pose_features;
          if (k < 0) {
            const bool is_diagonal = i % 9 % 4 == 0;
            all_features[body.first_pose_feature(item) + i] = all[1 + i / 9].rotation[i % 9] - is_diagonal;
          } else {
            all_features[body.feature_of_coefficient(item, k)] =
                *body.coefficient(body.betas, body.expression, item, k);
          }
        });
        chain.compose(team, all, [](int, Joint<T>&) {}, positions + 3 * first, motions + 16 * first, shift);
      });
}

template <class T>
void body_skeleton_backward(const Tensor& betas, const Tensor& expression, const Tensor& pose,
                            const Tensor& rotations, const Tensor& /* translation */, const Tensor& pose_mean,
                            const Tensor& joint_template, const Tensor& joint_basis, const Tensor& links,
                            const Tensor& levels, int64_t expression_start, bool pose_features,
                            const Tensor& scratch, const Tensor& grad_features, const Tensor& grad_posed,
                            const Tensor& grad_transforms, const Tensor& grad_betas,
                            const Tensor& grad_expression, const Tensor& grad_pose,
                            const Tensor& grad_rotations, const Tensor& grad_translation) {
  using Rotation = AxisAngleToMatrix<T>;
  const Chain<T> chain(links, levels, scratch);
  const BodyJoints<T> body(betas, expression, pose, rotations, pose_mean, joint_template, joint_basis,
                           expression_start, pose_features);
  const T *by_features = grad_features.data<T>(), *by_posed = grad_posed.data<T>(),
          *by_transforms = grad_transforms.data<T>();
  T *by_betas = grad_betas.output<T>(), *by_expression = grad_expression.output<T>(),
    *by_pose = grad_pose.output<T>(), *by_rotations = grad_rotations.output<T>(),
    *by_shifts = grad_translation.output<T>();
  // The coefficients that want a gradient are one range, as the betas come before the expression.
  const int first_wanted = by_betas ? 0 : body.num_betas,
            wanted = (by_expression ? body.coefficients() : body.num_betas) - first_wanted;
  chain.launch(
      betas.items(1), 400 + 4 * body.coefficients(), GEOMOPS_BODY(Team team, int64_t item) {
        Joint<T>* all = chain.joints_of(team, item);
        const int64_t first = item * chain.joints;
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
        // A rotation acts through the chain, and through the pose features unless it is the root's.
        const int passes = by_pose ? kPasses<Rotation> : 1;
        team.each(by_pose || by_rotations ? passes * chain.joints : 0, [&](int task) {
          const int j = by_pose ? task / kPasses<Rotation> : task;
          const bool has_features = by_features && body.num_pose_features && j;
          T vector[3], by_rotation[9];
          for (int k = 0; k < 9; ++k) {
            by_rotation[k] =
                all[j].rotation[k] +
                (has_features ? by_features[body.first_pose_feature(item) + 9 * (j - 1) + k] : 0);
          }
          if (by_pose) {
            body.axis_angle(item, j, vector);
            pull_back<Rotation>(vector, by_rotation, task % kPasses<Rotation>, by_pose + 3 * (first + j));
          } else {
            for (int k = 0; k < 9; ++k) by_rotations[9 * (first + j) + k] = by_rotation[k];
          }
        });
        team.each_sum<T, 1, 8>(
            wanted,
            [&](int task, int lane, int stride, T* sum) {
              const T* directions = body.directions(first_wanted + task);
              for (int j = lane; j < chain.joints; j += stride)
                *sum += dot(read3<T>(directions + 3 * j), read3<T>(all[j].rest));
            },
            [&](int task, int, T total) {
              const int k = first_wanted + task;
              *body.coefficient(by_betas, by_expression, item, k) =
                  total + (by_features ? by_features[body.feature_of_coefficient(item, k)] : 0);
            });
      });
}

GEOMOPS_REAL_KERNEL(convert_joints);
GEOMOPS_REAL_KERNEL(kinematic_chain);
GEOMOPS_REAL_KERNEL(kinematic_chain_backward);
GEOMOPS_REAL_KERNEL(body_skeleton);
GEOMOPS_REAL_KERNEL(body_skeleton_backward);

}  // namespace geomops
