// Marks the node-centred cells of a lattice that a mesh touches.
#pragma once

#include "common/launch.h"
#include "common/vec3.h"

namespace geomops {

// A triangle in units of cells, whose centres lie on the integers.
struct CellTest {
  Vec3<double> corner[3], half;

  // Whether the triangle and the cell are apart along a direction.
  GEOMOPS_INLINE bool separates(Vec3<double> direction, Vec3<double> cell) const {
    const double a = dot(corner[0] - cell, direction), b = dot(corner[1] - cell, direction),
                 c = dot(corner[2] - cell, direction);
    const double radius =
        vabs(direction.x) * half.x + vabs(direction.y) * half.y + vabs(direction.z) * half.z;
    return vmin(a, vmin(b, c)) > radius || vmax(a, vmax(b, c)) < -radius;
  }

  // Whether they are apart when seen along an axis.
  GEOMOPS_INLINE bool separated_in_view(int axis, Vec3<double> cell) const {
    const Vec3<double> view{double(axis == 0), double(axis == 1), double(axis == 2)};
    for (int k = 0; k < 3; ++k) {
      if (separates(cross(view, corner[(k + 1) % 3] - corner[k]), cell)) return true;
    }
    return false;
  }
};

// `out` is (items, X, Y, Z) and starts false. Each face walks the columns along its normal's largest axis.
template <class T>
void voxelize_surface(const Tensor& vertices, const Tensor& faces, const Numbers& lower,
                      const Numbers& spacing, const Tensor& out) {
  constexpr int kThreadsPerFace =
      kIsCudaModule ? 32 : 1;  // A warp shares a face, so that a large one does not stall it.
  const T* positions = vertices.data<T>();
  const int32_t* corners = faces.data<int32_t>();
  const int64_t vertex_count = vertices.size(1), face_count = faces.size(0),
                size[3] = {out.size(1), out.size(2), out.size(3)};
  bool* touched = out.data<bool>();
  launch(
      vertices.size(0) * face_count * kThreadsPerFace, 500, GEOMOPS_BODY(int64_t task) {
        const int64_t item = task / kThreadsPerFace / face_count, face = task / kThreadsPerFace % face_count;
        double at[3][3], half[3];
        int64_t first[3], last[3];
        for (int axis = 0; axis < 3; ++axis) {
          for (int k = 0; k < 3; ++k) {
            const uint32_t vertex = corners[3 * face + k];
            if (vertex >= vertex_count) return;
            at[k][axis] = (positions[3 * (item * vertex_count + vertex) + axis] - lower[axis]) /
                          (spacing[axis] > 0 ? spacing[axis] : 1);
            if (!is_finite(at[k][axis])) return;
          }
          half[axis] =
              spacing[axis] > 0 ? 0.5 + 1e-10 : 0;  // Touching counts, whichever way the division rounded.
          first[axis] = vclamp<double>(ceil(vmin(at[0][axis], vmin(at[1][axis], at[2][axis])) - half[axis]),
                                       0, size[axis]);
          last[axis] = vclamp<double>(floor(vmax(at[0][axis], vmax(at[1][axis], at[2][axis])) + half[axis]),
                                      -1, size[axis] - 1);
          if (first[axis] > last[axis]) return;
        }
        const CellTest test{{read3<double>(at[0]), read3<double>(at[1]), read3<double>(at[2])},
                            read3<double>(half)};
        const Vec3<double> ab = test.corner[1] - test.corner[0], ac = test.corner[2] - test.corner[0];
        // A segment's cross product is rounding noise. Its sides alone decide then.
        const Vec3<double> normal =
            cross(ab, ac) * double(max_abs(cross(ab, ac)) > 1e-9 * max_abs(ab) * max_abs(ac));
        const int w = vabs(normal.x) == max_abs(normal)   ? 0
                      : vabs(normal.y) == max_abs(normal) ? 1
                                                          : 2,
                  u = (w + 1) % 3, v = (w + 2) % 3;
        const int64_t across = last[v] - first[v] + 1;
        for (int64_t column = task % kThreadsPerFace; column < (last[u] - first[u] + 1) * across;
             column += kThreadsPerFace) {
          double cell[3];
          cell[u] = first[u] + column / across, cell[v] = first[v] + column % across, cell[w] = 0;
          if (test.separated_in_view(w, read3<double>(cell))) continue;
          double from = first[w], to = last[w];
          if (normal[w] != 0) {
            const double height = dot(normal, test.corner[0] - read3<double>(cell)) / normal[w];
            const double reach =
                half[w] + (vabs(normal[u]) * half[u] + vabs(normal[v]) * half[v]) / vabs(normal[w]);
            from = vmax(ceil(height - reach), from), to = vmin(floor(height + reach), to);
          }
          for (cell[w] = from; cell[w] <= to; ++cell[w]) {
            if (test.separated_in_view(u, read3<double>(cell)) ||
                test.separated_in_view(v, read3<double>(cell)))
              continue;
            touched[((item * size[0] + int64_t(cell[0])) * size[1] + int64_t(cell[1])) * size[2] +
                    int64_t(cell[2])] = true;
          }
        }
      });
}

GEOMOPS_REAL_KERNEL(voxelize_surface);

}  // namespace geomops
