// Builders of sparse patterns. Python has checked the indices.
#include "common/indices.h"
#include "common/threads.h"

namespace geomops {
namespace {

// Lists the positions in `keys` by key, leaving out negative keys. Returns how many there are.
int64_t group_positions(const Tensor& keys, const Tensor& starts, const Tensor& positions) {
  const int32_t* key = keys.data<int32_t>();
  const int64_t count = keys.numel(), groups = starts.numel() - 1;
  group_by_key(groups, starts.output<int32_t>(), positions.output<int32_t>(), [&](auto emit) {
    for (int32_t i = 0; i < count; ++i) {
      if (key[i] >= 0) emit(key[i], i);
    }
  });
  return starts.data<int32_t>()[groups];
}

// The sorted, distinct neighbours of each vertex, from triangles or edges, and for each such entry the
// sides that give it. Side 3f + k lies opposite corner k of face f. Returns the number of entries.
int64_t mesh_adjacency(const Tensor& cells, const Tensor& starts, const Tensor& neighbors,
                       const Tensor& side_starts, const Tensor& sides) {
  const int32_t* cell = cells.data<int32_t>();
  const int64_t width = cells.size(1), count = cells.size(0), vertices = starts.numel() - 1;
  Buffer<int32_t> ranges(vertices + 1);
  Buffer<uint64_t> ends(sides.numel());  // The far vertex, then the side.
  group_by_key(vertices, ranges.data(), ends.data(), [&](auto emit) {
    const auto both_ways = [&](uint64_t a, uint64_t b, uint64_t side) {
      if (a != b) emit(a, b << 32 | side), emit(b, a << 32 | side);
    };
    for (int64_t i = 0; i < count; ++i) {
      const int32_t* v = cell + i * width;
      if (width == 2) {
        both_ways(v[0], v[1], i);
      } else {
        both_ways(v[1], v[2], 3 * i), both_ways(v[2], v[0], 3 * i + 1), both_ways(v[0], v[1], 3 * i + 2);
      }
    }
  });
  parallel_for(vertices, 200, [&](int64_t v) { std::sort(&ends[ranges[v]], &ends[ranges[v + 1]]); });

  int32_t *start = starts.output<int32_t>(), *neighbor = neighbors.output<int32_t>();
  int32_t *side_start = side_starts.output<int32_t>(), *side = sides.output<int32_t>();
  int32_t entries = 0;
  for (int64_t v = 0; v < vertices; ++v) {
    start[v] = entries;
    for (int32_t i = ranges[v]; i < ranges[v + 1]; ++i) {
      if (i == ranges[v] || ends[i] >> 32 != ends[i - 1] >> 32)
        neighbor[entries] = ends[i] >> 32, side_start[entries++] = i;
      side[i] = uint32_t(ends[i]);
    }
  }
  start[vertices] = entries;
  side_start[entries] = ranges[vertices];
  return entries;
}

GEOMOPS_KERNEL(group_positions);
GEOMOPS_KERNEL(mesh_adjacency);

}  // namespace
}  // namespace geomops
