// spiral_indices. docs/spirals.md states both orders. Python has checked the faces and vertices.
#include "common/indices.h"

#include <vector>

#include "common/threads.h"
#include "common/vec3.h"

namespace geomops {
namespace {

// Each vertex's neighbours in clockwise order. Where several fans meet, one follows another.
class Fans {
 public:
  Fans(const int32_t* faces, int64_t face_count, int64_t vertices)
      : starts_(vertices + 1),
        degrees_(vertices),
        links_(3 * face_count),
        clockwise_(6 * face_count),
        sorted_(6 * face_count),
        places_(6 * face_count) {
    group_by_key(vertices, starts_.data(), links_.data(), [&](auto emit) {
      for (int64_t f = face_count - 1; f >= 0; --f) {
        for (int k = 0; k < 3; ++k)
          emit(faces[3 * f + k], Link{faces[3 * f + (k + 2) % 3], faces[3 * f + (k + 1) % 3]});
      }
    });
    parallel_ranges(vertices, workers_for(vertices, 500), [&](int64_t begin, int64_t end, int) {
      std::vector<int32_t> scratch;
      for (int64_t v = begin; v < end; ++v) order(v, scratch);
    });
  }

  int degree(int32_t v) const { return degrees_[v]; }
  const int32_t* neighbors(int32_t v) const { return &clockwise_[offset(v)]; }

  // The place of `other` among v's neighbours, or degree(v).
  int place(int32_t v, int32_t other) const {
    const int32_t *sorted = &sorted_[offset(v)], *found = std::lower_bound(sorted, sorted + degree(v), other);
    return found < sorted + degree(v) && *found == other ? places_[found - sorted_.data()] : degree(v);
  }

 private:
  struct Link {
    // A link goes clockwise across one face. A vertex's links are stored from its highest face down, because
    // SpiralNet++ starts there.
    int32_t from, to;
  };

  int64_t offset(int32_t v) const { return int64_t{2} * starts_[v]; }

  void order(int32_t v, std::vector<int32_t>& scratch) {
    Link* links = &links_[starts_[v]];
    int32_t *sorted = &sorted_[offset(v)], *places = &places_[offset(v)], *clockwise = &clockwise_[offset(v)];
    int count = 0;
    for (int i = 0; i < starts_[v + 1] - starts_[v]; ++i) {
      const Link link{links[i].from == v ? links[i].to : links[i].from,
                      links[i].to == v ? links[i].from : links[i].to};
      if (link.from != v)
        sorted[2 * count] = link.from, sorted[2 * count + 1] = link.to, links[count++] = link;
    }
    std::sort(sorted, sorted + 2 * count);
    const int degree = degrees_[v] = std::unique(sorted, sorted + 2 * count) - sorted;
    scratch.assign(2 * degree + count, -1);
    int32_t *leaving = scratch.data(), *entering = leaving + degree, *next = entering + degree;
    for (int i = count - 1; i >= 0; --i) {
      const auto rank = [&](int32_t vertex) {
        return int32_t(std::lower_bound(sorted, sorted + degree, vertex) - sorted);
      };
      links[i] = {rank(links[i].from), rank(links[i].to)};
      next[i] = std::exchange(leaving[links[i].from], i);
      entering[links[i].to] = i;
    }
    std::fill_n(places, degree, -1);
    int placed = 0;
    const auto walk = [&](int at) {
      while (at >= 0 && places[at] < 0) {
        clockwise[places[at] = placed++] = sorted[at];
        int link = leaving[at];
        while (link >= 0 && places[links[link].to] >= 0) link = next[link];
        at = link < 0 ? -1 : links[link].to;
      }
    };
    for (int i = 0; i < count; ++i) walk(entering[links[i].from] < 0 ? links[i].from : -1);
    for (int i = 0; i < count; ++i) walk(links[i].to), walk(links[i].from);
  }

  Buffer<int32_t> starts_, degrees_;
  Buffer<Link> links_;
  Buffer<int32_t> clockwise_, sorted_, places_;
};

class Walker {
 public:
  std::vector<int32_t> spiral;

  Walker(const Fans& fans, const double* points, int64_t vertices)
      : fans_(fans), points_(points), marks_(vertices, Mark{-1, 0}) {}

