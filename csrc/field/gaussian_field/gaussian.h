// One Gaussian w exp(-|A (x - mean)|² / 2): how it is made from its parameters, evaluated and differentiated.
// N is a number, lanes of numbers, or a dual of either. A 2D Gaussian is a 3D one in the plane z = 0.
#pragma once

#include "common/tensor.h"
#include "field/dual.h"

#ifndef __CUDACC__
#include "common/exp_log.h"
#endif

namespace geomops {

constexpr double kHalvingsPerSquare = 0.72134752044448170368;  // exp(-q / 2) = 2^(-q · this)

// Puts a number in every lane. Plain lanes drop the tangent of a dual.
template <class Lanes, class N>
GEOMOPS_INLINE Lanes spread(N x) {
  if constexpr (kIsDual<Lanes>) {
    using V = decltype(Lanes::value);
    return {splat<V>(x.value), splat<V>(x.tangent)};
  } else {
    return splat<Lanes>(value_of(x));
  }
}

// Returns exp(-square / 2), or 0 in place of a subnormal float, which would slow the sums.
template <class N>
GEOMOPS_INLINE N falloff(N square) {
  if constexpr (kIsDual<N>) {
    const auto value = falloff(square.value);
    return {value, value * square.tangent * Real<N>(-0.5)};
  } else {
    N power = square * Real<N>(-kHalvingsPerSquare);
#ifndef __CUDACC__
    return vexp2(power);
#else
#ifdef __CUDA_ARCH__
    if constexpr (std::is_same_v<N, float>) {
      asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
      return power;
    }
#endif
    return std::exp2(power);
#endif
  }
}

template <class N>
struct alignas(alignof(N) > 16 ? alignof(N) : 16) Gaussian {
  N mean[3], weight, factor[3][3];
  // |A d|² is at least this times |d|². It is 0 if a parameter is not finite, so that culling hides no NaN.
  Real<N> least_precision;
};

// The sums of e, e y and e y offsetᵀ over points, for y = A offset and e = upstream · falloff.
template <class N>
struct Moments {
  static constexpr int kCount = 13;
  N sums[kCount];

  GEOMOPS_INLINE N& first(int i) { return sums[1 + i]; }
  GEOMOPS_INLINE N& second(int i, int j) { return sums[4 + 3 * i + j]; }
  GEOMOPS_INLINE void add(const Moments& other) {
    for (int k = 0; k < kCount; ++k) sums[k] += other.sums[k];
  }
};

// The terms of one Gaussian at one point. The Gaussian's numbers P may be plain where the point's are dual.
template <int Axes, class N>
struct Pair {
  N offset[Axes], whitened[Axes], density;

  template <class P>
  GEOMOPS_INLINE Pair(const Gaussian<P>& gaussian, const N (&point)[Axes]) {
    N square{};
    GEOMOPS_UNROLL
    for (int j = 0; j < Axes; ++j) offset[j] = point[j] - gaussian.mean[j];
    GEOMOPS_UNROLL
    for (int i = 0; i < Axes; ++i) {
      whitened[i] = offset[0] * gaussian.factor[i][0];
      GEOMOPS_UNROLL
      for (int j = 1; j < Axes; ++j) whitened[i] += offset[j] * gaussian.factor[i][j];
      square = i ? square + whitened[i] * whitened[i] : whitened[i] * whitened[i];
    }
    density = falloff(square);
  }

  template <class Upstream>
  GEOMOPS_INLINE void add_to(Moments<N>& moments, Upstream upstream) const {
    const N term = density * upstream;
    moments.sums[0] += term;
    GEOMOPS_UNROLL
    for (int i = 0; i < Axes; ++i) {
      const N scaled = whitened[i] * term;
      moments.first(i) += scaled;
      GEOMOPS_UNROLL
      for (int j = 0; j < Axes; ++j) moments.second(i, j) += scaled * offset[j];
    }
  }

