// The SIMD type, and the few operations that need an instruction by name. Include it through lanes.h.
#pragma once

#ifdef __SSE2__
// GCC 12 warns about its own AVX-512 header (bug 105593).
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#pragma GCC diagnostic ignored "-Wuninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#if defined(GEOMOPS_VECTOR_BYTES)
// Given on the command line, to test any width on any processor.
#elif defined(__AVX512F__)
#define GEOMOPS_VECTOR_BYTES 64
#define GEOMOPS_X86(operation) _mm512_##operation
#define GEOMOPS_AVX512
#elif defined(__AVX2__)
#define GEOMOPS_VECTOR_BYTES 32
#define GEOMOPS_X86(operation) _mm256_##operation
#elif defined(__SSE2__)
#define GEOMOPS_VECTOR_BYTES 16
#define GEOMOPS_X86(operation) _mm_##operation
#else
#define GEOMOPS_VECTOR_BYTES 16
#endif

namespace geomops {

template <class T, int Lanes>
struct VectorOf {
  typedef T type __attribute__((vector_size(Lanes * sizeof(T))));
};
template <class T, int Lanes = GEOMOPS_VECTOR_BYTES / sizeof(T)>
using Vec = typename VectorOf<T, Lanes>::type;

// Integer lanes of the same size, which is also the type of a comparison.
template <class V>
using Bits = decltype(V{} < V{});

#if defined(GEOMOPS_AVX512) || defined(__aarch64__)
constexpr int kVectorRegisters = 32;
#else
constexpr int kVectorRegisters = 16;
#endif

template <class V>
GEOMOPS_INLINE V iota() {
  return gather<V>([](int lane) { return lane; });
}

template <class V, class = std::enable_if_t<!kIsScalar<V>>>
GEOMOPS_INLINE V vabs(V x) {
  return V(Bits<V>(x) & ~Bits<V>(-V{}));
}

#ifdef GEOMOPS_X86
GEOMOPS_INLINE Vec<float> vmin(Vec<float> a, Vec<float> b) { return GEOMOPS_X86(min_ps)(a, b); }
GEOMOPS_INLINE Vec<float> vmax(Vec<float> a, Vec<float> b) { return GEOMOPS_X86(max_ps)(a, b); }
GEOMOPS_INLINE Vec<double> vmin(Vec<double> a, Vec<double> b) { return GEOMOPS_X86(min_pd)(a, b); }
GEOMOPS_INLINE Vec<double> vmax(Vec<double> a, Vec<double> b) { return GEOMOPS_X86(max_pd)(a, b); }
GEOMOPS_INLINE Vec<float> vsqrt(Vec<float> x) { return GEOMOPS_X86(sqrt_ps)(x); }
GEOMOPS_INLINE Vec<double> vsqrt(Vec<double> x) { return GEOMOPS_X86(sqrt_pd)(x); }
#else
template <class V, class = std::enable_if_t<!kIsScalar<V>>>
GEOMOPS_INLINE V vsqrt(V x) {
  return gather<V>([&](int lane) { return std::sqrt(x[lane]); });
}
#endif

#ifdef GEOMOPS_AVX512
GEOMOPS_INLINE unsigned bits_at_most(Vec<float> a, Vec<float> b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_LE_OQ);
}
GEOMOPS_INLINE unsigned bits_at_most(Vec<double> a, Vec<double> b) {
  return _mm512_cmp_pd_mask(a, b, _CMP_LE_OQ);
}
GEOMOPS_INLINE unsigned bits_below(Vec<float> a, Vec<float> b) {
  return _mm512_cmp_ps_mask(a, b, _CMP_LT_OQ);
}
GEOMOPS_INLINE unsigned bits_below(Vec<double> a, Vec<double> b) {
  return _mm512_cmp_pd_mask(a, b, _CMP_LT_OQ);
}
#else
template <class Mask>
GEOMOPS_INLINE unsigned bits_of(Mask mask) {
#ifdef GEOMOPS_X86
  if constexpr (sizeof(Lane<Mask>) == 4) return GEOMOPS_X86(movemask_ps)(Vec<float>(mask));
  return GEOMOPS_X86(movemask_pd)(Vec<double>(mask));
#else
  unsigned bits = 0;
  for (int lane = 0; lane < kLanes<Mask>; ++lane) bits |= mask[lane] & (1u << lane);
  return bits;
#endif
}
template <class V, class = std::enable_if_t<!kIsScalar<V>>>
GEOMOPS_INLINE unsigned bits_at_most(V a, V b) {
  return bits_of(a <= b);
}
template <class V, class = std::enable_if_t<!kIsScalar<V>>>
GEOMOPS_INLINE unsigned bits_below(V a, V b) {
  return bits_of(a < b);
}
#endif

// Bit i is set where lane i shares a bit with `mask`.
GEOMOPS_INLINE unsigned bits_sharing(Vec<int32_t> lanes, int32_t mask) {
#ifdef GEOMOPS_AVX512
  return _mm512_test_epi32_mask(__m512i(lanes), _mm512_set1_epi32(mask));
#else
  return bits_of((lanes & mask) != 0);
#endif
}

template <int Distance, class V, size_t... Index>
GEOMOPS_INLINE V swap_lanes(V value, std::index_sequence<Index...>) {
#ifdef __clang__
  return __builtin_shufflevector(value, value, (Index ^ Distance)...);
#else
  return __builtin_shuffle(value, Bits<V>{(Index ^ Distance)...});
#endif
}

