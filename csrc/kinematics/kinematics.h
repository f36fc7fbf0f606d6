// Per-joint conversions and the kinematic chain. They are small, so one thread takes a joint or a skeleton.
#pragma once

#include "common/launch.h"
#include "common/vec3.h"

namespace geomops {

// A number with its derivatives by Count inputs, so that a conversion is written once for both passes.
template <int Count>
struct Dual {
  double value, slopes[Count ? Count : 1] = {};
  GEOMOPS_INLINE Dual(double value = 0) : value(value) {}

  // The result of a function of this and b, or of this alone, from its value and its derivatives.
  GEOMOPS_INLINE Dual with(Dual b, double result, double by_own, double by_b) const {
    Dual out = mapped(result, by_own);
    for (int k = 0; k < Count; ++k) out.slopes[k] += by_b * b.slopes[k];
    return out;
  }
  GEOMOPS_INLINE Dual mapped(double result, double slope) const {
    Dual out(result);
    for (int k = 0; k < Count; ++k) out.slopes[k] = slope * slopes[k];
    return out;
  }

  friend GEOMOPS_INLINE Dual operator+(Dual a, Dual b) { return a.with(b, a.value + b.value, 1, 1); }
  friend GEOMOPS_INLINE Dual operator-(Dual a, Dual b) { return a.with(b, a.value - b.value, 1, -1); }
  friend GEOMOPS_INLINE Dual operator*(Dual a, Dual b) {
    return a.with(b, a.value * b.value, b.value, a.value);
  }
};

template <class Number>
GEOMOPS_INLINE Number inverse_root(Number a) {
  const double result = 1 / sqrt(a.value);
  return a.mapped(result, -0.5 * result * result * result);
}

// The sum over n of (-square)^n / (2n + First)!, which is exact to rounding for a square below 16.
template <int First, int Terms, class Number>
GEOMOPS_INLINE Number alternating_series(Number square) {
  double coefficient = 1, value = 0, slope = 0;
  GEOMOPS_UNROLL
  for (int k = 2; k <= 2 * Terms - 2 + First; ++k) coefficient /= k;
  GEOMOPS_UNROLL
  for (int n = Terms - 1; n >= 0; --n) {
    slope = -value - square.value * slope, value = coefficient - square.value * value;
    coefficient *= (2 * n + First) * (2 * n + First - 1);
  }
  return square.mapped(value, slope);
}

// An axis-angle vector to its row-major rotation matrix.
template <class T>
struct AxisAngleToMatrix {
  static constexpr int kInputs = 3, kOutputs = 9, kSlopes = 3;

  template <class Number>
  static GEOMOPS_INLINE void convert(const Number (&r)[kInputs], Number (&out)[kOutputs]) {
    constexpr int kTerms = sizeof(T) == 4 ? 11 : 16;
    const Number square = r[0] * r[0] + r[1] * r[1] + r[2] * r[2];
    Number sine, versine;  // sin(angle) / angle and (1 - cos(angle)) / angle².
    if (square.value < 16) {
      sine = alternating_series<1, kTerms>(square), versine = alternating_series<2, kTerms>(square);
    } else {
      const Number inverse = inverse_root(square), angle = square * inverse;
      const double s = sin(angle.value), c = cos(angle.value);
      sine = angle.mapped(s, c) * inverse, versine = angle.mapped(1 - c, s) * inverse * inverse;
    }
    GEOMOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      const int j = (i + 1) % 3, k = (i + 2) % 3;
      out[4 * i] = 1 - versine * (r[j] * r[j] + r[k] * r[k]);
      out[3 * j + k] = versine * r[j] * r[k] - sine * r[i];
      out[3 * k + j] = versine * r[j] * r[k] + sine * r[i];
    }
  }
};

// A rigid row-major 4 x 4 matrix to a unit dual quaternion.
struct RigidToDualQuaternion {
  static constexpr int kInputs = 16, kOutputs = 8, kSlopes = 2;

