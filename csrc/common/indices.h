// Checks and groupings of index arrays.
#pragma once

#include <algorithm>
#include <utility>

#include "common/tensor.h"

namespace geomops {

// Anything can reach a kernel through torch.ops, so indices are checked where they are used.
inline void check_indices(const char* name, const int32_t* indices, int64_t count, int64_t limit,
                          int lowest = 0) {
  uint32_t highest = 0;
  for (int64_t i = 0; i < count; ++i) highest = std::max(highest, uint32_t(indices[i]) - lowest);
  if (count && highest >= limit - lowest)
    fail(name, " holds the index ", int32_t(highest + lowest), ", outside the ", limit, " rows it refers to");
}

// The rows + 1 offsets must ascend within 0 .. entries.
inline void check_starts(const int32_t* starts, int64_t rows, int64_t entries) {
  int descends = starts[0] < 0 || starts[rows] > entries;
  for (int64_t row = 0; row < rows; ++row) descends |= starts[row] > starts[row + 1];
  if (descends) fail("starts must ascend from 0 to the ", entries, " entries");
}

// A stable counting sort. visit(emit) calls emit(key, value) for each pair, the same way both times.
template <class Value, class Visit>
void group_by_key(int64_t keys, int32_t* starts, Value* values, Visit visit) {
  std::fill_n(starts, keys + 1, 0);
  visit([&](int64_t key, Value) { ++starts[key + 1]; });
  for (int64_t key = 1, total = 0; key <= keys; ++key) total += std::exchange(starts[key], int32_t(total));
  visit([&](int64_t key, Value value) { values[starts[key + 1]++] = value; });
}

}  // namespace geomops
