// Exposes plain functions to Python, so that only module.cpp pays for compiling pybind11.
#pragma once

#include <utility>
#include <vector>

#include "common/tensor.h"

namespace geomops {

struct Numbers {
  static constexpr int kCapacity = 16;
  int count = 0;
  double values[kCapacity];
  constexpr double operator[](int index) const { return values[index]; }
};

struct Argument {
  Tensor tensor;
  Numbers numbers;
  int64_t integer = 0;
  double real = 0;

  template <class T>
  decltype(auto) as() const {
    if constexpr (std::is_same_v<T, Tensor>) {
      return (tensor);
    } else if constexpr (std::is_same_v<T, Numbers>) {
      return (numbers);
    } else if constexpr (std::is_floating_point_v<T>) {
      return T(real);
    } else {
      return T(integer);
    }
  }
};

// Where the calling thread's kernel runs.
struct Context {
  int threads = 1;
  int device = -1;  // A CUDA device, or -1 for host memory.
  void* stream = nullptr;
};

inline thread_local Context context;

struct Kernel {
  const char* name;
  size_t arity;
  int64_t (*call)(const Argument*);
};

inline std::vector<Kernel>& kernels() {
  static std::vector<Kernel> all;
  return all;
}

template <class Result, class... Parameters, size_t... Index>
int64_t unpack(Result (*function)(Parameters...), const Argument* arguments, std::index_sequence<Index...>) {
  if constexpr (std::is_void_v<Result>) {
    function(arguments[Index].template as<std::decay_t<Parameters>>()...);
    return 0;
  } else {
    return function(arguments[Index].template as<std::decay_t<Parameters>>()...);
  }
}

template <auto Single, auto Double, class Result, class... Parameters>
bool expose(const char* name, Result (*)(Parameters...)) {
  kernels().push_back({name, sizeof...(Parameters), [](const Argument* arguments) {
                         const bool is_double = arguments[0].tensor.dtype == DType::Float64;
                         return unpack(is_double ? Double : Single, arguments,
                                       std::index_sequence_for<Parameters...>{});
                       }});
  return true;
}

// Parameters may be Tensor, Numbers, integers, enums, bool or double; the result void or an integer.
#define GEOMOPS_KERNEL(function) \
  const bool exposed_##function = expose<function, function>(#function, function)

// The same for a template over float or double, chosen by the dtype of the first argument.
#define GEOMOPS_REAL_KERNEL(function) \
  const bool exposed_##function = expose<function<float>, function<double>>(#function, function<float>)

}  // namespace geomops
