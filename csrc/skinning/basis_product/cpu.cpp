// Products with a (count, size) basis whose rows are long, read in place. Codes are (rows, count), and
// samples (rows, size).
#include <numeric>

#include "common/threads.h"
#include "skinning/basis_product/stored.h"

namespace geomops {
namespace {

using namespace stored;

constexpr int kRows = kVectorRegisters / 8 + 2;

// Calls body(row, rows as a constant) for blocks of kRows rows, and then for the rest.
template <class Body>
GEOMOPS_INLINE void for_row_blocks(int64_t rows, Body body) {
  for (int64_t row = 0; row < rows; row += kRows)
    with_constant<1, kRows>(std::min<int64_t>(kRows, rows - row), [&](auto height) { body(row, height); });
}

// Sums are made in T. The basis, its mean and scale, and the samples that it combines are `Stored`.
template <class T, class Stored>
struct Basis {
  using V = Vec<T>;
  static constexpr int N = kLanes<V>;
  static constexpr bool kIsNarrow = !std::is_same_v<Stored, T>;
  static constexpr bool kMayPair = kMayHavePairs && std::is_same_v<Stored, BFloat16>;
  const Stored *values, *mean, *scale;
  int64_t count, size;
  bool divide;

  template <class Lanes>
  GEOMOPS_INLINE V scaled(V value, int64_t at, Lanes lanes) const {
    if (!scale) return value;
    const V factor = load_widened<V>(scale + at, lanes, splat<V>(1));
    return divide ? value / factor : value * factor;
  }

  // Adds basis rows first .. last to a block of samples, whose last vector has `lanes` lanes.
  template <int Rows, int Vectors, class Lanes>
  __attribute__((noinline)) void combine_block(const T* codes, int64_t first, int64_t last, int64_t column,
                                               Lanes lanes, Stored* samples) const {
    V sum[Rows][Vectors];
    unroll<Rows * Vectors>([&](auto i) GEOMOPS_LAMBDA { sum[i / Vectors][i % Vectors] = V{}; });
    const Stored* source = values + first * size + column;
    for (int64_t k = first; k < last; ++k, source += size) {
      V direction[Vectors];
      unroll<Vectors>([&](auto n) GEOMOPS_LAMBDA {
        direction[n] = load_widened<V>(source + n * N, lanes);
        // Each basis row is a stream of its own, and the hardware prefetcher follows too few.
        if constexpr (n * N * sizeof(Stored) % 64 == 0) __builtin_prefetch(source + (Vectors + n) * N, 0, 2);
      });
      unroll<Rows>([&](auto m) GEOMOPS_LAMBDA {
        const V code = splat<V>(codes[m * count + k]);
        unroll<Vectors>([&](auto n) GEOMOPS_LAMBDA { sum[m][n] += code * direction[n]; });
      });
    }
    unroll<Vectors>([&](auto n) GEOMOPS_LAMBDA {
      const int64_t at = column + n * N;
      const V factor = last == count ? scaled(splat<V>(1), at, lanes) : splat<V>(1);
      const V shift = last == count && mean ? load_widened<V>(mean + at, lanes) : V{};
      unroll<Rows>([&](auto m) GEOMOPS_LAMBDA {
        Stored* target = samples + m * size + at;
        const V total = first ? sum[m][n] + load_widened<V>(target, lanes) : sum[m][n];
        store_narrowed(target, total * factor + shift, lanes);
      });
    });
  }

  // Works as combine_block on all basis rows, two at a time. `codes` holds a pair of bfloat16 at each even
  // place.
  template <int Rows, int Vectors>
  __attribute__((noinline)) void combine_pairs(const int32_t* codes, int64_t column, Stored* samples) const {
    V sum[Rows][Vectors];
    unroll<Rows * Vectors>([&](auto i) GEOMOPS_LAMBDA { sum[i / Vectors][i % Vectors] = V{}; });
    const Stored* source = values + column;
    for (int64_t k = 0; k < count; k += 2, source += 2 * size) {
      V direction[Vectors];
      unroll<Vectors / 2>([&](auto n) GEOMOPS_LAMBDA {
        const Stored *upper = source + 2 * n * N, *lower = upper + size;
        interleave_rows(load_pairs(upper, 2 * N), k + 1 < count ? load_pairs(lower, 2 * N) : V{},
                        direction + 2 * n);
        __builtin_prefetch(upper + Vectors * N, 0, 2), __builtin_prefetch(lower + Vectors * N, 0, 2);
      });
      unroll<Rows>([&](auto m) GEOMOPS_LAMBDA {
        const V code = V(splat<Bits<V>>(codes[m * count + k]));
        unroll<Vectors>([&](auto n)
                            GEOMOPS_LAMBDA { sum[m][n] = add_pair_products(sum[m][n], code, direction[n]); });
      });
    }
    unroll<Rows * Vectors / 2>([&](auto i) GEOMOPS_LAMBDA {
      restore_order(sum[2 * i / Vectors][2 * i % Vectors], sum[2 * i / Vectors][2 * i % Vectors + 1]);
    });
    constexpr std::integral_constant<int, N> kAll;
    unroll<Vectors>([&](auto n) GEOMOPS_LAMBDA {
      const int64_t at = column + n * N;
      const V factor = scaled(splat<V>(1), at, kAll), shift = mean ? load_widened<V>(mean + at, kAll) : V{};
      unroll<Rows>([&](auto m)
                       GEOMOPS_LAMBDA { store_pairs(samples + m * size + at, sum[m][n] * factor + shift); });
    });
  }

