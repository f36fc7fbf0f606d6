// The builder of sparse patterns. Python has checked the indices.
#include "common/indices.h"
#include "common/threads.h"

namespace geomops {
namespace {

// Lists the positions in `keys` by key, leaving out negative keys. Returns how many there are.
int64_t group_positions(const Tensor& keys, const Tensor& starts, const Tensor& positions) {
  const int32_t* key = keys.data<int32_t>();
  const int64_t count = keys.numel(), groups = starts.numel() - 1;
  group_by_key(groups, starts.output<int32_t>(), positions.output<int32_t>(), [&](auto emit) {
    for (int32_t i = 0; i < count; ++i) {
      if (key[i] >= 0) emit(key[i], i);
    }
  });
  return starts.data<int32_t>()[groups];
}

GEOMOPS_KERNEL(group_positions);

}  // namespace
}  // namespace geomops