// The even or odd lanes of a, then those of b.
template <int Odd, class V, size_t... Index>
GEOMOPS_INLINE V alternate_lanes(V a, V b, std::index_sequence<Index...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, (2 * Index + Odd)...);
#else
  return __builtin_shuffle(a, b, Bits<V>{(2 * Index + Odd)...});
#endif
}

// Lane i is the sum of all lanes of values[i].
template <int Count, class V>
GEOMOPS_INLINE V sum_each(const V* values) {
  if constexpr (Count == 1) {
    return values[0];
  } else {
    const V a = sum_each<Count / 2>(values), b = sum_each<Count / 2>(values + Count / 2);
    constexpr auto kIndices = std::make_index_sequence<kLanes<V>>{};
    return alternate_lanes<0>(a, b, kIndices) + alternate_lanes<1>(a, b, kIndices);
  }
}

// Combines all lanes, and leaves the result in each.
template <int Distance, class V, class Combine>
GEOMOPS_INLINE V fold(V value, Combine combine) {
  if constexpr (Distance == 0) {
    return value;
  } else {
    const V other = swap_lanes<Distance>(value, std::make_index_sequence<kLanes<V>>{});
    return fold<Distance / 2>(combine(value, other), combine);
  }
}

// The first `count` lanes, and `fill` in the rest. It touches no memory beyond them.
template <class V>
GEOMOPS_INLINE V load_first(const Lane<V>* source, int count, V fill = V{}) {
  [[maybe_unused]] constexpr bool kFloat = std::is_same_v<Lane<V>, float>;
#ifdef GEOMOPS_AVX512
  const unsigned mask = (1u << count) - 1;
  if constexpr (kFloat && sizeof(V) == 64) return _mm512_mask_loadu_ps(fill, mask, source);
  if constexpr (kFloat && sizeof(V) == 16) return _mm_mask_loadu_ps(fill, mask, source);
  if constexpr (std::is_same_v<V, Vec<double, 8>>) return _mm512_mask_loadu_pd(fill, mask, source);
  if constexpr (std::is_same_v<V, Vec<double, 4>>) return _mm256_mask_loadu_pd(fill, mask, source);
#elif defined(__AVX2__)
  const Bits<V> mask = iota<Bits<V>>() < count;
  const auto filled = [&](auto zeroed)
                          GEOMOPS_LAMBDA { return V(Bits<V>(zeroed) | (Bits<V>(fill) & ~mask)); };
  if constexpr (kFloat && sizeof(V) == 32) return filled(_mm256_maskload_ps(source, __m256i(mask)));
  if constexpr (kFloat && sizeof(V) == 16) return filled(_mm_maskload_ps(source, __m128i(mask)));
  if constexpr (std::is_same_v<V, Vec<double, 4>>) return filled(_mm256_maskload_pd(source, __m256i(mask)));
#endif
  return gather<V>([&](int lane) GEOMOPS_LAMBDA { return lane < count ? source[lane] : fill[lane]; });
}

template <class V>
GEOMOPS_INLINE void store_first(Lane<V>* target, V value, int count) {
#ifdef GEOMOPS_AVX512
  const unsigned mask = (1u << count) - 1;
  if constexpr (std::is_same_v<V, Vec<float, 16>>) return _mm512_mask_storeu_ps(target, mask, value);
  if constexpr (std::is_same_v<V, Vec<float, 4>>) return _mm_mask_storeu_ps(target, mask, value);
  if constexpr (std::is_same_v<V, Vec<double, 8>>) return _mm512_mask_storeu_pd(target, mask, value);
#endif
  for (int lane = 0; lane < kLanes<V>; ++lane) {
    if (lane < count) target[lane] = value[lane];
  }
}

// Calls body(first, count) for whole vectors, where count is a constant, and then for the rest.
template <class V, class Body>
GEOMOPS_INLINE void for_vectors(int64_t size, Body body) {
  int64_t first = 0;
  for (; first + kLanes<V> <= size; first += kLanes<V>) body(first, std::integral_constant<int, kLanes<V>>{});
  if (first < size) body(first, int(size - first));
}

template <class V, int Count>
GEOMOPS_INLINE std::enable_if_t<Count == kLanes<V>, V> load_first(const Lane<V>* source,
                                                                  std::integral_constant<int, Count>,
                                                                  V = V{}) {
  return load<V>(source);
}

template <class V, int Count>
GEOMOPS_INLINE std::enable_if_t<Count == kLanes<V>> store_first(Lane<V>* target, V value,
                                                                std::integral_constant<int, Count>) {
  store(target, value);
}

// Calls body with each of 0 .. Count - 1 as a constant, so that arrays it indexes stay in registers.
template <int Count, class Body>
GEOMOPS_INLINE void unroll(Body body) {
  if constexpr (Count > 0) {
    unroll<Count - 1>(body);
    body(std::integral_constant<int, Count - 1>{});
  }
}

// Calls body with a constant equal to value, which lies in Low .. High.
template <int Low, int High, class Body>
GEOMOPS_INLINE void with_constant(int value, Body body) {
  if constexpr (Low < High) {
    if (value > Low) return with_constant<Low + 1, High>(value, body);
  }
  body(std::integral_constant<int, Low>{});
}

}  // namespace geomops