  // Adds Depth basis rows, from row k on, to the sums of one run of a sample.
  template <int Depth>
  void add_directions(const T* code, int64_t k, int64_t column, int width, T* sums) const {
    const Stored* source = values + k * size + column;
    const int64_t pitch = size;
    V factor[Depth];
    unroll<Depth>([&](auto d) GEOMOPS_LAMBDA { factor[d] = splat<V>(code[k + d]); });
    for_vectors<V>(width, [&](int64_t at, auto lanes) GEOMOPS_LAMBDA {
      V sum = load<V>(sums + at);
      unroll<Depth>(
          [&](auto d) GEOMOPS_LAMBDA { sum += factor[d] * load_widened<V>(source + d * pitch + at, lanes); });
      store(sums + at, sum);
    });
  }

  // One or two samples wait only for memory, which is fastest when it is read in a few long streams.
  static constexpr int64_t kLongRun = 65536 / sizeof(T);

  void combine_few(const T* codes, int rows, Stored* samples) const {
    constexpr int kDepth = 4;
    const int workers = workers_for(ceil_div(size, 256), 256.0 * (2 + rows) * (2 + count) / (2 * N));
    const int64_t runs = round_up(ceil_div(size, kLongRun), workers), run = round_up(ceil_div(size, runs), N);
    parallel_ranges(ceil_div(size, run), workers, [&](int64_t begin, int64_t end, int) {
      Buffer<T> sums(rows * run);
      for (int64_t column = begin * run; column < std::min(end * run, size); column += run) {
        const int width = std::min(run, size - column);
        std::fill_n(sums.data(), rows * run, 0);
        for (int64_t k = 0; k < count; k += kDepth) {
          with_constant<1, kDepth>(std::min<int64_t>(kDepth, count - k), [&](auto depth) {
            for (int m = 0; m < rows; ++m)
              add_directions<depth>(codes + m * count, k, column, width, &sums[m * run]);
          });
        }
        for (int m = 0; m < rows; ++m) {
          for_vectors<V>(width, [&](int64_t at, auto lanes) GEOMOPS_LAMBDA {
            const V shift = mean ? load_widened<V>(mean + column + at, lanes) : V{};
            const V total = scaled(load<V>(&sums[m * run + at]), column + at, lanes);
            store_narrowed(samples + m * size + column + at, total + shift, lanes);
          });
        }
      }
    });
  }

