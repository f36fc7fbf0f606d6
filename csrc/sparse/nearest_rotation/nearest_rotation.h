// The rotation nearest to each 3 x 3 matrix. geomops/reference/sparse/nearest_rotation.py gives the
// iteration.
#pragma once

#include "common/launch.h"
#include "common/vec3.h"

namespace geomops {
namespace {

template <class T>
struct Matrix {
  Vec3<T> rows[3];

  static GEOMOPS_INLINE Matrix read(const T* at) {
    return {{read3<T>(at), read3<T>(at + 3), read3<T>(at + 6)}};
  }
  GEOMOPS_INLINE Vec3<T> cofactors(int i) const { return cross(rows[(i + 1) % 3], rows[(i + 2) % 3]); }
  GEOMOPS_INLINE T square() const {
    return dot(rows[0], rows[0]) + dot(rows[1], rows[1]) + dot(rows[2], rows[2]);
  }
  GEOMOPS_INLINE void scale(T factor) {
    for (Vec3<T>& row : rows) row = row * factor;
  }
  // Divides by the largest entry, so that no square overflows, and returns the factor.
  GEOMOPS_INLINE T scale_to_one() {
    const T factor = inverse_or_zero(vmax(max_abs(rows[0]), vmax(max_abs(rows[1]), max_abs(rows[2]))));
    return scale(factor), factor;
  }
};

}  // namespace

template <class T>
void nearest_rotation(const Tensor& matrices, int steps, const Tensor& rotations) {
  const T* in = matrices.data<T>();
  T* out = rotations.output<T>();
  launch(
      matrices.items(2), 300, GEOMOPS_BODY(int64_t i) {
        Matrix<T> x = Matrix<T>::read(in + 9 * i);
        x.scale_to_one();
        bool is_last = false;
        for (int step = 0;; ++step) {
          x.scale(inverse_or_zero(vsqrt(x.square() / 3)));
          if (is_last || step == steps) break;
          const Matrix<T> cofactors{{x.cofactors(0), x.cofactors(1), x.cofactors(2)}};
          // A step squares the distance from a rotation, whose cofactors are itself.
          T distance_square = 0;
          for (int k = 0; k < 3; ++k) {
            distance_square += dot(x.rows[k] - cofactors.rows[k], x.rows[k] - cofactors.rows[k]);
            x.rows[k] += cofactors.rows[k];
          }
          is_last = !(distance_square > kEpsilon<T>);
        }
        for (int k = 0; k < 3; ++k) write3(out + 9 * i + 3 * k, x.rows[k]);
      });
}

// With S = R P, a change dS turns R by the ω for which (trace(P) - P) ω is the axial vector of the matrix
// Rᵀ dS - dSᵀ R.
template <class T>
void nearest_rotation_backward(const Tensor& matrices, const Tensor& rotations, const Tensor& upstream,
                               const Tensor& grad_matrices) {
  const T *in = matrices.data<T>(), *found = rotations.data<T>(), *by_rotation = upstream.data<T>();
  T* out = grad_matrices.output<T>();
  launch(
      matrices.items(2), 100, GEOMOPS_BODY(int64_t i) {
        Matrix<T> s = Matrix<T>::read(in + 9 * i);
        const Matrix<T> r = Matrix<T>::read(found + 9 * i), g = Matrix<T>::read(by_rotation + 9 * i);
        const T factor = s.scale_to_one();
        Symmetric<T> p{};
        Vec3<T> torque{};
        for (int k = 0; k < 3; ++k) p.add_outer(r.rows[k], s.rows[k]), torque += cross(g.rows[k], r.rows[k]);
        const Symmetric<T> stiffness{Vec3<T>{1, 1, 1} * p.trace() - p.diagonal, -p.off};
        const Matrix<T> k{{stiffness.row(0), stiffness.row(1), stiffness.row(2)}};
        const Vec3<T> turn =
            Vec3<T>{dot(k.cofactors(0), torque), dot(k.cofactors(1), torque), dot(k.cofactors(2), torque)} *
            (factor * inverse_or_zero(dot(k.rows[0], k.cofactors(0))));
        for (int row = 0; row < 3; ++row) write3(out + 9 * i + 3 * row, cross(r.rows[row], turn));
      });
}

GEOMOPS_REAL_KERNEL(nearest_rotation);
GEOMOPS_REAL_KERNEL(nearest_rotation_backward);

}  // namespace geomops
