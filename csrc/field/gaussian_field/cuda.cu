// A weighted sum of Gaussians on CUDA. Points gather from Gaussians, and Gaussians from points. So there are
// no atomic additions, and every run gives the same bits.
#include "field/gaussian_field/trees.h"

namespace geomops {

constexpr int kLeafGaussians = 8, kLeafPoints = 128;

// What the steps of a pass share. A place is a position in the sorted order, or the index if nothing is
// sorted.
template <Pass kPass, class T>
struct Plan {
  using N = NumberOf<kPass, T>;

  Field<T> field;
  bool sorts;
  int parts;  // Each Gaussian's sum over the points is cut into this many parts.
  Trees<T> point_trees, gaussian_trees;
  Gaussian<N>* placed;
  Moments<N>* moments;
  T *placed_points, *placed_directions, *placed_upstream;
  Box<T>* bounds;
  uint32_t *keys, *sorted_keys;
  int32_t* indices;
  char* temporary;
  size_t temporary_bytes = 0, bytes = 0;

  // Without `scratch`, it only finds the bytes that it needs.
  Plan(const Field<T>& arguments, char* scratch)
      : field(arguments),
        point_trees(ceil_div(field.point_count, kLeafPoints)),
        gaussian_trees(ceil_div(field.count, kLeafGaussians)) {
    constexpr int64_t kWarpsToFillCard = 1 << 13;
    constexpr int64_t kPairsWorthASort = 1 << 24;
    const int64_t gaussians = field.items * field.count, points = field.items * field.point_count;
    const bool is_forward = kPass == Pass::kForward;
    sorts = field.order && std::min(field.point_count, field.count) >= 1024 &&
            field.point_count * field.count >= kPairsWorthASort && points + gaussians <= INT32_MAX;
    parts = is_forward ? 0
                       : std::min<int64_t>(ceil_div(kWarpsToFillCard, std::max<int64_t>(gaussians, 1)),
                                           ceil_div(point_trees.leaves, 2));
    const auto take = [&](auto*& array, int64_t count) {
      array = reinterpret_cast<std::decay_t<decltype(array)>>(scratch ? scratch + bytes : nullptr);
      bytes += round_up(count * sizeof(*array), 256);
    };
    take(placed, gaussians), take(moments, gaussians * parts);
    if (!sorts) return;
    take(gaussian_trees.boxes, field.items * gaussian_trees.size());
    if (is_forward) {
      temporary_bytes = sort_pairs(nullptr, 1, nullptr, nullptr, nullptr, nullptr, points + gaussians);
      take(bounds, 2 * field.items), take(temporary, temporary_bytes);
      take(keys, points + gaussians), take(sorted_keys, points + gaussians),
          take(indices, points + gaussians);
    } else {
      take(point_trees.boxes, field.items * point_trees.size()), take(placed_upstream, points);
      take(placed_points, points * field.axes), take(placed_directions, kIsDual<N> * points * field.axes);
    }
  }

  // The order can arrive through torch.ops, so it is kept within range.
  GEOMOPS_INLINE int64_t index_at(int64_t item, int64_t first, int64_t place, int64_t count) const {
    if (!sorts) return item * count + place;
    return item * count +
           vmin<uint32_t>(field.order[item * (field.point_count + field.count) + first + place], count - 1);
  }
  GEOMOPS_INLINE int64_t point_at(int64_t item, int64_t place) const {
    return index_at(item, 0, place, field.point_count);
  }
  GEOMOPS_INLINE int64_t gaussian_at(int64_t flat_place) const {
    return sorts
               ? index_at(flat_place / field.count, field.point_count, flat_place % field.count, field.count)
               : flat_place;
  }
  GEOMOPS_INLINE Gaussian<N> make_gaussian(int64_t flat_place) const {
    return field.gaussians.template make<N>(gaussian_at(flat_place));
  }
};

template <Pass kPass, class T>
struct GaussianLeaves : Plan<kPass, T> {
  using Sum = Box<T>;

  GEOMOPS_INLINE Sum partial(int64_t output, int lane, int) const {
    const int leaves = this->gaussian_trees.leaves;
    const int64_t place = output % leaves * kLeafGaussians + lane,
                  flat = output / leaves * this->field.count + place;
    Sum box;
    if (lane >= kLeafGaussians || place >= this->field.count) return box;
    const auto gaussian = this->placed[flat] = this->make_gaussian(flat);
    box.add(Sum::around(value_of(gaussian.mean[0]), value_of(gaussian.mean[1]), value_of(gaussian.mean[2]),
                        gaussian.least_precision, vabs(value_of(gaussian.weight))));
    return box;
  }

