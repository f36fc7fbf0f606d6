// Per-face cotangents, normals and areas, one face per lane.
#include "common/indices.h"
#include "common/interleaved.h"
#include "common/threads.h"

namespace geomops {
namespace {

// In the order of QUANTITIES in geomops/common/surface.py.
enum class Quantity { HalfCotangents, Normal, Area };

// A triangle scaled to about unit size, so that no product overflows or underflows.
template <class V>
struct Face {
  Vec3<V> side[3];  // Side k runs from corner k + 1 to corner k + 2.
  Vec3<V> cross_product;
  V size, inverse_size;
  V doubled_area, inverse_doubled_area;  // Both are 0 for a degenerate face.

  GEOMOPS_INLINE Face(const Lane<V>* vertices, const int32_t* faces, int count) {
    Vec3<V> corner[3];
    unroll<3>([&](auto k) GEOMOPS_LAMBDA { corner[k] = gather_indexed<V>(vertices, faces + k, 3, count); });
    unroll<3>([&](auto k) GEOMOPS_LAMBDA { side[k] = corner[(k + 2) % 3] - corner[(k + 1) % 3]; });
    size = vmax(max_abs(side[0]), max_abs(side[1]));
    inverse_size = inverse_or_zero(size);
    V square[3];
    unroll<3>([&](auto k)
                  GEOMOPS_LAMBDA { side[k] = side[k] * inverse_size, square[k] = dot(side[k], side[k]); });
    // The two shorter sides give a needle's area without cancellation.
    const V longest = vmax(square[0], vmax(square[1], square[2]));
    const auto first = square[0] == longest, second = square[1] == longest;
    cross_product = cross(select(first, side[1], select(second, side[2], side[0])),
                          select(first, side[2], select(second, side[0], side[1])));
    doubled_area = norm(cross_product) + 0 * (square[0] + square[1]);  // Any NaN corner spoils the face.
    doubled_area = doubled_area <= 4 * kEpsilon<Lane<V>> * longest ? V{} : doubled_area;
    inverse_doubled_area = inverse_or_zero(doubled_area);
  }

  GEOMOPS_INLINE Vec3<V> normal() const { return cross_product * inverse_doubled_area; }

