// Merges vertices that coincide, through a hash table of grid cells. Python has checked that all are finite.
#include <algorithm>
#include <cmath>
#include <cstring>
#include <vector>

#include "common/kernel.h"

namespace geomops {
namespace {

uint64_t mix(uint64_t hash, double coordinate) {
  uint64_t bits;
  coordinate += 0.0;  // -0 and 0 are one place.
  std::memcpy(&bits, &coordinate, sizeof bits);
  hash = (hash ^ bits ^ bits >> 32) * 0x9E3779B97F4A7C15;
  hash = (hash ^ hash >> 29) * 0xBF58476D1CE4E5B9;
  return hash ^ hash >> 32;
}

// Each vertex joins the first kept vertex within `tolerance`, or is kept. `index` gets its new number, and
// `kept` the old numbers of those kept, whose count is returned. Only kept vertices enter the table, and few
// of them fit in a cell, so the time is linear however many vertices crowd together.
int64_t weld_vertices(const Tensor& vertices, double tolerance, const Tensor& index, const Tensor& kept) {
  const double* points = vertices.data<double>();
  const int64_t count = vertices.size(0);
  int64_t *new_number = index.output<int64_t>(), *old_number = kept.output<int64_t>();
  int64_t buckets = 1, total = 0;
  while (buckets < 2 * count) buckets *= 2;
  std::vector<int32_t> head(buckets, -1), next(count);

  // A ball meets at most two cells along an axis. Their width is a power of two, so that dividing by it is
  // exact, and where doubles are spaced more widely than that, each value is a cell.
  tolerance = std::min(tolerance, 1e300);  // A cell's width must be finite.
  const double width = tolerance > 0 ? std::ldexp(8.0, std::ilogb(tolerance)) : 0;
  const auto cell = [&](double x) {
    return std::abs(x) < width * 0x1p53 ? std::floor(x / width) * width : x;
  };
  const auto bucket = [&](double x, double y, double z) -> int32_t& {
    return head[mix(mix(mix(0, x), y), z) & (buckets - 1)];
  };
  for (int64_t v = 0; v < count; ++v) {
    const double* p = points + 3 * v;
    double cells[3][2];
    int spans[3];
    for (int axis = 0; axis < 3; ++axis) {
      cells[axis][0] = cell(p[axis] - tolerance), cells[axis][1] = cell(p[axis] + tolerance);
      spans[axis] = 1 + (cells[axis][0] != cells[axis][1]);
    }
    int64_t first = total;
    for (int i = 0; i < spans[0]; ++i) {
      for (int j = 0; j < spans[1]; ++j) {
        for (int k = 0; k < spans[2]; ++k) {
          for (int32_t n = bucket(cells[0][i], cells[1][j], cells[2][k]); n >= 0; n = next[n]) {
            const double* q = points + 3 * old_number[n];
            if (n < first && std::hypot(p[0] - q[0], p[1] - q[1], p[2] - q[2]) <= tolerance) first = n;
          }
        }
      }
    }
    new_number[v] = first;
    if (first < total) continue;
    int32_t& own = bucket(cell(p[0]), cell(p[1]), cell(p[2]));
    old_number[total] = v, next[total] = own, own = total++;
  }
  return total;
}

GEOMOPS_KERNEL(weld_vertices);

}  // namespace
}  // namespace geomops
