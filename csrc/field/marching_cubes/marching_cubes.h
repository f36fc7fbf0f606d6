// Marching cubes over a volume's bits: one pass counts, and one writes. Vertices are ordered by node and then
// axis, and faces by cell. The vertices and faces of caps follow all others, by node, and by cell and then
// side.
#pragma once

#include "field/marching_cubes/vertices.h"
#include "field/marching_cubes/volume.h"

namespace geomops::cubes {

// geomops/prepared/cube_cases.py makes the table. A row is a number of triangles, and then their vertices.
constexpr int kCaseWidth = 16;
constexpr int kCellEdges = 24;  // The table numbers the edges below this, and the corners from here on.

// Calls body(bit, row of the table) for each crossed cell of a word, or for each side of a cell that has a
// cap.
template <bool Caps, class Body>
GEOMOPS_INLINE void for_cases(const NodeBits& nodes, const uint8_t* table, int64_t i, int64_t j, int64_t word,
                              Body body) {
  if constexpr (Caps) {
    const uint64_t on_side[6] = {-uint64_t(i == 0),     -uint64_t(i == nodes.size[0] - 2),
                                 -uint64_t(j == 0),     -uint64_t(j == nodes.size[1] - 2),
                                 nodes.bit_of(0, word), nodes.bit_of(nodes.size[2] - 2, word)};
    const uint64_t on_border = on_side[0] | on_side[1] | on_side[2] | on_side[3] | on_side[4] | on_side[5];
    if (!on_border) return;
    const CellWord cells = nodes.cells(i, j, word);
    cells.for_each(cells.any & on_border, [&](int bit, int which) {
      for (int side = 0; side < 6; ++side)
        if (on_side[side] >> bit & 1) body(bit, table + (256 * (1 + side) + which) * kCaseWidth);
    });
  } else {
    const CellWord cells = nodes.cells(i, j, word);
    cells.for_each(cells.any & ~cells.all,
                   [&](int bit, int which) { body(bit, table + which * kCaseWidth); });
  }
}

// `counts` gets whether there is a NaN, and then one entry per task in each of these sections: vertices,
// those of caps, faces, and those of caps. Without `close`, the sections of caps are left out.
inline void count_surface(const Tensor& bits, const Numbers& shape, const Tensor& cases, bool close,
                          const Tensor& counts) {
  const NodeBits nodes(bits, shape);
  const uint8_t* table = cases.data<uint8_t>();
  const int64_t tasks = nodes.size[0] * nodes.size[1] * tasks_per_row(nodes.row_words);
  int64_t *has_nan = counts.output<int64_t>(), *vertex_counts = has_nan + 1,
          *face_counts = vertex_counts + (1 + close) * tasks;
  launch_rows(
      nodes, nodes.row_words, 30.0 * nodes.row_words,
      GEOMOPS_BODY(int64_t task, int64_t i, int64_t j, int64_t first, int64_t end) {
        int64_t vertices = 0, faces = 0;
        for (int64_t word = nodes.is_empty_row(i, j) ? end : first; word < end; ++word) {
          if (!nodes.is_mixed(i, j, word)) continue;
          uint64_t crossed[3];
          nodes.crossings(i, j, word, crossed);
          vertices += count_crossed(crossed);
          for_cases<false>(nodes, table, i, j, word, [&](int, const uint8_t* listed) { faces += *listed; });
        }
        if (task == 0) *has_nan = *nodes.has_nan();
        vertex_counts[task] = vertices, face_counts[task] = faces;
      });
  if (!close) return;
  launch_rows(
      nodes, nodes.row_words, 30.0 * nodes.row_words,
      GEOMOPS_BODY(int64_t task, int64_t i, int64_t j, int64_t first, int64_t end) {
        int64_t vertices = 0, faces = 0;
        for (int64_t word = first; word < end; ++word) {
          vertices += count_bits64(nodes.cap_nodes(i, j, word));
          for_cases<true>(nodes, table, i, j, word, [&](int, const uint8_t* listed) { faces += *listed; });
        }
        vertex_counts[tasks + task] = vertices, face_counts[tasks + task] = faces;
      });
}

// A counted surface, and the faces to fill.
struct Surface {
  NodeBits nodes;
  const uint8_t* table;
  bool close;
  int64_t per_row, tasks;
  const int64_t *vertex_totals, *face_totals;
  int64_t* corners;

  // `totals` is the running sum of the counts.
  Surface(const Tensor& bits, const Numbers& shape, const Tensor& cases, bool close, const Tensor& totals,
          const Tensor& faces)
      : nodes(bits, shape),
        table(cases.data<uint8_t>()),
        close(close),
        per_row(tasks_per_row(nodes.row_words)),
        tasks(nodes.size[0] * nodes.size[1] * per_row),
        vertex_totals(totals.data<int64_t>()),
        face_totals(vertex_totals + (1 + close) * tasks),
        corners(faces.output<int64_t>()) {}

