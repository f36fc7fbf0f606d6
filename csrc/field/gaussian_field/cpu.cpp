// A weighted sum of Gaussians, with one point per lane.
#include "field/gaussian_field/culling.h"
#include "field/gaussian_field/field.h"
#include "field/gaussian_field/tile_sums.h"

namespace geomops {
namespace {

// One pass over one batch item.
template <Pass kPass, class T, int Axes>
class Item {
 public:
  Item(const Field<T>& field, int64_t item)
      : field_(field),
        first_point_(item * field.point_count),
        first_gaussian_(item * field.count),
        workers_(workers_for(ceil_div(field.point_count, 64), 64.0 * (10 + field.count / 2))),
        culls_(field.order && size_t(field.count) >= Tiler<T>::kFewestToCull &&
               field.point_count > kFewPoints),
        gaussians_(field.count),
        totals_(field.gradients.any() ? workers_ * field.count : 0, {}),
        cutoffs_(field.count, make_gaussians()) {}

  void run() {
    if (kPass == Pass::kForward && field_.order) {
      // Only a GPU keeps an order, but no result may be left unwritten.
      std::fill_n(field_.order + first_point_ + first_gaussian_, field_.point_count + field_.count, 0);
      if (!culls_) std::fill_n(field_.cutoffs + first_point_, field_.point_count, kUnderflow);
    }
    Buffer<Entry> buffer(field_.point_count);
    const auto sum_where = [&, entries = buffer.data()](int cutoff, auto is_chosen) {
      // Each worker lists its own range of the points. Any gaps between the lists are closed afterwards.
      std::vector<std::pair<Entry*, Entry*>> lists(workers_for(field_.point_count, 4), {entries, entries});
      parallel_ranges(field_.point_count, lists.size(), [&](int64_t first, int64_t last, int worker) {
        Entry* end = entries + first;
        const T* const points = field_.points + Axes * first_point_;
        for (int64_t i = first; i < last; ++i) {
          const T* at = points + Axes * i;
          *end = {{at[0], at[1], Axes == 3 ? at[Axes - 1] : 0}, uint32_t(i)};
          const bool is_defined = 0 * at[0] + 0 * at[1] + 0 * at[Axes - 1] == 0;
          is_defined ? void(end += is_chosen(first_point_ + i)) : write_undefined(first_point_ + i);
        }
        lists[worker] = {entries + first, end};
      });
      Entry* end = entries;
      for (const auto& [first, last] : lists) end = first == end ? last : std::copy(first, last, end);
      for_tiles(entries, end, cutoff);
    };
    // Most points lie near some Gaussian, and need only short lists. The others search as far as underflow.
    const int near = std::min(cutoffs_.least + 24, kUnderflow);
    const auto is_far = [&](int64_t index) { return field_.cutoffs[index] > near; };
    sum_where(near, [&](int64_t index) { return kPass == Pass::kForward || !culls_ || !is_far(index); });
    int far = 0;
    for (int64_t i = 0, count = culls_ * field_.point_count; i < count; ++i) far += is_far(first_point_ + i);
    if (far) sum_where(kUnderflow, is_far);
    if (field_.gradients.any()) write_gradients();
  }

 private:
  using V = Vec<T>;
  using N = NumberOf<kPass, T>;
  using Lanes = NumberOf<kPass, V>;
  using Entry = typename Tiler<T>::Entry;
  using Region = typename Tiler<T>::Region;
  static constexpr int kTile = Tiler<T>::kLargestTile, kVectors = kTile / kLanes<V>;
  static constexpr int kFewPoints = 32;  // Summing a Gaussian at so many costs as much as testing its reach.
  static constexpr int kUnderflow = Cutoffs<T>::kUnderflow;

  struct Tile {
    Lanes points[kVectors][Axes];
    const Entry* entries;
    int count, vectors;
    const std::vector<int32_t>* candidates;
    const T* halvings;  // A lower bound for each candidate in this tile, or null without culling.

    // Lanes past the end repeat the last point.
    const Entry& entry(int vector, int lane) const {
      return entries[std::min(vector * kLanes<V> + lane, count - 1)];
    }
  };

  const Field<T>& field_;
  const int64_t first_point_, first_gaussian_;
  const int workers_;
  const bool culls_;
  Buffer<Gaussian<N>> gaussians_;
  Buffer<Moments<NumberOf<kPass, double>>> totals_;  // There is one per worker and Gaussian.
  const Cutoffs<T> cutoffs_;