  // A breadth-first search that winds counter-clockwise from the closest neighbour. Each later vertex lists
  // its own neighbours starting from its parent in the search.
  void nearest_order(int32_t v, size_t wanted) {
    start(v);
    const auto key = [&](int32_t other) {
      const Vec3<double> gap =
          read3<double>(points_ + int64_t{3} * other) - read3<double>(points_ + int64_t{3} * v);
      return std::pair(dot(gap, gap), other);
    };
    const int32_t* ring = fans_.neighbors(v);
    take(v,
         std::min_element(ring, ring + fans_.degree(v),
                          [&](int32_t a, int32_t b) { return key(a) < key(b); }) -
             ring,
         -1, wanted);
    for (size_t i = 1; i < spiral.size() && spiral.size() < wanted; ++i)
      take(spiral[i], fans_.place(spiral[i], parents_[i]), -1, wanted);
  }

  // Returns false where SpiralNet++ turns to the nearest vertices in space.
  bool spiralnet_order(int32_t v, size_t wanted) {
    start(v);
    take(v, 0, 1, SIZE_MAX);
    wanted = std::max(wanted, spiral.size() + 1);  // The second ring must exist, even if it is not used.
    for (size_t begin = 1, end; (end = spiral.size()) > begin; begin = end) {
      for (size_t i = begin; i < end; ++i) {
        take(spiral[i], first_in_ring(spiral[i], begin, end), 1, wanted);
        if (spiral.size() == wanted) return true;
      }
    }
    return false;
  }

 private:
  struct Mark {
    int32_t owner, position;
  };

  void start(int32_t v) {
    spiral.assign(1, v);
    parents_.assign(1, v);
    marks_[v] = {v, 0};
  }

  // Appends v's unseen neighbours, going round from place `first`.
  void take(int32_t v, int first, int step, size_t wanted) {
    const int degree = fans_.degree(v);
    for (int i = 0, at = first; i < degree && spiral.size() < wanted; ++i, at += step) {
      at = at < 0 ? degree - 1 : at >= degree ? 0 : at;
      const int32_t other = fans_.neighbors(v)[at];
      if (marks_[other].owner == spiral[0]) continue;
      marks_[other] = {spiral[0], int32_t(spiral.size())};
      spiral.push_back(other);
      parents_.push_back(v);
    }
  }

  // The place, among v's neighbours, of the first that lies in spiral[begin : end]. It scans the shorter of
  // the two lists, so that a vertex of huge degree does not make the whole search quadratic.
  int first_in_ring(int32_t v, size_t begin, size_t end) const {
    int first = fans_.degree(v);
    if (size_t(first) > 8 * (end - begin)) {
      for (size_t i = begin; i < end; ++i) first = std::min(first, fans_.place(v, spiral[i]));
      return first;
    }
    const int32_t* ring = fans_.neighbors(v);
    return std::find_if(ring, ring + first,
                        [&](int32_t other) {
                          const Mark mark = marks_[other];
                          return mark.owner == spiral[0] && size_t(mark.position) >= begin &&
                                 size_t(mark.position) < end;
                        }) -
           ring;
  }

  const Fans& fans_;
  const double* points_;
  Buffer<Mark> marks_;
  std::vector<int32_t> parents_;
};

void spiral_indices(const Tensor& vertices, const Tensor& faces, int64_t dilation, bool like_spiralnet,
                    const Tensor& out) {
  const double* points = vertices.data<double>();
  const int64_t count = vertices.size(0), length = out.size(1), wanted = length * dilation;
  const Fans fans(faces.data<int32_t>(), faces.size(0), count);
  int64_t* rows = out.output<int64_t>();
  parallel_ranges(count, workers_for(count, 50 * wanted), [&](int64_t begin, int64_t end, int) {
    Walker walker(fans, points, count);
    for (int64_t v = begin; v < end; ++v) {
      if (!like_spiralnet) {
        walker.nearest_order(v, wanted);
      } else if (!walker.spiralnet_order(v, wanted)) {
        walker.spiral.clear();  // Python fills a row of -1 from the point tree.
      }
      for (int64_t i = 0; i < length; ++i)
        rows[v * length + i] = size_t(i * dilation) < walker.spiral.size() ? walker.spiral[i * dilation] : -1;
    }
  });
}

GEOMOPS_KERNEL(spiral_indices);

}  // namespace
}  // namespace geomops