  // The derivative of the Gaussian's value by coordinate j of the point.
  template <class P>
  GEOMOPS_INLINE N slope(const Gaussian<P>& gaussian, int j) const {
    N sum = whitened[0] * gaussian.factor[0][j];
    GEOMOPS_UNROLL
    for (int i = 1; i < Axes; ++i) sum += whitened[i] * gaussian.factor[i][j];
    return -(sum * (density * gaussian.weight));
  }
};

// A slot numbers one scalar parameter of a Gaussian. A 3 x 3 covariance takes those of scales and rotations.
enum Slot { kMean = 0, kWeight = 3, kShape = 4, kRotation = 7, kSlots = 13 };

// The tensors that define the Gaussians, or their directions or gradients. Any may be absent.
template <class T>
struct Parameters {
  T *means, *shapes, *rotations, *weights;
  int axes;
  bool from_covariances;

  Parameters like(const Tensor& mean_tensor, const Tensor& shape_tensor, const Tensor& rotation_tensor,
                  const Tensor& weight_tensor) const {
    return {mean_tensor.data<T>(),
            shape_tensor.data<T>(),
            rotation_tensor.data<T>(),
            weight_tensor.data<T>(),
            axes,
            from_covariances};
  }

  static Parameters of(const Tensor& means, const Tensor& shapes, const Tensor& rotations,
                       const Tensor& weights) {
    return Parameters{nullptr, nullptr, nullptr, nullptr, int(means.size(-1)), shapes.ndim > means.ndim}.like(
        means, shapes, rotations, weights);
  }

  GEOMOPS_INLINE bool any() const { return means || shapes || rotations || weights; }

  // Returns null if there is no such parameter.
  GEOMOPS_INLINE T* find(int64_t index, int slot) const {
    const auto within = [&](T* array, int size, int k) {
      return array && k < size ? array + index * size + k : nullptr;
    };
    if (slot < kWeight) return within(means, axes, slot);
    if (slot == kWeight) return within(weights, 1, 0);
    const int row = (slot - kShape) / 3, column = (slot - kShape) % 3;
    if (from_covariances) return column < axes ? within(shapes, axes * axes, row * axes + column) : nullptr;
    return row == 0 ? within(shapes, axes, column) : within(rotations, axes == 3 ? 4 : 1, slot - kRotation);
  }
};

// Computes A with AᵀA = Σ⁻¹. parameter(slot, fallback) reads a slot, or gives the fallback if it is absent.
template <class T, class N, class Read>
GEOMOPS_INLINE void make_factor(const Parameters<T>& layout, Read parameter, N (&factor)[3][3]) {
  using R = Real<N>;
  const N zero{}, one = constant<N>(1);
  const auto set_row = [&](int i, N x, N y, N z, N scale) {
    factor[i][0] = x * scale, factor[i][1] = y * scale, factor[i][2] = z * scale;
  };
  if (layout.from_covariances) {
    const auto entry = [&](int i, int j) {
      return (parameter(kShape + 3 * i + j, i == j) + parameter(kShape + 3 * j + i, i == j)) * R(0.5);
    };
    // A is the inverse of the Cholesky factor.
    const N a = inverse_root(entry(0, 0)), below = entry(1, 0) * a,
            b = inverse_root(entry(1, 1) - below * below);
    const N first = entry(2, 0) * a, second = (entry(2, 1) - first * below) * b;
    set_row(0, one, zero, zero, a);
    set_row(1, -(below * a), one, zero, b);
    set_row(2, -(first * a + second * factor[1][0]), -(second * b), one,
            inverse_root(entry(2, 2) - first * first - second * second));
    return;
  }
  const auto inverse_scale = [&](int i) { return reciprocal(parameter(kShape + i, 1)); };
  if (layout.rotations && layout.axes == 3) {
    N w = parameter(kRotation, 1), x = parameter(kRotation + 1, 0), y = parameter(kRotation + 2, 0),
      z = parameter(kRotation + 3, 0);
    // For a quaternion of length √2, the matrix needs no factors of 2.
    const N scale = inverse_root((w * w + x * x + y * y + z * z) * R(0.5));
    w = w * scale, x = x * scale, y = y * scale, z = z * scale;
    set_row(0, one - y * y - z * z, x * y + w * z, x * z - w * y, inverse_scale(0));
    set_row(1, x * y - w * z, one - x * x - z * z, y * z + w * x, inverse_scale(1));
    set_row(2, x * z + w * y, y * z - w * x, one - x * x - y * y, inverse_scale(2));
    return;
  }
  N sine = zero, cosine = one;
  if (layout.rotations) sine_and_cosine(parameter(kRotation, 0), sine, cosine);
  set_row(0, cosine, sine, zero, inverse_scale(0));
  set_row(1, -sine, cosine, zero, inverse_scale(1));
  set_row(2, zero, zero, one, inverse_scale(2));
}

template <class T>
struct Gaussians {
  Parameters<T> values, directions;

