// Reads a volume of floating or integer values, and turns it into bits.
#pragma once

#include <cstring>

#include "field/marching_cubes/node_bits.h"

namespace geomops::cubes {

// A volume arrives as bytes, since kernels take no 16-bit integer tensors. `storage` is the place of its
// dtype in STORED of geomops/ops/field/node_bits.py. Calls body with a pointer to the values.
template <class Body>
void with_stored_values(const Tensor& bytes, int storage, Body body) {
  const void* values = bytes.data<uint8_t>();
  if (storage == 0) return body(static_cast<const float*>(values));
  if (storage == 1) return body(static_cast<const double*>(values));
  if (storage == 2) return body(static_cast<const uint8_t*>(values));
  if (storage == 3) return body(static_cast<const int16_t*>(values));
  if (storage == 4) return body(static_cast<const uint16_t*>(values));
  if (storage == 5) return body(static_cast<const int32_t*>(values));
  body(static_cast<const int64_t*>(values));
}

// A GPU thread fills one byte of bits, so that a warp reads consecutive memory.
using BitUnit = std::conditional_t<kIsCudaModule, uint8_t, uint64_t>;
constexpr int kUnitNodes = 8 * sizeof(BitUnit);

template <class T>
struct FloatTest {
  using V = Wide<T>;
  T sign, signed_level;

  FloatTest(double level, bool above) : sign(above ? -1 : 1), signed_level(sign * T(level)) {}

  GEOMOPS_INLINE bool is_inside(T value) const { return sign * value < signed_level; }

  GEOMOPS_INLINE BitUnit inside_bits(const T* values) const {
    BitUnit bits = 0;
#if defined(__AVX2__) && !defined(GEOMOPS_AVX512) && !defined(__CUDACC__)
    if constexpr (kLanes<V> == 8) {
      // Packing four comparisons into bytes takes fewer instructions than moving out the bits of each.
      const auto compare = [&](int k) { return __m256i(sign * load<V>(values + k) < signed_level); };
      for (int k = 0; k < kUnitNodes; k += 32) {
        const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(compare(k), compare(k + 8)),
                                                 _mm256_packs_epi32(compare(k + 16), compare(k + 24)));
        const __m256i ordered = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        bits |= BitUnit(uint32_t(_mm256_movemask_epi8(ordered))) << k;
      }
      return bits;
    }
#endif
    GEOMOPS_UNROLL
    for (int k = 0; k < kUnitNodes; k += kLanes<V>)
      bits |= BitUnit(bits_below(sign * load<V>(values + k), splat<V>(signed_level))) << k;
    return bits;
  }

  GEOMOPS_INLINE BitUnit known_bits(const T* values) const {
    V sum = load<V>(values);
    GEOMOPS_UNROLL
    for (int k = kLanes<V>; k < kUnitNodes; k += kLanes<V>) sum += load<V>(values + k);
    // A NaN would have reached the sum.
    if (count_bits(bits_at_most(sum, sum)) == kLanes<V>) return ~BitUnit{0};
    BitUnit bits = 0;
    GEOMOPS_UNROLL
    for (int k = 0; k < kUnitNodes; k += kLanes<V>)
      bits |= BitUnit(bits_at_most(load<V>(values + k), load<V>(values + k))) << k;
    return bits;
  }
};

// Compares in the values' own type, of which a vector holds the most. The level is below 2^52 in size.
template <class T>
struct IntegerTest {
  T threshold;
  bool inverted;

  IntegerTest(double level, bool above) {
    const int64_t wanted = above ? std::floor(level) : std::ceil(level) - 1;
    const int64_t least = std::numeric_limits<T>::min(), most = std::numeric_limits<T>::max();
    // No value is at most a threshold below the type's range, which is the inverse of all being so.
    threshold = wanted < least ? most : std::min(wanted, most), inverted = above != (wanted < least);
  }

  GEOMOPS_INLINE bool is_inside(T value) const { return (value <= threshold) != inverted; }

  GEOMOPS_INLINE BitUnit inside_bits(const T* values) const {
    uint8_t flags[kUnitNodes];
    for (int k = 0; k < kUnitNodes; ++k) flags[k] = values[k] <= threshold;
    BitUnit bits = 0;
    for (int k = 0; k < kUnitNodes; k += 8) {
      uint64_t eight;
      memcpy(&eight, flags + k, 8);
      bits |= (eight * 0x0102040810204080) >> 56 << k;  // The product's top byte has one bit of each flag.
    }
    return inverted ? ~bits : bits;
  }

  GEOMOPS_INLINE BitUnit known_bits(const T*) const { return ~BitUnit{0}; }
};

template <class T>
void classify_values(const NodeBits nodes, const T* values, double level, bool above) {
  constexpr int kPerWord = 64 / kUnitNodes;
  const std::conditional_t<std::is_integral_v<T>, IntegerTest<T>, FloatTest<T>> test(level, above);
  const int64_t length = nodes.size[2], total = nodes.size[0] * nodes.size[1] * length;
  launch_rows(
      nodes, ceil_div(length, kUnitNodes), 10 + length / 2.0,
      GEOMOPS_BODY(int64_t, int64_t i, int64_t j, int64_t first, int64_t end) {
        BitUnit* pairs = reinterpret_cast<BitUnit*>(nodes.row(i, j).pairs);
        BitUnit any_inside = 0, any_outside = 0;
        for (uint64_t unit = first; unit < uint64_t(end); ++unit) {
          const int64_t k = kUnitNodes * unit, node = (i * nodes.size[1] + j) * length + k;
          const int count = vmin<int64_t>(length - k, kUnitNodes);
          BitUnit inside = 0, known = 0;
          if (node + kUnitNodes <= total) {
            // A row's last unit reads on into the next row.
            inside = test.inside_bits(values + node), known = test.known_bits(values + node);
#ifndef __CUDACC__
            for (size_t line = 0; line < sizeof(T); ++line)
              __builtin_prefetch(values + node + (4096 + 64 * line) / sizeof(T));
#endif
          } else {
            for (int n = 0; n < count; ++n) {
              const T value = values[node + n];
              inside |= BitUnit(test.is_inside(value)) << n, known |= BitUnit(value == value) << n;
            }
          }
          const BitUnit in_row = ~uint64_t{0} >> (64 - count);
          if (~known & in_row) *nodes.has_nan() = 1;
          BitUnit* pair = pairs + unit / kPerWord * 2 * kPerWord + unit % kPerWord;
          pair[0] = inside & in_row, pair[kPerWord] = known & in_row;
          any_inside |= inside & in_row, any_outside |= ~inside & in_row;
        }
        if (!kIsCudaModule) nodes.uniformity(i, j) = !any_inside << 1 | !any_outside << 2;
      });
}

inline void classify_nodes(const Tensor& bits, const Numbers& shape, const Tensor& bytes, int storage,
                           double level, bool above) {
  const NodeBits nodes(bits, shape);
  with_stored_values(bytes, storage, [&](auto values) { classify_values(nodes, values, level, above); });
}

}  // namespace geomops::cubes