  GEOMOPS_INLINE Vec3<V> half_cotangents() const {
    return Vec3<V>{dot(side[1], side[2]), dot(side[2], side[0]), dot(side[0], side[1])} *
           (inverse_doubled_area * Lane<V>(-0.5));
  }
};

constexpr int64_t kBlock = 1024;

// Calls body(face, index within the item, count) for a range of one item's faces.
template <class T, class Body>
GEOMOPS_INLINE void for_faces(const T* positions, const int32_t* corners, int64_t begin, int64_t end,
                              Body body) {
  for_vectors<Vec<T>>(end - begin, [&](int64_t first, auto lanes) GEOMOPS_LAMBDA {
    body(Face<Vec<T>>(positions, corners + 3 * (begin + first), lanes), begin + first, lanes);
  });
}

template <class T>
void face_geometry(const Tensor& vertices, const Tensor& faces, Quantity quantity, const Tensor& out) {
  const int64_t size = faces.size(0), blocks = ceil_div(size, kBlock);
  const int32_t* corners = faces.data<int32_t>();
  check_indices("faces", corners, 3 * size, vertices.size(-2));
  T* target = out.output<T>();
  parallel_for(vertices.items(2) * blocks, 15 * std::min(size, kBlock), [&](int64_t task) {
    const int64_t item = task / blocks, begin = task % blocks * kBlock;
    const auto write = [&](const auto& face, int64_t own, auto count) GEOMOPS_LAMBDA {
      const auto to_area = face.size * face.size * T(0.5);
      const int64_t index = item * size + own;
      if (quantity == Quantity::Area) return store_first(target + index, face.doubled_area * to_area, count);
      store_triples(target + 3 * index,
                    quantity == Quantity::HalfCotangents ? face.half_cotangents() : face.normal(), count);
    };
    for_faces(vertices.item<T>(item, 2), corners, begin, std::min(begin + kBlock, size), write);
  });
}

// The gradient by each corner, from that by the quantity.
template <class V, class Count>
GEOMOPS_INLINE void pull_back(const Face<V>& face, Quantity quantity, const Lane<V>* upstream, Count count,
                              Vec3<V> (&by_corner)[3]) {
  using T = Lane<V>;
  Vec3<V> by_cross, by_side[3] = {};
  const Vec3<V> normal = face.normal();
  if (quantity == Quantity::Area) {
    by_cross = normal * (load_first<V>(upstream, count) * face.size * T(0.5));
  } else {
    const Vec3<V> g = load_triples<V>(upstream, count) * (face.inverse_size * face.inverse_doubled_area);
    if (quantity == Quantity::Normal) {
      by_cross = g - normal * dot(normal, g);
    } else {
      by_cross = normal * -dot(g, face.half_cotangents());
      unroll<3>([&](auto k) GEOMOPS_LAMBDA {
        by_side[k] =
            (face.side[(k + 2) % 3] * g[(k + 1) % 3] + face.side[(k + 1) % 3] * g[(k + 2) % 3]) * T(-0.5);
      });
    }
  }
  unroll<3>([&](auto k) GEOMOPS_LAMBDA {
    by_corner[k] = cross(by_cross, face.side[k]) + by_side[(k + 1) % 3] - by_side[(k + 2) % 3];
  });
}

// A face's one term for all its corners, and a bound on the rounding error of that.
template <class V>
struct CommonTerm {
  Vec3<V> vector;
  V noise;
};

// Sums at each vertex what terms(face, item, index, count, by_corner) gives its corners: three vectors, or a
// CommonTerm, whose sum is zero unless it exceeds the summed noise. Each worker adds its faces into sums of
// its own, which stay in cache. Only the GPU needs the lists of corners.
template <class T, int Corners, class Terms>
void sum_at_vertices(const Tensor& vertices, const Tensor& faces, const Tensor& out, Terms terms) {
  using V = Vec<T>;
  using Row = Vec<T, 4>;
  const int64_t size = faces.size(0), count = vertices.size(-2), items = vertices.items(2);
  const int32_t* corners = faces.data<int32_t>();
  check_indices("faces", corners, 3 * size, count);
  T* target = out.output<T>();
  parallel_ranges(items, outer_workers(items, 30.0 * size), [&](int64_t first_item, int64_t last_item, int) {
    // More than eight workers would spend their time on adding up each other's sums.
    const int workers = std::min(workers_for(ceil_div(size, kBlock), 30 * kBlock), 8);
    Buffer<T> parts(workers * 4 * count);
    for (int64_t item = first_item; item < last_item; ++item) {
      run_workers(workers, [&](int worker) {
        T* const sums = &parts[worker * 4 * count];
        std::fill_n(sums, 4 * count, 0);
        // The terms of a run of faces are scattered afterwards, so that cache misses stall no arithmetic.
        constexpr int64_t kRun = 128;
        for (int64_t begin = size * worker / workers, last = size * (worker + 1) / workers; begin < last;
             begin += kRun) {
          alignas(64) T rows[Corners][4 * kRun];
          const int64_t end = std::min(begin + kRun, last);
          for_faces(vertices.item<T>(item, 2), corners, begin, end,
                    [&](const Face<V>& face, int64_t index, auto lanes) GEOMOPS_LAMBDA {
                      std::conditional_t<Corners == 1, CommonTerm<V>, Vec3<V>[3]> by;
                      terms(face, item, index, lanes, by);
                      const int64_t at = 4 * (index - begin);
                      if constexpr (Corners == 1) {
                        store_interleaved(rows[0] + at, {by.vector.x, by.vector.y, by.vector.z, by.noise});
                      } else {
                        for (int k = 0; k < 3; ++k)
                          store_interleaved(rows[k] + at, {by[k].x, by[k].y, by[k].z, V{}});
                      }
                    });
          const int32_t* corner = corners + 3 * begin;
          for (int64_t face = 0; face < end - begin; ++face) {
            unroll<3>([&](auto k) GEOMOPS_LAMBDA {
              T* sum = sums + int64_t{4} * corner[3 * face + k];
              store(sum, load<Row>(sum) + load<Row>(rows[k % Corners] + 4 * face));
            });
          }
        }
      });
      parallel_ranges(count, workers, [&](int64_t begin, int64_t end, int) {
        for (int64_t vertex = begin; vertex < end; ++vertex) {
          Row sum = load<Row>(&parts[4 * vertex]);
          for (int worker = 1; worker < workers; ++worker)
            sum += load<Row>(&parts[4 * (worker * count + vertex)]);
          if (Corners == 1 && vabs(sum[0]) <= sum[3] && vabs(sum[1]) <= sum[3] && vabs(sum[2]) <= sum[3])
            sum = Row{};
          store_first(target + 3 * (item * count + vertex), sum, 3);
        }
      });
    }
  });
}

template <class T>
void face_geometry_backward(const Tensor& vertices, const Tensor& faces, Quantity quantity,
                            const Tensor& upstream, const Tensor& /* corner_starts */,
                            const Tensor& /* corner_columns */, const Tensor& grad_vertices) {
  const int64_t size = faces.size(0), width = quantity == Quantity::Area ? 1 : 3;
  const T* source = upstream.data<T>();
  sum_at_vertices<T, 3>(
      vertices, faces, grad_vertices,
      [=](const auto& face, int64_t item, int64_t index, auto lanes, auto& by)
          GEOMOPS_LAMBDA { pull_back(face, quantity, source + width * (item * size + index), lanes, by); });
}

// Without `upstream`, each vector over its length, or zero; with it, the gradient by the vector.
template <class T>
void unit_vectors(const Tensor& vectors, const Tensor& upstream, const Tensor& out) {
  using V = Vec<T>;
  const T *source = vectors.data<T>(), *by_unit = upstream.data<T>();
  T* target = out.output<T>();
  const int64_t count = vectors.items(1);
  parallel_for(ceil_div(count, kBlock), 2 * kBlock, [&](int64_t block) {
    for_vectors<V>(std::min(kBlock, count - block * kBlock), [&](int64_t first, auto lanes) GEOMOPS_LAMBDA {
      const int64_t at = 3 * (block * kBlock + first);
      const Vec3<V> vector = load_triples<V>(source + at, lanes);
      const V shrink = inverse_or_zero(max_abs(vector));  // This keeps the squares in range.
      const V inverse = inverse_or_zero(norm(vector * shrink));
      const Vec3<V> unit = vector * shrink * inverse;
      if (!by_unit) return store_triples(target + at, unit, lanes);
      const Vec3<V> g = load_triples<V>(by_unit + at, lanes);
      store_triples(target + at, (g - unit * dot(unit, g)) * (inverse * shrink), lanes);
    });
  });
}

// `sums` receives the sum of the cross products of the faces around each vertex.
template <class T>
void vertex_normals(const Tensor& vertices, const Tensor& faces, const Tensor& /* corner_starts */,
                    const Tensor& /* corner_columns */, const Tensor& normals, const Tensor& sums) {
  const auto terms = [](const auto& face, int64_t, int64_t, auto, auto& by) GEOMOPS_LAMBDA {
    const auto a = max_abs(face.side[0]), b = max_abs(face.side[1]), c = max_abs(face.side[2]);
    const auto square = face.size * face.size;
    by = {face.cross_product * square, vmin(a * b, c * vmin(a, b)) * (8 * kEpsilon<T>)*square};
  };
  sum_at_vertices<T, 1>(vertices, faces, sums, terms);
  unit_vectors<T>(sums, Tensor{}, normals);
}

// `grad_sums` is scratch.
template <class T>
void vertex_normals_backward(const Tensor& vertices, const Tensor& faces, const Tensor& /* corner_starts */,
                             const Tensor& /* corner_columns */, const Tensor& sums, const Tensor& upstream,
                             const Tensor& grad_sums, const Tensor& grad_vertices) {
  using V = Vec<T>;
  unit_vectors<T>(sums, upstream, grad_sums);
  const T* source = grad_sums.data<T>();
  const int32_t* corners = faces.data<int32_t>();
  const int64_t count = vertices.size(-2);
  sum_at_vertices<T, 3>(
      vertices, faces, grad_vertices,
      [=](const Face<V>& face, int64_t item, int64_t index, auto lanes, auto& by) GEOMOPS_LAMBDA {
        Vec3<V> by_cross{};
        unroll<3>([&](auto k) GEOMOPS_LAMBDA {
          by_cross += gather_indexed<V>(source + 3 * item * count, corners + 3 * index + k, 3, lanes);
        });
        unroll<3>([&](auto k) GEOMOPS_LAMBDA { by[k] = cross(by_cross * face.size, face.side[k]); });
      });
}

GEOMOPS_REAL_KERNEL(vertex_normals);
GEOMOPS_REAL_KERNEL(vertex_normals_backward);
GEOMOPS_REAL_KERNEL(face_geometry);
GEOMOPS_REAL_KERNEL(face_geometry_backward);

}  // namespace
}  // namespace geomops
