// A copy between tensors whose fastest axes differ, in square blocks of vectors.
#include "common/interleaved.h"
#include "common/threads.h"

namespace geomops {
namespace {

struct Axis {
  int64_t size, from, to;  // The two strides.
};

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

// Removes the axis that has this stride on that side. Without one, it gives an axis of one entry.
Axis take(std::vector<Axis>& axes, int64_t Axis::* side, int64_t stride) {
  const auto found = std::find_if(axes.begin(), axes.end(), [&](Axis axis) { return axis.*side == stride; });
  if (found == axes.end()) return {1, 0, 0};
  const Axis axis = *found;
  axes.erase(found);
  return axis;
}

// Calls body(read, write, extents) for each tile of three inner axes, at each place along the outer ones.
template <class T, class Body>
void for_tiles(const Tensor& source, const Tensor& target, std::vector<Axis> outer, const Axis (&inner)[3],
               const int64_t (&tile)[3], Body body) {
  int64_t tasks = 1;
  for (int k = 0; k < 3; ++k)
    outer.push_back({ceil_div(inner[k].size, tile[k]), tile[k] * inner[k].from, tile[k] * inner[k].to});
  for (const Axis& axis : outer) tasks *= axis.size;
  parallel_for(tasks, 0.5 * source.numel() / tasks, [&](int64_t task) {
    const T* read = source.strided<T>();
    T* write = target.strided<T>();
    int extents[3];
    for (int k = outer.size() - 1, own = 2; k >= 0; task /= outer[k--].size, --own) {
      const int64_t place = task % outer[k].size;
      read += place * outer[k].from, write += place * outer[k].to;
      if (own >= 0) extents[own] = std::min(tile[own], inner[own].size - place * tile[own]);
    }
    body(read, write, extents);
  });
}

// Fills runs of `count` points of Width coordinates.
template <int Width, class T>
void interleave(const T* __restrict read, int64_t coordinate, int64_t step, int count, T* __restrict write) {
  const auto move = [&](auto stride) GEOMOPS_LAMBDA {
    for (int64_t n = 0; n < count; ++n)
      unroll<Width>([&](auto c) GEOMOPS_LAMBDA { write[n * Width + c] = read[c * coordinate + n * stride]; });
  };
  step == 1 ? move(std::integral_constant<int, 1>{}) : move(step);
}

// The target is contiguous.
template <class T>
void transpose(const Tensor& source, const Tensor& target) {
  using V = Vec<T>;
  constexpr int N = kLanes<V>, kTile = 256;
  if (source.numel() == 0) return;
  target.output<T>();
  std::vector<Axis> outer = joined_axes(source, target);
  const Axis across = take(outer, &Axis::to, 1);
  const bool has_runs = !outer.empty() && outer.back().from == 1;
  if (across.size <= 4 || !has_runs) {
    const Axis point = across.size <= 4 ? across : Axis{1, 0, 0};
    const Axis along = across.size <= 4 ? take(outer, &Axis::to, across.size) : across,
               down = take(outer, &Axis::from, 1);
    return with_constant<1, 4>(point.size, [&](auto width) {
      for_tiles<T>(source, target, outer, {point, along, down}, {4, down.size > 1 ? 128 : 4096, 32},
                   [&](const T* read, T* write, const int* extents) {
                     for (int row = 0; row < extents[2]; ++row)
                       interleave<width>(read + row, point.from, along.from, extents[1],
                                         write + row * down.to);
                   });
    });
  }
  // A short run of the source is joined with the next ones, wherever those belong in the target.
  const Axis down = take(outer, &Axis::from, 1),
             next = down.size <= kTile / 2 ? take(outer, &Axis::from, down.size) : Axis{1, 0, 0};
  const int height = std::min<int64_t>(down.size, kTile), depth = kTile / height;
  int64_t offsets[kTile];
  for (int row = 0; row < height * depth; ++row)
    offsets[row] = row % height * down.to + row / height * next.to;
  for_tiles<T>(source, target, outer, {next, down, across}, {depth, height, kTile},
               [&, step = across.from](const T* read, T* write, const int* extents) {
                 const int rows = extents[0] * extents[1], columns = extents[2];
                 // The last blocks overlap those before them, since whole ones are several times faster.
                 for (int top = 0; top < rows; top += N) {
                   for (int left = 0; left < columns; left += N) {
                     const int row = std::max(std::min(top, rows - N), 0),
                               column = std::max(std::min(left, columns - N), 0);
                     transpose_block<V>(
                         std::min(N, rows), std::min(N, columns),
                         [&](int i) { return read + row + (column + i) * step; },
                         [&](int i) { return write + offsets[row + i] + column; });
                   }
                 }
               });
}

GEOMOPS_REAL_KERNEL(transpose);

}  // namespace
}  // namespace geomops
