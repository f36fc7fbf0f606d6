// A GPU thread writes the vertices and faces of one word.
#include "field/marching_cubes/marching_cubes.h"

namespace geomops::cubes {

template <class Writer>
void emit_crossings(const Surface surface, const Writer write) {
  launch_rows(
      surface.nodes, surface.nodes.row_words, 0,
      GEOMOPS_BODY(int64_t task, int64_t i, int64_t j, int64_t word, int64_t) {
        int64_t vertex = surface.first_vertex(task);
        if (vertex < surface.first_vertex(task + 1)) {
          uint64_t crossed[3];
          surface.nodes.crossings(i, j, word, crossed);
          for (uint64_t left = crossed[0] | crossed[1] | crossed[2]; left; left &= left - 1) {
            const int bit = lowest_bit64(left);
            for (int axis = 0; axis < 3; ++axis)
              if (crossed[axis] >> bit & 1) write(vertex++, i, j, 64 * word + bit, axis);
          }
        }
        write_faces<false>(surface, task, i, j, word);
      });
}

}  // namespace geomops::cubes
