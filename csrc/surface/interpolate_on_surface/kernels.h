// Values at the vertices, blended at points on the faces. A CUDA thread takes one channel of a point.
#pragma once

#include "cloud/steps.h"
#include "common/broadcast.h"

namespace geomops::on_surface {

template <class T>
struct Locations {
  const T *values, *weights;
  const int64_t *faces, *face;
  int64_t vertices, channels, face_count, each;
  Broadcast items;

  Locations(const Tensor& given_values, const Tensor& given_faces, const Tensor& given_face,
            const Tensor& barycentric)
      : values(given_values.data<T>()),
        weights(barycentric.data<T>()),
        faces(given_faces.data<int64_t>()),
        face(given_face.data<int64_t>()),
        vertices(given_values.size(-2)),
        channels(given_values.size(-1)),
        face_count(given_faces.size(0)),
        each(given_face.size(-1)),
        items(given_values, barycentric) {}

  int64_t count() const { return items.pairs * each; }

  // The rows of a point's corners within the whole batch of values. False if it has none.
  GEOMOPS_INLINE bool find_rows(int64_t point, int64_t (&rows)[3]) const {
    bool found = uint64_t(face[point]) < uint64_t(face_count);
    const int64_t first = items.is_one() ? 0 : items.item(point / each) * vertices;
    for (int corner = 0; found && corner < 3; ++corner) {
      const int64_t vertex = faces[3 * face[point] + corner];
      found = uint64_t(vertex) < uint64_t(vertices), rows[corner] = first + (found ? vertex : 0);
    }
#ifndef __CUDACC__
    if (!found && face[point] != -1)
      fail("location.face holds ", face[point], ", which is not one of the ", face_count,
           " faces, or has a corner outside the ", vertices, " rows of values");
#endif
    return found;
  }

  // A miss gives zero. A bad index gives NaN, since raising an error would have to wait for the GPU.
  GEOMOPS_INLINE T without_rows(int64_t point) const { return face[point] == -1 ? T{} : kNaN<T>; }
};

template <class T>
void interpolate_on_surface(const Tensor& values, const Tensor& faces, const Tensor& face,
                            const Tensor& barycentric, const Tensor& output) {
  const Locations<T> at(values, faces, face, barycentric);
  T* result = output.output<T>();
  const int64_t parts = kIsCudaModule ? at.channels : 1, span = kIsCudaModule ? 1 : at.channels;
  launch(
      at.count() * parts, 30 + span, GEOMOPS_BODY(int64_t i) {
        const int64_t point = kIsCudaModule ? i / parts : i, first = i - point * parts;
        T* __restrict own = result + point * at.channels;
        int64_t rows[3];
        if (!at.find_rows(point, rows)) {
          for (int64_t c = first; c < first + span; ++c) own[c] = at.without_rows(point);
          return;
        }
        const Vec3<T> weight = read3<T>(at.weights + 3 * point);
        const T *x = at.values + rows[0] * at.channels, *y = at.values + rows[1] * at.channels,
                *z = at.values + rows[2] * at.channels;
        for (int64_t c = first; c < first + span; ++c) own[c] = dot(weight, {x[c], y[c], z[c]});
      });
}

template <class T>
GEOMOPS_INLINE void add_to_corners(const Locations<T>& at, int64_t point, int64_t first, int64_t end,
                                   const T* upstream, T* by_values) {
  int64_t rows[3];
  if (!at.find_rows(point, rows)) return;
  for (int corner = 0; corner < 3; ++corner) {
    const T weight = at.weights[3 * point + corner];
    T* __restrict target = by_values + rows[corner] * at.channels;
    for (int64_t c = first; c < end; ++c) {
#ifdef __CUDA_ARCH__
      atomicAdd(target + c, weight * upstream[point * at.channels + c]);
#else
      target[c] += weight * upstream[point * at.channels + c];
#endif
    }
  }
}

// `corner_rows` lists where each weight's term belongs, or the row after the last, for torch to add in order.
template <class T>
void interpolate_on_surface_backward(const Tensor& values, const Tensor& faces, const Tensor& face,
                                     const Tensor& barycentric, const Tensor& gradient,
                                     const Tensor& values_gradient, const Tensor& weights_gradient,
                                     const Tensor& corner_rows) {
  const Locations<T> at(values, faces, face, barycentric);
  const T* upstream = gradient.data<T>();
  T *by_values = values_gradient.output<T>(), *by_weights = weights_gradient.output<T>();
  int64_t *listed = corner_rows.data<int64_t>(), unused = values.items(1);
  launch(
      by_weights || listed ? at.count() : 0, 30 + at.channels, GEOMOPS_BODY(int64_t point) {
        int64_t rows[3];
        const bool found = at.find_rows(point, rows);
        for (int corner = 0; corner < 3; ++corner) {
          if (listed) listed[3 * point + corner] = found ? rows[corner] : unused;
          if (!by_weights) continue;
          T sum = found ? T{} : at.without_rows(point);
          for (int64_t c = 0; found && c < at.channels; ++c)
            sum += at.values[rows[corner] * at.channels + c] * upstream[point * at.channels + c];
          by_weights[3 * point + corner] = sum;
        }
      });
  if (!by_values) return;
  clear(by_values, values.numel());
#ifdef __CUDACC__
  launch(
      at.count() * at.channels, 0, GEOMOPS_BODY(int64_t i) {
        add_to_corners(at, i / at.channels, i % at.channels, i % at.channels + 1, upstream, by_values);
      });
#else
  // Sets of points that share their values write to the same rows, and so belong to one task.
  const int64_t tasks = values.items(2) == at.items.pairs ? at.items.pairs : 1;
  const int64_t each = at.count() / std::max<int64_t>(tasks, 1);
  launch(tasks, 1 + each * (30.0 + at.channels), [&](int64_t task) {
    for (int64_t point = task * each; point < (task + 1) * each; ++point)
      add_to_corners(at, point, 0, at.channels, upstream, by_values);
  });
#endif
}

GEOMOPS_REAL_KERNEL(interpolate_on_surface);
GEOMOPS_REAL_KERNEL(interpolate_on_surface_backward);

}  // namespace geomops::on_surface
