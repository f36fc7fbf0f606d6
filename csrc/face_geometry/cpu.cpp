// Per-face cotangents, normals and areas, one face per lane.
#include "common/indices.h"
#include "common/interleaved.h"
#include "common/threads.h"

namespace geomops {
namespace {

enum class Quantity { HalfCotangents, Normal, AreaVector, Area };

// A triangle scaled to about unit size, so that no product overflows or underflows.
template <class V>
struct Face {
  Vec3<V> side[3];  // Side k runs from corner k + 1 to corner k + 2.
  Vec3<V> cross_product;
  V size, inverse_size;
  V doubled_area, inverse_doubled_area;  // Both are 0 for a degenerate face.

  GEOMOPS_INLINE Face(const Lane<V>* vertices, const int32_t* faces, int count) {
    Vec3<V> corner[3];
    unroll<3>([&](auto k) GEOMOPS_LAMBDA {
      const Lane<V>* addresses[kLanes<V>];
      unroll<kLanes<V>>([&](auto lane) GEOMOPS_LAMBDA {
        addresses[lane] = vertices + int64_t{3} * faces[lane < count ? 3 * lane + k : k];
      });
      corner[k] = gather_triples<V>(addresses);
    });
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

// Calls body(face, index in the flattened batch, count).
template <class T, class Body>
void for_faces(const Tensor& vertices, const Tensor& faces, Body body) {
  constexpr int64_t kBlock = 1024;
  const int64_t count = faces.size(0), blocks = ceil_div(count, kBlock);
  const int32_t* corners = faces.data<int32_t>();
  check_indices("faces", corners, 3 * count, vertices.size(-2));
  parallel_for(vertices.items(2) * blocks, 15 * std::min(count, kBlock), [&](int64_t task) {
    const int64_t item = task / blocks, begin = task % blocks * kBlock;
    const T* positions = vertices.item<T>(item, 2);
    for_vectors<Vec<T>>(std::min(kBlock, count - begin), [&](int64_t first, auto lanes) GEOMOPS_LAMBDA {
      body(Face<Vec<T>>(positions, corners + 3 * (begin + first), lanes), item * count + begin + first,
           lanes);
    });
  });
}

void face_geometry(const Tensor& vertices, const Tensor& faces, Quantity quantity, const Tensor& out) {
  dispatch_real(vertices, [&](auto real) {
    using T = decltype(real);
    T* target = out.output<T>();
    for_faces<T>(vertices, faces, [&](const auto& face, int64_t index, auto count) GEOMOPS_LAMBDA {
      const auto to_area = face.size * face.size * T(0.5);
      if (quantity == Quantity::Area) return store_first(target + index, face.doubled_area * to_area, count);
      store_triples(target + 3 * index,
                    quantity == Quantity::HalfCotangents ? face.half_cotangents()
                    : quantity == Quantity::Normal       ? face.normal()
                                                         : face.cross_product * to_area,
                    count);
    });
  });
}

// Fills (..., F, 3, 3) with the gradient by each corner of each face.
void face_geometry_backward(const Tensor& vertices, const Tensor& faces, Quantity quantity,
                            const Tensor& upstream, const Tensor& grad_corners) {
  dispatch_real(vertices, [&](auto real) {
    using T = decltype(real);
    using V = Vec<T>;
    const T* source = upstream.data<T>();
    T* target = grad_corners.output<T>();
    for_faces<T>(vertices, faces, [&](const Face<V>& face, int64_t index, auto count) GEOMOPS_LAMBDA {
      Vec3<V> by_cross, by_side[3] = {};
      const Vec3<V> normal = face.normal();
      if (quantity == Quantity::Area) {
        by_cross = normal * (load_first<V>(source + index, count) * face.size * T(0.5));
      } else if (quantity == Quantity::AreaVector) {
        by_cross = load_triples<V>(source + 3 * index, count) * (face.size * T(0.5));
      } else {
        const Vec3<V> g =
            load_triples<V>(source + 3 * index, count) * (face.inverse_size * face.inverse_doubled_area);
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
      T triples[3][3 * kLanes<V> + 1];
      unroll<3>([&](auto k) GEOMOPS_LAMBDA {
        store_triples(triples[k], cross(by_cross, face.side[k]) + by_side[(k + 1) % 3] - by_side[(k + 2) % 3],
                      kLanes<V>);
      });
      for (int lane = 0; lane < count; ++lane) {
        for (int k = 0; k < 3; ++k)
          __builtin_memcpy(target + 9 * (index + lane) + 3 * k, triples[k] + 3 * lane, 3 * sizeof(T));
      }
    });
  });
}

// Without `upstream`, each vector over its length, or zero; with it, the gradient by the vector.
template <class T>
void unit_vectors(const Tensor& vectors, const Tensor& upstream, const Tensor& out) {
  using V = Vec<T>;
  constexpr int64_t kBlock = 1024;
  const T *source = vectors.data<T>(), *by_unit = upstream.data<T>();
  T* target = out.output<T>();
  const int64_t count = vectors.items(1);
  parallel_for(ceil_div(count, kBlock), 2 * kBlock, [&](int64_t block) {
    for_vectors<V>(std::min(kBlock, count - block * kBlock), [&](int64_t first, auto lanes) GEOMOPS_LAMBDA {
      const int64_t at = 3 * (block * kBlock + first);
      const Vec3<V> vector = load_triples<V>(source + at, lanes);
      const V shrink = inverse_or_zero(max_abs(vector));  // Keeps the squares in range.
      const V inverse = inverse_or_zero(norm(vector * shrink));
      const Vec3<V> unit = vector * shrink * inverse;
      if (!by_unit) return store_triples(target + at, unit, lanes);
      const Vec3<V> g = load_triples<V>(by_unit + at, lanes);
      store_triples(target + at, (g - unit * dot(unit, g)) * (inverse * shrink), lanes);
    });
  });
}

GEOMOPS_REAL_KERNEL(unit_vectors);
GEOMOPS_KERNEL(face_geometry);
GEOMOPS_KERNEL(face_geometry_backward);

}  // namespace
}  // namespace geomops