  template <class Number>
  static GEOMOPS_INLINE void convert(const Number (&m)[kInputs], Number (&out)[kOutputs]) {
    // Row i of this matrix is the quaternion times 4 q_i. The largest row loses no digits.
    const Number wx = m[9] - m[6], wy = m[2] - m[8], wz = m[4] - m[1], xy = m[1] + m[4], xz = m[2] + m[8],
                 yz = m[6] + m[9];
    const Number rows[4][4] = {{1 + m[0] + m[5] + m[10], wx, wy, wz},
                               {wx, 1 + m[0] - m[5] - m[10], xy, xz},
                               {wy, xy, 1 - m[0] + m[5] - m[10], yz},
                               {wz, xz, yz, 1 - m[0] - m[5] + m[10]}};
    int best = 0;
    for (int i = 1; i < 4; ++i) best = rows[i][i].value > rows[best][best].value ? i : best;
    const Number* q = rows[best];
    const Number scale = inverse_root(q[0] * q[0] + q[1] * q[1] + q[2] * q[2] + q[3] * q[3]);
    for (int i = 0; i < 4; ++i) out[i] = q[i] * scale;
    const Vec3<Number> half{m[3] * 0.5, m[7] * 0.5, m[11] * 0.5}, real{out[1], out[2], out[3]};
    out[4] = 0 - dot(half, real);
    write3(out + 5, half * out[0] + cross(half, real));
  }
};

// With no Slopes this fills the outputs. Otherwise each task finds the gradient by so many inputs.
template <class Conversion, int Slopes, class T>
void convert_each(const T* source, int64_t count, const T* upstream, T* target) {
  constexpr int kInputs = Conversion::kInputs, kOutputs = Conversion::kOutputs,
                kTasks = Slopes ? kInputs / Slopes : 1;
  launch(
      count * kTasks, 40 * (1 + Slopes), GEOMOPS_BODY(int64_t task) {
        const int64_t joint = task / kTasks;
        Dual<Slopes> in[kInputs], out[kOutputs];
        GEOMOPS_UNROLL
        for (int k = 0; k < kInputs; ++k) {
          in[k] = source[joint * kInputs + k];
          for (int s = 0; s < Slopes; ++s) in[k].slopes[s] = k == task % kTasks * Slopes + s;
        }
        Conversion::convert(in, out);
        for (int k = 0; !Slopes && k < kOutputs; ++k) target[joint * kOutputs + k] = out[k].value;
        for (int s = 0; s < Slopes; ++s) {
          double sum = 0;
          for (int k = 0; k < kOutputs; ++k) sum += upstream[joint * kOutputs + k] * out[k].slopes[s];
          target[task * Slopes + s] = sum;
        }
      });
}

template <class Conversion, class T>
void convert_or_pull_back(const Tensor& source, const Tensor& upstream, const Tensor& out) {
  const auto run =
      upstream ? convert_each<Conversion, Conversion::kSlopes, T> : convert_each<Conversion, 0, T>;
  run(source.data<T>(), source.items(1), upstream.data<T>(), out.output<T>());
}

// The size of the last axis says which conversion is meant.
template <class T>
void convert_joints(const Tensor& source, const Tensor& upstream, const Tensor& out) {
  if (source.size(-1) == 3) return convert_or_pull_back<AxisAngleToMatrix<T>, T>(source, upstream, out);
  convert_or_pull_back<RigidToDualQuaternion, T>(source, upstream, out);
}

// The three rows of a rigid motion, each as a direction and an offset.
template <class T>
struct Motion {
  Vec3<T> rows[3], offset;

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

template <class T>
struct Chain {
  const T *rotations, *rest;
  const int32_t* links;  // (joint, parent) with parents first. A root's parent is -1.
  int64_t items, joints;

  Chain(const Tensor& rotation_tensor, const Tensor& rest_tensor, const Tensor& link_tensor)
      : rotations(rotation_tensor.data<T>()),
        rest(rest_tensor.data<T>()),
        links(link_tensor.data<int32_t>()),
        items(rest_tensor.items(2)),
        joints(link_tensor.size(0)) {}

  struct Link {
    int64_t joint, parent;  // Within the whole batch; the parent is negative for a root.
    Vec3<T> rest;
    Motion<T> own, above;  // The turn about the joint, and the parent's motion.
  };