  GEOMOPS_INLINE void finish(int64_t output, int lane, const Sum& box) const {
    const Trees<T>& trees = this->gaussian_trees;
    if (lane == 0) trees.of(output / trees.leaves)[output % trees.leaves] = box;
  }
};

// Makes the leaf boxes of the points. It also copies them into their order, since each is then read many
// times.
template <Pass kPass, class T>
struct PointLeaves : Plan<kPass, T> {
  using Sum = Box<T>;

  GEOMOPS_INLINE Sum partial(int64_t output, int lane, int lanes) const {
    const Field<T>& field = this->field;
    const int64_t item = output / this->point_trees.leaves,
                  first = output % this->point_trees.leaves * kLeafPoints;
    Sum box;
    for (int64_t place = first + lane; place < vmin(first + kLeafPoints, field.point_count); place += lanes) {
      const int64_t index = this->point_at(item, place), flat = item * field.point_count + place;
      Dual<T> point[3];
      read_point(field.points, field.point_directions, field.axes, index, point);
      this->placed_upstream[flat] = field.upstream[index];
      for (int j = 0; j < 3; ++j) {
        if (j < field.axes) this->placed_points[flat * field.axes + j] = point[j].value;
        if (j < field.axes && field.point_directions)
          this->placed_directions[flat * field.axes + j] = point[j].tangent;
      }
      if (is_defined(point))
        box.add(Sum::around(point[0].value, point[1].value, point[2].value, 0, field.cutoffs[index]));
    }
    return box;
  }

  GEOMOPS_INLINE void finish(int64_t output, int lane, const Sum& box) const {
    const Trees<T>& trees = this->point_trees;
    if (lane == 0) trees.of(output / trees.leaves)[output % trees.leaves] = box;
  }
};

// The value and the slope at each point.
template <Pass kPass, class T, bool kSorted>
struct ByPoints : Plan<kPass, T> {
  using N = NumberOf<kPass, T>;
  static constexpr bool kHasValue = kPass != Pass::kBackward, kHasSlope = kPass != Pass::kForward;

  struct Sum {
    T value, slope[3];

    GEOMOPS_INLINE void add(const Sum& other) {
      value += other.value;
      for (int j = 0; j < 3; ++j) slope[j] += other.slope[j];
    }
  };

  GEOMOPS_INLINE Cutoffs<T> cutoffs_of(int64_t item) const {
    const Trees<T>& trees = this->gaussian_trees;
    T largest = 0;
    for (int k = trees.starts[trees.kTop]; k < trees.size(); ++k)
      largest = vmax(trees.of(item)[k].largest, largest);
    return {this->field.count, largest};
  }

