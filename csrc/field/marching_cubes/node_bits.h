// A volume as two bits per node, in words of 64 along z, so that empty space costs almost nothing.
#pragma once

#include "common/launch.h"

namespace geomops::cubes {

GEOMOPS_INLINE int count_bits64(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __popcll(bits);
#else
  return __builtin_popcountll(bits);
#endif
}

GEOMOPS_INLINE int lowest_bit64(uint64_t bits) {
#ifdef __CUDA_ARCH__
  return __ffsll(bits) - 1;
#else
  return __builtin_ctzll(bits);
#endif
}

GEOMOPS_INLINE int count_crossed(const uint64_t (&crossed)[3], uint64_t among = ~uint64_t{0}) {
  return count_bits64(crossed[0] & among) + count_bits64(crossed[1] & among) +
         count_bits64(crossed[2] & among);
}

// One row of nodes along z.
struct BitRow {
  uint64_t* pairs;  // Per word: which nodes are inside, and which are known (neither NaN nor padding).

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

// The 64 cells of one word. Corner c of a cell is at (c / 4, c / 2 % 2, c % 2).
struct CellWord {
  uint64_t corners[8];
  uint64_t any, all;  // The cells with eight known corners, of which any, or all, are inside.

  // Calls body(bit, case) for each of these cells. Bit c of a case says that corner c is inside.
  template <class Body>
  GEOMOPS_INLINE void for_each(uint64_t cells, Body body) const {
#if defined(__AVX2__) && !defined(__CUDACC__)
    const __m256i low = _mm256_set_epi64x(corners[3], corners[2], corners[1], corners[0]),
                  high = _mm256_set_epi64x(corners[7], corners[6], corners[5], corners[4]);
    const auto case_of = [&](int bit) GEOMOPS_LAMBDA {
      const __m256i to_sign = _mm256_set1_epi64x(bit ^ 63);
      return _mm256_movemask_pd(__m256d(_mm256_sllv_epi64(low, to_sign))) |
             _mm256_movemask_pd(__m256d(_mm256_sllv_epi64(high, to_sign))) << 4;
    };
#else
    const auto case_of = [&](int bit) {
      int which = 0;
      GEOMOPS_UNROLL
      for (int c = 0; c < 8; ++c) which |= (corners[c] >> bit & 1) << c;
      return which;
    };
#endif
    for (; cells; cells &= cells - 1) {
      const int bit = lowest_bit64(cells);
      body(bit, case_of(bit));
    }
  }
};

// The bits are (X + 2, Y + 2, words + 1, 2) and start at zero, so that no read needs a bounds check.
struct NodeBits {
  int64_t size[3], row_words;
  uint64_t* pairs;

  NodeBits(const Tensor& bits, const Numbers& shape)
      : size{int64_t(shape[0]), int64_t(shape[1]), int64_t(shape[2])},
        row_words(ceil_div(size[2], 64)),
        pairs(reinterpret_cast<uint64_t*>(bits.data<int64_t>())) {}

  GEOMOPS_INLINE BitRow row(int64_t i, int64_t j) const {
    return {pairs + (i * (size[1] + 2) + j) * (row_words + 1) * 2};
  }

  // It lies in the last row of the padding, which nothing else reads. Threads only ever set it.
  GEOMOPS_INLINE volatile uint64_t* has_nan() const { return row(size[0] + 1, size[1] + 1).pairs; }

  // Bit 1 says that a whole row is outside, and bit 2 that it is inside. Both lie in the row's padding, and
  // only a CPU thread, which classifies whole rows, sets them.
  GEOMOPS_INLINE uint64_t& uniformity(int64_t i, int64_t j) const { return row(i, j).pairs[2 * row_words]; }
  GEOMOPS_INLINE bool is_empty_row(int64_t i, int64_t j) const {
    return !kIsCudaModule &&
           uniformity(i, j) & uniformity(i, j + 1) & uniformity(i + 1, j) & uniformity(i + 1, j + 1);
  }

  // The nodes of one word whose edge along each axis is crossed.
  GEOMOPS_INLINE void crossings(int64_t i, int64_t j, int64_t word, uint64_t (&crossed)[3]) const {
    const BitRow own = row(i, j);
    crossed[0] = own.crossed(row(i + 1, j), word, 0, 0), crossed[1] = own.crossed(row(i, j + 1), word, 0, 0),
    crossed[2] = own.crossed(own, word, 0, 1);
  }

  // Whether the cells of one word might hold any of the surface. Most do not.
  GEOMOPS_INLINE bool is_mixed(int64_t i, int64_t j, int64_t word) const {
    uint64_t any = 0, all = ~uint64_t{0}, any_next = 0, all_next = all;
    GEOMOPS_UNROLL
    for (int r = 0; r < 4; ++r) {
      const BitRow bits = row(i + r / 2, j + r % 2);
      any |= bits.in(word, 0), all &= bits.in(word, 0);
      any_next |= bits.in(word + 1, 0), all_next &= bits.in(word + 1, 0);
    }
    return (any | (any_next & 1)) && (~all | (~all_next & 1));
  }

  GEOMOPS_INLINE CellWord cells(int64_t i, int64_t j, int64_t word) const {
    CellWord found;
    uint64_t any = 0, all = ~uint64_t{0}, known = all, known_next = all;
    GEOMOPS_UNROLL
    for (int c = 0; c < 8; ++c) {
      const BitRow bits = row(i + c / 4, j + c / 2 % 2);
      any |= found.corners[c] = bits.in(word, c % 2), all &= found.corners[c];
      (c % 2 ? known_next : known) &= bits.known(word + c % 2, 0);
    }
    known &= known >> 1 | known_next << 63;
    found.any = any & known, found.all = all & known;
    return found;
  }

  // The bit of node k, if this word holds it.
  GEOMOPS_INLINE static uint64_t bit_of(int64_t k, int64_t word) {
    return uint64_t(k >> 6 == word) << (k & 63);
  }

  // The inside nodes on the border, which are the vertices that caps add.
  GEOMOPS_INLINE uint64_t cap_nodes(int64_t i, int64_t j, int64_t word) const {
    const bool whole_row = i == 0 || i == size[0] - 1 || j == 0 || j == size[1] - 1;
    const uint64_t border = whole_row ? ~uint64_t{0} : bit_of(0, word) | bit_of(size[2] - 1, word);
    return row(i, j).in(word, 0) & row(i, j).known(word, 0) & border;
  }
};

// A task is a run of a row's units. A CPU thread takes the whole row, and a GPU thread takes one unit.
GEOMOPS_INLINE int64_t tasks_per_row(int64_t units) { return kIsCudaModule ? units : 1; }

// Calls body(task, i, j, first unit, end unit) for each task, where a row takes about `cycles`.
template <class Body>
void launch_rows(const NodeBits& nodes, int64_t units, double cycles, Body body) {
  const int64_t height = nodes.size[1], rows = nodes.size[0] * height;
#ifdef __CUDACC__
  launch(
      rows * units, cycles, GEOMOPS_BODY(int64_t task) {
        const int64_t row = task / units, unit = task % units;
        body(task, row / height, row % height, unit, unit + 1);
      });
#else
  const int64_t run = ceil_div(256, units);  // Rows share a division, which costs as much as a short one.
  launch(ceil_div(rows, run), run * cycles, [=](int64_t group) {
    int64_t row = group * run, i = row / height, j = row % height;
    for (const int64_t end = std::min(row + run, rows); row < end; ++row) {
      body(row, i, j, int64_t{0}, units);
      if (++j == height) ++i, j = 0;
    }
  });
#endif
}

}  // namespace geomops::cubes