  // Returns the largest weight.
  T make_gaussians() {
    parallel_for(field_.count, 100, [&](int64_t g) {
      Gaussian<N> gaussian = field_.gaussians.template make<N>(first_gaussian_ + g);
      if (!is_finite(value_of(gaussian.factor[0][0]))) {
        fail("Gaussian ", g, " is degenerate: covariances must be positive definite, ",
             "scales finite and not zero, and rotations finite with quaternions not zero");
      }
      if constexpr (kPass == Pass::kForward) make_triangular<Axes>(gaussian.factor);
      gaussians_[g] = gaussian;
    });
    T largest = 0;
    for (int64_t g = 0; g < field_.count; ++g) largest = vmax(vabs(value_of(gaussians_[g].weight)), largest);
    return largest;
  }

  int32_t& cutoff_of(const Entry& entry) const { return field_.cutoffs[first_point_ + entry.index]; }

  void write_undefined(int64_t index) const {
    if (field_.values) field_.values[index] = kNaN<T>;
    if (kPass == Pass::kForward && culls_) field_.cutoffs[index] = 0;
    if (field_.grad_points) std::fill_n(field_.grad_points + Axes * index, Axes, kNaN<T>);
  }

  // Sums each tile, in an order fixed by the thread count, over Gaussians that are within `cutoff` of it.
  void for_tiles(Entry* entries, Entry* end, int cutoff) const {
    const int64_t count = end - entries;
    if (count == 0) return;
    std::vector<int32_t> all(field_.count);
    std::iota(all.begin(), all.end(), 0);
    if (!culls_) {
      return parallel_ranges(ceil_div(count, kLanes<V>), workers_,
                             [&](int64_t first, int64_t last, int worker) {
                               sum_tiles(entries + first * kLanes<V>,
                                         std::min(entries + last * kLanes<V>, end), all, nullptr, worker);
                             });
    }
    Buffer<Reach<T>> reaches(field_.count);
    parallel_for(field_.count, 30,
                 [&](int64_t g) { reaches[g] = Reach<T>::of(gaussians_[g], Axes, cutoff, cutoffs_.least); });
    const Tiler<T> tiler(entries, reaches.data());
    const int64_t per_worker = workers_ == 1 ? 1 : std::clamp<int64_t>(count / workers_ / kTile, 2, 16);
    const int64_t region_size = ceil_div(count, per_worker * workers_);
    std::vector<Region> regions;
    auto collect = [&](const Region& region) {
      const int64_t step = round_up(region_size, 64);
      for (int64_t at = region.begin; at < region.end; at += step)
        regions.push_back({at, std::min(at + step, region.end), region.low, region.high, region.gaussians});
    };
    tiler.split(0, count, all, region_size, collect);
    std::atomic<size_t> next_region{0};
    run_workers(workers_, [&](int worker) {
      std::vector<T> halvings;
      auto evaluate = [&](const Region& region) {
        const T low[3] = {region.low[0], region.low[1], region.low[2]},
                high[3] = {region.high[0], region.high[1], region.high[2]};
        const std::vector<int32_t>& candidates = region.gaussians;
        halvings.resize(round_up(candidates.size(), kLanes<V>));
        for (size_t first = 0; first < candidates.size(); first += kLanes<V>) {
          const Gaussian<N>* own[kLanes<V>];
          for (size_t lane = 0; lane < kLanes<V>; ++lane)
            own[lane] = &gaussians_[candidates[std::min(first + lane, candidates.size() - 1)]];
          const auto read = [&](auto field) GEOMOPS_LAMBDA {
            return gather<V>([&](int lane) GEOMOPS_LAMBDA { return field(*own[lane]); });
          };
          store(&halvings[first], least_halvings<V>(read, low, high));
        }
        sum_tiles(entries + region.begin, entries + region.end, region.gaussians, halvings.data(), worker);
      };
      const auto run_region = [&](const Region& region) {
        tiler.split(region.begin, region.end, region.gaussians, 160, evaluate);
      };
      if (field_.gradients.any()) {
        // A worker's totals must not depend on timing. Neighbouring regions cost about the same, so dealing
        // them out back and forth evens the load.
        for (size_t r = 0; r < regions.size(); ++r) {
          if (int(r / workers_ % 2 ? workers_ - 1 - r % workers_ : r % workers_) == worker)
            run_region(regions[r]);
        }
      } else {
        for (size_t r; (r = next_region++) < regions.size();) run_region(regions[r]);
      }
    });
  }

