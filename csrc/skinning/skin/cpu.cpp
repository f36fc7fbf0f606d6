// Skinning on CPU, one vertex per lane. Each group of vertices loops over the joints that any of them uses.
#include "common/indices.h"
#include "common/interleaved.h"
#include "common/threads.h"
#include "skinning/skin/skin.h"

namespace geomops {
namespace {

// The weights of a run of vertices, as one vector per group and joint.
template <class T>
class PackedWeights {
 public:
  using V = Vec<T>;
  static constexpr int kGroups = 16, kVertices = kGroups * kLanes<V>;

  struct Column {
    T weight[kLanes<V>];
    int64_t joint;
  };

  std::vector<Column> columns;
  int starts[kGroups + 1] = {};
  T heaviest[kVertices] = {};

  explicit PackedWeights(int64_t joints) : places_(joints, -1) {}

  // With `every_joint`, zero weights get columns too, since they have gradients.
  void pack(const Rig<T>& rig, int64_t begin, int64_t end, bool every_joint, bool aligns) {
    if (rig.starts) check_starts(rig.starts + begin, end - begin, rig.entries);
    if (rig.starts)
      check_indices("columns", rig.columns + rig.starts[begin], rig.starts[end] - rig.starts[begin],
                    rig.joints);
    columns.clear();
    for (int group = 0; group < kGroups; ++group) {
      starts[group] = columns.size();
      for (int64_t lane = 0, vertex = begin + group * kLanes<V>; lane < kLanes<V>; ++lane, ++vertex) {
        heaviest[vertex - begin] = aligns && vertex < end ? rig.heaviest_joint(vertex) : 0;
        if (vertex >= end || !rig.starts) continue;
        rig.for_entries(vertex, [&](int64_t entry, int64_t joint) {
          if (rig.weights[entry] == 0) return;
          if (places_[joint] < 0) places_[joint] = columns.size(), columns.push_back({{}, joint});
          columns[places_[joint]].weight[lane] += rig.weights[entry];
        });
      }
      for (size_t c = starts[group]; c < columns.size(); ++c) places_[columns[c].joint] = -1;
      const int64_t first = begin + group * kLanes<V>;
      if (!rig.starts && first < end)
        add_dense(rig, first, std::min<int64_t>(kLanes<V>, end - first), every_joint);
    }
    starts[kGroups] = columns.size();
  }

 private:
  void add_dense(const Rig<T>& rig, int64_t first, int count, bool every_joint) {
    for_vectors<V>(rig.joints, [&](int64_t joint, auto joints) GEOMOPS_LAMBDA {
      Column block[kLanes<V>];
      transpose_block<V>(
          joints, std::integral_constant<int, kLanes<V>>{},
          [&](int lane) { return lane < count ? rig.weights + (first + lane) * rig.joints + joint : kZeros; },
          [&](int i) { return block[i].weight; });
      for (int i = 0; i < joints; ++i) {
        block[i].joint = joint + i;
        if (every_joint || count_bits(bits_at_most(vabs(load<V>(block[i].weight)), V{})) < kLanes<V>)
          columns.push_back(block[i]);
      }
    });
  }

  static constexpr T kZeros[kLanes<V>] = {};
  std::vector<int> places_;
};

// One group of vertices in one batch item.
template <class Blend, class T>
struct Group {
  using V = Vec<T>;
  using Column = typename PackedWeights<T>::Column;
  const Column *begin, *end;
  const T* poses;
  V pivot[4] = {}, blend[Blend::kUsed] = {};

  // Zero times NaN is NaN, so unless all poses are `finite`, lanes with a zero weight are masked.
  GEOMOPS_INLINE Group(const PackedWeights<T>& packed, int group, const T* poses, bool finite)
      : begin(packed.columns.data() + packed.starts[group]),
        end(packed.columns.data() + packed.starts[group + 1]),
        poses(poses) {
    const V heaviest = load<V>(packed.heaviest + group * kLanes<V>);
    for (const Column* column = begin; Blend::kAligns && column < end; ++column) {
      unroll<4>([&](auto k) GEOMOPS_LAMBDA {
        pivot[k] = heaviest == T(column->joint) ? splat<V>(pose(column)[k]) : pivot[k];
      });
    }
    // With the choice inside the loop, the compiler would neither fuse the products nor keep the sums in
    // registers.
    with_constant<0, 1>(finite, [&](auto is_finite) GEOMOPS_LAMBDA {
      for (const Column* column = begin; column < end; ++column) {
        const V weight = signed_as(column, load<V>(column->weight));
        unroll<Blend::kUsed>([&](auto k) GEOMOPS_LAMBDA {
          const V term = weight * pose(column)[k];
          blend[k] += is_finite ? term : weight == 0 ? V{} : term;
        });
      }
    });
  }

