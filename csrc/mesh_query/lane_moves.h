// Moves scattered numbers into the lanes of a vector, and chosen lanes back into a list.
#pragma once

#include <array>

#include "common/interleaved.h"

namespace geomops {

// Lane i is the three coordinates at address(i).
template <class Address>
GEOMOPS_INLINE Vec3<Vec<double>> gather_doubles(Address address) {
  using D = Vec<double>;
  decltype(address(0)) addresses[kLanes<D>];
  unroll<kLanes<D>>([&](auto lane) GEOMOPS_LAMBDA { addresses[lane] = address(lane); });
  using Narrow = Vec<std::decay_t<decltype(*address(0))>, kLanes<D>>;
  Vec3<Narrow> narrow;
#if defined(__AVX2__) && !defined(GEOMOPS_AVX512)
  if constexpr (std::is_same_v<Lane<Narrow>, float>) {
    const auto row = [&](int lane) GEOMOPS_LAMBDA { return load_first<Narrow>(addresses[lane], 3); };
    const Narrow a = row(0), b = row(1), c = row(2), d = row(3), low = _mm_unpacklo_ps(a, b),
                 high = _mm_unpacklo_ps(c, d);
    return {_mm256_cvtps_pd(_mm_movelh_ps(low, high)), _mm256_cvtps_pd(_mm_movehl_ps(high, low)),
            _mm256_cvtps_pd(_mm_movelh_ps(_mm_unpackhi_ps(a, b), _mm_unpackhi_ps(c, d)))};
  }
#endif
  narrow = gather_triples<Narrow>(addresses);
  return {__builtin_convertvector(narrow.x, D), __builtin_convertvector(narrow.y, D),
          __builtin_convertvector(narrow.z, D)};
}

// For each byte, the places of its set bits, in four bits each.
inline constexpr auto kPlacesOfBits = [] {
  std::array<uint32_t, 256> table{};
  for (unsigned bits = 0; bits < 256; ++bits) {
    for (int lane = 7; lane >= 0; --lane)
      table[bits] = bits >> lane & 1 ? table[bits] << 4 | lane : table[bits];
  }
  return table;
}();

// Stores the lanes whose bits are set, one after the other. That filters a list without a branch. It may
// write as many numbers as there are lanes.
template <class V>
GEOMOPS_INLINE void store_chosen(Lane<V>* target, V values, unsigned bits) {
#ifdef GEOMOPS_AVX512
  if constexpr (sizeof(V) == 64 && kLanes<V> == 16)
    return store(target, V(_mm512_maskz_compress_epi32(bits, __m512i(values))));
  if constexpr (sizeof(V) == 64 && kLanes<V> == 8)
    return store(target, V(_mm512_maskz_compress_epi64(bits, __m512i(values))));
#endif
#ifdef __AVX2__
  if constexpr (sizeof(V) == 32 && kLanes<V> == 8) {
    using Places = Vec<uint32_t, 8>;
    const Places places = (Places{} + kPlacesOfBits[bits]) >> 4 * iota<Places>();
    return store(target, V(_mm256_permutevar8x32_epi32(__m256i(values), __m256i(places))));
  }
#endif
  for (int lane = 0; lane < kLanes<V>; ++lane) *target = values[lane], target += bits >> lane & 1;
}

}  // namespace geomops
