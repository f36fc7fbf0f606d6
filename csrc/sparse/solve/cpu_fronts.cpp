// Regroups the factors L D Lᵀ, with L in sorted compressed columns below its unit diagonal, into fronts.
#include <numeric>
#include <vector>

#include "common/indices.h"
#include "common/threads.h"
#include "sparse/solve/fronts.h"

namespace geomops {
namespace {

using Indices = std::vector<int32_t>;

// A wider front takes long to invert, and saves only one level.
constexpr int64_t kWidestFront = 512;
// Two fronts merge if that stores few zeros for each slot it saves, or if few of their values are zeros.
constexpr double kZerosPerSlotSaved = 8, kFractionOfZeros = 0.3;

struct Columns {
  const int32_t *starts, *rows;
  int32_t count;

  Columns(const Tensor& column_starts, const Tensor& entry_rows)
      : starts(column_starts.data<int32_t>()),
        rows(entry_rows.data<int32_t>()),
        count(column_starts.numel() - 1) {}

  int32_t length(int32_t column) const { return starts[column + 1] - starts[column]; }
  // In the elimination tree, whose roots have the parent `count`.
  int32_t parent(int32_t column) const { return length(column) ? rows[starts[column]] : count; }
};

// The last column of each column's front. A child joins its parent where few zeros have to be stored for it,
// since each front costs a gather, and each level of the tree a wait for the GPU.
Indices merge_columns(const Columns& lower) {
  Indices child_starts(lower.count + 2), children(lower.count), last(lower.count);
  group_by_key(lower.count + 1, child_starts.data(), children.data(), [&](auto emit) {
    for (int32_t column = 0; column < lower.count; ++column) emit(lower.parent(column), column);
  });
  std::vector<int64_t> widths(lower.count, 1), zeros(lower.count);
  std::iota(last.begin(), last.end(), 0);
  for (int32_t column = 0; column < lower.count; ++column) {
    int32_t *begin = children.data() + child_starts[column],
            *end = children.data() + child_starts[column + 1];
    std::sort(begin, end, [&](int32_t a, int32_t b) {
      return std::pair(lower.length(a), a) > std::pair(lower.length(b), b);
    });
    for (; begin != end; ++begin) {
      const int64_t child = *begin, width = widths[column] + widths[child], below = lower.length(column);
      const int64_t added = widths[child] * (widths[column] + below - lower.length(child));
      const int64_t total = zeros[column] + zeros[child] + added;
      const bool is_cheap = added <= kZerosPerSlotSaved * lower.length(child) ||
                            total <= kFractionOfZeros * width * (width / 2 + below);
      if (is_cheap && width <= kWidestFront)
        last[child] = column, widths[column] = width, zeros[column] = total;
    }
  }
  for (int32_t column = lower.count; column-- > 0;) last[column] = last[last[column]];
  return last;
}

// Numbers the rows so that each subtree is contiguous, and fills the starts and levels of the fronts, which
// need room for one per column. `order` gets the column of each row. Returns the number of fronts.
int64_t plan_fronts(const Tensor& column_starts, const Tensor& entry_rows, const Tensor& order,
                    const Tensor& front_starts, const Tensor& front_levels) {
  const Columns lower(column_starts, entry_rows);
  Indices last = merge_columns(lower), sizes(lower.count + 1), levels(lower.count + 1);
  last.push_back(lower.count);
  for (int32_t column = 0; column < lower.count; ++column) {
    ++sizes[last[column]];
    if (last[column] != column) continue;
    const int32_t parent = last[lower.parent(column)];
    sizes[parent] += sizes[column], levels[parent] = std::max(levels[parent], levels[column] + 1);
  }
  // Each subtree fills its range of rows with its children from the start, and its own columns from the end.
  Indices next_child(lower.count + 1), next_own(lower.count);
  int32_t* columns = order.data<int32_t>();
  for (int32_t column = lower.count; column-- > 0;) {
    if (last[column] == column) {
      int32_t& taken = next_child[last[lower.parent(column)]];
      next_child[column] = taken, next_own[column] = taken += sizes[column];
    }
    columns[--next_own[last[column]]] = column;
  }
  int64_t *starts = front_starts.data<int64_t>(), count = 0;
  std::fill_n(starts, 3, 0);
  for (int32_t row = 0; row < lower.count; ++row) {
    if (last[columns[row]] != columns[row]) continue;
    const int64_t width = row + 1 - starts[0], height = width + lower.length(columns[row]);
    starts[3] = row + 1, starts[4] = starts[1] + height, starts[5] = starts[2] + width * height;
    front_levels.data<int32_t>()[count++] = levels[columns[row]], starts += 3;
  }
  return count;
}

// Entries fade exponentially with distance, and would end as float32 subnormals, which are slow.
double unless_negligible(double value, double scale) { return vabs(value) < 1e-30 * scale ? 0 : value; }

void fill_fronts(const Tensor& column_starts, const Tensor& entry_rows, const Tensor& entry_values,
                 const Tensor& diagonal, const Tensor& order, const Tensor& front_starts,
                 const Tensor& slot_rows, const Tensor& values) {
  using V = Vec<double>;
  const Columns lower(column_starts, entry_rows);
  const Fronts<double> fronts(order, front_starts, slot_rows, values);
  const double *entries = entry_values.data<double>(), *pivots = diagonal.data<double>();
  double* const all_values = values.output<double>();
  Indices row_of(lower.count);
  for (int32_t row = 0; row < lower.count; ++row) row_of[fronts.order[row]] = row;

  struct Scratch {
    Indices slot_of;
    std::vector<double> transposed, scaled;
  };
  const int workers = workers_for(fronts.count, 1000);
  std::vector<Scratch> scratch(workers, {Indices(lower.count), {}, {}});
  parallel_queue(fronts.count, workers, [&](int64_t task, int worker) {
    auto& [slot_of, transposed, scaled] = scratch[worker];
    const Front<double> front = fronts[fronts.count - 1 - task];
    const int64_t width = front.width, height = front.height, stride = round_up(height, kLanes<V>);
    const int32_t *own = fronts.order + front.first_row, *above = lower.rows + lower.starts[own[width - 1]];
    int32_t* rows = slot_rows.data<int32_t>() + front.first_slot;
    for (int slot = 0; slot < height; ++slot) {
      const int32_t column = slot < width ? own[slot] : above[slot - width];
      slot_of[column] = slot, rows[slot] = row_of[column];
    }
    // Back substitution gives the columns of [I; -L_AS] L_SS⁻¹.
    transposed.assign(width * stride, 0);
    for (int64_t j = width - 1; j >= 0; --j) {
      double* target = &transposed[j * stride];
      target[j] = 1;
      for (int32_t entry = lower.starts[own[j]]; entry < lower.starts[own[j] + 1]; ++entry) {
        const int64_t slot = slot_of[lower.rows[entry]];
        const double factor = entries[entry];
        if (slot >= width) {
          target[slot] -= factor;
          continue;
        }
        for (int64_t k = slot / kLanes<V> * kLanes<V>; k < stride; k += kLanes<V>)
          store(target + k, load<V>(target + k) - factor * load<V>(&transposed[slot * stride + k]));
      }
    }
    double* out = all_values + (front.values - fronts.values);
    for (int64_t slot = width; slot < height; ++slot) {
      for (int64_t j = 0; j < width; ++j)
        out[slot * width + j] = unless_negligible(transposed[j * stride + slot], 1);
    }
    scaled.assign(stride, 0);
    for (int64_t i = width - 1; i >= 0; --i) {
      for (int64_t k = i; k < width; ++k) scaled[k] = transposed[i * stride + k] / pivots[own[k]];
      for (int64_t j = 0; j <= i; ++j) {
        V sum{};
        for (int64_t k = i / kLanes<V> * kLanes<V>; k < width; k += kLanes<V>)
          sum += load<V>(&scaled[k]) * load<V>(&transposed[j * stride + k]);
        out[i * width + j] = out[j * width + i] = unless_negligible(reduce_sum(sum), scaled[i]);
      }
    }
  });
}

GEOMOPS_KERNEL(plan_fronts);
GEOMOPS_KERNEL(fill_fronts);

}  // namespace
}  // namespace geomops