  GEOMOPS_INLINE const T* pose(const Column* column) const { return poses + column->joint * Blend::kStored; }
  GEOMOPS_INLINE V signed_as(const Column* column, V value) const {
    return aligned<Blend>(value, pose(column), pivot);
  }
};

template <class Blend, class T>
struct Skinning {
  using V = Vec<T>;
  static constexpr int64_t kRun = PackedWeights<T>::kVertices;
  const Rig<T> rig;
  const int64_t runs = ceil_div(rig.count, kRun);
  const int workers = workers_for(runs, kRun * (30.0 + 10 * rig.items));

  bool poses_are_finite() const {
    const int64_t size = rig.items * rig.joints * Blend::kStored;
    V zeros{};
    for_vectors<V>(size, [&](int64_t i, auto count)
                             GEOMOPS_LAMBDA { zeros += 0 * load_first<V>(rig.poses + i, count); });
    return reduce_sum(zeros) == 0;
  }

  // Asks for a group's triples in the next item. Each item's run is too short for the hardware to follow it.
  static GEOMOPS_INLINE void prefetch_next_item(const T* triples, int64_t item_stride) {
    unroll<ceil_div(3 * sizeof(V), 64)>(
        [&](auto line) GEOMOPS_LAMBDA { __builtin_prefetch(triples + item_stride + line * 64 / sizeof(T)); });
  }

  // Calls body(group, its vertices, the first one's index, their count) for one item of one run.
  template <class Body>
  GEOMOPS_INLINE void for_groups(const PackedWeights<T>& packed, int64_t run, int64_t item, bool finite,
                                 Body body) const {
    for (int64_t group = 0, first = run * kRun; group < packed.kGroups && first < rig.count;
         ++group, first += kLanes<V>) {
      const int count = std::min<int64_t>(kLanes<V>, rig.count - first);
      prefetch_next_item(rig.vertices + item * rig.vertex_stride + 3 * first, rig.vertex_stride);
      body(Group<Blend, T>(packed, group, rig.poses + item * rig.joints * Blend::kStored, finite),
           load_triples<V>(rig.vertices + item * rig.vertex_stride + 3 * first, count), first, count);
    }
  }

  void forward(T* out) const {
    const bool finite = poses_are_finite();
    parallel_ranges(runs, workers, [&](int64_t begin, int64_t end, int) {
      PackedWeights<T> packed(rig.joints);
      for (int64_t run = begin; run < end; ++run) {
        packed.pack(rig, run * kRun, std::min(run * kRun + kRun, rig.count), false, Blend::kAligns);
        for (int64_t item = 0; item < rig.items; ++item) {
          for_groups(packed, run, item, finite,
                     [&](const auto& group, Vec3<V> vertex, int64_t first, int count) GEOMOPS_LAMBDA {
                       prefetch_next_item(out + 3 * (item * rig.count + first), 3 * rig.count);
                       store_triples(out + 3 * (item * rig.count + first), Blend::apply(group.blend, vertex),
                                     count);
                     });
        }
      }
    });
  }

