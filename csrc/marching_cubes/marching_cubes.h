// The connectivity of marching cubes. Nodes are bits, in words of 64 along z, so that empty space costs almost
// nothing. Vertices are ordered by node and then axis, and faces by cell.
#pragma once

#include "common/launch.h"

namespace geomops {

constexpr int kCaseWidth = 16;  // A case's number of triangles, then their edges; see prepared/cube_cases.py.

GEOMOPS_INLINE int count_bits64(uint64_t bits) { return count_bits(uint32_t(bits)) + count_bits(bits >> 32); }
GEOMOPS_INLINE int lowest_bit64(uint64_t bits) { return uint32_t(bits) ? lowest_bit(uint32_t(bits)) : 32 + lowest_bit(bits >> 32); }

struct NodeBits {
  int64_t size[3], row_words, words;
  uint64_t *inside, *defined;  // Bits past the end of a row are not defined, and neither is NaN.

  NodeBits(const Tensor& values, const Tensor& bits)
      : size{values.size(0), values.size(1), values.size(2)}, row_words(ceil_div(size[2], 64)), words(size[0] * size[1] * row_words),
        inside(reinterpret_cast<uint64_t*>(bits.data<int64_t>())), defined(inside + words) {}

  struct Place {
    int64_t word, i, j, part;
  };

  GEOMOPS_INLINE Place place(int64_t word) const { return {word, word / row_words / size[1], word / row_words % size[1], word % row_words}; }
  GEOMOPS_INLINE Place moved(Place at, int x, int y, int z) const { return {at.word + (x * size[1] + y) * row_words + z, at.i + x, at.j + y, at.part + z}; }

  // The word whose bits are this word's neighbours at (x, y, z), each 0 or 1.
  GEOMOPS_INLINE uint64_t shifted(const uint64_t* bits, Place at, int x, int y, int z) const {
    at = moved(at, x, y, 0);
    if (at.i >= size[0] || at.j >= size[1]) return 0;
    return z ? bits[at.word] >> 1 | (at.part + 1 < row_words ? bits[at.word + 1] << 63 : 0) : bits[at.word];
  }

  // The nodes whose edge along each axis is crossed.
  GEOMOPS_INLINE void crossings(Place at, uint64_t (&crossed)[3]) const {
    for (int axis = 0; axis < 3; ++axis) {
      const int x = axis == 0, y = axis == 1, z = axis == 2;
      crossed[axis] = (inside[at.word] ^ shifted(inside, at, x, y, z)) & defined[at.word] & shifted(defined, at, x, y, z);
    }
  }