  // `paired_codes` are those of combine_pairs, or null if that is not to be used.
  void combine(const T* codes, const int32_t* paired_codes, int64_t rows, Stored* samples) const {
    if (rows <= 2 && !paired_codes) return combine_few(codes, rows, samples);
    constexpr int kVectors = kVectorRegisters == 32 ? 4 : 3, kWidth = kVectors * N;
    constexpr int64_t kLongestStrip = 1024, kLargestGroup = 24 * kRows, kDepth = 128;
    // Between passes over the basis, partial sums wait in the samples. With 16 bits there is only one pass.
    const int64_t depth = kIsNarrow ? count : ceil_div(count, std::max<int64_t>(ceil_div(count, kDepth), 1));
    // Groups of rows and strips of columns are each of one size, and as many as give every thread its share.
    const int64_t group = round_up(ceil_div(rows, ceil_div(rows, kLargestGroup)), kRows),
                  groups = ceil_div(rows, group);
    const int64_t panels = ceil_div(size, kWidth),
                  step = context.threads / std::gcd<int64_t>(groups, context.threads);
    const int64_t strips = std::min(round_up(ceil_div(size, kLongestStrip), step), panels);
    const double cycles = size * (2.0 + group) * (2 + count) / (2 * N * strips);
    parallel_for(strips * groups, cycles, [&](int64_t task) {
      const int64_t top = task / strips * group, strip = task % strips;
      const int64_t begin = panels * strip / strips * kWidth,
                    end = std::min(panels * (strip + 1) / strips * kWidth, size);
      int64_t first = 0;
      do {
        const int64_t last = std::min(first + depth, count);
        const auto columns = [&](int64_t column, auto vectors, auto lanes) {
          for_row_blocks(std::min(group, rows - top), [&](int64_t row, auto height) {
            if constexpr (kMayPair && vectors == kVectors) {
              if (paired_codes)
                return combine_pairs<height, vectors>(paired_codes + (top + row) * count, column,
                                                      samples + (top + row) * size);
            }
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

  // Adds to `codes` the products of a block of prepared samples with basis rows k and on, over one run of
  // columns. With `Pairs`, the samples were prepared as bfloat16.
  template <int Rows, bool Pairs>
  __attribute__((noinline)) void project_block(const T* samples, int64_t k, int64_t column, int width,
                                               const Stored* upcoming, T* codes) const {
    constexpr int kSums = round_up(Rows * kDirections, N);
    const int directions = std::min<int64_t>(kDirections, count - k);
    const Stored* sources[kDirections];
    for (int n = 0; n < kDirections; ++n)
      sources[n] = values + (k + std::min(n, directions - 1)) * size + column;
    V sum[kSums];
    unroll<kSums>([&](auto i) GEOMOPS_LAMBDA { sum[i] = V{}; });
    const auto step = [&](int64_t at, auto lanes) GEOMOPS_LAMBDA {
      V direction[kDirections];
      __builtin_prefetch(upcoming + at, 0, 2);
      unroll<kDirections>([&](auto n) GEOMOPS_LAMBDA {
        if constexpr (Pairs) {
          direction[n] = load_pairs(sources[n] + at, lanes);
        } else {
          direction[n] = load_widened<V>(sources[n] + at, lanes);
        }
      });
      unroll<Rows>([&](auto m) GEOMOPS_LAMBDA {
        const V sample = load<V>(samples + m * kPitch + (Pairs ? at / 2 : at));
        unroll<kDirections>([&](auto n) GEOMOPS_LAMBDA {
          V& total = sum[m * kDirections + n];
          if constexpr (Pairs) {
            total = add_pair_products(total, sample, direction[n]);
          } else {
            total += sample * direction[n];
          }
        });
      });
    };
    for_vectors<std::conditional_t<Pairs, Vec<uint16_t>, V>>(width, step);
    T totals[kSums];
    unroll<kSums / N>([&](auto i) GEOMOPS_LAMBDA { store(totals + i * N, sum_each<N>(sum + i * N)); });
    const auto add = [&](auto columns) GEOMOPS_LAMBDA {
      for (int m = 0; m < Rows; ++m) {
        for (int n = 0; n < columns; ++n) codes[m * count + k + n] += totals[m * kDirections + n];
      }
    };
    directions == kDirections ? add(std::integral_constant<int, kDirections>{}) : add(directions);
  }

  // Centres and scales one run of a sample. Its last vector is padded with zeros.
  template <bool Pairs, class Given>
  GEOMOPS_INLINE void prepare(const Given* sample, int64_t column, int width, T* target) const {
    if constexpr (Pairs) store(target + (width - 1) / (2 * N) * N, V{});
    for_vectors<V>(width, [&](int64_t at, auto lanes) GEOMOPS_LAMBDA {
      const V shift = mean ? load_widened<V>(mean + column + at, lanes) : V{};
      const V value = scaled(load_widened<V>(sample + column + at, lanes) - shift, column + at, lanes);
      if constexpr (Pairs) {
        store_pairs(target + at / 2, value);
      } else {
        store(target + at, value);
      }
    });
  }

  // Threads take runs of columns, and their sums are added afterwards. If the basis has more rows than a
  // sample has runs, they take basis rows instead.
  template <bool Pairs, class Given>
  void project_group(const Given* samples, int rows, T* codes) const {
    const int64_t blocks = ceil_div(count, kDirections);
    const int workers = workers_for(std::max(blocks, size / 256), 1.0 * size * (2 + rows) * (2 + count) /
                                                                      (2 * N) / std::max(blocks, size / 256));
    const bool by_runs = size / 256 > blocks;
    const int64_t runs = round_up(ceil_div(size, rows == 1 ? kLongRun : kRun), by_runs ? workers : 1),
                  run = round_up(ceil_div(size, runs), N);
    Buffer<T> parts((by_runs ? workers : 1) * rows * count, 0);
    parallel_ranges(by_runs ? runs : blocks, workers, [&](int64_t begin, int64_t end, int worker) {
      Buffer<T> prepared((rows - 1) * kPitch + run + N);
      T* sums = &parts[by_runs ? worker * rows * count : 0];
      for (int64_t column = by_runs ? begin * run : 0; column < (by_runs ? std::min(end * run, size) : size);
           column += run) {
        const int width = std::min(run, size - column);
        for (int m = 0; m < rows; ++m)
          prepare<Pairs>(samples + m * size, column, width, &prepared[m * kPitch]);
        for (int64_t block = by_runs ? 0 : begin; block < (by_runs ? blocks : end); ++block) {
          for_row_blocks(rows, [&](int64_t row, auto height) {
            // Each block of samples prefetches one of the next basis rows.
            const int64_t upcoming =
                std::min((block + 1) * kDirections + row / kRows % kDirections, count - 1);
            project_block<height, Pairs>(&prepared[row * kPitch], block * kDirections, column, width,
                                         values + upcoming * size + column, sums + row * count);
          });
        }
      }
    });
    sum_parts(parts.data(), by_runs ? workers : 1, rows * count);
    std::copy_n(parts.data(), rows * count, codes);
  }

  template <bool Pairs = false, class Given>
  void project(const Given* samples, int64_t rows, T* codes) const {
    if constexpr (kMayPair && !Pairs) {
      if (multiplies_pairs()) return project<true>(samples, rows, codes);
    }
    if (size == 0) return void(std::fill_n(codes, rows * count, 0));
    const int64_t groups = ceil_div(rows, 12 * kRows), group = round_up(ceil_div(rows, groups), kRows);
    parallel_ranges(groups, outer_workers(groups, 1.0 * size * group * (2 + count) / (2 * N)),
                    [&](int64_t begin, int64_t end, int) {
                      for (int64_t top = begin * group; top < std::min(end * group, rows); top += group)
                        project_group<Pairs>(samples + top * size, std::min(group, rows - top),
                                             codes + top * count);
                    });
  }
};

template <class T, class Stored>
void multiply(const Basis<T, Stored>& basis, const Tensor& x, bool projects, const Tensor& out) {
  const int64_t rows = (projects ? out : x).items(1);
  if constexpr (std::is_same_v<Stored, T>) {
    if (!projects) return basis.combine(x.data<T>(), nullptr, rows, out.output<T>());
    with_stored_type<T>(x, [&](auto* given) {
      basis.project(x.data<std::decay_t<decltype(*given)>>(), rows, out.output<T>());
    });
  } else if (Buffer<T> codes(rows * basis.count); projects) {
    basis.project(x.data<Stored>(), rows, codes.data());
    narrow_row(codes.data(), out.numel(), out.output<Stored>(), 1);
  } else {
    const Stored* given = x.data<Stored>();
    widen_row(given, 1, x.numel(), codes.data());
    const bool uses_pairs = basis.kMayPair && multiplies_pairs();
    Buffer<int32_t> pairs(uses_pairs ? x.numel() : 0);
    for (int64_t row = 0; uses_pairs && row < rows; ++row) {
      for (int64_t i = row * basis.count, end = i + basis.count; i < end; i += 2)
        pairs[i] = given[i].bits | (i + 1 < end ? uint32_t{given[i + 1].bits} << 16 : 0);
    }
    basis.combine(codes.data(), uses_pairs ? pairs.data() : nullptr, rows, out.output<Stored>());
  }
}

// With `projects`, this is ((x - mean) scale) basis^T, and otherwise (x basis) scale + mean. `divide` inverts
// the scale.
template <class T>
void basis_product(const Tensor& x, const Tensor& values, const Tensor& mean, const Tensor& scale,
                   bool projects, bool divide, const Tensor& out) {
  if (out.numel() == 0) return;
  const int64_t size =
      std::accumulate(values.shape + 1, values.shape + values.ndim, int64_t{1}, std::multiplies<>());
  with_stored_type<T>(values, [&](auto* given) {
    using Stored = std::decay_t<decltype(*given)>;
    const Basis<T, Stored> basis{
        values.data<Stored>(), mean.data<Stored>(), scale.data<Stored>(), values.size(0), size, divide};
    multiply(basis, x, projects, out);
  });
}

GEOMOPS_REAL_KERNEL(basis_product);

}  // namespace
}  // namespace geomops