  GEOMOPS_INLINE void load_vector(Tile& tile, int v) const {
    V at[4];  // The fourth gets the bits of the indices, and is not used.
    if ((v + 1) * kLanes<V> <= tile.count) {
      load_deinterleaved(reinterpret_cast<const T*>(tile.entries + v * kLanes<V>), at);
    } else {
      for (int j = 0; j < Axes; ++j) at[j] = gather<V>([&](int lane) { return tile.entry(v, lane).at[j]; });
    }
    for (int j = 0; j < Axes; ++j) {
      V along{};
      if (const T* directions = kIsDual<N> ? field_.point_directions : nullptr)
        along = gather<V>(
            [&](int lane) { return directions[(first_point_ + tile.entry(v, lane).index) * Axes + j]; });
      tile.points[v][j] = number<kIsDual<N>>(at[j], along);
    }
  }

  void sum_tiles(const Entry* begin, const Entry* end, const std::vector<int32_t>& candidates,
                 const T* halvings, int worker) const {
    Tile tile;
    tile.candidates = &candidates, tile.halvings = halvings;
    for (tile.entries = begin; tile.entries < end; tile.entries += tile.count) {
      tile.count = std::min<int64_t>(kTile, end - tile.entries),
      tile.vectors = ceil_div(tile.count, kLanes<V>);
      for (int v = 0; v < tile.vectors; ++v) load_vector(tile, v);
      if constexpr (kPass == Pass::kForward) {
        sum_values(tile);
      } else if (field_.gaussians.directions.any()) {
        sum_wanted_gradients<Lanes>(tile, worker);
      } else {
        // An eikonal term moves only the points, and plain Gaussians then take half the registers.
        sum_wanted_gradients<V>(tile, worker);
      }
    }
  }

  template <class P>
  void sum_wanted_gradients(const Tile& tile, int worker) const {
    if (!field_.gradients.any()) return sum_gradients<P, true, false>(tile, worker);
    field_.grad_points || field_.values ? sum_gradients<P, true, true>(tile, worker)
                                        : sum_gradients<P, false, true>(tile, worker);
  }

  // Calls body(index, the Gaussian in every lane) for each candidate whose halvings lie in (from, to].
  template <class P, class Body>
  GEOMOPS_INLINE void for_gaussians(const Tile& tile, T from, T to, Body body) const {
    constexpr size_t kRun = 256;
    for (size_t first = 0; first < tile.candidates->size(); first += kRun) {
      // Choosing without branches first avoids a misprediction for each.
      int32_t chosen[kRun], count = 0;
      for (size_t n = first; n < std::min(first + kRun, tile.candidates->size()); ++n) {
        chosen[count] = (*tile.candidates)[n];
        count += !tile.halvings || ((tile.halvings[n] > from) & (tile.halvings[n] <= to));
      }
      for (int n = 0; n < count; ++n) {
        const Gaussian<N>& own = gaussians_[chosen[n]];
        Gaussian<P> gaussian;
        gaussian.weight = spread<P>(own.weight);
        unroll<Axes>([&](auto j) GEOMOPS_LAMBDA { gaussian.mean[j] = spread<P>(own.mean[j]); });
        unroll<Axes * Axes>([&](auto k) GEOMOPS_LAMBDA {
          gaussian.factor[k / Axes][k % Axes] = spread<P>(own.factor[k / Axes][k % Axes]);
        });
        body(chosen[n], gaussian);
      }
    }
  }

  void sum_values(const Tile& tile) const {
    TileSums<V, Axes, kVectors> found(tile.points, tile.vectors);
    const V* sums = found.sums;
    const auto add_between = [&](T from, T to) {
      for_gaussians<V>(tile, from, to,
                       [&](int32_t, const Gaussian<V>& gaussian) GEOMOPS_LAMBDA { found.add(gaussian); });
      found.end_run();
    };
    add_between(-1, cutoffs_.least);
    if (culls_) {
      V smallest = vabs(sums[0]);
      for (int v = 1; v < tile.vectors; ++v) smallest = vmin(smallest, vabs(sums[v]));
      const T least = reduce_min(smallest);
      add_between(cutoffs_.least, cutoffs_.of(least == least ? least : 0));
    }
    // Local copies cannot alias the stores.
    T* const values = field_.values + first_point_;
    int32_t* const cutoffs = culls_ ? field_.cutoffs + first_point_ : nullptr;
    const Cutoffs<T> rule = cutoffs_;
    const T* sum = reinterpret_cast<const T*>(sums);
    for (const Entry *entry = tile.entries, *end = entry + tile.count; entry < end; ++entry, ++sum) {
      const uint32_t index = entry->index;
      values[index] = *sum;
      if (cutoffs) cutoffs[index] = rule.of(*sum);
    }
  }

