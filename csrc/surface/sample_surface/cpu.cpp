// Turns uniform random numbers into points on a mesh, uniform by area.
#include "common/indices.h"
#include "common/threads.h"
#include "common/vec3.h"

namespace geomops {
namespace {

// Finds the face at a quantile of the total area. A table of equal steps gives each search a start nearby.
class AreaTable {
 public:
  explicit AreaTable(int64_t capacity) : sums_(capacity), guide_(capacity / kFacesPerStep + 2) {}

  template <class T>
  void fill(const T* areas, int64_t count) {
    total_ = 0, steps_ = count / kFacesPerStep + 1, last_ = count - 1;
    for (int64_t face = 0; face < count; ++face) sums_[face] = total_ += vabs(areas[face]);
    if (!(total_ > 0 && is_finite(total_)))
      fail("vertices must give every mesh a finite, positive area to sample");
    while (areas[last_] == 0) --last_;
    // Entry s counts the faces that end before step s.
    std::fill_n(guide_.data(), steps_ + 1, 0);
    for (int64_t face = 0; face < last_; ++face) guide_[step_of(sums_[face]) + 1] = face + 1;
    for (int64_t step = 1; step <= steps_; ++step) guide_[step] = std::max(guide_[step], guide_[step - 1]);
  }

  int64_t face_at(double quantile) const {
    const double area = vmin(vmax(quantile, 0.0), 1.0) * total_;
    int64_t face = guide_[step_of(area)];
    for (int64_t left = guide_[step_of(area) + 1] - face; left > 0; left /= 2)
      face += sums_[face + (left - 1) / 2] <= area ? (left + 1) / 2 : 0;
    return face;
  }

 private:
  static constexpr int kFacesPerStep = 2;
  int64_t step_of(double area) const { return std::min<int64_t>(area / total_ * steps_, steps_ - 1); }

  Buffer<double> sums_;
  Buffer<int32_t> guide_;
  double total_;
  int64_t steps_, last_;
};

// Mesh m owns the faces from face_starts[m], and the m-th equal run of the samples.
template <class T>
void sample_surface(const Tensor& vertices, const Tensor& areas, const Tensor& quantiles,
                    const Tensor& offsets, const Tensor& faces, const Tensor& face_starts,
                    const Tensor& points, const Tensor& chosen, const Tensor& barycentric) {
  const int32_t *corners = faces.data<int32_t>(), *starts = face_starts.data<int32_t>();
  const int64_t meshes = face_starts.numel() - 1, count = quantiles.size(-1) / meshes,
                sets = vertices.items(2) * meshes;
  check_starts(starts, meshes, faces.size(0));
  check_indices("faces", corners, faces.numel(), vertices.size(-2));
  const double* quantile = quantiles.data<double>();
  const T* offset = offsets.data<T>();
  T *point = points.output<T>(), *weight = barycentric.output<T>();
  int64_t* face_of = chosen.output<int64_t>();
  parallel_ranges(sets, outer_workers(sets, 60.0 * count + 6.0 * faces.size(0) / meshes),
                  [&](int64_t begin, int64_t end, int) {
                    AreaTable table(faces.size(0));
                    for (int64_t set = begin; set < end; ++set) {
                      const int64_t item = set / meshes, first = starts[set % meshes];
                      const T* positions = vertices.item<T>(item, 2);
                      table.fill(areas.item<T>(item, 1) + first, starts[set % meshes + 1] - first);
                      parallel_ranges(count, workers_for(count, 60), [&](int64_t from, int64_t to, int) {
                        // The faces are found in a loop of their own, so that many cache misses overlap.
                        for (int64_t i = set * count + from; i < set * count + to; ++i)
                          face_of[i] = first + table.face_at(quantile[i]);
                        for (int64_t i = set * count + from; i < set * count + to; ++i) {
                          const T root = vsqrt(offset[2 * i]), turn = offset[2 * i + 1];
                          const Vec3<T> weights{1 - root, root * (1 - turn), root * turn};
                          Vec3<T> sum{};
                          for (int k = 0; k < 3; ++k)
                            sum +=
                                read3<T>(positions + int64_t{3} * corners[3 * face_of[i] + k]) * weights[k];
                          write3(point + 3 * i, sum), write3(weight + 3 * i, weights);
                        }
                      });
                    }
                  });
}

template <class T>
void sample_surface_backward(const Tensor& upstream, const Tensor& faces, const Tensor& /* face_starts */,
                             const Tensor& chosen, const Tensor& barycentric, const Tensor& grad_vertices) {
  const int32_t* corners = faces.data<int32_t>();
  const int64_t count = chosen.size(-1), size = grad_vertices.size(-2), *face_of = chosen.data<int64_t>();
  check_indices("faces", corners, faces.numel(), size);
  const T *by_point = upstream.data<T>(), *weight = barycentric.data<T>();
  T* const all_sums = grad_vertices.output<T>();
  parallel_for(grad_vertices.items(2), 20.0 * count + size, [&](int64_t item) {
    // Many samples can share a vertex, and a float32 sum of them would stop growing.
    Buffer<double> sums(3 * size, 0);
    for (int64_t i = item * count; i < (item + 1) * count; ++i) {
      if (uint64_t(face_of[i]) >= uint64_t(faces.size(0)))
        fail("face holds ", face_of[i], ", which is not a face");
      for (int k = 0; k < 3; ++k) {
        double* sum = &sums[int64_t{3} * corners[3 * face_of[i] + k]];
        write3(sum, read3<double>(sum) + read3<double>(by_point + 3 * i) * weight[3 * i + k]);
      }
    }
    std::copy_n(sums.data(), 3 * size, all_sums + 3 * size * item);
  });
}

GEOMOPS_REAL_KERNEL(sample_surface);
GEOMOPS_REAL_KERNEL(sample_surface_backward);

}  // namespace
}  // namespace geomops
