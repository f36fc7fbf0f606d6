// Chooses how CPU threads share the gradient by the nodes: by items, in copies of their own, or by bands.
#include "field/interpolation/bands.h"

namespace geomops {
namespace {

template <class T>
class Schedule {
 public:
  Schedule(const Lookups<T>& lookups, const Pass<T, void>& pass, const RunBody<T>& body)
      : lookups_(lookups),
        pass_(pass),
        body_(body),
        count_(lookups.sets * lookups.per_set),
        item_size_(lookups.nodes * lookups.channels),
        size_(lookups.items * item_size_) {}

  void run() const {
    const int workers = workers_for(ceil_div(count_, kGrain), kGrain * lookups_.cycles);
    if (!pass_.grad_nodes || size_ == 0) return by_points(workers, [&](int) { return pass_; });
    advise_huge_pages(pass_.grad_nodes, size_ * sizeof(T));
    const int taps = lookups_.taps, terms_per_point = lookups_.axes == 3 ? taps * taps * taps : taps * taps;
    // Each further copy must repay the time to clear it and to add it up.
    const int copies =
        std::min<double>(workers, 1 + 2.0 * count_ * terms_per_point / (lookups_.items * lookups_.nodes));
    const int owners = workers_for(lookups_.items, (count_ * lookups_.cycles + size_ / 4) / lookups_.items);
    const double speed_of_owners = double(lookups_.items) / ceil_div(lookups_.items, owners);
    // A sort takes as long as a pass over several channels, so with fewer it needs more threads to gain.
    const int sort_cost = terms_per_point * lookups_.channels >= 64 ? 1 : 3;
    const bool sort_gains_threads = workers > sort_cost * std::max<double>(copies, speed_of_owners);
    if (lookups_.per_set > 4096 && (sort_gains_threads || sort_gains_cache()))
      return lookups_.axes == 2 ? by_bands<2>(workers) : by_bands<3>(workers);
    speed_of_owners > 1 && speed_of_owners >= 0.7 * copies ? by_items(owners) : in_copies(copies);
  }

 private:
  static constexpr int64_t kGrain = 16;  // Points are shared out in whole vectors.

  // It does where an item exceeds the cache, several points add to each line, and they arrive out of order.
  bool sort_gains_cache() const {
    constexpr int kSamples = 64;
    const NodeAxis<T>& axis = lookups_.first_axes[0];
    if (item_size_ * sizeof(T) < (2 << 20) || lookups_.per_set < lookups_.nodes / 8 ||
        axis.size < 8 * lookups_.taps || count_ == 0)
      return false;
    int jumps = 0;
    for (int sample = 0; sample < kSamples; ++sample) {
      const T* at =
          lookups_.points + (lookups_.per_set - 2) / kSamples * sample * lookups_.axes + axis.coordinate;
      jumps += vabs((at[lookups_.axes] - at[0]) * axis.rate) > 2 * lookups_.taps;
    }
    return jumps > kSamples / 2;
  }

  bool has_contiguous_items() const { return lookups_.items == 1 || lookups_.item_stride == item_size_; }

  void run_points(const Pass<T, void>& pass, int64_t begin, int64_t end) const {
    while (begin < end) {
      const int64_t set = begin / lookups_.per_set,
                    count = std::min(end, (set + 1) * lookups_.per_set) - begin;
      body_({lookups_.points + lookups_.axes * begin, count, lookups_.item_of(set),
             from_point(pass, begin, lookups_.axes, lookups_.row_bytes)});
      begin += count;
    }
  }

  // pass_of(worker) is called by that worker before it starts.
  template <class PassOf>
  void by_points(int workers, PassOf pass_of) const {
    parallel_ranges(ceil_div(count_, kGrain), workers, [&](int64_t begin, int64_t end, int worker) {
      run_points(pass_of(worker), begin * kGrain, std::min(end * kGrain, count_));
    });
  }

  void in_copies(int workers) const {
    if (workers == 1) {
      clear(pass_.grad_nodes, size_);
      return run_points(pass_, 0, count_);
    }
    const int64_t pitch = round_up(size_, 16);
    Buffer<T> copies((workers - 1) * pitch);
    by_points(workers, [&](int worker) {
      Pass<T, void> own = pass_;
      if (worker) own.grad_nodes = &copies[(worker - 1) * pitch];
      std::fill_n(own.grad_nodes, size_, 0);
      return own;
    });
    parallel_ranges(size_, workers_for(size_, 0.25 * workers), [&](int64_t begin, int64_t end, int) {
      for (int copy = 0; copy < workers - 1; ++copy) {
        T* __restrict total = pass_.grad_nodes;
        const T* __restrict part = &copies[copy * pitch];
        for (int64_t i = begin; i < end; ++i) total[i] += part[i];
      }
    });
  }

  // Each worker owns a range of items. It clears one just before its first set, which leaves it in cache.
  void by_items(int workers) const {
    if (!has_contiguous_items()) clear(pass_.grad_nodes, size_);
    parallel_ranges(lookups_.items, workers, [&](int64_t begin, int64_t end, int) {
      std::vector<bool> is_clear(end - begin, !has_contiguous_items());
      const auto clear_once = [&](int64_t item) {
        if (!is_clear[item - begin]) std::fill_n(pass_.grad_nodes + item * item_size_, item_size_, 0);
        is_clear[item - begin] = true;
      };
      for (int64_t set = 0; set < lookups_.sets; ++set) {
        const int64_t item = lookups_.item_of(set);
        if (item < begin || item >= end) continue;
        clear_once(item);
        run_points(pass_, set * lookups_.per_set, (set + 1) * lookups_.per_set);
      }
      for (int64_t item = begin; item < end; ++item) clear_once(item);
    });
  }

  template <int Axes>
  void by_bands(int workers) const {
    const bool has_contiguous_bands =
        has_contiguous_items() && lookups_.plane_stride * lookups_.first_axes[0].size == item_size_;
    if (!has_contiguous_bands) clear(pass_.grad_nodes, size_);
    std::vector<bool> is_clear(lookups_.items, !has_contiguous_bands);
    Bands<T, Axes> bands(lookups_, pass_, workers);
    for (int64_t set = 0; set < lookups_.sets; ++set) {
      const int64_t item = lookups_.item_of(set);
      bands.run_set(set, !is_clear[item], body_);
      is_clear[item] = true;
    }
    for (int64_t item = 0; item < lookups_.items; ++item) {
      if (!is_clear[item]) clear(pass_.grad_nodes + item * item_size_, item_size_);
    }
  }

  const Lookups<T>& lookups_;
  const Pass<T, void>& pass_;
  const RunBody<T>& body_;
  const int64_t count_, item_size_, size_;
};

}  // namespace

template <class T>
void for_runs(const Lookups<T>& lookups, const Pass<T, void>& pass, const RunBody<T>& body) {
  Lookups<T> joined = lookups;
  if (lookups.items == 1) joined.index = nullptr, joined.per_set *= std::exchange(joined.sets, 1);
  Schedule<T>(joined, pass, body).run();
}

template void for_runs(const Lookups<float>&, const Pass<float, void>&, const RunBody<float>&);
template void for_runs(const Lookups<double>&, const Pass<double, void>&, const RunBody<double>&);

}  // namespace geomops
