// Conversion between the 16-bit formats and the type that kernels compute in.
#pragma once

#include "common/lanes.h"
#include "common/tensor.h"

namespace geomops {

template <class To, class From>
GEOMOPS_INLINE To bit_cast(From value) {
  To result;
  __builtin_memcpy(&result, &value, sizeof result);
  return result;
}

template <class T>
GEOMOPS_INLINE T widen(T value) {
  return value;
}

GEOMOPS_INLINE float widen(BFloat16 value) { return bit_cast<float>(uint32_t{value.bits} << 16); }

GEOMOPS_INLINE float widen(Float16 value) {
#ifdef __F16C__
  return _cvtsh_ss(value.bits);
#else
  const uint32_t magnitude = uint32_t(value.bits & 0x7fff) << 13;
  // The product moves the exponent to float's bias, and normalises subnormal numbers.
  const float size = magnitude >= 0x0f800000 ? bit_cast<float>(magnitude | 0x7f800000)
                                             : bit_cast<float>(magnitude) * 0x1p112f;
  return value.bits & 0x8000 ? -size : size;
#endif
}

template <class T>
GEOMOPS_INLINE void narrow(T value, T& target) {
  target = value;
}

GEOMOPS_INLINE void narrow(float value, BFloat16& target) {
  const uint32_t bits = bit_cast<uint32_t>(value);
  target.bits = value != value ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

GEOMOPS_INLINE void narrow(float value, Float16& target) {
#ifdef __F16C__
  target.bits = _cvtss_sh(value, _MM_FROUND_TO_NEAREST_INT);
#else
  const float size = std::fabs(value);
  const uint32_t bits = bit_cast<uint32_t>(size);
  uint32_t result = (bits - 0x38000000 + 0xfff + (bits >> 13 & 1)) >> 13;
  if (size < 0x1p-14f) result = bit_cast<uint32_t>(size + 0.5f) & 0x7ff;  // The sum rounds to steps of 2^-24.
  if (!(size < 65520.f)) result = value != value ? 0x7e00 : 0x7c00;
  target.bits = result | (bit_cast<uint32_t>(value) >> 16 & 0x8000);
#endif
}

template <class Stored, class T>
GEOMOPS_INLINE void widen_row(const Stored* source, int64_t stride, int64_t count, T* target) {
  int64_t i = 0;
  if (stride == 1) {
#ifdef __F16C__
    if constexpr (std::is_same_v<Stored, Float16>) {
      for (; i + 8 <= count; i += 8) {
        _mm256_storeu_ps(target + i,
                         _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(source + i))));
      }
    }
#endif
    for (; i < count; ++i) target[i] = widen(source[i]);
  }
  for (; i + 4 <= count; i += 4) {
    store(target + i,
          gather<Vec<T, 4>>([&](int lane) GEOMOPS_LAMBDA { return widen(source[(i + lane) * stride]); }));
  }
  for (; i < count; ++i) target[i] = widen(source[i * stride]);
}

template <class Stored, class T>
GEOMOPS_INLINE void narrow_row(const T* source, int64_t count, Stored* target, int64_t stride) {
  int64_t i = 0;
  if (stride == 1) {
#ifdef __F16C__
    if constexpr (std::is_same_v<Stored, Float16>) {
      for (; i + 8 <= count; i += 8) {
        _mm_storeu_si128(reinterpret_cast<__m128i*>(target + i),
                         _mm256_cvtps_ph(_mm256_loadu_ps(source + i), _MM_FROUND_TO_NEAREST_INT));
      }
    }
#endif
    for (; i < count; ++i) narrow(source[i], target[i]);
  }
  for (; i < count; ++i) narrow(source[i], target[i * stride]);
}

// Calls body with the typed data of a tensor that is computed on as T.
template <class T, class Body>
void with_stored_type(const Tensor& tensor, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (tensor.dtype == DType::Float16) return body(tensor.strided<Float16>());
    if (tensor.dtype == DType::BFloat16) return body(tensor.strided<BFloat16>());
  }
  body(tensor.strided<T>());
}

}  // namespace geomops
