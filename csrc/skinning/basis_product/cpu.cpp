// Products with a (count, size) basis whose rows are long, read in place. Codes are (rows, count), and
// samples (rows, size).
#include <numeric>

#include "common/half.h"
#include "common/threads.h"

namespace geomops {
namespace {

constexpr int kRows = kVectorRegisters / 8 + 2;

// Calls body(row, rows as a constant) for blocks of kRows rows, and then for the rest.
template <class Body>
GEOMOPS_INLINE void for_row_blocks(int64_t rows, Body body) {
  for (int64_t row = 0; row < rows; row += kRows)
    with_constant<1, kRows>(std::min<int64_t>(kRows, rows - row), [&](auto height) { body(row, height); });
}

template <class T>
struct Basis {
  using V = Vec<T>;
  static constexpr int N = kLanes<V>;
  const T *values, *mean, *scale;
  int64_t count, size;
  bool divide;

  template <class Lanes>
  GEOMOPS_INLINE V scaled(V value, int64_t at, Lanes lanes) const {
    if (!scale) return value;
    const V factor = load_first<V>(scale + at, lanes, splat<V>(1));
    return divide ? value / factor : value * factor;
  }

  // Adds basis rows first .. last to a block of samples, whose last vector has `lanes` lanes.
  template <int Rows, int Vectors, class Lanes>
  __attribute__((noinline)) void combine_block(const T* codes, int64_t first, int64_t last, int64_t column,
                                               Lanes lanes, T* samples) const {
    V sum[Rows][Vectors];
    unroll<Rows * Vectors>([&](auto i) GEOMOPS_LAMBDA { sum[i / Vectors][i % Vectors] = V{}; });
    const T* source = values + first * size + column;
    for (int64_t k = first; k < last; ++k, source += size) {
      V direction[Vectors];
      unroll<Vectors>([&](auto n) GEOMOPS_LAMBDA {
        direction[n] = load_first<V>(source + n * N, lanes);
        // The hardware follows too few streams.
        if constexpr (n * sizeof(V) % 64 == 0) __builtin_prefetch(source + (Vectors + n) * N, 0, 2);
      });
      unroll<Rows>([&](auto m) GEOMOPS_LAMBDA {
        const V code = splat<V>(codes[m * count + k]);
        unroll<Vectors>([&](auto n) GEOMOPS_LAMBDA { sum[m][n] += code * direction[n]; });
      });
    }
    unroll<Vectors>([&](auto n) GEOMOPS_LAMBDA {
      const int64_t at = column + n * N;
      const V factor = last == count ? scaled(splat<V>(1), at, lanes) : splat<V>(1);
      const V shift = last == count && mean ? load_first<V>(mean + at, lanes) : V{};
      unroll<Rows>([&](auto m) GEOMOPS_LAMBDA {
        T* target = samples + m * size + at;
        const V total = first ? sum[m][n] + load_first<V>(target, lanes) : sum[m][n];
        store_first(target, total * factor + shift, lanes);
      });
    });
  }

  void combine(const T* codes, int64_t rows, T* samples) const {
    constexpr int kVectors = kVectorRegisters == 32 ? 4 : 2, kWidth = kVectors * N;
    constexpr int64_t kStrip = 1024, kGroup = 16 * kRows, kDepth = 128;
    const int64_t strips = ceil_div(size, kStrip),
                  depth = ceil_div(count, std::max<int64_t>(ceil_div(count, kDepth), 1));
    const double cycles = std::min(kStrip, size) * (2.0 + std::min(kGroup, rows)) * (2 + count) / (2 * N);
    parallel_for(strips * ceil_div(rows, kGroup), cycles, [&](int64_t task) {
      const int64_t top = task / strips * kGroup, begin = task % strips * kStrip,
                    end = std::min(begin + kStrip, size);
      int64_t first = 0;
      do {
        const int64_t last = std::min(first + depth, count);
        const auto columns = [&](int64_t column, auto vectors, auto lanes) {
          for_row_blocks(std::min(kGroup, rows - top), [&](int64_t row, auto height) {
            combine_block<height, vectors>(codes + (top + row) * count, first, last, column, lanes,
                                           samples + (top + row) * size);
          });
        };
        int64_t column = begin;
        for (; column + kWidth <= end; column += kWidth)
          columns(column, std::integral_constant<int, kVectors>{}, std::integral_constant<int, N>{});
        for (; column < end; column += N)
          columns(column, std::integral_constant<int, 1>{}, int(std::min<int64_t>(N, end - column)));
        first = last;
      } while (first < count);
    });
  }

  static constexpr int kDirections = kVectorRegisters == 32 ? 4 : 3;
  static constexpr int kRun = 4096 / sizeof(T), kPitch = kRun + 64 / sizeof(T);

