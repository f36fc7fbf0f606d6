// A typed view of memory that torch owns.
#pragma once

#include <cstdint>
#include <sstream>
#include <stdexcept>
#include <type_traits>

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace geomops {

constexpr int64_t ceil_div(int64_t count, int64_t step) { return (count + step - 1) / step; }
constexpr int64_t round_up(int64_t count, int64_t step) { return ceil_div(count, step) * step; }

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

enum class DType { Float16, BFloat16, Float32, Float64, Bool, UInt8, Int32, Int64 };

template <class T>
constexpr DType dtype_of() {
  if constexpr (std::is_same_v<T, Float16>) return DType::Float16;
  if constexpr (std::is_same_v<T, BFloat16>) return DType::BFloat16;
  if constexpr (std::is_same_v<T, float>) return DType::Float32;
  if constexpr (std::is_same_v<T, double>) return DType::Float64;
  if constexpr (std::is_same_v<T, bool>) return DType::Bool;
  if constexpr (std::is_same_v<T, uint8_t>) return DType::UInt8;
  if constexpr (std::is_same_v<T, int32_t>) return DType::Int32;
  return DType::Int64;
}

// Reaches Python as a ValueError.
template <class... Parts>
[[noreturn]] __attribute__((noinline, cold)) void fail(Parts... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::invalid_argument(message.str());
}

// Fresh memory costs one fault per page, and a huge page replaces 512 of them.
inline void advise_huge_pages([[maybe_unused]] void* start, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t page = reinterpret_cast<uintptr_t>(start) & ~uintptr_t{4095};
  if (bytes >= size_t{4} << 20) madvise(reinterpret_cast<void*>(page), bytes, MADV_HUGEPAGE);
#endif
}

struct Tensor {
  static constexpr int kMaxDims = 64;

  bool present = false;  // Python's None gives an absent tensor, whose data is null.
  bool on_host = true;
  void* pointer = nullptr;
  DType dtype = DType::Float32;
  int ndim = 0;
  int64_t shape[kMaxDims], strides[kMaxDims];

  explicit operator bool() const { return present; }
  int64_t size(int axis) const { return shape[axis < 0 ? axis + ndim : axis]; }
  int64_t stride(int axis) const { return strides[axis < 0 ? axis + ndim : axis]; }
  int64_t numel() const { return present ? items(0) : 0; }

  // The batch is every dimension before the last `trailing`, flattened.
  int64_t items(int trailing) const {
    int64_t count = 1;
    for (int axis = 0; axis < ndim - trailing; ++axis) count *= shape[axis];
    return count;
  }

  int64_t item_offset(int64_t item, int trailing) const {
    int64_t offset = 0;
    for (int axis = ndim - trailing - 1; axis > 0; --axis) {
      offset += item % shape[axis] * strides[axis];
      item /= shape[axis];
    }
    return ndim > trailing ? offset + item * strides[0] : 0;
  }

  bool is_contiguous(int trailing) const {
    int64_t expected = 1;
    for (int axis = ndim - 1; axis >= ndim - trailing; --axis) {
      if (shape[axis] > 1 && strides[axis] != expected) return numel() == 0;
      expected *= shape[axis];
    }
    return true;
  }

  template <class T>
  T* strided() const {
    if (present && dtype != dtype_of<T>()) fail("a native kernel was given a tensor of the wrong dtype");
    return static_cast<T*>(pointer);
  }

  // One batch item, whose last `trailing` dimensions are contiguous.
  template <class T>
  T* item(int64_t index, int trailing) const {
    if (!present) return nullptr;
    if (!is_contiguous(trailing)) fail("a native kernel was given a tensor that is not contiguous");
    return strided<T>() + item_offset(index, trailing);
  }

  template <class T>
  T* data() const {
    return item<T>(0, ndim);
  }

  // The data of a new tensor that the kernel is about to fill.
  template <class T>
  T* output() const {
    if (on_host) advise_huge_pages(pointer, numel() * sizeof(T));
    return data<T>();
  }
};

// Calls body with a float or a double, whose type it is to use.
template <class Body>
void dispatch_real(const Tensor& tensor, Body body) {
  if (tensor.dtype == DType::Float64) return body(double{});
  body(float{});
}

}  // namespace geomops
