// The few DLPack declarations that read a torch tensor without calling Python (ABI version 1).
// The layouts follow dlpack.h, which torch 2.11 and later implement as Tensor.__dlpack_c_exchange_api__.
#pragma once

#include <cstdint>

namespace geomops::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr int32_t kCpu = 1, kCuda = 2;
enum Code : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

struct View {
  void* data;
  int32_t device_type, device_id, ndim;
  uint8_t code, bits;
  uint16_t lanes;
  int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  const void *previous, *allocate, *export_managed, *import_managed;
  int (*view)(void* python_object, View* out);  // Returns 0, or sets a Python error.
};

}  // namespace geomops::dlpack