  // Adds to `codes` the products of a block of prepared samples with basis rows k and on, over one run.
  template <int Rows>
  __attribute__((noinline)) void project_block(const T* samples, int64_t k, int64_t column, int width,
                                               const T* upcoming, T* codes) const {
    constexpr int kSums = round_up(Rows * kDirections, N);
    const int directions = std::min<int64_t>(kDirections, count - k);
    const T* sources[kDirections];
    for (int n = 0; n < kDirections; ++n)
      sources[n] = values + (k + std::min(n, directions - 1)) * size + column;
    V sum[kSums];
    unroll<kSums>([&](auto i) GEOMOPS_LAMBDA { sum[i] = V{}; });
    for_vectors<V>(width, [&](int64_t at, auto lanes) GEOMOPS_LAMBDA {
      V direction[kDirections];
      __builtin_prefetch(upcoming + at, 0, 2);
      unroll<kDirections>([&](auto n)
                              GEOMOPS_LAMBDA { direction[n] = load_first<V>(sources[n] + at, lanes); });
      unroll<Rows>([&](auto m) GEOMOPS_LAMBDA {
        const V sample = load<V>(samples + m * kPitch + at);
        unroll<kDirections>([&](auto n)
                                GEOMOPS_LAMBDA { sum[m * kDirections + n] += sample * direction[n]; });
      });
    });
    T totals[kSums];
    unroll<kSums / N>([&](auto i) GEOMOPS_LAMBDA { store(totals + i * N, sum_each<N>(sum + i * N)); });
    const auto add = [&](auto columns) GEOMOPS_LAMBDA {
      for (int m = 0; m < Rows; ++m) {
        for (int n = 0; n < columns; ++n) codes[m * count + k + n] += totals[m * kDirections + n];
      }
    };
    directions == kDirections ? add(std::integral_constant<int, kDirections>{}) : add(directions);
  }

  // Threads share the runs of a sample, and sum their parts; or the basis rows, where those are many.
  template <class Stored>
  void project_group(const Stored* samples, int rows, T* codes) const {
    const int64_t blocks = ceil_div(count, kDirections);
    const int workers = workers_for(std::max(blocks, size / 256), 1.0 * size * (2 + rows) * (2 + count) /
                                                                      (2 * N) / std::max(blocks, size / 256));
    const bool by_runs = size / 256 > blocks;
    const int64_t runs = round_up(ceil_div(size, kRun), by_runs ? workers : 1),
                  run = round_up(ceil_div(size, runs), N);
    Buffer<T> parts((by_runs ? workers : 1) * rows * count, 0);
    parallel_ranges(by_runs ? runs : blocks, workers, [&](int64_t begin, int64_t end, int worker) {
      Buffer<T> prepared(rows * kPitch);
      T* sums = &parts[by_runs ? worker * rows * count : 0];
      for (int64_t column = by_runs ? begin * run : 0; column < (by_runs ? std::min(end * run, size) : size);
           column += run) {
        const int width = std::min(run, size - column);
        for (int m = 0; m < rows; ++m) {
          const T* sample = &prepared[m * kPitch];
          if constexpr (std::is_same_v<Stored, T>) {
            sample = samples + m * size + column;
          } else {
            widen_row(samples + m * size + column, 1, width, &prepared[m * kPitch]);
          }
          for_vectors<V>(width, [&](int64_t at, auto lanes) GEOMOPS_LAMBDA {
            const V shift = mean ? load_first<V>(mean + column + at, lanes) : V{};
            store(&prepared[m * kPitch + at],
                  scaled(load_first<V>(sample + at, lanes) - shift, column + at, lanes));
          });
        }
        for (int64_t block = by_runs ? 0 : begin; block < (by_runs ? blocks : end); ++block) {
          for_row_blocks(rows, [&](int64_t row, auto height) {
            // Each block of samples requests one of the next basis rows.
            const int64_t upcoming =
                std::min((block + 1) * kDirections + row / kRows % kDirections, count - 1);
            project_block<height>(&prepared[row * kPitch], block * kDirections, column, width,
                                  values + upcoming * size + column, sums + row * count);
          });
        }
      }
    });
    sum_parts(parts.data(), by_runs ? workers : 1, rows * count);
    std::copy_n(parts.data(), rows * count, codes);
  }

  template <class Stored>
  void project(const Stored* samples, int64_t rows, T* codes) const {
    if (size == 0) return void(std::fill_n(codes, rows * count, 0));
    const int64_t groups = ceil_div(rows, 12 * kRows), group = round_up(ceil_div(rows, groups), kRows);
    parallel_ranges(groups, outer_workers(groups, 1.0 * size * group * (2 + count) / (2 * N)),
                    [&](int64_t begin, int64_t end, int) {
                      for (int64_t top = begin * group; top < std::min(end * group, rows); top += group)
                        project_group(samples + top * size, std::min(group, rows - top), codes + top * count);
                    });
  }
};

// With `projects`: ((x - mean) scale) basis^T. Otherwise: (x basis) scale + mean. `divide` inverts the scale.
template <class T>
void basis_product(const Tensor& x, const Tensor& values, const Tensor& mean, const Tensor& scale,
                   bool projects, bool divide, const Tensor& out) {
  if (out.numel() == 0) return;
  const int64_t size =
      std::accumulate(values.shape + 1, values.shape + values.ndim, int64_t{1}, std::multiplies<>());
  const Basis<T> basis{values.data<T>(), mean.data<T>(), scale.data<T>(), values.size(0), size, divide};
  if (!projects) return basis.combine(x.data<T>(), x.items(1), out.output<T>());
  with_stored_type<T>(x, [&](auto* stored) {
    basis.project(x.data<std::decay_t<decltype(*stored)>>(), out.items(1), out.output<T>());
  });
}

GEOMOPS_REAL_KERNEL(basis_product);

}  // namespace
}  // namespace geomops
