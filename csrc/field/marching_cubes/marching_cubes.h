// Marching cubes. Nodes are bits, in words of 64 along z, so that empty space costs almost
// nothing. Vertices are ordered by node and then axis, and faces by cell.
#pragma once

#include "common/launch.h"

namespace geomops {

constexpr int kCaseWidth = 16;  // A case's number of triangles, then their edges; see prepared/cube_cases.py.

GEOMOPS_INLINE int count_bits64(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

GEOMOPS_INLINE int lowest_bit64(uint64_t bits) { return count_bits64(~bits & (bits - 1)); }

// One row of nodes along z.
struct BitRow {
  uint64_t* pairs;  // Per word: which nodes are inside, and which are defined (neither NaN nor padding).

  // With z = 1, each bit is that of the next node.
  GEOMOPS_INLINE uint64_t read(int64_t at, int z) const {
    return z ? pairs[at] >> 1 | pairs[at + 2] << 63 : pairs[at];
  }
  GEOMOPS_INLINE uint64_t in(int64_t word, int z) const { return read(2 * word, z); }
  GEOMOPS_INLINE uint64_t known(int64_t word, int z) const { return read(2 * word + 1, z); }

  // The nodes at z whose edge to the other row's nodes at other_z is crossed.
  GEOMOPS_INLINE uint64_t crossed(const BitRow& other, int64_t word, int z, int other_z) const {
    return (in(word, z) ^ other.in(word, other_z)) & known(word, z) & other.known(word, other_z);
  }
};

// The bits are (X + 2, Y + 2, words + 1, 2) and start at zero, so that no read needs a bounds check.
struct NodeBits {
  int64_t size[3], row_words, rows;
  uint64_t* pairs;

  NodeBits(const Tensor& values, const Tensor& bits)
      : size{values.size(0), values.size(1), values.size(2)},
        row_words(ceil_div(size[2], 64)),
        rows(size[0] * size[1]),
        pairs(reinterpret_cast<uint64_t*>(bits.data<int64_t>())) {}

  GEOMOPS_INLINE BitRow row(int64_t i, int64_t j) const {
    return {pairs + (i * (size[1] + 2) + j) * (row_words + 1) * 2};
  }

  // It lies in the last row of the padding, which nothing else reads. Threads only ever set it.
  GEOMOPS_INLINE volatile uint64_t* has_nan() const { return row(size[0] + 1, size[1] + 1).pairs; }

  // The nodes of one word whose edge along each axis is crossed.
  GEOMOPS_INLINE void crossings(int64_t i, int64_t j, int64_t word, uint64_t (&crossed)[3]) const {
    const BitRow own = row(i, j);
    crossed[0] = own.crossed(row(i + 1, j), word, 0, 0), crossed[1] = own.crossed(row(i, j + 1), word, 0, 0),
    crossed[2] = own.crossed(own, word, 0, 1);
  }

  // Whether the cells of one word might hold any of the surface. Most do not.
  GEOMOPS_INLINE bool is_mixed(int64_t i, int64_t j, int64_t word) const {
    uint64_t any = 0, all = ~uint64_t{0};
    GEOMOPS_UNROLL
    for (int r = 0; r < 4; ++r) {
      const BitRow bits = row(i + r / 2, j + r % 2);
      any |= bits.in(word, 0) | bits.in(word, 1), all &= bits.in(word, 0) & bits.in(word, 1);
    }
    return any && ~all;
  }

  // Calls body(bit, case) for each cell of the word that has faces. Corner c is at (c / 4, c / 2 % 2, c % 2).
  template <class Body>
  GEOMOPS_INLINE void for_cells(int64_t i, int64_t j, int64_t word, Body body) const {
    uint64_t corners[8], any = 0, all = ~uint64_t{0}, known = all;
    GEOMOPS_UNROLL
    for (int c = 0; c < 8; ++c) {
      const BitRow bits = row(i + c / 4, j + c / 2 % 2);
      any |= corners[c] = bits.in(word, c % 2), all &= corners[c], known &= bits.known(word, c % 2);
    }
    for (uint64_t active = any & ~all & known; active; active &= active - 1) {
      const int bit = lowest_bit64(active);
      int which = 0;
      GEOMOPS_UNROLL
      for (int c = 0; c < 8; ++c) which |= (corners[c] >> bit & 1) << c;
      body(bit, which);
    }
  }
};

GEOMOPS_INLINE int count_crossed(const uint64_t (&crossed)[3], uint64_t among = ~uint64_t{0}) {
  return count_bits64(crossed[0] & among) + count_bits64(crossed[1] & among) +
         count_bits64(crossed[2] & among);
}

// Each row is split evenly into tasks. A CPU thread takes all its units, and a GPU thread takes one.
struct RowTasks {
  int64_t per_row, units;  // The second is how many each task takes.

  explicit RowTasks(int64_t row_units)
      : per_row(kIsCudaModule ? row_units : 1), units(kIsCudaModule ? 1 : row_units) {}

  GEOMOPS_INLINE int64_t row(int64_t task) const { return kIsCudaModule ? task / per_row : task; }
  GEOMOPS_INLINE int64_t first_unit(int64_t task) const { return kIsCudaModule ? task % per_row : 0; }
};

template <class T>
void classify_nodes(const NodeBits nodes, const T* values, T level) {
  using V = Wide<T>;
  // A GPU thread fills one byte, so that a warp reads consecutive memory.
  using Unit = std::conditional_t<kIsCudaModule, uint8_t, uint64_t>;
  constexpr int kNodes = 8 * sizeof(Unit), kPerWord = 64 / kNodes;
  const RowTasks tasks(ceil_div(nodes.size[2], kNodes));
  launch(
      nodes.rows * tasks.per_row, nodes.size[2] / 2.0, GEOMOPS_BODY(int64_t task) {
        const int64_t row = tasks.row(task), first = tasks.first_unit(task);
        Unit* pairs = reinterpret_cast<Unit*>(nodes.row(row / nodes.size[1], row % nodes.size[1]).pairs);
        for (int64_t unit = first; unit < first + tasks.units; ++unit) {
          const T* run = values + row * nodes.size[2] + kNodes * unit;
          Unit inside = 0, defined = 0;
          const auto classify = [&](int length) GEOMOPS_LAMBDA {
            int k = 0;
            for (; !kIsScalar<V> && k + kLanes<V> <= length; k += kLanes<V>) {
              const V value = load<V>(run + k);
              inside |= Unit(bits_below(value, splat<V>(level))) << k;
              defined |= Unit(bits_at_most(value, value)) << k;
            }
            for (; k < length; ++k)
              inside |= Unit(run[k] < level) << k, defined |= Unit(run[k] == run[k]) << k;
            if (defined != Unit(~uint64_t{0} >> (64 - length))) *nodes.has_nan() = 1;
          };
          // With a constant length, all loads are in flight at once.
          const int64_t left = nodes.size[2] - kNodes * unit;
          left >= kNodes ? classify(kNodes) : classify(left);
          Unit* pair = pairs + unit / kPerWord * 2 * kPerWord + unit % kPerWord;
          pair[0] = inside, pair[kPerWord] = defined;
        }
      });
}

// Fills `bits`, and `counts` with whether there is a NaN, each task's vertices, and each task's faces.
template <class T>
void count_surface(const Tensor& values, double level, const Tensor& cases, const Tensor& bits,
                   const Tensor& counts) {
  const NodeBits nodes(values, bits);
  const RowTasks tasks(nodes.row_words);
  const uint8_t* table = cases.data<uint8_t>();
  int64_t *count = counts.output<int64_t>(), task_count = nodes.rows * tasks.per_row;
  classify_nodes(nodes, values.data<T>(), T(level));
  launch(
      task_count, 40.0 * nodes.row_words, GEOMOPS_BODY(int64_t task) {
        const int64_t row = tasks.row(task), first = tasks.first_unit(task);
        const int64_t i = row / nodes.size[1], j = row % nodes.size[1];
        int64_t vertices = 0, faces = 0;
        for (int64_t word = first; word < first + tasks.units; ++word) {
          if (!nodes.is_mixed(i, j, word)) continue;
          uint64_t crossed[3];
          nodes.crossings(i, j, word, crossed);
          vertices += count_crossed(crossed);
          nodes.for_cells(i, j, word, [&](int, int which) { faces += table[which * kCaseWidth]; });
        }
        if (task == 0) count[0] = *nodes.has_nan();
        count[1 + task] = vertices, count[1 + task_count + task] = faces;
      });
}

// `totals` is the running sum of the counts. Each row of `edges` is a node's (i, j, k) and an axis,
// and each row of `ends` holds both of that edge's nodes in the flattened volume.
inline void emit_surface(const Tensor& values, const Tensor& cases, const Tensor& bits, const Tensor& totals,
                         const Tensor& edges, const Tensor& ends, const Tensor& faces) {
  const NodeBits nodes(values, bits);
  const RowTasks tasks(nodes.row_words);
  const uint8_t* table = cases.data<uint8_t>();
  const int64_t *total = totals.data<int64_t>(), task_count = nodes.rows * tasks.per_row;
  int32_t* edge_rows = edges.output<int32_t>();
  int64_t *end_rows = ends.output<int64_t>(), *corners = faces.output<int64_t>();
  launch(
      task_count, 100.0 * nodes.row_words, GEOMOPS_BODY(int64_t task) {
        const auto vertices_before = [&](int64_t at) { return total[vmin(at, task_count)] - total[0]; };
        const auto corners_before = [&](int64_t at) {
          return 3 * (total[task_count + at] - total[task_count]);
        };
        const int64_t vertex_end = vertices_before(task + 1), corner_end = corners_before(task + 1);
        int64_t vertex = vertices_before(task), corner = corners_before(task), firsts[4];
        if (vertex == vertex_end && corner == corner_end) return;
        const int64_t row = tasks.row(task), i = row / nodes.size[1], j = row % nodes.size[1],
                      strides[3] = {nodes.size[1] * nodes.size[2], nodes.size[2], 1};
        for (int r = 0; r < 4; ++r)
          firsts[r] = vertices_before(task + (r / 2 * nodes.size[1] + r % 2) * tasks.per_row);
        for (int64_t word = tasks.first_unit(task); vertex < vertex_end || corner < corner_end; ++word) {
          uint64_t crossed[4][3], next_along_x[2];
          GEOMOPS_UNROLL
          for (int r = 0; r < 4; ++r) nodes.crossings(i + r / 2, j + r % 2, word, crossed[r]);
          for (uint64_t any = crossed[0][0] | crossed[0][1] | crossed[0][2]; any; any &= any - 1) {
            const int bit = lowest_bit64(any);
            for (unsigned axes = (crossed[0][0] >> bit & 1) | (crossed[0][1] >> bit & 1) << 1 |
                                 (crossed[0][2] >> bit & 1) << 2;
                 axes; axes &= axes - 1, ++vertex) {
              const int64_t k = 64 * word + bit, axis = lowest_bit(axes), node = row * nodes.size[2] + k;
              int32_t* edge = edge_rows + 4 * vertex;
              edge[0] = i, edge[1] = j, edge[2] = k, edge[3] = axis;
              end_rows[2 * vertex] = node, end_rows[2 * vertex + 1] = node + strides[axis];
            }
          }
          for (int x = 0; x < 2; ++x)
            next_along_x[x] = nodes.row(i + x, j).crossed(nodes.row(i + x + 1, j), word, 1, 1);
          nodes.for_cells(i, j, word, [&](int bit, int which) {
            int64_t on_edge[24];  // By the edge's number; only those that lie in the cell are set.
            GEOMOPS_UNROLL
            for (int r = 0; r < 4; ++r) {
              on_edge[6 * r] = firsts[r] + count_crossed(crossed[r], (uint64_t{1} << bit) - 1);
              GEOMOPS_UNROLL
              for (int axis = 0; axis < 3; ++axis)
                on_edge[6 * r + axis + 1] = on_edge[6 * r + axis] + (crossed[r][axis] >> bit & 1);
              on_edge[6 * r + 4] = on_edge[6 * r + 3] + (next_along_x[r / 2] >> bit & 1);
            }
            const uint8_t* listed = table + which * kCaseWidth;
            for (int left = *listed++; left; --left, listed += 3, corner += 3) {
              const int64_t a = on_edge[listed[0]], b = on_edge[listed[1]], c = on_edge[listed[2]];
              corners[corner] = a, corners[corner + 1] = b, corners[corner + 2] = c;
            }
          });
          for (int r = 0; r < 4; ++r) firsts[r] += count_crossed(crossed[r]);
        }
      });
}

// Without `upstream`: each edge's vertex, from the (V, 2) values at its ends. With it: the gradient by those.
template <class T>
void place_vertices(const Tensor& values, const Tensor& edges, const Numbers& lower, const Numbers& spacing,
                    double level, const Tensor& upstream, const Tensor& out) {
  const T *ends = values.data<T>(), *by_vertex = upstream.data<T>();
  const int32_t* edge_rows = edges.data<int32_t>();
  T* target = out.output<T>();
  const double huge = std::sqrt(double(kHuge<T>));  // What infinity counts as.
  launch(
      edges.size(0), 20, GEOMOPS_BODY(int64_t v) {
        const auto limited = [&](double x) { return is_finite(x) ? x : vclamp(x, -huge, huge); };
        const int32_t* edge = edge_rows + 4 * v;
        const double near = limited(ends[2 * v]), far = limited(ends[2 * v + 1]),
                     share = (T(level) - near) / (far - near);
        const int axis = vmin<uint32_t>(edge[3], 2);
        if (by_vertex) {
          const double pull = by_vertex[3 * v + axis] * spacing[axis] / (far - near);
          target[2 * v] = pull * (share - 1), target[2 * v + 1] = -pull * share;
        } else {
          for (int k = 0; k < 3; ++k)
            target[3 * v + k] = lower[k] + (edge[k] + share * (k == axis)) * spacing[k];
        }
      });
}

GEOMOPS_REAL_KERNEL(count_surface);
GEOMOPS_KERNEL(emit_surface);
GEOMOPS_REAL_KERNEL(place_vertices);

}  // namespace geomops
