// Vectors that are computed on in float32 or float64, and may be stored in 16 bits.
#pragma once

#include "common/half.h"

#ifdef GEOMOPS_AVX512
#include <cpuid.h>
#endif

namespace geomops::stored {

// The first `lanes` values, and `fill` in the rest.
template <class V, class Stored, class Lanes>
GEOMOPS_INLINE V load_widened(const Stored* source, Lanes lanes, V fill = V{}) {
  if constexpr (std::is_same_v<Stored, Lane<V>>) {
    return load_first<V>(source, lanes, fill);
#if defined(GEOMOPS_X86) && defined(__AVX2__) && defined(__F16C__)
  } else if constexpr (!std::is_same_v<Lanes, int>) {
    Vec<long long, sizeof(V) / 16> halves;
    __builtin_memcpy(&halves, source, sizeof halves);
    if constexpr (std::is_same_v<Stored, Float16>) return GEOMOPS_X86(cvtph_ps)(halves);
    return V(Vec<uint32_t>(GEOMOPS_X86(cvtepu16_epi32)(halves)) << 16);
#endif
  } else {
    return gather<V>([&](int lane)
                         GEOMOPS_LAMBDA { return lane < lanes ? widen(source[lane]) : fill[lane]; });
  }
}

template <class V, class Stored, class Lanes>
GEOMOPS_INLINE void store_narrowed(Stored* target, V value, Lanes lanes) {
  if constexpr (std::is_same_v<Stored, Lane<V>>) {
    store_first(target, value, lanes);
  } else if constexpr (std::is_same_v<Stored, BFloat16> && !std::is_same_v<Lanes, int>) {
    const auto bits = Vec<uint32_t>(value);
    const auto rounded = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    const auto halves = __builtin_convertvector(rounded, Vec<uint16_t, kLanes<V>>);
    __builtin_memcpy(target, &halves, sizeof halves);
  } else {
    float values[kLanes<V>];
    store(values, value);
    narrow_row(values, lanes, target, 1);
  }
}

// AVX512-BF16 multiplies pairs of bfloat16 values, at twice the rate of float32. The AVX-512 module also runs
// on processors without it, so its instructions are written in assembly and chosen at run time.
#ifdef GEOMOPS_AVX512
constexpr bool kMayHavePairs = true;

inline bool multiplies_pairs() {
  static const bool found = [] {
    unsigned eax = 0, ebx, ecx, edx;
    return __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 5 & 1);
  }();
  return found;
}

// The first `count` values, two in each lane, and zeros in the rest.
GEOMOPS_INLINE Vec<float> load_pairs(const BFloat16* source, int count) {
  return Vec<float>(_mm512_maskz_loadu_epi16(count < 32 ? (1u << count) - 1 : ~0u, source));
}

// Pairs each of 32 values with the one in the row below. That takes one instruction for each half if the
// columns may come out of order, so `restore_order` puts the two vectors of sums right afterwards.
GEOMOPS_INLINE void interleave_rows(Vec<float> upper, Vec<float> lower, Vec<float>* pairs) {
  pairs[0] = Vec<float>(_mm512_unpacklo_epi16(__m512i(upper), __m512i(lower)));
  pairs[1] = Vec<float>(_mm512_unpackhi_epi16(__m512i(upper), __m512i(lower)));
}

GEOMOPS_INLINE void restore_order(Vec<float>& a, Vec<float>& b) {
  const Vec<int32_t> first{0, 1, 2, 3, 16, 17, 18, 19, 4, 5, 6, 7, 20, 21, 22, 23};
  const Vec<float> low = _mm512_permutex2var_ps(a, __m512i(first), b);
  b = _mm512_permutex2var_ps(a, __m512i(first + 8), b), a = low;
}

// Rounds 16 values to bfloat16, as store_narrowed does, in one instruction.
GEOMOPS_INLINE void store_pairs(void* target, Vec<float> values) {
  Vec<float, 8> pairs;
  asm("vcvtneps2bf16 %1, %0" : "=v"(pairs) : "v"(values));
  __builtin_memcpy(target, &pairs, sizeof pairs);
}

GEOMOPS_INLINE Vec<float> add_pair_products(Vec<float> sum, Vec<float> a, Vec<float> b) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
  return sum;
}
#else
constexpr bool kMayHavePairs = false;
inline bool multiplies_pairs() { return false; }
// Only discarded branches name these, so they need no definition.
Vec<float> load_pairs(const BFloat16* source, int count);
void interleave_rows(Vec<float> upper, Vec<float> lower, Vec<float>* pairs);
void restore_order(Vec<float>& a, Vec<float>& b);
void store_pairs(void* target, Vec<float> values);
Vec<float> add_pair_products(Vec<float> sum, Vec<float> a, Vec<float> b);
#endif

}  // namespace geomops::stored
