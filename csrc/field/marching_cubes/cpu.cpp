// A CPU thread sweeps a strip of rows along x. It stores the index of each vertex once, where the cells of
// two planes look it up. The inner loops have no branch that depends on a case, since few could be predicted.
#include "field/marching_cubes/marching_cubes.h"

namespace geomops::cubes {

constexpr int64_t kStripNodes = 8192, kStripPlanes = 16;

// Turns the indices of the vertices around a cell into its faces.
class CellWriter {
 public:
  explicit CellWriter(const uint8_t* table) : table_(table) {
    // Lanes 0 to 7 are those of the vector `low` below, and the negative ones those of `high`.
    static constexpr int8_t kLaneOfEdge[kCellEdges] = {0, 1,  2,  3, 4,  0, -8, 0, -6, -5, 0, 0,
                                                       0, -4, -3, 0, -1, 0, 0,  0, 5,  0,  0, 0};
    for (int n = 0; n < 256 * kCaseWidth; ++n) lanes_[n] = kLaneOfEdge[table[n]];
  }

  // rows[r] holds the indices for corner 2 r and the next node. Returns the end of the corners written.
  GEOMOPS_INLINE int64_t* write(const uint32_t* const (&rows)[4], const uint8_t* listed, int64_t* corners,
                                [[maybe_unused]] const int64_t* limit) const {
    const int64_t count = 3 * *listed;
#ifdef __AVX2__
    // Very few cases have a fifth triangle. The cells that follow overwrite what this one writes too much.
    if (count <= 12 && limit - corners >= 12) {
      const auto eight = [](const uint32_t* at) {
        return _mm256_loadu_ps(reinterpret_cast<const float*>(at));
      };
      const __m256 low = _mm256_blend_ps(eight(rows[0]), eight(rows[3] - 3), 0x20),
                   high = _mm256_blend_ps(eight(rows[1]), eight(rows[2] - 3), 0xF0);
      const auto pick = [&](int first) {
        const __m256i lanes = _mm256_cvtepi8_epi32(_mm_loadu_si64(lanes_ + (listed - table_) + 1 + first));
        return __m256i(_mm256_blendv_ps(_mm256_permutevar8x32_ps(low, lanes),
                                        _mm256_permutevar8x32_ps(high, lanes), __m256(lanes)));
      };
      const auto put = [&](int first, __m128i four) {
        _mm256_storeu_si256(reinterpret_cast<__m256i*>(corners + first), _mm256_cvtepu32_epi64(four));
      };
      const __m256i leading = pick(0);
      put(0, _mm256_castsi256_si128(leading)), put(4, _mm256_extracti128_si256(leading, 1));
      put(8, _mm256_castsi256_si128(pick(8)));
      __builtin_prefetch(corners + 128, 1);
      return corners + count;
    }
#endif
    for (int n = 1; n <= count; ++n) *corners++ = rows[listed[n] / 6][listed[n] % 6];
    return corners;
  }

 private:
  [[maybe_unused]] const uint8_t* table_;
  int8_t lanes_[256 * kCaseWidth + 8];
};

class Strip {
 public:
  static constexpr int kRowShift = 34;  // A listed edge is (j - begin) << kRowShift | k << 2 | axis.

  // It holds the cells of `rows` rows, whose corners lie in one row more.
  Strip(const Surface& surface, const CellWriter& cells, int64_t rows)
      : surface_(surface),
        cells_(cells),
        plane_(3 * (rows + 1) * surface.nodes.size[2]),
        indices_(2 * plane_ + 16),
        edges_(plane_ + 1) {}

  const int64_t* listed_edges() const { return edges_.data(); }

