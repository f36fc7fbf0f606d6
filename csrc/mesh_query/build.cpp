// Builds the structure of one mesh's tree. Python has checked the vertices and faces.
#include "mesh_query/face_sorter.h"
#include "mesh_query/solid.h"

namespace geomops {
namespace {

// What a tree's weights are for. The order is that of PURPOSES in geomops/prepared/triangle_tree.py.
enum class Purpose { kWinding, kSolid, kNormal };

// Sorts the faces, and runs `alongside` on one of the threads meanwhile.
template <class Task>
std::vector<int32_t> sorted_faces(const HostMesh& mesh, const std::vector<int32_t>& faces, Task alongside) {
  const int64_t count = faces.size();
  FaceSorter sorter(mesh, faces);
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
  parallel_queue(1 + ranges.size(), workers,
                 [&](int64_t task, int) { task ? sorter.sort(ranges[task - 1]) : alongside(); });
  std::vector<int32_t> order(count);
  for (int64_t slot = 0; slot < count; ++slot) order[slot] = sorter.face(slot);
  return order;
}

// Gives the first of the faces on the same three vertices their net weight. Returns whether each such sum
// fits.
bool merge_repeats(const std::vector<Copy>& repeats, const Weights& each, Weights& merged) {
  std::vector<int32_t> sums(each.size());
  for (size_t face = 0; face < each.size(); ++face)
    sums[repeats[face].first] += repeats[face].parity * each[face];
  for (int32_t sum : sums) merged.push_back(std::clamp(sum, -1, 1));
  return std::equal(sums.begin(), sums.end(), merged.begin());
}

// Every face, with each repeat after its first.
std::vector<int32_t> with_repeats(const std::vector<int32_t>& order, const std::vector<Copy>& repeats) {
  std::vector<int32_t> slot_of(repeats.size()), starts(order.size() + 1), all(repeats.size());
  for (size_t slot = 0; slot < order.size(); ++slot) slot_of[order[slot]] = slot;
  group_by_key(order.size(), starts.data(), all.data(), [&](auto emit) {
    for (size_t face = 0; face < repeats.size(); ++face) emit(slot_of[repeats[face].first], face);
  });
  return all;
}

// Fills `data` as Structure describes, and `counts` with the leaves, nodes, blocks, pairs, depth and open
// edges.
void write_tree(const Repair& repair, const std::vector<int32_t>& order, const Solid& solid,
                const Boundary& boundary, int32_t* data, int64_t* counts) {
  const Weights& weights = solid.weights;
  const auto& [welded, open] = boundary;
  Mesh mesh{};
  mesh.faces = order.size(), mesh.welded_edges = welded.size() / 2, mesh.open_edges = open.size() / 2;
  mesh.seams = repair.seams.size() / 2, mesh.is_one_sided = solid.is_one_sided;
  mesh.exact_edges = std::max(1024.0, 16 * std::sqrt(order.size()));  // Keeps the cost of a query sub-linear.
  std::memcpy(data, &mesh, sizeof mesh);
  data = std::copy(order.begin(), order.end(), data + sizeof mesh / 4);
  data = std::fill_n(data, mesh.leaves() * kWidth - mesh.faces, order.back());
  for (const auto* pairs : {&welded, &open, &repair.seams})
    data = std::copy(pairs->begin(), pairs->end(), data);
  for (size_t face = 0; face < weights.size(); ++face) {
    std::copy_n(&repair.neighbours[kNeighbours * face], kNeighbours, data + kLinks * face);
    data[kLinks * face + kWeightLink] = weights[face];
  }
  const int64_t totals[] = {mesh.leaves(), mesh.nodes_below(mesh.depth() + 1),
                            mesh.blocks(), int64_t{mesh.welded_edges} + mesh.open_edges + mesh.seams,
                            mesh.depth(),  mesh.open_edges};
  std::copy(std::begin(totals), std::end(totals), counts);
}

// Fills row 0 of `data` and `counts` with the tree for winding numbers. If `purpose` needs other weights, it
// fills row 1 with their tree. Returns how many rows it filled.
int build_triangle_tree(const Tensor& vertices, const Tensor& faces, Purpose purpose, const Tensor& data,
                        const Tensor& counts) {
  const HostMesh mesh{vertices.data<double>(), faces.data<int32_t>(), vertices.size(0), faces.size(0)};
  // A repeat on the same vertices can never part from its first, so the tree needs only that one.
  const std::vector<Copy> repeats = find_copies(mesh.faces, mesh.face_count);
  std::vector<int32_t> distinct;
  for (int32_t face = 0; face < mesh.face_count; ++face) {
    if (repeats[face].first == face) distinct.push_back(face);
  }
  std::optional<Repair> repair;
  Weights merged;
  bool merges = false;
  Boundary boundary;
  std::vector<Part> doubtful;
  const std::vector<int32_t> order = sorted_faces(mesh, distinct, [&] {
    repair.emplace(mesh, repeats);
    merges = merge_repeats(repeats, repair->orientation(), merged);
    boundary = repair->boundary(merged);
    if (purpose == Purpose::kSolid) doubtful = doubtful_parts(mesh, *repair, boundary.welded.empty());
  });
  const auto write = [&](int row, const std::vector<int32_t>& slots, const Solid& solid) {
    write_tree(*repair, slots, solid, solid.weights == merged ? boundary : repair->boundary(solid.weights),
               data.item<int32_t>(row, 1), counts.item<int64_t>(row, 1));
  };

  merges ? write(0, order, {merged}) : write(0, with_repeats(order, repeats), {repair->orientation()});
  if (purpose == Purpose::kWinding) return 1;
  const Solid solid = purpose == Purpose::kSolid ? find_solid(mesh, *repair, merged, boundary.welded.empty(),
                                                              std::move(doubtful), order)
                                                 : Solid{repair->sides()};
  if (merges && solid.weights == merged && !solid.is_one_sided) return 1;
  write(1, order, solid);
  return 2;
}

int64_t mesh_geometry_bytes(const Numbers& sizes, int64_t vertex_count, bool is_double) {
  return is_double ? GeometryRow<double>(Sizes(sizes), vertex_count).row_bytes
                   : GeometryRow<float>(Sizes(sizes), vertex_count).row_bytes;
}

GEOMOPS_KERNEL(build_triangle_tree);
GEOMOPS_KERNEL(mesh_geometry_bytes);

}  // namespace
}  // namespace geomops
