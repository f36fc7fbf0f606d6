// Builds the structure of one mesh's tree. Python has checked the vertices and faces.
#include <optional>

#include "mesh_sdf/face_sorter.h"
#include "mesh_sdf/repair.h"

namespace geomops {
namespace {

// Fills the mesh's record, slots, pairs and rivals, and `counts` with its leaves, nodes, blocks, pairs and
// depth.
void build_triangle_tree(const Tensor& vertices, const Tensor& faces, const Tensor& record,
                         const Tensor& slots, const Tensor& pairs, const Tensor& rivals,
                         const Tensor& counts) {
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
      const int64_t middle =
          ranges[i].end - ranges[i].begin > kWidth ? sorter.split(ranges[i]) : ranges[i].end;
      halves[2 * i] = {ranges[i].begin, middle}, halves[2 * i + 1] = {middle, ranges[i].end};
    });
    ranges = halves;
  }
  parallel_queue(1 + ranges.size(), workers, [&](int64_t task, int) {
    task ? sorter.sort(ranges[task - 1])
         : void(repair.emplace(points, vertices.size(0), corners, count, rivals.data<int32_t>()));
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
  const int64_t totals[] = {mesh.leaves(), mesh.nodes_below(mesh.depth() + 1), mesh.blocks(),
                            int64_t(repair->pairs.size() / 2), mesh.depth()};
  std::copy(std::begin(totals), std::end(totals), counts.data<int64_t>());
}

int64_t mesh_geometry_bytes(const Numbers& sizes, int64_t vertex_count, bool is_double) {
  return is_double ? GeometryRow<double>(Sizes(sizes), vertex_count).row_bytes
                   : GeometryRow<float>(Sizes(sizes), vertex_count).row_bytes;
}

GEOMOPS_KERNEL(build_triangle_tree);
GEOMOPS_KERNEL(mesh_geometry_bytes);

}  // namespace
}  // namespace geomops