  // Stores the indices of the vertices of plane i, in the rows from `begin` to `last`, and lists their edges.
  template <class Writer>
  __attribute__((noinline)) void number_vertices(int64_t i, int64_t begin, int64_t last,
                                                 const Writer write) const {
    const Surface surface = surface_;
    const NodeBits& nodes = surface.nodes;
    const int64_t first_row = i * nodes.size[1], first_vertex = surface.first_vertex(first_row + begin);
    uint32_t* indices = plane(i);
    int64_t *list = edges_.data(), count = 0;
    for (int64_t j = begin; j <= last; ++j, indices += 3 * nodes.size[2]) {
      const int64_t end = surface.first_vertex(first_row + j + 1) - first_vertex;
      for (int64_t word = 0; count < end; ++word) {
        uint64_t crossed[3];
        nodes.crossings(i, j, word, crossed);
        for (uint64_t left = crossed[0] | crossed[1] | crossed[2]; left; left &= left - 1) {
          const int64_t bit = lowest_bit64(left), k = 64 * word + bit,
                        edge = (j - begin) << kRowShift | k << 2;
          write.prefetch(i, j, k);
          GEOMOPS_UNROLL
          for (int axis = 0; axis < 3; ++axis) {
            indices[3 * k + axis] = first_vertex + count, list[count] = edge + axis;
            count += crossed[axis] >> bit & 1;
          }
        }
      }
    }
  }

  // Writes the faces between the planes i and i + 1, both numbered, in the rows from `begin` to before `end`.
  __attribute__((noinline)) void write_faces(int64_t i, int64_t begin, int64_t end) const {
    const Surface surface = surface_;
    const int64_t first_row = i * surface.nodes.size[1], row_stride = 3 * surface.nodes.size[2];
    int64_t* corner = surface.corners + surface.first_corner(first_row + begin);
    const int64_t* const own_end = surface.corners + surface.first_corner(first_row + end);
    const CellWriter& cells = cells_;
    const uint32_t *near = plane(i), *far = plane(i + 1);
    for (int64_t j = begin; corner < own_end; ++j, near += row_stride, far += row_stride) {
      const int64_t* row_end = surface.corners + surface.first_corner(first_row + j + 1);
      for (int64_t word = 0; corner < row_end; ++word) {
        for_cases<false>(
            surface.nodes, surface.table, i, j, word, [&](int bit, const uint8_t* listed) GEOMOPS_LAMBDA {
              const int64_t at = 3 * (64 * word + bit);
              corner = cells.write({near + at, near + row_stride + at, far + at, far + row_stride + at},
                                   listed, corner, own_end);
            });
      }
    }
  }

 private:
  // Whole vectors are read around a cell's indices, so eight entries lie before the planes and eight after.
  uint32_t* plane(int64_t i) const { return indices_.data() + 8 + i % 2 * plane_; }

  const Surface& surface_;
  const CellWriter& cells_;
  int64_t plane_;
  Buffer<uint32_t> indices_;  // Two planes, by row, node and axis.
  Buffer<int64_t> edges_;
};

template <class Writer>
void emit_crossings(const Surface surface, const Writer writer) {
  const int64_t planes = surface.nodes.size[0], height = surface.nodes.size[1];
  const int64_t rows = std::min(std::max<int64_t>(kStripNodes / surface.nodes.size[2], 4), height);
  const int64_t strips = ceil_div(height, rows), tasks = strips * ceil_div(planes, kStripPlanes);
  if (surface.first_vertex(surface.tasks) > UINT32_MAX) fail("the surface has 2^32 vertices or more");
  const CellWriter cells(surface.table);
  std::atomic<int64_t> next{0};
  run_workers(workers_for(tasks, 40.0 * surface.first_vertex(surface.tasks) / tasks), [&](int) {
    const Strip strip(surface, cells, rows);
    const Writer write = writer;  // A local copy cannot alias the stores, so its fields stay in registers.
    for (int64_t task; (task = next++) < tasks;) {
      const int64_t begin = task % strips * rows, end = std::min(begin + rows, height);
      const int64_t first = task / strips * kStripPlanes, past = first + kStripPlanes;
      // The plane after the task's own is numbered only for its faces.
      for (int64_t i = first; i <= std::min(past, planes - 1); ++i) {
        strip.number_vertices(i, begin, std::min(end, height - 1), write);
        if (i > first) strip.write_faces(i - 1, begin, end);
        const int64_t* edge = strip.listed_edges();
        const int64_t vertex_end = i < past ? surface.first_vertex(i * height + end) : 0;
        for (int64_t vertex = surface.first_vertex(i * height + begin); vertex < vertex_end; ++vertex, ++edge)
          write(vertex, i, begin + (*edge >> Strip::kRowShift), uint32_t(*edge >> 2), *edge & 3);
      }
    }
  });
}

}  // namespace geomops::cubes
