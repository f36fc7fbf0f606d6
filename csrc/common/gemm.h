// A matrix product for tiles that are already in cache.
#pragma once

#include "common/interleaved.h"
#include "common/threads.h"

namespace geomops {

constexpr int kPanelVectors = kVectorRegisters / 8;
// Products may compute this many rows past the last, so tiles and results leave room for them.
constexpr int kSpareRows = 4;

// Whether `count` offsets from `first` on are consecutive.
inline bool is_run(const std::vector<int64_t>& offsets, int64_t first, int count) {
  if (first + count > int64_t(offsets.size()) || offsets[first + count - 1] != offsets[first] + count - 1)
    return false;
  int64_t gaps = 0;
  for (int i = 1; i < count; ++i) gaps |= offsets[first + i] - offsets[first] - i;
  return gaps == 0;
}

// With Pairs, each lane of a and b holds two bfloat16 numbers, and both products are added.
template <bool Pairs, class V>
GEOMOPS_INLINE void add_product(V& sum, V a, V b) {
#ifdef GEOMOPS_AVX512
  if constexpr (Pairs) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return;
  }
#endif
  sum += a * b;
}

// Only AMD's processors run that instruction as fast as a float32 product.
inline bool has_fast_pairs() {
#ifdef GEOMOPS_AVX512
  return __builtin_cpu_is("amd") && __builtin_cpu_supports("avx512bf16");
#else
  return false;
#endif
}

// A (depth, width) right-hand side, stored as column panels that are each read from end to end.
template <class T>
class Panels {
 public:
  static constexpr int kVector = kLanes<Vec<T>>, kWidth = kPanelVectors * kVector;
  const int64_t depth, width, padded_width;

  Panels(int64_t depth, int64_t width)
      : depth(depth), width(width), padded_width(round_up(width, kVector)), values_(depth * padded_width) {}

  int pitch(int64_t column) const {
    return std::min<int64_t>(kWidth, padded_width - column / kWidth * kWidth);
  }
  T* at(int64_t row, int64_t column) const {
    return &values_[column / kWidth * kWidth * depth + row * pitch(column) + column % kWidth];
  }

  // Fills the first `rows` rows from a row-major matrix of this width.
  void copy_rows(const T* source, int64_t rows) const {
    for_vectors<Vec<T>>(width, [&](int64_t column, auto count) GEOMOPS_LAMBDA {
      T* target = at(0, column);
      const int step = pitch(column);
      for (int64_t row = 0; row < rows; ++row)
        store(target + row * step, load_first<Vec<T>>(source + row * width + column, count));
    });
  }

  // Entry (k, n) becomes source[row_offsets[k] + column_offsets[n]].
  void gather_from(const T* source, const std::vector<int64_t>& row_offsets,
                   const std::vector<int64_t>& column_offsets) const {
    parallel_for(padded_width / kVector, 16.0 * depth, [&](int64_t vector) {
      const int64_t column = vector * kVector;
      const T* lanes[kVector];
      for (int lane = 0; lane < kVector; ++lane)
        lanes[lane] = source + column_offsets[std::min(column + lane, width - 1)];
      bool adjacent = true;
      for (int lane = 0; lane < kVector; ++lane) adjacent &= lanes[lane] == lanes[0] + lane;
      T* target = at(0, column);
      for (int64_t row = 0, step = pitch(column); row < depth; ++row) {
        const int64_t offset = row_offsets[row];
        if (!adjacent && is_run(row_offsets, row, kVector)) {
          constexpr std::integral_constant<int, kVector> kWhole;
          transpose_block<Vec<T>>(
              kWhole, kWhole, [&](int i) { return lanes[i] + offset; },
              [&](int i) { return target + (row + i) * step; });
          row += kVector - 1;
          continue;
        }
        store(target + row * step,
              adjacent ? load<Vec<T>>(lanes[0] + offset)
                       : gather<Vec<T>>([&](int lane) GEOMOPS_LAMBDA { return lanes[lane][offset]; }));
      }
    });
  }

 private:
  Buffer<T> values_;
};

template <int Rows, int Vectors, int RowStep, int DepthStep, bool Pairs, class T>
__attribute__((noinline)) void multiply_registers(const T* a, const T* b, int depth, T* c, int64_t c_pitch,
                                                  bool add) {
  using V = Vec<T>;
  V sum[Rows][Vectors];
  unroll<Rows * Vectors>([&](auto i) GEOMOPS_LAMBDA { sum[i / Vectors][i % Vectors] = V{}; });
  for (const T* end = a + depth * DepthStep; a != end; a += DepthStep, b += Vectors * kLanes<V>) {
    V right[Vectors];
    unroll<Vectors>([&](auto n) GEOMOPS_LAMBDA { right[n] = load<V>(b + n * kLanes<V>); });
    unroll<Rows>([&](auto m) GEOMOPS_LAMBDA {
      const V left = splat<V>(a[m * RowStep]);
      unroll<Vectors>([&](auto n) GEOMOPS_LAMBDA { add_product<Pairs>(sum[m][n], left, right[n]); });
    });
  }
  unroll<Rows * Vectors>([&](auto i) GEOMOPS_LAMBDA {
    T* target = c + i / Vectors * c_pitch + i % Vectors * kLanes<V>;
    store(target, sum[i / Vectors][i % Vectors] + (add ? load<V>(target) : V{}));
  });
}

// c (+)= a b[first : first + depth], where a(m, k) = a[m * RowStep + k * DepthStep] and c has b's padded
// width. Only the panels of columns left .. right are computed.
template <int RowStep, int DepthStep, bool Pairs = false, class T>
void multiply_tile(const T* a, int rows, const Panels<T>& b, int64_t first, int depth, T* c, bool add,
                   int64_t left, int64_t right) {
  for (int64_t column = left; column < right; column += Panels<T>::kWidth) {
    with_constant<1, kPanelVectors>(b.pitch(column) / Panels<T>::kVector, [&](auto vectors) {
      constexpr int kRows = std::min(12, kVectorRegisters * 3 / 4 / vectors);
      const auto block = [&](auto count, int row) {
        multiply_registers<count, vectors, RowStep, DepthStep, Pairs>(
            a + row * RowStep, b.at(first, column), depth, c + row * b.padded_width + column, b.padded_width,
            add);
      };
      int row = 0;
      for (; row + kRows <= rows; row += kRows) block(std::integral_constant<int, kRows>{}, row);
      for (; row < rows; row += kSpareRows) block(std::integral_constant<int, kSpareRows>{}, row);
    });
  }
}

}  // namespace geomops
