// The weights of soft_argmax with a window, with debiasing, or from maps that are not logits.
#pragma once

#include "heatmap/softmax.h"

namespace geomops {

struct Options {
  bool from_logits, debias;
  int64_t window;
  bool plain() const { return from_logits && !debias && !window; }
};

struct OptionsRecord : MeanRecord {
  double first;   // The index of the first maximum.
  double gap;     // The maximum less the debias cut.
  double finite;  // The number of finite entries.
  // The sum, over the entries above the cut, of their positions less the mean.
  double offsets_above[3];
};

// What must be known of a whole map before its entries can be weighed.
struct Summary {
  double top, lowest;
  int64_t first;
  // The count of the finite entries, and their sum with `shift` taken from each. NaN if any entry is.
  double finite, shift, sum;

  static void merge(Summary& total, const Summary& part) {
    if (part.top > total.top) total.top = part.top, total.first = part.first;
    total.lowest = std::min(total.lowest, part.lowest);
    if (total.finite == 0) total.shift = part.shift;
    total.finite += part.finite;
    total.sum += part.sum + part.finite * (part.shift - total.shift);
  }
};

// Finds only what the options need. Without debiasing, `sum` is 0 or NaN.
template <class T>
Summary summarise(const Tiling<T>& tiling, const Map<T>& map, bool negate, Options options) {
  using V = Vec<T>;
  return tiling.reduce_tiles(
      [&](const Tile& tile) {
        alignas(64) T buffer[kTilePadded];
        const T* values = map.read(tile, buffer, negate);
        const int count = tile.count;
        const T top = largest(values, count);
        Summary summary{top, top, 0, 0, 0, 0};
        if (options.debias || options.window) summary.first = tile.start + first_maximum(values, count, top);
        if (options.debias) {
          // Distances from the maximum are summed, because a large offset would blur the entries themselves.
          const T shift = is_finite(top) ? top : 0;
          V finite{}, sum{};
          for_entries(values, 0, count, kInfinity<T>, [&](V h, auto, auto) GEOMOPS_LAMBDA {
            const auto infinite = vabs(h) == kInfinity<T>;
            finite += infinite ? V{} : splat<V>(1);
            sum += infinite ? V{} : h - shift;
          });
          summary.finite = reduce_sum(finite), summary.shift = shift, summary.sum = reduce_sum(sum);
          if (options.from_logits) return summary;
        }
        V lowest = splat<V>(top);
        Bits<V> is_nan{};
        for_entries(values, 0, count, top, [&](V h, int64_t first, auto) GEOMOPS_LAMBDA {
          __builtin_prefetch(values + first + count);
          lowest = vmin(h, lowest), is_nan |= h != h;
        });
        summary.lowest = reduce_min(lowest);
        summary.sum += reduce_sum(V(is_nan));  // A lane whose bits are all set is a NaN.
        return summary;
      },
      Summary::merge);
}

template <class T>
class Weighting {
  using V = Vec<T>;

 public:
  Box window;

  Weighting(const Tiling<T>& tiling, Options options, Sharpness<T> sharpness, const OptionsRecord& record)
      : sharpness_(sharpness),
        from_logits_(options.from_logits),
        top_(record.top),
        gap_(record.gap),
        inverse_top_(1 / vmax(top_, kTiny<T>)),
        exponential_(top_, sharpness.size) {
    debias_ = options.debias && sharpness.beta != 0;
    const bool empty = top_ == (from_logits_ ? -kInfinity<T> : 0);
    degenerate_ = empty || !is_finite(top_) || (debias_ && !(gap_ > 0));
    windowed_ = options.window && !empty;
    for (int i = 0; windowed_ && i < 3; ++i) {
      const double peak = i < tiling.ndim ? tiling.coordinate(record.first, i) : 0;
      window.low[i] = peak - options.window / 2, window.high[i] = peak + options.window / 2;
    }
    slope_at_cut_ = from_logits_ && debias_ ? std::exp(-sharpness.size * gap_) : 1;
  }

  // The maxima of a degenerate map take all the weight, and it has no gradient.
  bool degenerate() const { return degenerate_; }
  bool debias() const { return debias_ && !degenerate_; }
  // The derivative of a weight by its entry is slope * factor.
  T factor() const { return from_logits_ ? sharpness_.beta : inverse_top_; }
  T slope_at_cut() const { return slope_at_cut_; }

  // The two common cases, which have loops without branches.
  bool is_proportional() const { return !windowed_ && !degenerate_ && !from_logits_ && !debias_; }
  bool is_steep() const { return !windowed_ && debias() && from_logits_ && slope_at_cut_ < T(0.5); }

  GEOMOPS_INLINE V excess(V h) const { return (h - top_) + gap_; }
  GEOMOPS_INLINE V proportional_weight(V h) const { return vmax(h, V{}) * inverse_top_; }
  GEOMOPS_INLINE V steep_weight(V h) const { return vmax(exponential_(h) - slope_at_cut_, V{}); }
  GEOMOPS_INLINE V cut_slope(V h) const { return excess(h) > 0 ? exponential_(h) : V{}; }

  GEOMOPS_INLINE V slope(V h) const {
    if (from_logits_) return debias_ ? cut_slope(h) : exponential_(h);
    return !debias_ ? splat<V>(1) : excess(h) > 0 ? splat<V>(1) : V{};
  }

  GEOMOPS_INLINE V weight(V h) const {
    if (degenerate_) return indicator(h, top_);
    if (!debias_) return from_logits_ ? exponential_(h) : proportional_weight(h);
    const V above = vmax(excess(h), V{});
    // exp(a) - exp(c) = exp(a) (1 - exp(c - a)) keeps its digits on a nearly flat map.
    return from_logits_ ? -exponential_(h) * vexpm1(-sharpness_.size * above) : above * inverse_top_;
  }

 private:
  Sharpness<T> sharpness_;
  bool from_logits_, debias_, degenerate_, windowed_;
  T top_, gap_, inverse_top_, slope_at_cut_;
  Exponential<T> exponential_;
};

}  // namespace geomops