  void backward(const T* upstream, T* grad_vertices, T* grad_poses, T* grad_weights) const {
    // So many runs repay the summing of the lanes, and still stay in cache.
    constexpr int kRunsAtOnce = 8;
    constexpr int kSums = Blend::kUsed * kLanes<V>;
    const bool finite = poses_are_finite();
    const int64_t size = rig.items * rig.joints * Blend::kStored;
    Buffer<T> parts(workers * size, 0);
    parallel_ranges(runs, workers, [&](int64_t begin, int64_t end, int worker) {
      std::vector<PackedWeights<T>> packed(kRunsAtOnce, PackedWeights<T>(rig.joints));
      Buffer<T> lanes(rig.joints * kSums, 0);
      Buffer<T> by_weight(grad_weights ? kRunsAtOnce * kRun * rig.joints : 0);
      for (int64_t start = begin; start < end; start += kRunsAtOnce) {
        const int64_t stop = std::min(start + kRunsAtOnce, end),
                      last_vertex = std::min(stop * kRun, rig.count);
        std::vector<bool> is_used(rig.joints);
        for (int64_t run = start; run < stop; ++run) {
          packed[run - start].pack(rig, run * kRun, std::min(run * kRun + kRun, rig.count), grad_weights,
                                   Blend::kAligns);
          for (const auto& column : packed[run - start].columns) is_used[column.joint] = true;
        }
        if (grad_weights) std::fill_n(by_weight.data(), (stop - start) * kRun * rig.joints, 0);
        for (int64_t item = 0; item < rig.items; ++item) {
          for (int64_t run = start; run < stop; ++run) {
            for_groups(
                packed[run - start], run, item, finite,
                [&](const auto& group, Vec3<V> vertex, int64_t first, int count) GEOMOPS_LAMBDA {
                  const int64_t place = 3 * (item * rig.count + first);
                  prefetch_next_item(upstream + place, 3 * rig.count);
                  if (grad_vertices) prefetch_next_item(grad_vertices + place, 3 * rig.count);
                  V by_blend[Blend::kUsed];
                  const Vec3<V> by_vertex = Blend::pull_back(
                      group.blend, vertex, load_triples<V>(upstream + place, count), by_blend);
                  if (grad_vertices) store_triples(grad_vertices + place, by_vertex, count);
                  for (auto* column = group.begin; grad_poses && column < group.end; ++column) {
                    const V weight = group.signed_as(column, load<V>(column->weight));
                    T* sums = &lanes[column->joint * kSums];
                    unroll<Blend::kUsed>([&](auto k) GEOMOPS_LAMBDA {
                      store(sums + k * kLanes<V>, load<V>(sums + k * kLanes<V>) + weight * by_blend[k]);
                    });
                  }
                  for (auto* column = group.begin; grad_weights && column < group.end; ++column) {
                    V halves[2] = {};  // One sum would wait for itself.
                    unroll<Blend::kUsed>(
                        [&](auto k) GEOMOPS_LAMBDA { halves[k % 2] += by_blend[k] * group.pose(column)[k]; });
                    T* target = &by_weight[(first - start * kRun) * rig.joints + column->joint * kLanes<V>];
                    store(target, load<V>(target) + group.signed_as(column, halves[0] + halves[1]));
                  }
                });
          }
          for (int64_t joint = 0; grad_poses && joint < rig.joints; ++joint) {
            for (int k = 0; k < Blend::kUsed && is_used[joint]; ++k) {
              T* sums = &lanes[joint * kSums + k * kLanes<V>];
              parts[worker * size + (item * rig.joints + joint) * Blend::kStored + k] +=
                  reduce_sum(load<V>(sums));
              store(sums, V{});
            }
          }
        }
        for (int64_t vertex = start * kRun; grad_weights && vertex < last_vertex; vertex += kLanes<V>) {
          const T* source = &by_weight[(vertex - start * kRun) * rig.joints];
          for_vectors<V>(rig.joints, [&](int64_t joint, auto joints) GEOMOPS_LAMBDA {
            transpose_block<V>(
                std::min<int64_t>(kLanes<V>, last_vertex - vertex), joints,
                [&](int i) { return source + (joint + i) * kLanes<V>; },
                [&](int lane) { return grad_weights + (vertex + lane) * rig.joints + joint; });
          });
        }
      }
    });
    sum_parts(parts.data(), workers, size);
    if (grad_poses) std::copy_n(parts.data(), size, grad_poses);
  }
};

template <class T>
void skin(const Tensor& vertices, const Tensor& poses, const Tensor& weights, const Tensor& starts,
          const Tensor& columns, const Tensor& out) {
  const Rig<T> rig(vertices, poses, weights, starts, columns);
  with_blend(poses, [&](auto blend) { Skinning<decltype(blend), T>{rig}.forward(out.output<T>()); });
}

template <class T>
void skin_backward(const Tensor& vertices, const Tensor& poses, const Tensor& weights, const Tensor& starts,
                   const Tensor& columns, const Tensor& upstream, const Tensor& grad_vertices,
                   const Tensor& grad_poses, const Tensor& grad_weights, const Tensor& /* pose_scratch */,
                   const Tensor& /* weight_scratch */) {
  with_blend(poses, [&](auto blend) {
    Skinning<decltype(blend), T>{Rig<T>(vertices, poses, weights, starts, columns)}.backward(
        upstream.data<T>(), grad_vertices.output<T>(), grad_poses.data<T>(), grad_weights.output<T>());
  });
}

GEOMOPS_REAL_KERNEL(skin);
GEOMOPS_REAL_KERNEL(skin_backward);

}  // namespace
}  // namespace geomops
