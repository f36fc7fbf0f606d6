// CUDA lookups give each point a team of adjacent threads, whose accesses then fall into the same sectors.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include "field/interpolation/weights.h"

namespace geomops {

template <class T, int Count>
struct TeamSums {
  T entries[Count] = {};
};

template <class Body>
__global__ void __launch_bounds__(kThreadsPerBlock)
    each_point(int64_t count, int log_width, const Body body) {
  const int64_t point = (int64_t{blockIdx.x} * kThreadsPerBlock + threadIdx.x) >> log_width;
  const int width = 1 << log_width, member = threadIdx.x & (width - 1);
  typename Body::Sums sums;
  if (point < count) sums = body.part(point, member, width);
  for (int distance = width / 2; distance > 0; distance /= 2) {
    for (auto& entry : sums.entries) entry += __shfl_xor_sync(~0u, entry, distance);
  }
  if (point < count && member == 0) body.finish(point, sums);
}

// Sums body.part(point, member, width) over a team of up to 32, and calls body.finish(point, sums).
template <class Body>
void launch_teams(int64_t count, int log_width, const Body& body) {
  if (context.device < 0) {
    for (int64_t point = count - 1; point >= 0; --point) {
      typename Body::Sums sums;
      for (int member = (1 << log_width) - 1; member >= 0; --member) {
        const auto part = body.part(point, member, 1 << log_width);
        for (size_t i = 0; i < std::size(sums.entries); ++i) sums.entries[i] += part.entries[i];
      }
      body.finish(point, sums);
    }
  } else {
    start_kernel(each_point<Body>, {ceil_div(count << log_width, kThreadsPerBlock)}, count, log_width, body);
  }
}

// Calls body with a number of the tensor's own type: T, or one of the 16-bit types that compute as float.
template <class T, class Body>
void with_device_type(DType dtype, Body body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == DType::Float16) return body(__half{});
    if (dtype == DType::BFloat16) return body(__nv_bfloat16{});
  }
  body(T{});
}

}  // namespace geomops
