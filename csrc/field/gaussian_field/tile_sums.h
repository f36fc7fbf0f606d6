// The inner loop of the forward pass on CPU: adds Gaussians to the values at a tile of points.
#pragma once

#include "field/gaussian_field/gaussian.h"

namespace geomops {

// Givens rotations of its rows make A upper triangular. That keeps |A d|, which is all that a value needs,
// and saves a third of the products.
template <int Axes, class T>
void make_triangular(T (&factor)[3][3]) {
  for (int pivot = 0; pivot < Axes; ++pivot) {
    for (int row = pivot + 1; row < Axes; ++row) {
      T *upper = factor[pivot], *lower = factor[row];
      if (lower[pivot] == 0) continue;
      // No square of a float leaves a double's range, and the library's care would cost more than all the
      // rest.
      const double a = upper[pivot], b = lower[pivot];
      const T length = std::is_same_v<T, float> ? std::sqrt(a * a + b * b) : std::hypot(a, b),
              cosine = upper[pivot] / length, sine = lower[pivot] / length;
      upper[pivot] = length, lower[pivot] = 0;
      for (int j = pivot + 1; j < Axes; ++j)
        lower[j] = cosine * lower[j] - sine * std::exchange(upper[j], cosine * upper[j] + sine * lower[j]);
    }
  }
}

constexpr int kLeastPower = -2000;  // It underflows in either precision.

// Returns sum + weight · 2^power, for a power from kLeastPower to 0. As in vexp2, a subnormal counts as 0.
template <class V>
GEOMOPS_INLINE V add_power_of_two(V sum, V weight, V power) {
#if defined(__AVX2__) && !defined(GEOMOPS_AVX512)
  if constexpr (std::is_same_v<V, Vec<float, 8>>) {
    // A table of 2^(k/8) and a cubic that carries the weight take 4 products, where vexp2 would take 7.
    constexpr float kRounder = 3 << 19;  // Adding it leaves 8 · power, rounded, in the lowest bits.
    const V table = {1,           1.09050773f, 1.18920712f, 1.29683955f,
                     1.41421356f, 1.54221083f, 1.68179283f, 1.83400809f};
    using Unsigned = Vec<uint32_t, 8>;
    const Unsigned less_index = Unsigned(table) - (Unsigned{0, 1, 2, 3, 4, 5, 6, 7} << 20);
    const V rounded = power + kRounder, rest = power - (rounded - kRounder);
    const V scale = V(Unsigned(_mm256_permutevar8x32_epi32(__m256i(less_index), __m256i(rounded))) +
                      (Unsigned(rounded) << 20));
    return sum + (power < -125 ? V{} : scale) *
                     (weight + rest * (weight * 0.69314718f +
                                       rest * (weight * 0.2402576f + rest * (weight * 0.0555094f))));
  }
#endif
  return sum + weight * vexp2(power);
}

// Each Gaussian's exponents are computed beside the exponentials of the one before. The two chains of
// operations are independent, and keep more of the processor's units busy than one long chain would.
template <class V, int Axes, int MostVectors>
class TileSums {
 public:
  V sums[MostVectors];

  TileSums(const V (*points)[Axes], int vectors) : points_(points), vectors_(vectors) {
    std::fill_n(sums, vectors, V{}), std::fill_n(run_, vectors, V{});
  }

  // Its factor must be upper triangular.
  GEOMOPS_INLINE void add(const Gaussian<V>& gaussian) {
    in_run_++ ? step<true, true>(gaussian) : step<false, true>(gaussian);
    weight_ = gaussian.weight;
    if (in_run_ == kLongestRun) end_run();
  }

  // Brings `sums` up to date.
  __attribute__((noinline)) void end_run() {
    if (std::exchange(in_run_, 0) == 0) return;
    step<true, false>(Gaussian<V>{});
    for (int v = 0; v < vectors_; ++v) sums[v] += std::exchange(run_[v], V{});
  }

 private:
  static constexpr int kLongestRun =
      256;  // Short runs are summed apart, so that a long list loses no digits.

  template <bool kAddsLast, bool kStartsNext>
  GEOMOPS_INLINE void step(const Gaussian<V>& next) {
    constexpr Lane<V> kRootOfHalvings = 0.84932180028801904272;  // Its square is kHalvingsPerSquare.
    V factor[Axes][Axes];
    unroll<Axes * Axes>([&](auto k) GEOMOPS_LAMBDA {
      factor[k / Axes][k % Axes] = next.factor[k / Axes][k % Axes] * kRootOfHalvings;
    });
    const auto add_last = [&, weight = kAddsLast ? weight_ : V{}](int v) GEOMOPS_LAMBDA {
      if (kAddsLast) run_[v] = add_power_of_two(run_[v], weight, powers_[v]);
    };
    const auto start_next = [&, points = points_](int v) GEOMOPS_LAMBDA {
      V offset[Axes], power{};
      for (int i = Axes - 1; kStartsNext && i >= 0; --i) {
        offset[i] = points[v][i] - next.mean[i];
        V whitened = factor[i][Axes - 1] * offset[Axes - 1];
        for (int j = Axes - 2; j >= i; --j) whitened += factor[i][j] * offset[j];
        power -= whitened * whitened;
      }
      if (kStartsNext) powers_[v] = vmax(splat<V>(kLeastPower), power);
    };
    const int vectors = vectors_;
    int v = 0;
    for (; v + 2 <= vectors; v += 2) add_last(v), add_last(v + 1), start_next(v), start_next(v + 1);
    if (v < vectors) add_last(v), start_next(v);
  }

  V run_[MostVectors], powers_[MostVectors], weight_;
  const V (*const points_)[Axes];
  const int vectors_;
  int in_run_ = 0;
};

}  // namespace geomops
