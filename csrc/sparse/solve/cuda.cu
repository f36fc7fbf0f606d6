// Solves level by level. Each launch only gathers what earlier launches wrote, so it needs no locks or
// atomics, and its results are repeatable.
#include "common/team_sums.h"
#include "sparse/solve/fronts.h"

namespace geomops {

// Four columns of one row.
template <class T>
struct alignas(16) Quad {
  T lanes[4];

  GEOMOPS_INLINE void add(const Quad other, T factor = 1) {
    for (int k = 0; k < 4; ++k) lanes[k] += factor * other.lanes[k];
  }
};

// Gives each output of launch_team_sums to one task and one quad of a step.
template <class Step>
struct ByQuads {
  using Sum = typename Step::Sum;
  Step step;

  GEOMOPS_INLINE Sum partial(uint32_t output, int member, int team) const {
    return step.partial(output / step.quads, output % step.quads, member, team);
  }
  GEOMOPS_INLINE void finish(uint32_t output, Sum sum) const {
    step.finish(output / step.quads, output % step.quads, sum);
  }
};

template <class Step>
void launch_step(const Step& step, int64_t tasks, int64_t longest_sum) {
  constexpr int64_t kTermsPerThread = 4;
  launch_team_sums(ByQuads<Step>{step}, tasks * step.quads, ceil_div(longest_sum, kTermsPerThread));
}

template <class T>
struct Sweep {
  using Sum = Quad<T>;

  Fronts<T> fronts;
  const int32_t *update_starts, *update_slots;  // The slots of other fronts that add to each row.
  const int32_t* tasks;                         // Pairs of a front and one of its rows or slots.
  const T* b;
  T* x;
  Quad<T>*work, *products;  // `work` has quads for each row, and `products` for each slot.
  int64_t updates, channels, first_column, columns;
  int quads;

  // An index that is out of range gives NaN.
  GEOMOPS_INLINE Quad<T> read(const Quad<T>* array, uint32_t index, int64_t limit, int quad) const {
    const bool valid = index < uint32_t(limit);
    Quad<T> value = array[int64_t{valid ? index : 0} * quads + quad];
    for (int k = 0; k < 4; ++k) value.lanes[k] = valid ? value.lanes[k] : kNaN<T>;
    return value;
  }

  // Calls body(lane, offset in b or x) for each column of the quad that exists.
  template <class Body>
  GEOMOPS_INLINE void for_columns(int64_t row, int quad, Body body) const {
    const uint32_t vertex = fronts.order[row];
    const int64_t first = first_column + 4 * quad;
    int64_t offset = column_offset(first, fronts.rows, channels) + vertex * channels,
            channel = first % channels;
    for (int k = 0; k < 4; ++k, ++offset) {
      if (first + k < columns && vertex < fronts.rows) body(k, offset);
      if (++channel == channels) channel = 0, offset += (fronts.rows - 1) * channels;
    }
  }

  GEOMOPS_INLINE Front<T> front_of(int64_t task) const { return fronts[tasks[2 * task]]; }
  GEOMOPS_INLINE uint32_t index_of(int64_t task) const { return tasks[2 * task + 1]; }
};

// A row's right-hand side is b, and what the fronts below add to it.
template <class T>
struct Assemble : Sweep<T> {
  GEOMOPS_INLINE Quad<T> partial(int64_t task, int quad, int member, int team) const {
    const Front<T> front = this->front_of(task);
    Quad<T> sum{};
    if (this->index_of(task) >= front.width) return sum;
    const int64_t row = front.first_row + this->index_of(task);
    const int64_t begin = uint32_t(this->update_starts[row]),
                  end = vmin<int64_t>(this->update_starts[row + 1], this->updates);
    if (member == 0)
      this->for_columns(row, quad, [&](int k, int64_t offset) { sum.lanes[k] = this->b[offset]; });
#pragma unroll 4
    for (int64_t k = begin + member; k < end; k += team)
      sum.add(this->read(this->products, this->update_slots[k], this->fronts.slots, quad));
    return sum;
  }

