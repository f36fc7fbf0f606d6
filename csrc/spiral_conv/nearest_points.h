// A k-d tree for the vertices nearest in space. Ties go to the lower index.
#pragma once

#include <algorithm>
#include <numeric>
#include <vector>

#include "common/vec3.h"

namespace geomops {

class NearestPoints {
 public:
  using Found = std::pair<double, int32_t>;  // Squared distance and index.

  NearestPoints(const double* points, int32_t count)
      : points_(points), order_(count), boxes_(4 * (count / kLeaf + 1)) {
    std::iota(order_.begin(), order_.end(), 0);
    build(1, 0, count);
  }

  // The `count` points nearest to point `self`, other than itself, in order.
  void find(int32_t self, size_t count, std::vector<Found>& found) const {
    found.clear();
    if (count) search(1, 0, order_.size(), self, count, found);
    std::sort_heap(found.begin(), found.end());
  }

 private:
  static constexpr int kLeaf = 8;
  struct Box {
    double low[3], high[3];
    int32_t lowest_index;
  };

  const double* point(int64_t index) const { return points_ + 3 * index; }

  void build(int64_t node, int64_t begin, int64_t end) {
    Box box{{kHuge<double>, kHuge<double>, kHuge<double>},
            {-kHuge<double>, -kHuge<double>, -kHuge<double>},
            INT32_MAX};
    for (int64_t i = begin; i < end; ++i) {
      box.lowest_index = std::min(box.lowest_index, order_[i]);
      for (int a = 0; a < 3; ++a)
        box.low[a] = std::min(box.low[a], point(order_[i])[a]),
        box.high[a] = std::max(box.high[a], point(order_[i])[a]);
    }
    boxes_[node] = box;
    if (end - begin <= kLeaf) return;
    int axis = 0;
    for (int a = 1; a < 3; ++a) axis = box.high[a] - box.low[a] > box.high[axis] - box.low[axis] ? a : axis;
    const int64_t middle = (begin + end) / 2;
    std::nth_element(&order_[begin], &order_[middle], order_.data() + end, [&](int32_t a, int32_t b) {
      return Found{point(a)[axis], a} < Found{point(b)[axis], b};
    });
    build(2 * node, begin, middle);
    build(2 * node + 1, middle, end);
  }

  Found bound(int64_t node, const double* query) const {
    double gap[3];
    for (int a = 0; a < 3; ++a)
      gap[a] = std::clamp(query[a], boxes_[node].low[a], boxes_[node].high[a]) - query[a];
    return {dot(read3<double>(gap), read3<double>(gap)), boxes_[node].lowest_index};
  }

  void search(int64_t node, int64_t begin, int64_t end, int32_t self, size_t count,
              std::vector<Found>& heap) const {
    const auto wanted = [&](Found candidate) { return heap.size() < count || candidate < heap.front(); };
    if (end - begin > kLeaf) {
      const Found bounds[2] = {bound(2 * node, point(self)), bound(2 * node + 1, point(self))};
      const int64_t cuts[3] = {begin, (begin + end) / 2, end};
      for (int child : {int(bounds[1] < bounds[0]), int(!(bounds[1] < bounds[0]))}) {
        if (wanted(bounds[child])) search(2 * node + child, cuts[child], cuts[child + 1], self, count, heap);
      }
      return;
    }
    for (int64_t i = begin; i < end; ++i) {
      const Vec3<double> gap = read3<double>(point(order_[i])) - read3<double>(point(self));
      const Found candidate{dot(gap, gap), order_[i]};
      if (order_[i] == self || !wanted(candidate)) continue;
      if (heap.size() == count) std::pop_heap(heap.begin(), heap.end()), heap.pop_back();
      heap.push_back(candidate);
      std::push_heap(heap.begin(), heap.end());
    }
  }

  const double* points_;
  std::vector<int32_t> order_;
  std::vector<Box> boxes_;
};

}  // namespace geomops
