// Solves front by front, with one column per lane. Each thread takes whole tiles of columns.
#include "common/indices.h"
#include "common/threads.h"
#include "sparse/solve/fronts.h"

namespace geomops {
namespace {

template <class V, int Vectors>
struct Tile {
  using T = Lane<V>;
  static constexpr int kColumns = Vectors * kLanes<V>;
  static constexpr int kOutputs = std::min(8, 12 / Vectors);  // Their sums fit in 16 registers.

  struct Row {
    V parts[Vectors];
  };

  // Adds to output(i), for each i below `outputs`, the sum over k of matrix(i, k) · input(k). Fronts are too
  // short for the processor's own prefetch, so it fetches as many values as it reads, from `ahead` and in
  // that `direction`.
  template <class Matrix, class Input, class Output>
  static GEOMOPS_INLINE void add_product(int outputs, int terms, Matrix matrix, Input input, Output output,
                                         const T* ahead, int direction) {
    for (int first = 0; first < outputs; first += kOutputs) {
      with_constant<1, kOutputs>(outputs - first, [&](auto count) GEOMOPS_LAMBDA {
        V sums[count * Vectors] = {};
        for (int64_t k = 0; k < terms; ++k) {
          const Row& term = input(k);
          __builtin_prefetch(ahead += direction * count);
          unroll<count * Vectors>([&](auto n) GEOMOPS_LAMBDA {
            sums[n] += matrix(int64_t{first} + n / Vectors, k) * term.parts[n % Vectors];
          });
        }
        unroll<count * Vectors>(
            [&](auto n) GEOMOPS_LAMBDA { output(first + n / Vectors).parts[n % Vectors] += sums[n]; });
      });
    }
  }

  // `own` has room for the rows of any front.
  static void substitute(const Fronts<T> fronts, Row* work, Row* own) {
    for (int64_t index = 0; index < fronts.count; ++index) {
      const Front<T> front = fronts[index];
      const int32_t* rows = fronts.slot_rows + front.first_slot;
      for (int k = 0; k < front.width; ++k) own[k] = std::exchange(work[front.first_row + k], Row{});
      add_product(
          front.height, front.width,
          [&](int64_t i, int64_t k) GEOMOPS_LAMBDA { return front.values[i * front.width + k]; },
          [&](int64_t k) GEOMOPS_LAMBDA -> Row& { return own[k]; },
          [&](int i) GEOMOPS_LAMBDA -> Row& { return work[rows[i]]; },
          front.values + kOutputs * front.width + 1024, 1);
    }
    for (int64_t index = fronts.count - 1; index >= 0; --index) {
      const Front<T> front = fronts[index];
      const int32_t* rows = fronts.slot_rows + front.first_slot + front.width;
      const T* coupling = front.values + int64_t{front.width} * front.width;
      add_product(
          front.width, front.height - front.width,
          [&](int64_t i, int64_t k) GEOMOPS_LAMBDA { return coupling[k * front.width + i]; },
          [&](int64_t k) GEOMOPS_LAMBDA -> Row& { return work[rows[k]]; },
          [&](int i) GEOMOPS_LAMBDA -> Row& { return work[front.first_row + i]; }, front.values - 512, -1);
    }
  }

  static void solve(const Fronts<T>& fronts, int widest, const T* b, int64_t columns, int64_t channels,
                    T* x) {
    const int64_t tiles = ceil_div(columns, kColumns);
    parallel_ranges(tiles, workers_for(tiles, 2.0 * fronts.entries), [&](int64_t begin, int64_t end, int) {
      Buffer<Row> work(fronts.rows + widest);
      for (int64_t first = begin * kColumns; first < end * kColumns; first += kColumns) {
        // Lanes beyond the last column repeat it.
        int64_t offsets[kColumns];
        for (int lane = 0; lane < kColumns; ++lane)
          offsets[lane] = column_offset(std::min(first + lane, columns - 1), fronts.rows, channels);
        for (int64_t row = 0; row < fronts.rows; ++row) {
          const T* source = b + fronts.order[row] * channels;
          for (int part = 0; part < Vectors; ++part)
            work[row].parts[part] =
                gather<V>([&](int lane) { return source[offsets[part * kLanes<V> + lane]]; });
        }
        substitute(fronts, work.data(), work.data() + fronts.rows);
        for (int64_t row = 0; row < fronts.rows; ++row) {
          T* target = x + fronts.order[row] * channels;
          for (int lane = 0; lane < kColumns; ++lane)
            target[offsets[lane]] = work[row].parts[lane / kLanes<V>][lane % kLanes<V>];
        }
      }
    });
  }
};

template <class T>
void factored_solve(const Tensor& b, const Tensor& order, const Tensor& front_starts, const Tensor& slot_rows,
                    const Tensor& values, const Tensor& x) {
  const Fronts<T> fronts(order, front_starts, slot_rows, values);
  check_indices("order", fronts.order, fronts.rows, fronts.rows);
  check_indices("slot_rows", fronts.slot_rows, fronts.slots, fronts.rows);
  int widest = 0;
  for (int64_t index = 0; index < fronts.count; ++index) {
    if (fronts[index].width == 0) fail("front_starts must ascend within the rows, slots and values");
    widest = std::max(widest, fronts[index].width);
  }
  using Narrow = Tile<Vec<T, 16 / sizeof(T)>, sizeof(T) / 4>;
  using CacheLine = Tile<Vec<T>, 64 / sizeof(Vec<T>)>;
  const int64_t channels = b.size(-1), columns = b.items(2) * channels;
  const auto solve = columns <= Narrow::kColumns * context.threads ? Narrow::solve : CacheLine::solve;
  solve(fronts, widest, b.data<T>(), columns, channels, x.output<T>());
}

GEOMOPS_REAL_KERNEL(factored_solve);

}  // namespace
}  // namespace geomops
