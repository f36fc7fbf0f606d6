// The tables of a Topology. geomops/prepared/topology.py names them, and has checked the indices.
//
// An entry is one direction of an edge, side 3f + k lies opposite corner k of face f, and a hinge is an edge
// of two or more faces. One pass over the vertices counts these, so that threads can fill the tables in a
// second. Sorting each vertex's few neighbours twice costs less than keeping them in fresh memory.
#include <numeric>
#include <vector>

#include "common/indices.h"
#include "common/lanes.h"
#include "common/threads.h"
#include "sparse/tiles.h"

namespace geomops {
namespace {

using Index = int32_t;

// A side of a face, as one of its two ends sees it.
struct Spoke {
  Index far_end;
  uint32_t side : 31, runs_outward : 1;
};

// The spokes around one vertex at a time, sorted by their far ends and then by face.
class Fan {
 public:
  Fan(const Tensor& cells, const Tensor& corner_starts, const Tensor& corners)
      : cells_(cells.data<Index>()),
        starts_(corner_starts.data<Index>()),
        corners_(corners.data<Index>()),
        last_(corners.numel() - 1),
        has_faces_(cells.size(1) == 3) {}

  // Calls body(neighbour, its first spoke, the number of faces on that edge) for each neighbour, in order.
  // upcoming(corner) can prefetch for a vertex that comes a little later.
  template <class Upcoming, class Body>
  GEOMOPS_INLINE void for_neighbors(Index vertex, Upcoming upcoming, Body body) {
    const int64_t begin = starts_[vertex], end = starts_[vertex + 1];
    if (int64_t(ends_.size()) < 2 * (end - begin) + kLanes<V>) reserve(2 * (end - begin) + kLanes<V>);
    Index* const ends = ends_.data();
    Spoke* const spokes = spokes_.data();
    int64_t count = 0;
    const auto add = [&](Index far_end, uint32_t side, bool runs_outward) GEOMOPS_LAMBDA {
      ends[count] = far_end, spokes[count] = {far_end, side, runs_outward}, count += far_end != vertex;
    };
    for (int64_t i = begin; i < end; ++i) {
      const uint32_t corner = corners_[i], later = corners_[std::min(i + 40, last_)];
      __builtin_prefetch(cells_ + later), upcoming(later);
      if (has_faces_) {
        const uint32_t k = corner % 3, next = corner + 1 - 3 * (k >> 1),
                       previous = 3 * (corner - k + 1) - corner - next;
        add(cells_[next], previous, true), add(cells_[previous], next, false);
      } else {
        add(cells_[corner ^ 1], 0, true);
      }
    }
    Spoke* const sorted = sort(count);
    sorted[count].far_end = -1;
    for (const Spoke *first = sorted, *after = first; first != sorted + count; first = after) {
      while ((++after)->far_end == first->far_end) continue;
      body(first->far_end, first, has_faces_ ? Index(after - first) : 0);
    }
  }

 private:
  using V = Vec<Index>;

  void reserve(int64_t count) {
    ends_.resize(count), ranks_.resize(count), spokes_.resize(count), sorted_.resize(count);
  }

  // A short list is placed by counting, which has no branch to mispredict.
  GEOMOPS_INLINE Spoke* sort(int64_t count) {
    Spoke *const spokes = spokes_.data(), *const sorted = sorted_.data();
    if (count > 128) {
      std::stable_sort(spokes, spokes + count, [](Spoke a, Spoke b) { return a.far_end < b.far_end; });
      return spokes;
    }
    Index *const ends = ends_.data(), *const ranks = ranks_.data();
    for (Index first = 0; first < count; first += kLanes<V>) {
      const V own = load<V>(ends + first);
      V rank{}, lead = iota<V>() + first;
      // A comparison gives -1, so an equal end counts only if it comes earlier.
      for (Index j = 0; j < count; ++j, lead -= 1) rank -= ends[j] < own - (lead > 0);
      store(ranks + first, rank);
    }
    for (int64_t i = 0; i < count; ++i) sorted[ranks[i]] = spokes[i];
    return sorted;
  }