  template <class P, bool kByPoints, bool kByGaussians>
  __attribute__((noinline)) void sum_gradients(const Tile& tile, int worker) const {
    V upstream[kVectors], values[kVectors], slopes[kVectors][Axes];
    std::fill_n(upstream, tile.vectors, V{}), std::fill_n(values, tile.vectors, V{}),
        std::fill_n(slopes[0], tile.vectors * Axes, V{});
    int cutoff = 0;
    for (int i = 0; i < tile.count; ++i) {
      upstream[i / kLanes<V>][i % kLanes<V>] = field_.upstream[first_point_ + tile.entries[i].index];
      if (culls_) cutoff = std::max(cutoff, cutoff_of(tile.entries[i]));
    }
    for_gaussians<P>(tile, -1, cutoff, [&](int32_t index, const Gaussian<P>& gaussian) GEOMOPS_LAMBDA {
      Moments<Lanes> moments{};
      for (int v = 0, vectors = tile.vectors; v < vectors; ++v) {
        const Pair<Axes, Lanes> pair(gaussian, tile.points[v]);
        if constexpr (kByGaussians) pair.add_to(moments, upstream[v]);
        if constexpr (kByPoints && kIsDual<N>) values[v] += result_of(pair.density * gaussian.weight);
        unroll<kByPoints * Axes>([&](auto j)
                                     GEOMOPS_LAMBDA { slopes[v][j] += result_of(pair.slope(gaussian, j)); });
      }
      unroll<kByGaussians * Moments<N>::kCount>([&](auto k) GEOMOPS_LAMBDA {
        auto& total = totals_[worker * field_.count + index].sums[k];
        if constexpr (kIsDual<N> && !kIsDual<P>) {
          total.tangent += reduce_sum(moments.sums[k].tangent);  // The values would meet only zero tangents.
        } else {
          total += map_parts(moments.sums[k], [](V part) GEOMOPS_LAMBDA { return double(reduce_sum(part)); });
        }
      });
    });
    for (int i = 0; kByPoints && i < tile.count; ++i) {
      const int64_t index = first_point_ + tile.entries[i].index, v = i / kLanes<V>, lane = i % kLanes<V>;
      if (field_.values) field_.values[index] = values[v][lane];
      for (int j = 0; field_.grad_points && j < Axes; ++j)
        field_.grad_points[index * Axes + j] = slopes[v][j][lane] * upstream[v][lane];
    }
  }

  void write_gradients() const {
    int end_slot = kSlots;
    while (end_slot > kShape && !field_.gradients.find(0, end_slot - 1)) --end_slot;
    parallel_for(field_.count, 200, [&](int64_t g) {
      for (int worker = 1; worker < workers_; ++worker) totals_[g].add(totals_[worker * field_.count + g]);
      Moments<N> moments;
      for (int k = 0; k < moments.kCount; ++k)
        moments.sums[k] = map_parts(totals_[g].sums[k], [](double part) { return T(part); });
      const int64_t index = first_gaussian_ + g;
      unroll<kShape>([&](auto slot) GEOMOPS_LAMBDA {
        if (T* target = field_.gradients.find(index, slot))
          *target = result_of(field_.gaussians.gradient(index, slot, gaussians_[g], moments));
      });
      T by_shape[round_up(kSlots - kShape, kLanes<V>)];
      for (int slot = kShape; slot < end_slot; slot += kLanes<V>) {
        const V slots = iota<V>() + T(slot);
        store(by_shape + slot - kShape,
              result_of(field_.gaussians.shape_gradient(index, slots, gaussians_[g].weight, moments)));
      }
      unroll<kSlots - kShape>([&](auto k) GEOMOPS_LAMBDA {
        if (T* target = field_.gradients.find(index, kShape + k)) *target = by_shape[k];
      });
    });
  }
};

}  // namespace

template <Pass kPass, class T>
void run_pass(const Field<T>& field, const Tensor&) {
  const int workers = outer_workers(field.items, field.point_count * (10.0 + field.count / 2));
  with_constant<2, 3>(field.axes, [&](auto axes) {
    parallel_ranges(field.items, workers, [&](int64_t begin, int64_t end, int) {
      for (int64_t item = begin; item < end; ++item) Item<kPass, T, axes>(field, item).run();
    });
  });
}

}  // namespace geomops
