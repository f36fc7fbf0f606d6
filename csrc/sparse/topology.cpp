// The tables of a Topology. geomops/prepared/topology.py names them, and has checked the indices.
// An entry is one direction of an edge, and side 3f + k lies opposite corner k of face f.
#include <numeric>

#include "common/indices.h"
#include "common/threads.h"

namespace geomops {
namespace {

using Index = int32_t;

// A short list is placed by counting, which has no branch to mispredict.
void sort_distinct(uint64_t* keys, int64_t count) {
  constexpr int kShort = 24;
  if (count > kShort) return std::sort(keys, keys + count);
  uint64_t given[kShort];
  std::copy_n(keys, count, given);
  for (int i = 0; i < count; ++i) {
    int rank = 0;
    for (int j = 0; j < count; ++j) rank += given[j] < given[i];
    keys[rank] = given[i];
  }
}

// The sorted, distinct neighbours of each vertex, from triangles or edges, and for each such entry the
// sides that give it. Returns the number of entries.
int64_t mesh_adjacency(const Tensor& cells, const Tensor& starts, const Tensor& neighbors,
                       const Tensor& side_starts, const Tensor& sides) {
  const Index* cell = cells.data<Index>();
  const int64_t width = cells.size(1), count = cells.size(0), vertices = starts.numel() - 1;
  Buffer<Index> ranges(vertices + 1);
  Buffer<uint64_t> ends(sides.numel());  // The far vertex, then the side.
  group_by_key(vertices, ranges.data(), ends.data(), [&](auto emit) {
    const auto both_ways = [&](uint64_t a, uint64_t b, uint64_t side) {
      if (a != b) emit(a, b << 32 | side), emit(b, a << 32 | side);
    };
    for (int64_t i = 0; i < count; ++i) {
      const Index* v = cell + i * width;
      if (width == 2) {
        both_ways(v[0], v[1], i);
      } else {
        both_ways(v[1], v[2], 3 * i), both_ways(v[2], v[0], 3 * i + 1), both_ways(v[0], v[1], 3 * i + 2);
      }
    }
  });
  Index *start = starts.output<Index>(), *neighbor = neighbors.output<Index>();
  Index *side_start = side_starts.output<Index>(), *side = sides.output<Index>();
  const auto is_new = [&](int64_t v, int64_t i) {
    return i == ranges[v] || ends[i] >> 32 != ends[i - 1] >> 32;
  };
  start[0] = 0;
  parallel_for(vertices, 200, [&](int64_t v) {
    sort_distinct(&ends[ranges[v]], ranges[v + 1] - ranges[v]);
    Index degree = 0;
    for (int64_t i = ranges[v]; i < ranges[v + 1]; ++i) degree += is_new(v, i);
    start[v + 1] = degree;
  });
  std::partial_sum(start, start + vertices + 1, start);
  parallel_for(vertices, 40, [&](int64_t v) {
    for (Index i = ranges[v], entry = start[v]; i < ranges[v + 1]; ++i) {
      if (is_new(v, i)) neighbor[entry] = ends[i] >> 32, side_start[entry++] = width == 3 ? i : 0;
      side[i] = uint32_t(ends[i]);
    }
  });
  side_start[start[vertices]] = width == 3 ? ranges[vertices] : 0;
  return start[vertices];
}

// Each entry's vertex, edge and direction along it, each edge's ends, and the inverse of each degree.
void mesh_edges(const Tensor& starts, const Tensor& neighbors, const Tensor& entry_vertices,
                const Tensor& entry_edges, const Tensor& entry_signs, const Tensor& edges,
                const Tensor& edge_signs, const Tensor& inverse_degrees) {
  const Index *start = starts.data<Index>(), *neighbor = neighbors.data<Index>();
  Index *vertex_of = entry_vertices.output<Index>(), *edge_of = entry_edges.output<Index>(),
        *end = edges.output<Index>();
  float *sign_of = entry_signs.output<float>(), *end_sign = edge_signs.output<float>();
  double* inverse = inverse_degrees.output<double>();
  const int64_t vertices = starts.numel() - 1;
  // The edges that leave a vertex upwards are consecutive, and their far ends come by in that order.
  Buffer<Index> next(vertices);
  for (Index v = 0, edge = 0; v < vertices; ++v) {
    next[v] = edge, inverse[v] = start[v + 1] > start[v] ? 1.0 / (start[v + 1] - start[v]) : 0;
    for (Index entry = start[v]; entry < start[v + 1]; ++entry) {
      const Index other = neighbor[entry];
      vertex_of[entry] = v, sign_of[entry] = other > v ? 1 : -1;
      edge_of[entry] = other > v ? edge++ : next[other]++;
      const int64_t place = int64_t{2} * edge_of[entry] + (other < v);
      end[place] = v, end_sign[place] = sign_of[entry];
    }
  }
}

// The two entries of each side that is not a loop.
void mesh_side_entries(const Tensor& faces, const Tensor& side_starts, const Tensor& sides,
                       const Tensor& entry_signs, const Tensor& starts, const Tensor& entries) {
  const Index *corner = faces.data<Index>(), *side_start = side_starts.data<Index>(),
              *side = sides.data<Index>();
  const float* sign = entry_signs.data<float>();
  Index *start = starts.output<Index>(), *entry_of = entries.output<Index>();
  start[0] = 0;
  for (int64_t first = 0; first < faces.numel(); first += 3) {
    for (int k = 0; k < 3; ++k)
      start[first + k + 1] =
          start[first + k] + 2 * (corner[first + (k + 1) % 3] != corner[first + (k + 2) % 3]);
  }
  parallel_for(entry_signs.numel(), 10, [&](int64_t entry) {
    for (Index i = side_start[entry]; i < side_start[entry + 1]; ++i)
      entry_of[start[side[i]] + (sign[entry] < 0)] = entry;
  });
}

// A hinge is an edge of two or more faces. Its row holds those, signed by the direction in which each runs
// along it; `face_hinges` is the transpose. Returns the number of hinges.
int64_t mesh_hinges(const Tensor& faces, const Tensor& side_starts, const Tensor& sides,
                    const Tensor& entry_signs, const Tensor& starts, const Tensor& hinge_faces,
                    const Tensor& signs, const Tensor& face_starts, const Tensor& face_hinges,
                    const Tensor& face_signs) {
  const Index *corner = faces.data<Index>(), *side_start = side_starts.data<Index>(),
              *side = sides.data<Index>();
  const float* direction = entry_signs.data<float>();
  Index *start = starts.output<Index>(), *face_of = hinge_faces.output<Index>();
  Index *face_start = face_starts.output<Index>(), *hinge_of = face_hinges.output<Index>();
  float *sign = signs.output<float>(), *face_sign = face_signs.output<float>();
  const auto sign_of = [&](Index s) {
    const uint32_t k = uint32_t(s) % 3;
    return 2 * (corner[s - 1 + 3 * (k == 0)] > corner[s + 1 - 3 * (k == 2)]) - 1;
  };
  std::fill_n(hinge_of, faces.numel(), -1);
  Index hinges = 0, count = start[0] = 0;
  for (int64_t entry = 0, entries = entry_signs.numel(); entry < entries; ++entry) {
    if (direction[entry] < 0 || side_start[entry + 1] - side_start[entry] < 2) continue;
    for (Index i = side_start[entry]; i < side_start[entry + 1]; ++i, ++count)
      face_of[count] = side[i] / 3, sign[count] = sign_of(side[i]), hinge_of[side[i]] = hinges;
    start[++hinges] = count;
  }
  count = face_start[0] = 0;
  for (Index s = 0, total = faces.numel(); s < total; ++s) {
    if (hinge_of[s] >= 0) hinge_of[count] = hinge_of[s], face_sign[count++] = sign_of(s);
    face_start[s / 3 + 1] = count;
  }
  return hinges;
}

// Each hinge's weight in a mean over pairs of faces and then over meshes, the sum of those weights around
// each face, and the constant of the loss. geomops/prepared/differences.py gives the formula.
void hinge_weights(const Tensor& starts, const Tensor& hinge_faces, const Tensor& mesh_faces,
                   const Tensor& row_weights, const Tensor& face_costs, const Tensor& constant) {
  const Index *start = starts.data<Index>(), *face_of = hinge_faces.data<Index>(),
              *first_face = mesh_faces.data<Index>();
  double *row_weight = row_weights.output<double>(), *cost = face_costs.output<double>(),
         &total = *constant.data<double>() = 0;
  const int64_t meshes = mesh_faces.numel() - 1, hinges = row_weights.numel();
  std::fill_n(cost, face_costs.numel(), 0);
  for (int64_t mesh = 0, begin = 0, end = 0; mesh < meshes; ++mesh, begin = end) {
    double pairs = 0, excess = 0;
    for (; end < hinges && face_of[start[end]] < first_face[mesh + 1]; ++end) {
      const double count = start[end + 1] - start[end];
      pairs += count * (count - 1), excess += count * (count - 2);
    }
    if (end == begin) continue;
    const double weight = 1 / (pairs * meshes);
    std::fill(row_weight + begin, row_weight + end, weight);
    for (Index i = start[begin]; i < start[end]; ++i) cost[face_of[i]] += weight;
    total += weight * excess;
  }
}

GEOMOPS_KERNEL(mesh_adjacency);
GEOMOPS_KERNEL(mesh_edges);
GEOMOPS_KERNEL(mesh_side_entries);
GEOMOPS_KERNEL(mesh_hinges);
GEOMOPS_KERNEL(hinge_weights);

}  // namespace
}  // namespace geomops