  const Index *const cells_, *const starts_, *const corners_;
  const int64_t last_;
  const bool has_faces_;
  std::vector<Index> ends_, ranks_;
  std::vector<Spoke> spokes_, sorted_;
};

// What the vertices before some point contribute to the tables.
struct Counts {
  Index entries, entry_sides, edges, hinges, hinge_faces;
};

// Calls body(fan, chunk, first vertex, end vertex) for equal chunks of the vertices.
template <class Body>
void for_chunks(const Tensor& cells, const Tensor& corner_starts, const Tensor& corners, int64_t chunks,
                Body body) {
  const int64_t vertices = corner_starts.numel() - 1;
  parallel_queue(chunks, workers_for(chunks, 200.0 * vertices / chunks), [&](int64_t chunk, int) {
    Fan fan(cells, corner_starts, corners);
    body(fan, chunk, vertices * chunk / chunks, vertices * (chunk + 1) / chunks);
  });
}

// `counts` receives the Counts before each chunk of vertices, and then the totals.
void count_mesh_tables(const Tensor& cells, const Tensor& corner_starts, const Tensor& corners,
                       const Tensor& counts) {
  Counts* const before = reinterpret_cast<Counts*>(counts.data<Index>());
  const int64_t chunks = counts.size(0) - 1;
  before[0] = {};
  for_chunks(cells, corner_starts, corners, chunks, [&](Fan& fan, int64_t chunk, Index begin, Index end) {
    Counts sum{};
    for (Index vertex = begin; vertex < end; ++vertex) {
      fan.for_neighbors(
          vertex, [](Index) {},
          [&](Index neighbor, const Spoke*, Index faces) GEOMOPS_LAMBDA {
            const Index is_edge = neighbor > vertex, is_hinge = is_edge & (faces > 1);
            ++sum.entries, sum.entry_sides += faces, sum.edges += is_edge;
            sum.hinges += is_hinge, sum.hinge_faces += is_hinge * faces;
          });
    }
    before[chunk + 1] = sum;
  });
  std::partial_sum(before, before + chunks + 1, before, [](Counts a, Counts b) -> Counts {
    return {a.entries + b.entries, a.entry_sides + b.entry_sides, a.edges + b.edges, a.hinges + b.hinges,
            a.hinge_faces + b.hinge_faces};
  });
}

// The rows of a table that this file fills.
struct Table {
  Index *starts, *columns;
  float* signs;

