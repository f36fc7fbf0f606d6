// Shares the points of a lookup among CPU threads, so that no two add to the same node at once.
#pragma once

#include <functional>

#include "field/interpolation/weights.h"

namespace geomops {

// Requests the Bytes that a stream will reach soon. Among many scattered reads, the hardware falls behind.
template <int Bytes>
GEOMOPS_INLINE void prefetch_ahead(const void* now) {
  for (int offset = 0; offset < Bytes; offset += 64)
    __builtin_prefetch(static_cast<const char*>(now) + 2048 + offset);
}

// A point lies at (clamp(point[coordinate], low, high) - origin) * rate, in nodes. The kernels must round
// this alike, since it decides which thread may add to a node.
template <class T>
struct NodeAxis {
  int coordinate;
  T low, high, origin, rate;
  int64_t size;
};

// Sets of points, each of which is looked up in one item of a batch.
template <class T>
struct Lookups {
  const T* points;
  const int64_t* index;  // The item of each set. Without it, the sets take the items in turn.
  int axes, taps;
  int64_t sets, per_set, items, nodes, channels;
  int64_t row_bytes;                  // Of one point in `upstream` and `out`.
  int64_t item_stride, plane_stride;  // A plane is the nodes at one place along the first axis.
  NodeAxis<T> first_axes[2];
  double cycles;  // Per point.

  int64_t item_of(int64_t set) const { return index ? vmin<uint64_t>(index[set], items - 1) : set % items; }
};

// Some points of one item. The arrays of `pass` start at them, but for `grad_nodes`, which has all items.
// `grad_points` may be the memory of `points`, and `out` that of `upstream`.
template <class T>
struct Run {
  const T* points;
  int64_t count, item;
  Pass<T, void> pass;
  const int32_t* rows = nullptr;  // Each point's row in `upstream` and `out`, unless those are consecutive.
  bool is_sorted = false;
  // The offsets within the item that the next run will be the first to read, if they are worth requesting.
  int64_t upcoming_begin = 0, upcoming_end = 0;
};

template <class T>
using RunBody = std::function<void(const Run<T>&)>;

// Calls body on runs that hold each point once. It clears `grad_nodes`, for the body to add to. The order of
// those additions depends only on the arguments and the number of threads.
template <class T>
void for_runs(const Lookups<T>& lookups, const Pass<T, void>& pass, const RunBody<T>& body);

}  // namespace geomops