  template <class N>
  GEOMOPS_INLINE N parameter(int64_t index, int slot, Real<N> fallback) const {
    const T* value = values.find(index, slot);
    return value ? read_number<N>(value, directions.find(index, slot), 0) : constant<N>(fallback);
  }

  // Returns an upper bound on the eigenvalues of Σ.
  GEOMOPS_INLINE T largest_variance(int64_t index) const {
    const auto shape = [&](int k) GEOMOPS_LAMBDA { return vabs(parameter<T>(index, kShape + k, 0)); };
    T largest = 0;
    GEOMOPS_UNROLL
    for (int i = 0; i < 3; ++i) {
      T bound = values.from_covariances ? 0 : shape(i) * shape(i);
      for (int j = 0; j < 3 && values.from_covariances; ++j)
        bound += (shape(3 * i + j) + shape(3 * j + i)) / 2;
      largest = vmax(largest, bound);
    }
    return largest;
  }

  // A degenerate Gaussian has NaN as the first entry of its factor.
  template <class N>
  GEOMOPS_INLINE Gaussian<N> make(int64_t index) const {
    Gaussian<N> result;
    make_factor(
        values, [&](int slot, T fallback) { return parameter<N>(index, slot, fallback); }, result.factor);
    result.weight = parameter<N>(index, kWeight, 1);
    bool is_usable = is_finite(value_of(result.weight));
    for (int i = 0; i < 3; ++i) {
      const N* row = result.factor[i];
      const T size = vabs(value_of(row[0])) + vabs(value_of(row[1])) + vabs(value_of(row[2]));
      if (!(size > 0 && is_finite(size))) result.factor[0][0] = constant<N>(kNaN<T>), is_usable = false;
      result.mean[i] = parameter<N>(index, kMean + i, 0);
      is_usable &= is_finite(value_of(result.mean[i]));
    }
    result.least_precision = is_usable ? vmin(1 / largest_variance(index), kHuge<T>) : 0;
    return result;
  }

  // Returns the gradient of a parameter that exists.
  template <class N>
  GEOMOPS_INLINE N gradient(int64_t index, int slot, const Gaussian<N>& gaussian, Moments<N> moments) const {
    if (slot == kWeight) return moments.sums[0];
    if (slot > kWeight) return shape_gradient(index, T(slot), gaussian.weight, moments);
    N sum{};
    for (int i = 0; i < 3; ++i) {
      const N* row = gaussian.factor[i];
      sum += (slot == 0 ? row[0] : slot == 1 ? row[1] : row[2]) * moments.first(i);
    }
    return gaussian.weight * sum;
  }

  // The gradient of one slot of the shape or the rotation in each lane. A dual with a unit tangent gives the
  // factor's derivative.
  template <class V, class N>
  GEOMOPS_INLINE Number<V, kIsDual<N>> shape_gradient(int64_t index, V slots, N weight,
                                                      Moments<N> moments) const {
    using Lanes = Number<V, kIsDual<N>>;
    const auto seeded = [&](int slot, T fallback) {
      const V seed = slots == T(slot) ? splat<V>(1) : V{};
      return Dual<Lanes>{spread<Lanes>(parameter<N>(index, slot, fallback)), number<kIsDual<N>>(seed, V{})};
    };
    Dual<Lanes> factor[3][3];
    make_factor(values, seeded, factor);
    Lanes sum{};
    for (int k = 0; k < 9; ++k)
      sum += factor[k / 3][k % 3].tangent * spread<Lanes>(moments.second(k / 3, k % 3));
    return -(spread<Lanes>(weight) * sum);
  }
};

}  // namespace geomops
