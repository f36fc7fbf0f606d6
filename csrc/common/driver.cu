// Tells Python whether this machine's driver can run the CUDA module, before any op tries.
#include <cuda_runtime.h>

#include "common/kernel.h"

namespace geomops {
namespace {

__global__ void probe() {}

// Both versions are 1000 * major + minor * 10.
int64_t toolkit_version() { return CUDART_VERSION; }

// Zero where there is no driver.
int64_t driver_version() {
  int version = 0;
  cudaDriverGetVersion(&version);
  return version;
}

// The cudaError_t of loading a kernel on the current card.
int64_t load_status() {
  cudaFuncAttributes attributes;
  const cudaError_t status = cudaFuncGetAttributes(&attributes, probe);
  cudaGetLastError();  // The next launch would report it as its own.
  return status;
}

GEOMOPS_KERNEL(toolkit_version);
GEOMOPS_KERNEL(driver_version);
GEOMOPS_KERNEL(load_status);

}  // namespace
}  // namespace geomops