  Table(const Tensor& starts, const Tensor& columns, const Tensor& signs = Tensor())
      : starts(starts.output<Index>()), columns(columns.output<Index>()), signs(signs.output<float>()) {}
};

// A side has two entries, or none if both its ends are one vertex.
void start_side_entries(const Index* corners, int64_t sides, bool has_loops, Index* starts) {
  starts[0] = 0;
  if (!has_loops) return parallel_for(sides, 1, [=](int64_t side) { starts[side + 1] = 2 * side + 2; });
  for (int64_t side = 0; side < sides; ++side) {
    const Index* face = corners + side / 3 * 3;
    starts[side + 1] = starts[side] + 2 * (face[(side + 1) % 3] != face[(side + 2) % 3]);
  }
}

// An edge belongs to its lower end, from which its entry has the sign 1. A face of a hinge has the sign 1 if
// it runs along the edge in that direction. `side_hinges` receives the hinge of each side, or -1.
void fill_mesh_tables(const Tensor& cells, const Tensor& corner_starts, const Tensor& corners,
                      const Tensor& counts, const Tensor& neighbor_starts, const Tensor& neighbor_columns,
                      const Tensor& entry_signs, const Tensor& entry_vertices, const Tensor& inverse_degrees,
                      const Tensor& edge_starts, const Tensor& edge_ends, const Tensor& edge_signs,
                      const Tensor& wide_edges, const Tensor& entry_side_starts,
                      const Tensor& entry_side_columns, const Tensor& side_entry_starts,
                      const Tensor& side_entry_columns, const Tensor& hinge_starts, const Tensor& hinge_faces,
                      const Tensor& hinge_signs, const Tensor& side_hinges) {
  const Table neighbors(neighbor_starts, neighbor_columns, entry_signs),
      edges(edge_starts, edge_ends, edge_signs);
  const Table entry_sides(entry_side_starts, entry_side_columns),
      side_entries(side_entry_starts, side_entry_columns);
  const Table hinges(hinge_starts, hinge_faces, hinge_signs);
  Index *const vertex_of = entry_vertices.output<Index>(), *const hinge_of = side_hinges.output<Index>();
  int64_t* const wide = wide_edges.output<int64_t>();
  double* const inverse = inverse_degrees.output<double>();
  const int64_t sides = side_hinges.numel();
  const bool has_loops = side_entry_columns.numel() < 2 * sides;
  start_side_entries(cells.data<Index>(), sides, has_loops, side_entries.starts);
  if (has_loops) std::fill_n(hinge_of, sides, -1);
  neighbors.starts[0] = edges.starts[0] = entry_sides.starts[0] = hinges.starts[0] = 0;
  const Counts* const before = reinterpret_cast<const Counts*>(counts.data<Index>());
  for_chunks(
      cells, corner_starts, corners, counts.size(0) - 1,
      [=](Fan& fan, int64_t chunk, Index begin, Index end) {
        Counts at = before[chunk];
        const auto prefetch = [&](int64_t corner) GEOMOPS_LAMBDA {
          if (sides)
            __builtin_prefetch(side_entries.columns + 2 * corner, 1),
                __builtin_prefetch(hinge_of + corner, 1);
        };
        for (Index vertex = begin; vertex < end; ++vertex) {
          const Index first_entry = at.entries;
          fan.for_neighbors(
              vertex, prefetch, [&](Index neighbor, const Spoke* spokes, Index faces) GEOMOPS_LAMBDA {
                const Index entry = at.entries++;
                const bool is_edge = neighbor > vertex;
                neighbors.columns[entry] = neighbor, neighbors.signs[entry] = is_edge ? 1 : -1,
                vertex_of[entry] = vertex;
                for (Index i = 0; i < faces; ++i) {
                  const Index side = entry_sides.columns[at.entry_sides++] = spokes[i].side;
                  side_entries.columns[(has_loops ? side_entries.starts[side] : 2 * side) + !is_edge] = entry;
                }
                entry_sides.starts[entry + 1] = at.entry_sides;
                if (!is_edge) return;
                const Index first = 2 * at.edges;
                wide[first] = edges.columns[first] = vertex,
                wide[first + 1] = edges.columns[first + 1] = neighbor;
                edges.signs[first] = 1, edges.signs[first + 1] = -1, edges.starts[++at.edges] = first + 2;
                if (faces == 1) hinge_of[spokes->side] = -1;
                if (faces <= 1) return;
                for (Index i = 0; i < faces; ++i, ++at.hinge_faces) {
                  const Spoke spoke = spokes[i];
                  hinges.columns[at.hinge_faces] = spoke.side / 3,
                  hinges.signs[at.hinge_faces] = 2 * spoke.runs_outward - 1;
                  hinge_of[spoke.side] = at.hinges;
                }
                hinges.starts[++at.hinges] = at.hinge_faces;
              });
          neighbors.starts[vertex + 1] = at.entries;
          inverse[vertex] = at.entries > first_entry ? 1.0 / (at.entries - first_entry) : 0;
        }
      });
}

// The edges that leave a vertex upwards are consecutive, and their far ends come by in that order.
void number_entry_edges(const Tensor& starts, const Tensor& neighbors, const Tensor& entry_edges) {
  const Index *const start = starts.data<Index>(), *const neighbor = neighbors.data<Index>();
  Index* const edge_of = entry_edges.output<Index>();
  const int64_t vertices = starts.numel() - 1, last = neighbors.numel() - 1;
  const Buffer<Index> buffer(vertices, 0);
  Index* const next = buffer.data();
  for (Index vertex = 0, edge = 0; vertex < vertices; ++vertex) {
    next[vertex] = edge;
    for (int64_t entry = start[vertex], end = start[vertex + 1]; entry < end; ++entry) {
      __builtin_prefetch(next + neighbor[std::min(entry + 32, last)]);
      const Index other = neighbor[entry], is_edge = other > vertex, taken = next[other]++;
      edge_of[entry] = is_edge ? edge : taken, edge += is_edge;
    }
  }
}

// Compacts the hinge of each side, in place, into the rows of `face_hinges`. Gives each hinge its weight in a
// mean over pairs of faces and then over meshes, and each face the sum of its hinges' weights. Returns the
// constant of the loss, whose formula is in geomops/prepared/differences.py.
double weigh_hinges(const Index* corners, const Tensor& mesh_faces, const Index* starts,
                    const Index* hinge_faces, int64_t hinges, const Table face_hinges, double* weights,
                    double* face_weights) {
  const Index* first_face = mesh_faces.data<Index>();
  const int64_t meshes = mesh_faces.numel() - 1;
  double constant = 0;
  Index used = face_hinges.starts[0] = 0;
  for (int64_t mesh = 0, begin = 0, end = 0; mesh < meshes; ++mesh, begin = end) {
    int64_t pairs = 0, excess = 0;
    for (; end < hinges && hinge_faces[starts[end]] < first_face[mesh + 1]; ++end) {
      const int64_t count = starts[end + 1] - starts[end];
      pairs += count * (count - 1), excess += count * (count - 2);
    }
    const double weight = pairs ? 1 / (double(pairs) * meshes) : 0;
    std::fill(weights + begin, weights + end, weight);
    constant += weight * excess;
    for (int64_t face = first_face[mesh]; face < first_face[mesh + 1]; ++face) {
      const Index *corner = corners + 3 * face, before = used;
      unroll<3>([&](auto k) GEOMOPS_LAMBDA {
        const Index hinge = face_hinges.columns[3 * face + k];
        face_hinges.columns[used] = hinge;
        face_hinges.signs[used] = 2 * (corner[(k + 2) % 3] > corner[(k + 1) % 3]) - 1;
        used += hinge >= 0;
      });
      face_hinges.starts[face + 1] = used, face_weights[face] = weight * (used - before);
    }
  }
  return constant;
}

// Three jobs that cannot be split among threads run side by side. Returns the size of the tiles.
int64_t finish_mesh_tables(const Tensor& faces, const Tensor& mesh_faces, const Tensor& starts,
                           const Tensor& neighbors, const Tensor& hinge_starts, const Tensor& hinge_faces,
                           const Tensor& tiles, const Tensor& entry_edges, const Tensor& face_starts,
                           const Tensor& face_hinges, const Tensor& face_signs, const Tensor& hinge_weights,
                           const Tensor& face_weights, const Tensor& constant) {
  int64_t size = 0;
  parallel_queue(3, workers_for(3, 10.0 * neighbors.numel()), [&](int64_t job, int) {
    if (job == 0) size = build_tiles(starts, neighbors, tiles);
    if (job == 1) number_entry_edges(starts, neighbors, entry_edges);
    if (job == 2) {
      *constant.data<double>() =
          weigh_hinges(faces.data<Index>(), mesh_faces, hinge_starts.data<Index>(), hinge_faces.data<Index>(),
                       hinge_weights.numel(), Table(face_starts, face_hinges, face_signs),
                       hinge_weights.output<double>(), face_weights.output<double>());
    }
  });
  return size;
}

// The tables that only restate the faces and their corners. torch would take several passes, on small pages.
void restate_faces(const Tensor& faces, const Tensor& corners, const Tensor& wide_faces,
                   const Tensor& corner_faces, const Tensor& face_starts, const Tensor& counting) {
  const Index *const vertex = faces.data<Index>(), *const corner = corners.data<Index>();
  Index *const face_of = corner_faces.output<Index>(), *const start = face_starts.output<Index>(),
               *const number = counting.output<Index>();
  int64_t* const wide = wide_faces.output<int64_t>();
  parallel_for(faces.numel(), 2, [=](int64_t i) { wide[i] = vertex[i], face_of[i] = corner[i] / 3; });
  parallel_for(face_starts.numel(), 0.5, [=](int64_t i) { start[i] = 3 * i; });
  parallel_for(counting.numel(), 0.5, [=](int64_t i) { number[i] = i; });
}

GEOMOPS_KERNEL(count_mesh_tables);
GEOMOPS_KERNEL(fill_mesh_tables);
GEOMOPS_KERNEL(finish_mesh_tables);
GEOMOPS_KERNEL(restate_faces);

}  // namespace
}  // namespace geomops
