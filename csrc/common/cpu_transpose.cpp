// A copy between tensors whose fastest axes differ, in square blocks of vectors.
#include <numeric>

#include "common/lanes.h"
#include "common/threads.h"

namespace geomops {
namespace {

struct Axis {
  int64_t size, from, to;  // The two strides.
};

// Reads `columns` runs of `rows` adjacent numbers, and writes `rows` runs of `columns`.
template <int Rows, class T>
GEOMOPS_INLINE void move_block(const T* source, int64_t from, T* target, int64_t to, int rows, int columns) {
  using V = Vec<T>;
  constexpr int N = kLanes<V>;
  V lines[N];
  unroll<N>([&](auto i)
                GEOMOPS_LAMBDA { lines[i] = i < columns ? load_first<V>(source + i * from, rows) : V{}; });
  deinterleave(lines);
  unroll<Rows>([&](auto i) GEOMOPS_LAMBDA {
    if (i >= rows) return;
    columns == N ? store(target + i * to, lines[i]) : store_first(target + i * to, lines[i], columns);
  });
}

// The axes that vary, in the source's order from the slowest, and joined where both tensors allow it.
std::vector<Axis> joined_axes(const Tensor& source, const Tensor& target) {
  std::vector<Axis> axes, joined;
  for (int k = 0; k < source.ndim; ++k) {
    if (source.size(k) > 1) axes.push_back({source.size(k), source.stride(k), target.stride(k)});
  }
  // An expanded axis has stride 0, and counts as the slowest.
  std::stable_sort(axes.begin(), axes.end(),
                   [](Axis a, Axis b) { return uint64_t(a.from - 1) > uint64_t(b.from - 1); });
  for (const Axis& axis : axes) {
    if (joined.empty() || joined.back().from != axis.size * axis.from ||
        joined.back().to != axis.size * axis.to) {
      joined.push_back(axis);
    } else {
      joined.back() = {joined.back().size * axis.size, axis.from, axis.to};
    }
  }
  return joined;
}

// Removes the axis along which that side is adjacent. Without one, blocks are one number wide.
Axis take_adjacent(std::vector<Axis>& axes, int64_t Axis::* side) {
  const auto found = std::find_if(axes.begin(), axes.end(), [&](Axis axis) { return axis.*side == 1; });
  if (found == axes.end()) return {1, 1, 1};
  const Axis axis = *found;
  axes.erase(found);
  return axis;
}

template <class T>
void transpose(const Tensor& source, const Tensor& target) {
  constexpr int N = kLanes<Vec<T>>;
  constexpr int64_t kTile = 16 * N, kRun = 64;
  if (source.numel() == 0) return;
  std::vector<Axis> outer = joined_axes(source, target);
  const Axis across = take_adjacent(outer, &Axis::to), down = take_adjacent(outer, &Axis::from);
  // A task is a tile of those two axes, for a run of the next.
  const Axis next = outer.empty() ? Axis{1, 0, 0} : outer.back();
  outer.resize(std::max<int>(outer.size() - 1, 0));
  outer.insert(outer.end(), {{ceil_div(next.size, kRun), kRun * next.from, kRun * next.to},
                             {ceil_div(down.size, kTile), kTile * down.from, kTile * down.to},
                             {ceil_div(across.size, kTile), kTile * across.from, kTile * across.to}});
  const int64_t tasks =
      std::accumulate(outer.begin(), outer.end(), int64_t{1}, [](int64_t n, Axis a) { return n * a.size; });
  const T* const from = source.strided<T>();
  T* const to = target.strided<T>();
  advise_huge_pages(to, target.numel() * sizeof(T));
  parallel_for(tasks, 1.0 * source.numel() / tasks, [&, down, across, next](int64_t task) {
    const T* read = from;
    T* write = to;
    int64_t place[Tensor::kMaxDims + 3];
    for (int k = outer.size() - 1, last = k; k >= 0; task /= outer[k--].size) {
      place[last - k] = task % outer[k].size;
      read += place[last - k] * outer[k].from, write += place[last - k] * outer[k].to;
    }
    const int width = std::min(kTile, across.size - place[0] * kTile),
              height = std::min(kTile, down.size - place[1] * kTile);
    for (int64_t n = std::min(kRun, next.size - place[2] * kRun); n > 0;
         --n, read += next.from, write += next.to) {
      if (down.size == 1) {
        for (int column = 0; column < width; ++column) write[column] = read[column * across.from];
        continue;
      }
      for (int row = 0; row < height; row += N) {
        const int rows = std::min(N, height - row);
        const auto move_row = [&](auto most) GEOMOPS_LAMBDA {
          for (int column = 0; column < width; column += N) {
            move_block<most>(read + row + column * across.from, across.from, write + row * down.to + column,
                             down.to, rows, std::min(N, width - column));
          }
        };
        rows <= N / 4 ? move_row(std::integral_constant<int, N / 4>{})
                      : move_row(std::integral_constant<int, N>{});
      }
    }
  });
}

GEOMOPS_REAL_KERNEL(transpose);

}  // namespace
}  // namespace geomops