  GEOMOPS_INLINE int64_t first_vertex(int64_t task, bool caps = false) const {
    return vertex_totals[caps * tasks + task] - vertex_totals[0];
  }
  GEOMOPS_INLINE int64_t first_corner(int64_t task, bool caps = false) const {
    return 3 * (face_totals[caps * tasks + task] - face_totals[0]);
  }
};

// Writes the faces of one task. It finds the index of each vertex by counting the bits before it.
template <bool Caps>
GEOMOPS_INLINE void write_faces(const Surface& surface, int64_t task, int64_t i, int64_t j, int64_t word) {
  const NodeBits& nodes = surface.nodes;
  int64_t corner = surface.first_corner(task, Caps), on_edges[4], on_nodes[4] = {};
  const int64_t corner_end = surface.first_corner(task + 1, Caps);
  if (corner == corner_end) return;
  for (int r = 0; r < 4; ++r) {
    const int64_t beside = task + (r / 2 * nodes.size[1] + r % 2) * surface.per_row;
    on_edges[r] = surface.first_vertex(beside);
    if (Caps) on_nodes[r] = surface.first_vertex(beside, true);
  }
  while (corner < corner_end) {
    uint64_t crossed[4][3], next_along_x[2], cap_nodes[4] = {};
    GEOMOPS_UNROLL
    for (int r = 0; r < 4; ++r) {
      nodes.crossings(i + r / 2, j + r % 2, word, crossed[r]);
      if (Caps) cap_nodes[r] = nodes.cap_nodes(i + r / 2, j + r % 2, word);
    }
    for (int x = 0; x < 2; ++x)
      next_along_x[x] = nodes.row(i + x, j).crossed(nodes.row(i + x + 1, j), word, 1, 1);
    for_cases<Caps>(nodes, surface.table, i, j, word, [&](int bit, const uint8_t* listed) {
      const uint64_t before = (uint64_t{1} << bit) - 1;
      int64_t index[kCellEdges + 8];  // By the table's numbers; only those that lie in the cell are set.
      GEOMOPS_UNROLL
      for (int r = 0; r < 4; ++r) {
        index[6 * r] = on_edges[r] + count_crossed(crossed[r], before);
        GEOMOPS_UNROLL
        for (int axis = 0; axis < 3; ++axis)
          index[6 * r + axis + 1] = index[6 * r + axis] + (crossed[r][axis] >> bit & 1);
        index[6 * r + 4] = index[6 * r + 3] + (next_along_x[r / 2] >> bit & 1);
        if (!Caps) continue;
        index[kCellEdges + 2 * r] = on_nodes[r] + count_bits64(cap_nodes[r] & before);
        index[kCellEdges + 2 * r + 1] = index[kCellEdges + 2 * r] + (cap_nodes[r] >> bit & 1);
      }
      for (int left = 3 * *listed; left; --left) surface.corners[corner++] = index[*++listed];
    });
    for (int r = 0; r < 4; ++r)
      on_edges[r] += count_crossed(crossed[r]), on_nodes[r] += count_bits64(cap_nodes[r]);
    ++word;
  }
}

// Writes all but the caps, and calls write(vertex, i, j, k, axis). cpu.cpp and cuda.cu each define it.
template <class Writer>
void emit_crossings(const Surface surface, const Writer write);

template <class Writer>
void emit(const Surface surface, const Writer write) {
  emit_crossings(surface, write);
  if (!surface.close) return;
  launch_rows(
      surface.nodes, surface.nodes.row_words, 50.0 * surface.nodes.row_words,
      GEOMOPS_BODY(int64_t task, int64_t i, int64_t j, int64_t first, int64_t) {
        int64_t vertex = surface.first_vertex(task, true);
        for (int64_t word = first, end = surface.first_vertex(task + 1, true); vertex < end; ++word) {
          for (uint64_t left = surface.nodes.cap_nodes(i, j, word); left; left &= left - 1)
            write(vertex++, i, j, 64 * word + lowest_bit64(left), kOnNode);
        }
        write_faces<true>(surface, task, i, j, first);
      });
}

inline void emit_edges(const Tensor& bits, const Numbers& shape, const Tensor& cases, bool close,
                       const Tensor& totals, const Tensor& faces, const Tensor& edges, const Tensor& ends) {
  const Surface surface(bits, shape, cases, close, totals, faces);
  emit(surface, EdgeWriter{EdgeEnds(surface.nodes), edges.output<int32_t>(), ends.output<int64_t>()});
}

inline void emit_mesh(const Tensor& bits, const Numbers& shape, const Tensor& cases, bool close,
                      const Tensor& totals, const Tensor& faces, const Tensor& bytes, int storage,
                      const Numbers& lower, const Numbers& spacing, double level, const Tensor& vertices) {
  const Surface surface(bits, shape, cases, close, totals, faces);
  with_stored_values(bytes, storage, [&](auto values) {
    using Writer = PositionWriter<std::decay_t<decltype(*values)>>;
    emit(surface, Writer{EdgeEnds(surface.nodes),
                         {lower, spacing, level},
                         values,
                         vertices.output<typename Writer::Out>()});
  });
}

GEOMOPS_KERNEL(classify_nodes);
GEOMOPS_KERNEL(count_surface);
GEOMOPS_KERNEL(emit_edges);
GEOMOPS_KERNEL(emit_mesh);
GEOMOPS_REAL_KERNEL(place_vertices);
GEOMOPS_REAL_KERNEL(place_vertices_backward);

}  // namespace geomops::cubes