  GEOMOPS_INLINE Sum partial(int64_t output, int member, int members) const {
    const Field<T>& field = this->field;
    const int64_t item = output / field.point_count, index = this->point_at(item, output % field.point_count);
    const int64_t leaves = this->gaussian_trees.leaves;
    const int first = leaves * member / members, last = leaves * (member + 1) / members - 1;
    const Gaussian<N>* gaussians = this->placed + item * field.count;
    N point[3];
    read_point(field.points, field.point_directions, field.axes, index, point);
    if (!is_defined(point)) return {kNaN<T>, {kNaN<T>, kNaN<T>, kNaN<T>}};
    Sum total{};
    // Each leaf is summed apart, so that a long list loses fewer digits.
    const auto add_leaf = [&](int leaf) {
      Sum sum{};
      const auto add = [&](const Gaussian<N> gaussian) {
        const Pair<3, N> pair(gaussian, point);
        if constexpr (kHasValue) sum.value += result_of(gaussian.weight * pair.density);
        for (int j = 0; j < 3 && kHasSlope; ++j) sum.slope[j] += result_of(pair.slope(gaussian, j));
      };
      const Gaussian<N>* own = gaussians + int64_t{leaf} * kLeafGaussians;
      const int count = vmin<int64_t>(field.count - int64_t{leaf} * kLeafGaussians, kLeafGaussians);
#pragma unroll(sizeof(N) > 4 ? 1 : 4)
      for (int k = 0; k < count; ++k) add(own[k]);
      total.add(sum);
    };
    if constexpr (kSorted) {
      // A first round over the nearest leaves gives a value that lets the second leave out most others.
      constexpr T kNear = 2;
      const Cutoffs<T> cutoffs = cutoffs_of(item);
#pragma unroll 1
      for (int round = kHasSlope; round < 2; ++round) {
        T cutoff = round == 0 ? kNear : kHasSlope ? field.cutoffs[index] : cutoffs.of(total.value);
        const auto reaches = [&](const Box<T>& box, bool is_leaf) {
          T square = 0;
          for (int j = 0; j < 3; ++j) {
            const T gap = value_of(point[j]) - vclamp(value_of(point[j]), box.low[j], box.high[j]);
            square += gap * gap;
          }
          const T halvings = square * box.least_precision * T(kHalvingsPerSquare);
          // The margin keeps rounding from hiding a leaf from the round that it belongs to.
          if (!is_leaf) return !(halvings > cutoff + 1);
          return !(halvings > cutoff) && (kHasSlope || round == 0 || halvings > kNear);
        };
        this->gaussian_trees.visit(item, first, last, reaches, [&](int leaf) {
          add_leaf(leaf);
          if (!kHasSlope && round == 1) cutoff = vmin<T>(cutoff, cutoffs.of(total.value));
        });
      }
    } else {
      for (int leaf = first; leaf <= last; ++leaf) add_leaf(leaf);
    }
    return total;
  }

  GEOMOPS_INLINE void finish(int64_t output, const Sum& sum) const {
    const Field<T>& field = this->field;
    const int64_t item = output / field.point_count, place = output % field.point_count,
                  index = this->point_at(item, place);
    if (kHasValue && field.values) field.values[index] = sum.value;
    for (int j = 0; j < 3 && kHasSlope && field.grad_points; ++j) {
      if (j < field.axes) field.grad_points[index * field.axes + j] = sum.slope[j] * field.upstream[index];
    }
    if (kHasSlope || !field.order) return;
    field.cutoffs[index] = kSorted ? cutoffs_of(item).of(sum.value) : Cutoffs<T>::kUnderflow;
    if (!kSorted) field.order[item * (field.point_count + field.count) + place] = place;
  }
};

// The moments of each Gaussian over one part of the points. The warps of a block read the same points.
template <Pass kPass, class T, bool kSorted>
struct ByGaussians : Plan<kPass, T> {
  using N = NumberOf<kPass, T>;
  using Sum = Moments<N>;

  GEOMOPS_INLINE Sum partial(int64_t output, int lane, int) const {
    const Field<T>& field = this->field;
    const int64_t total = field.items * field.count, part = output / total,
                  item = output % total / field.count;
    const int64_t leaves = this->point_trees.leaves;
    const int first = leaves * part / this->parts, last = leaves * (part + 1) / this->parts - 1;
    const Gaussian<N> gaussian = this->make_gaussian(output % total);
    const T* points = kSorted ? this->placed_points : field.points;
    const T* upstream = kSorted ? this->placed_upstream : field.upstream;
    const T* directions =
        kSorted && field.point_directions ? this->placed_directions : field.point_directions;
    Sum moments{};
    const auto add_leaf = [&](int leaf) {
      constexpr int kEach = kLeafPoints / kWarpLanes;
      N point[kEach][3];
      T factors[kEach];
      const int64_t begin = item * field.point_count + int64_t{leaf} * kLeafPoints;
      const int count = vmin<int64_t>(field.point_count - int64_t{leaf} * kLeafPoints, kLeafPoints);
      // All loads come first, so that their waits overlap.
#pragma unroll
      for (int k = 0; k < kEach; ++k) {
        const int64_t index = begin + vmin(lane + k * kWarpLanes, count - 1);
        read_point(points, directions, field.axes, index, point[k]), factors[k] = upstream[index];
      }
#pragma unroll
      for (int k = 0; k < kEach; ++k) {
        if (lane + k * kWarpLanes < count && is_defined(point[k]))
          Pair<3, N>(gaussian, point[k]).add_to(moments, factors[k]);
      }
    };
    if constexpr (kSorted) {
      const auto read = [&](auto field_of_gaussian) { return field_of_gaussian(gaussian); };
      const auto reaches = [&](const Box<T>& box, bool) {
        return !(least_halvings<T>(read, box.low, box.high) > box.largest);
      };
      this->point_trees.visit(item, first, last, reaches, add_leaf);
    } else {
      for (int leaf = first; leaf <= last; ++leaf) add_leaf(leaf);
    }
    return moments;
  }