  GEOMOPS_INLINE void finish(int64_t task, int quad, Quad<T> sum) const {
    const Front<T> front = this->front_of(task);
    if (this->index_of(task) < front.width)
      this->work[(front.first_row + this->index_of(task)) * this->quads + quad] = sum;
  }
};

template <class T>
struct Upward : Sweep<T> {
  GEOMOPS_INLINE Quad<T> partial(int64_t task, int quad, int member, int team) const {
    const Front<T> front = this->front_of(task);
    Quad<T> sum{};
    if (this->index_of(task) >= front.height) return sum;
    const T* values = front.values + int64_t{front.width} * this->index_of(task);
    const Quad<T>* own = this->work + front.first_row * this->quads + quad;
#pragma unroll 4
    for (int k = member; k < front.width; k += team) sum.add(own[int64_t{k} * this->quads], values[k]);
    return sum;
  }

  GEOMOPS_INLINE void finish(int64_t task, int quad, Quad<T> sum) const {
    const Front<T> front = this->front_of(task);
    if (this->index_of(task) < front.height)
      this->products[(front.first_slot + this->index_of(task)) * this->quads + quad] = sum;
  }
};

template <class T>
struct Downward : Sweep<T> {
  GEOMOPS_INLINE Quad<T> partial(int64_t task, int quad, int member, int team) const {
    const Front<T> front = this->front_of(task);
    const uint32_t index = this->index_of(task);
    Quad<T> sum{};
    if (index >= front.width) return sum;
    if (member == 0) sum = this->products[(front.first_slot + index) * this->quads + quad];
    const int32_t* rows = this->fronts.slot_rows + front.first_slot;
#pragma unroll 4
    for (int64_t k = front.width + member; k < front.height; k += team)
      sum.add(this->read(this->work, rows[k], this->fronts.rows, quad),
              front.values[k * front.width + index]);
    return sum;
  }

  GEOMOPS_INLINE void finish(int64_t task, int quad, Quad<T> sum) const {
    const Front<T> front = this->front_of(task);
    if (this->index_of(task) >= front.width) return;
    const int64_t row = front.first_row + this->index_of(task);
    this->work[row * this->quads + quad] = sum;
    this->for_columns(row, quad, [&](int k, int64_t offset) { this->x[offset] = sum.lanes[k]; });
  }
};

// This mirrors Level in geomops/prepared/factorization.py.
struct Level {
  int64_t rows, slots, entries, most_updates, widest, tallest;
};

// The host reads the levels, to size the launches. `scratch` is (rows + slots, quads, 4), and further columns
// take further passes.
template <class T>
void factored_solve(const Tensor& b, const Tensor& order, const Tensor& front_starts, const Tensor& slot_rows,
                    const Tensor& values, const Tensor& update_starts, const Tensor& update_slots,
                    const Tensor& row_tasks, const Tensor& slot_tasks, int64_t levels_address,
                    int64_t level_numbers, const Tensor& scratch, const Tensor& x) {
  Sweep<T> sweep{Fronts<T>(order, front_starts, slot_rows, values)};
  sweep.update_starts = update_starts.data<int32_t>(), sweep.update_slots = update_slots.data<int32_t>();
  sweep.updates = update_slots.numel(), sweep.b = b.data<T>(), sweep.x = x.data<T>();
  sweep.channels = b.size(-1), sweep.columns = b.items(2) * b.size(-1);
  const Level* lowest = reinterpret_cast<const Level*>(levels_address);
  const Level* end = lowest + level_numbers * sizeof(int64_t) / sizeof(Level);
  const auto with_tasks = [&](const int32_t* tasks) { return sweep.tasks = tasks, sweep; };
  for (; sweep.first_column < sweep.columns; sweep.first_column += 4 * sweep.quads) {
    sweep.quads = std::min(scratch.size(1), ceil_div(sweep.columns - sweep.first_column, 4));
    sweep.work = reinterpret_cast<Quad<T>*>(scratch.data<T>());
    sweep.products = sweep.work + sweep.fronts.rows * sweep.quads;
    const int32_t *rows = row_tasks.data<int32_t>(), *slots = slot_tasks.data<int32_t>();
    for (const Level* level = lowest; level != end; ++level) {
      launch_step(Assemble<T>{with_tasks(rows)}, level->rows, level->most_updates);
      launch_step(Upward<T>{with_tasks(slots)}, level->slots, level->widest);
      rows += 2 * level->rows, slots += 2 * level->slots;
    }
    for (const Level* level = end; level-- != lowest;) {
      rows -= 2 * level->rows;
      launch_step(Downward<T>{with_tasks(rows)}, level->rows, level->tallest);
    }
  }
}

GEOMOPS_REAL_KERNEL(factored_solve);

}  // namespace geomops
