// Broadcasting of two batches, each of tensors with two trailing dimensions.
#pragma once

#include <algorithm>

#include "common/lanes.h"
#include "common/tensor.h"

namespace geomops {

// Which item of a batch takes part in each pair, once it is broadcast against another batch.
class Broadcast {
 public:
  Broadcast() = default;
  Broadcast(const Tensor& own, const Tensor& other) {
    int64_t items = 1;
    for (int axis = -3; axis >= -std::max(own.ndim, other.ndim); --axis) {
      const int64_t mine = -axis <= own.ndim ? own.size(axis) : 1;
      const int64_t size = mine == 1 && -axis <= other.ndim ? other.size(axis) : mine;
      if (size == 1) continue;
      // Neighbouring axes that are both kept, or both repeated, act as one.
      if (runs_ == 0 || (stride_[runs_ - 1] == 0) != (mine == 1)) {
        if (runs_ == kMaxRuns) fail("the batch shapes broadcast along too many separate axes");
        size_[runs_] = 1, stride_[runs_++] = mine == 1 ? 0 : items;
      }
      size_[runs_ - 1] *= size, items *= mine, pairs *= size;
    }
  }

  GEOMOPS_INLINE int64_t item(int64_t pair) const {
    int64_t result = 0;
    for (int run = 0; run + 1 < runs_; ++run) result += pair % size_[run] * stride_[run], pair /= size_[run];
    return runs_ ? result + pair * stride_[runs_ - 1] : 0;
  }

  GEOMOPS_INLINE bool is_one() const { return runs_ == 0 || (runs_ == 1 && stride_[0] == 0); }

  int64_t pairs = 1;

 private:
  static constexpr int kMaxRuns = 12;
  int runs_ = 0;
  int64_t size_[kMaxRuns], stride_[kMaxRuns];
};

}  // namespace geomops
