// The gradient by the nodes in deterministic mode, without atomic additions.
#include "field/interpolation/teams.h"

namespace geomops {

template <class T, class Stored>
void add_sorted_terms(const Tensor& weights, const int64_t* nodes, const int64_t* order,
                      const Stored* upstream, int64_t channels, int64_t channel_stride, T* sums) {
  const int64_t count = weights.numel(), per_point = weights.size(1);
  const T* weight = weights.data<T>();
  launch(
      count * channels, 0, GEOMOPS_BODY(int64_t i) {
        const int64_t first = i / channels, channel = i % channels, node = nodes[first];
        if (node < 0 || (first > 0 && nodes[first - 1] == node)) return;
        T sum = 0;
        for (int64_t at = first; at < count && nodes[at] == node; ++at)
          sum += weight[order[at]] * T(upstream[order[at] / per_point * channels + channel]);
        sums[node + channel * channel_stride] = sum;
      });
}

// `weights` are (points, nodes per point), `nodes` are their offsets in `sums`, sorted by `order`, and
// `upstream` is (points, channels). The thread of a node's first term adds them all.
template <class T>
void sum_sorted_terms(const Tensor& weights, const Tensor& nodes, const Tensor& order, const Tensor& upstream,
                      int64_t channel_stride, const Tensor& sums) {
  with_device_type<T>(upstream.dtype, [&](auto stored) {
    add_sorted_terms(weights, nodes.data<int64_t>(), order.data<int64_t>(),
                     static_cast<const decltype(stored)*>(upstream.pointer), upstream.size(1), channel_stride,
                     sums.strided<T>());
  });
}

GEOMOPS_REAL_KERNEL(sum_sorted_terms);

}  // namespace geomops
