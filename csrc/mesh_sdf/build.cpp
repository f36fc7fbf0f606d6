// Builds the structure of one mesh's tree. Python has checked the vertices and faces.
#include <optional>

#include "common/threads.h"
#include "mesh_sdf/repair.h"
#include "mesh_sdf/tree.h"

namespace geomops {
namespace {

// Orders faces so that each aligned run of 16, 256, ... is compact in space.
class FaceSorter {
 public:
  struct Range {
    int64_t begin, end;
  };

  FaceSorter(const double* points, const int32_t* faces, int64_t count) : centers_(count), keys_(count) {
    const Vec3<double> origin = read3<double>(points + int64_t{3} * faces[0]);
    for (int64_t f = 0; f < count; ++f) {
      Vec3<double> sum{};
      for (int k = 0; k < 3; ++k) sum += read3<double>(points + int64_t{3} * faces[3 * f + k]) - origin;
      centers_[f] = Point{float(sum.x), float(sum.y), float(sum.z), 0};
      keys_[f] = f;
    }
  }

  int32_t face(int64_t slot) const { return uint32_t(keys_[slot]); }

  // Splits a range at a whole number of subtrees, near its middle, across its longest extent.
  int64_t split(Range range) {
    int64_t unit = kWidth;
    while (unit * kWidth < range.end - range.begin) unit *= kWidth;
    const int64_t middle = range.begin + ceil_div(range.end - range.begin, unit) / 2 * unit;
    Point low = centers_[face(range.begin)], high = low;
    for (int64_t i = range.begin; i < range.end; ++i) low = vmin(low, centers_[face(i)]), high = vmax(high, centers_[face(i)]);
    const Point extent = high - low;
    const int axis = extent[0] >= std::max(extent[1], extent[2]) ? 0 : extent[1] >= extent[2] ? 1 : 2;
    for (int64_t i = range.begin; i < range.end; ++i) {
      const float position = centers_[face(i)][axis] - low[axis];
      uint32_t bits;
      std::memcpy(&bits, &position, sizeof bits);
      keys_[i] = uint64_t{bits} << 32 | face(i);
    }
    select(&keys_[range.begin], &keys_[middle], keys_.data() + range.end);
    return middle;
  }

  void sort(Range range) {
    if (range.end - range.begin <= kWidth) {
      for (int64_t i = range.begin; i < range.end; ++i) keys_[i] = face(i);
      return std::sort(&keys_[range.begin], keys_.data() + range.end);
    }
    const int64_t middle = split(range);
    sort({range.begin, middle});
    sort({middle, range.end});
  }

 private:
  using Point = Vec<float, 4>;

  // Quickselect on distinct keys. Its partition has no branch to mispredict, unlike std::nth_element's.
  static void select(uint64_t* begin, uint64_t* middle, uint64_t* end) {
    for (int budget = 48; middle > begin && middle < end; --budget) {
      if (budget == 0 || end - begin < 4) return std::nth_element(begin, middle, end);
      const int64_t count = end - begin;
      const uint64_t a = begin[count / 4], b = begin[count / 2], c = begin[count / 4 + count / 2];
      const uint64_t pivot = std::max(std::min(a, b), std::min(std::max(a, b), c));
      uint64_t* boundary = begin;
      for (uint64_t* at = begin; at < end; ++at) {
        const uint64_t key = *at;
        *at = *boundary, *boundary = key;
        boundary += key < pivot;
      }
      (middle < boundary ? end : begin) = boundary;
    }
  }

  Buffer<Point> centers_;
  Buffer<uint64_t> keys_;
};

// Fills the mesh's record, slots, pairs and rivals, and `counts` with its leaves, nodes, blocks, pairs and depth.
void build_triangle_tree(const Tensor& vertices, const Tensor& faces, const Tensor& record, const Tensor& slots, const Tensor& pairs, const Tensor& rivals, const Tensor& counts) {
  const double* points = vertices.data<double>();
  const int32_t* corners = faces.data<int32_t>();
  const int64_t count = faces.size(0);
  FaceSorter sorter(points, corners, count);
  std::optional<Repair> repair;
  std::vector<FaceSorter::Range> ranges{{0, count}};
  const int workers = workers_for(count, 300);
  while (workers > 1 && ranges.size() < size_t(4 * workers) && count > int64_t(1024 * ranges.size())) {
    std::vector<FaceSorter::Range> halves(2 * ranges.size());
    parallel_for(ranges.size(), 10.0 * count / ranges.size(), [&](int64_t i) {
      const int64_t middle = ranges[i].end - ranges[i].begin > kWidth ? sorter.split(ranges[i]) : ranges[i].end;
      halves[2 * i] = {ranges[i].begin, middle}, halves[2 * i + 1] = {middle, ranges[i].end};
    });
    ranges = halves;
  }
  parallel_queue(1 + ranges.size(), workers, [&](int64_t task, int) {
    task ? sorter.sort(ranges[task - 1]) : void(repair.emplace(points, vertices.size(0), corners, count, rivals.data<int32_t>()));
  });

  int32_t* slot = slots.data<int32_t>();
  for (int64_t i = 0; i < slots.numel(); ++i) {
    const int32_t face = sorter.face(std::min(i, count - 1));
    slot[i] = repair->orientation[face] < 0 ? ~face : face;
  }
  std::copy(repair->pairs.begin(), repair->pairs.end(), pairs.data<int32_t>());
  Mesh mesh{};
  mesh.faces = count, mesh.welded_edges = repair->welded_edges, mesh.open_edges = repair->open_edges;
  mesh.seams = repair->pairs.size() / 2 - mesh.welded_edges - mesh.open_edges;
  mesh.exact_edges = std::max(1024.0, 16 * std::sqrt(count));  // Keeps the cost of a query sub-linear.
  std::memcpy(record.data<int32_t>(), &mesh, sizeof mesh);
  const int64_t totals[] = {mesh.leaves(), mesh.nodes_below(mesh.depth() + 1), mesh.blocks(), int64_t(repair->pairs.size() / 2), mesh.depth()};
  std::copy(std::begin(totals), std::end(totals), counts.data<int64_t>());
}

GEOMOPS_KERNEL(build_triangle_tree);

}  // namespace
}  // namespace geomops