  GEOMOPS_INLINE Link link(int64_t item, int64_t step, const T* transforms) const {
    const int64_t joint = item * joints + vmin<uint32_t>(links[2 * step], joints - 1);
    const int64_t parent = uint32_t(links[2 * step + 1]) < joints ? item * joints + links[2 * step + 1] : -1;
    const T* r = rotations + 9 * joint;
    Link result{joint,
                parent,
                read3<T>(rest + 3 * joint),
                {{read3<T>(r), read3<T>(r + 3), read3<T>(r + 6)}},
                {{{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}}};
    result.own.offset = result.rest - result.own.turn(result.rest);
    if (parent >= 0) result.above = Motion<T>::read(transforms + 16 * parent);
    return result;
  }

  GEOMOPS_INLINE void pose(int64_t item, T* transforms, T* posed) const {
    for (int64_t step = 0; step < joints; ++step) {
      const Link at = link(item, step, transforms);
      Motion<T> motion{{}, at.above.turn(at.own.offset) + at.above.offset};
      for (int i = 0; i < 3; ++i) motion.rows[i] = at.own.turn_back(at.above.rows[i]);
      motion.write(transforms + 16 * at.joint);
      if (posed) write3(posed + 3 * at.joint, at.above.turn(at.rest) + at.above.offset);
    }
  }
};

template <class T>
void kinematic_chain(const Tensor& rotations, const Tensor& rest, const Tensor& links, const Tensor& posed,
                     const Tensor& transforms) {
  const Chain<T> chain(rotations, rest, links);
  T *joints = posed.output<T>(), *motions = transforms.output<T>();
  launch(
      chain.items, 60.0 * chain.joints + 1,
      GEOMOPS_BODY(int64_t item) { chain.pose(item, motions, joints); });
}

// `transforms` is scratch. `grad_transforms` holds the upstream gradient, and is used up.
template <class T>
void kinematic_chain_backward(const Tensor& rotations, const Tensor& rest, const Tensor& links,
                              const Tensor& transforms, const Tensor& grad_posed,
                              const Tensor& grad_transforms, const Tensor& grad_rotations,
                              const Tensor& grad_rest) {
  const Chain<T> chain(rotations, rest, links);
  const T* by_posed = grad_posed.data<T>();
  T *motions = transforms.data<T>(), *by_motions = grad_transforms.data<T>(),
    *by_rotations = grad_rotations.data<T>(), *by_rest = grad_rest.data<T>();
  launch(
      chain.items, 200.0 * chain.joints + 1, GEOMOPS_BODY(int64_t item) {
        chain.pose(item, motions, nullptr);
        for (int64_t step = chain.joints - 1; step >= 0; --step) {
          const auto at = chain.link(item, step, motions);
          const Motion<T> by = Motion<T>::read(by_motions + 16 * at.joint);
          const Vec3<T> by_joint = by_posed ? read3<T>(by_posed + 3 * at.joint) : Vec3<T>{},
                        by_own_offset = at.above.turn_back(by.offset);
          for (int i = 0; i < 3; ++i) {
            write3(by_rotations + 9 * at.joint + 3 * i,
                   by.turn_back({at.above.rows[0][i], at.above.rows[1][i], at.above.rows[2][i]}) -
                       at.rest * by_own_offset[i]);
          }
          write3(by_rest + 3 * at.joint,
                 by_own_offset - at.own.turn_back(by_own_offset) + at.above.turn_back(by_joint));
          if (at.parent < 0) continue;
          Motion<T> by_parent = Motion<T>::read(by_motions + 16 * at.parent);
          for (int i = 0; i < 3; ++i)
            by_parent.rows[i] +=
                at.own.turn(by.rows[i]) + at.own.offset * by.offset[i] + at.rest * by_joint[i];
          by_parent.offset += by.offset + by_joint;
          by_parent.write(by_motions + 16 * at.parent);
        }
      });
}

GEOMOPS_REAL_KERNEL(convert_joints);
GEOMOPS_REAL_KERNEL(kinematic_chain);
GEOMOPS_REAL_KERNEL(kinematic_chain_backward);

}  // namespace geomops