  GEOMOPS_INLINE void finish(int64_t output, int lane, const Sum& moments) const {
    if (lane == 0) this->moments[output] = moments;
  }
};

// Each lane turns a Gaussian's moments into the gradient of one parameter. To save a launch, the first also
// stores the Gaussian at its place, for the sums by points that follow.
template <Pass kPass, class T>
struct ParameterGradients : Plan<kPass, T> {
  using N = NumberOf<kPass, T>;
  using Sum = Moments<N>;

  GEOMOPS_INLINE Sum partial(int64_t place, int lane, int lanes) const {
    Sum sum{};
    for (int part = lane; part < this->parts; part += lanes)
      sum.add(this->moments[part * this->field.items * this->field.count + place]);
    return sum;
  }

  GEOMOPS_INLINE void finish(int64_t place, int slot, const Sum& moments) const {
    if (slot >= kSlots) return;
    const int64_t index = this->gaussian_at(place);
    const Gaussian<N> gaussian = this->make_gaussian(place);
    if (slot == 0) this->placed[place] = gaussian;
    if (T* target = this->field.gradients.find(index, slot))
      *target = result_of(this->field.gaussians.gradient(index, slot, gaussian, moments));
  }
};

template <Pass kPass, class T>
void place_unsorted(const Plan<kPass, T> plan) {
  launch(
      plan.field.items * plan.field.count, 0, GEOMOPS_BODY(int64_t i) {
        const Field<T>& field = plan.field;
        plan.placed[i] = plan.make_gaussian(i);
        if (kPass == Pass::kForward && field.order)
          field.order[(i / field.count + 1) * field.point_count + i] = i % field.count;
      });
}

template <bool kSorted, Pass kPass, class T>
void run_steps(const Plan<kPass, T>& plan) {
  const Field<T>& field = plan.field;
  if constexpr (kPass != Pass::kForward) {
    if (field.gradients.any()) {
      if (kSorted) build_trees(PointLeaves<kPass, T>{plan}, plan.point_trees, field.items);
      launch_warp_sums(ByGaussians<kPass, T, kSorted>{plan}, plan.parts * field.items * field.count);
      launch_warp_sums(ParameterGradients<kPass, T>{plan}, field.items * field.count);
    }
    if (!field.values && !field.grad_points) return;
  } else if (kSorted) {
    make_keys(field, plan.bounds, plan.keys, plan.indices);
    sort_pairs(plan.temporary, plan.temporary_bytes, plan.keys, plan.sorted_keys, plan.indices, field.order,
               field.items * (field.point_count + field.count));
  }
  if (kSorted) {
    build_trees(GaussianLeaves<kPass, T>{plan}, plan.gaussian_trees, field.items);
  } else if (!field.gradients.any()) {
    place_unsorted(plan);
  }
  launch_team_sums(ByPoints<kPass, T, kSorted>{plan}, field.items * field.point_count,
                   plan.gaussian_trees.leaves / 2);
}

template <Pass kPass, class T>
void run_pass(const Field<T>& field, const Tensor& scratch) {
  const Plan<kPass, T> plan(field, reinterpret_cast<char*>(scratch.data<uint8_t>()));
  if (plan.bytes > size_t(scratch.numel())) fail("the scratch memory of gaussian_field is too small");
  plan.sorts ? run_steps<true>(plan) : run_steps<false>(plan);
}

template <class T>
int64_t gaussian_field_scratch_bytes(const Tensor& points, int64_t count, const Tensor& order, Pass pass) {
  Field<T> field{points.items(2), points.size(-2), count, int(points.size(-1))};
  field.order = order.numel() ? order.data<int32_t>() : nullptr;
  if (pass == Pass::kForward) return Plan<Pass::kForward, T>(field, nullptr).bytes;
  return pass == Pass::kBackward ? Plan<Pass::kBackward, T>(field, nullptr).bytes
                                 : Plan<Pass::kSecondBackward, T>(field, nullptr).bytes;
}

GEOMOPS_REAL_KERNEL(gaussian_field_scratch_bytes);

}  // namespace geomops