  // Calls body(bit, case) for each cell of the word that has faces. Corner c is at (c / 4, c / 2 % 2, c % 2).
  template <class Body>
  GEOMOPS_INLINE void for_cells(Place at, Body body) const {
    uint64_t corners[8], any = 0, all = ~uint64_t{0};
    GEOMOPS_UNROLL
    for (int c = 0; c < 8; ++c) any |= corners[c] = shifted(inside, at, c / 4, c / 2 % 2, c % 2), all &= corners[c];
    uint64_t active = any & ~all;
    for (int c = 0; active && c < 8; ++c) active &= shifted(defined, at, c / 4, c / 2 % 2, c % 2);
    for (; active; active &= active - 1) {
      const int bit = lowest_bit64(active);
      int which = 0;
      GEOMOPS_UNROLL
      for (int c = 0; c < 8; ++c) which |= (corners[c] >> bit & 1) << c;
      body(bit, which);
    }
  }
};

// Fills `bits` (2, words), and `counts` (3, words) with each word's vertices, faces and NaNs.
template <class T>
void count_surface(const Tensor& values, double level, const Tensor& cases, const Tensor& bits, const Tensor& counts) {
  using V = Wide<T>;
  const NodeBits nodes(values, bits);
  const T* data = values.data<T>();
  const uint8_t* table = cases.data<uint8_t>();
  int64_t* count = counts.output<int64_t>();
  launch(nodes.words, 40, GEOMOPS_BODY(int64_t word) {
    const int64_t first = word % nodes.row_words * 64;
    const T* row = data + word / nodes.row_words * nodes.size[2] + first;
    const int length = vmin<int64_t>(64, nodes.size[2] - first);
    uint64_t inside = 0, defined = 0;
    int k = 0;
    for (; k + kLanes<V> <= length; k += kLanes<V>) {
      const V value = load<V>(row + k);
      inside |= uint64_t{bits_below(value, splat<V>(level))} << k, defined |= uint64_t{bits_at_most(value, value)} << k;
    }
    for (; k < length; ++k) inside |= uint64_t{row[k] < T(level)} << k, defined |= uint64_t{row[k] == row[k]} << k;
    nodes.inside[word] = inside, nodes.defined[word] = defined;
    count[2 * nodes.words + word] = length - count_bits64(defined);
  });
  launch(nodes.words, 60, GEOMOPS_BODY(int64_t word) {
    const NodeBits::Place at = nodes.place(word);
    uint64_t crossed[3];
    nodes.crossings(at, crossed);
    int faces = 0;
    nodes.for_cells(at, [&](int, int which) { faces += table[which * kCaseWidth]; });
    count[word] = count_bits64(crossed[0]) + count_bits64(crossed[1]) + count_bits64(crossed[2]);
    count[nodes.words + word] = faces;
  });
}

// `totals` are the running sums of the counts. Each row of `edges` is a node's (i, j, k) and an axis.
inline void emit_surface(const Tensor& values, const Tensor& cases, const Tensor& bits, const Tensor& totals, const Tensor& edges, const Tensor& faces) {
  const NodeBits nodes(values, bits);
  const uint8_t* table = cases.data<uint8_t>();
  const int64_t *vertex_totals = totals.data<int64_t>(), *face_totals = vertex_totals + nodes.words;
  int32_t* edge_rows = edges.output<int32_t>();
  int64_t* corners = faces.output<int64_t>();
  launch(nodes.words, 60, GEOMOPS_BODY(int64_t word) {
    const auto before = [](const int64_t* sums, int64_t at) { return at ? sums[at - 1] : 0; };
    int64_t vertex = before(vertex_totals, word), corner = 3 * before(face_totals, word);
    if (vertex == vertex_totals[word] && corner == 3 * face_totals[word]) return;
    const NodeBits::Place at = nodes.place(word);
    uint64_t crossed[4][3];
    nodes.crossings(at, crossed[0]);
    for (uint64_t any = crossed[0][0] | crossed[0][1] | crossed[0][2]; any; any &= any - 1) {
      for (int axis = 0, bit = lowest_bit64(any); axis < 3; ++axis) {
        if (!(crossed[0][axis] >> bit & 1)) continue;
        int32_t* row = edge_rows + 4 * vertex++;
        row[0] = at.i, row[1] = at.j, row[2] = 64 * at.part + bit, row[3] = axis;
      }
    }
    if (corner == 3 * face_totals[word]) return;
    for (int row = 1; row < 4; ++row) nodes.crossings(nodes.moved(at, row / 2, row % 2, 0), crossed[row]);
    nodes.for_cells(at, [&](int bit, int which) {
      for (int n = 0; n < 3 * table[which * kCaseWidth]; ++n) {
        const int edge = table[which * kCaseWidth + 1 + n], row = edge / 6, axis = edge % 3, node = bit + edge / 3 % 2;
        const NodeBits::Place owner = nodes.moved(at, row / 2, row % 2, node / 64);
        uint64_t own[3] = {crossed[row][0], crossed[row][1], crossed[row][2]};
        if (node == 64) nodes.crossings(owner, own);
        const uint64_t here = uint64_t{1} << node % 64;
        int64_t index = before(vertex_totals, owner.word);
        for (int a = 0; a < 3; ++a) index += count_bits64(own[a] & ((here - 1) | (a < axis ? here : 0)));
        corners[corner++] = index;
      }
    });
  });
}

GEOMOPS_REAL_KERNEL(count_surface);
GEOMOPS_KERNEL(emit_surface);

}  // namespace geomops
