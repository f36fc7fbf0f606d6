// Skinning on CUDA. Every sum has a fixed order, so its bits repeat.
#include "skinning/skin/tile.h"

namespace geomops {

// With at most this many teams on a multiprocessor, each thread has the registers it needs.
template <class T>
constexpr int kTeams = 16 / sizeof(T);

template <class Blend, class T, int Items>
struct SkinForward {
  using Own = Tile<Blend, T, Items>;
  Rig<T> rig;
  T* out;
  unsigned tiles;

  GEOMOPS_INLINE void operator()(Team team, unsigned index) const {
    const Own tile(rig, index % tiles, index / tiles, reinterpret_cast<T*>(team.scratch));
    if (Own::blends_from_staged(rig)) tile.stage(team, 0, nullptr);
    team.each(tile.vertices, [&](int vertex) {
      const auto own = tile.blended(vertex);
      tile.for_items([&](int item) {
        if (item < tile.items)
          write3(out + tile.place(item, vertex), Blend::apply(own.blend[item], own.rest[item]));
      });
    });
  }

  static void run(const Rig<T>& rig, T* out) {
    const int64_t tiles = ceil_div(rig.count, kTileVertices);
    launch_teams<kTileVertices, kTeams<T>>(
        tiles * ceil_div(rig.items, Own::kItems),
        Own::blends_from_staged(rig) * kTileVertices * Own::pitch(rig) * sizeof(T), 0,
        SkinForward{rig, out, unsigned(tiles)});
  }
};

// A team takes one part of the tiles in one part of the items. No other team adds to its partial sums, which
// keeps their order fixed.
template <class Blend, class T, int Items>
struct SkinBackward {
  using Own = Tile<Blend, T, Items>;
  using Pose = typename Own::Pose;
  static constexpr int kItems = Own::kItems, kJointsPerTask = 4, kLanesPerTask = 16;

  // The gradient by a vertex's blend, and then the pivot of a dual quaternion.
  using Row = Packet<T, 12>;

  struct Shared {
    Row rows[kItems][kTileVertices];
    JointSet used;
  };

  Rig<T> rig;
  const T* upstream;
  T* grad_vertices;
  T* pose_sums;    // (vertex parts, items, joints, size)
  T* weight_sums;  // (item parts, joints, vertices)
  unsigned vertex_parts, tiles_per_part, groups_per_part;

  GEOMOPS_INLINE void operator()(Team team, unsigned index) const {
    Shared& shared = *reinterpret_cast<Shared*>(team.scratch);
    const int64_t vertex_part = index % vertex_parts, item_part = index / vertex_parts;
    const int64_t first_tile = vertex_part * tiles_per_part, first_group = item_part * groups_per_part;
    const int64_t last_tile = vmin(first_tile + tiles_per_part, ceil_div(rig.count, kTileVertices)),
                  last_group = vmin(first_group + groups_per_part, ceil_div(rig.items, kItems));
    const int item_size = rig.joints * Blend::kStored;
    for (int64_t group = first_group; group < last_group; ++group) {
      for (int64_t number = first_tile; number < last_tile; ++number) {
        const Own tile(rig, number, group, reinterpret_cast<T*>(&shared + 1));
        T* by_poses =
            pose_sums ? pose_sums + (vertex_part * rig.items + tile.first_item) * item_size : nullptr;
        if (by_poses && number == first_tile)
          team.each(tile.items * item_size, [&](int i) { by_poses[i] = 0; });
        for (int first = 0; first < (by_poses ? rig.joints : 1); first += kTileJoints<T>) {
          team.each(1, [&](int) { shared.used = {}; });
          if (by_poses || Own::blends_from_staged(rig)) tile.stage(team, first, &shared.used);
          if (first == 0) {
            team.each(tile.vertices,
                      [&](int vertex) { pull_back(tile, vertex, shared, item_part, group == first_group); });
          }
          if (by_poses) sum_poses(team, tile, shared, first, by_poses);
        }
      }
    }
  }

  GEOMOPS_INLINE void pull_back(const Own& tile, int vertex, Shared& shared, int64_t item_part,
                                bool starts_sums) const {
    Vec3<T> by_posed[kItems];
    tile.for_items([&](int item) { by_posed[item] = read3<T>(upstream + tile.place(item, vertex)); });
    const auto own = tile.blended(vertex);
    T by_blend[kItems][Blend::kUsed];
    tile.for_items([&](int item) {
      const Vec3<T> by_rest =
          Blend::pull_back(own.blend[item], own.rest[item], by_posed[item], by_blend[item]);
      if (grad_vertices && item < tile.items) write3(grad_vertices + tile.place(item, vertex), by_rest);
      Row row;
      for (int k = 0; k < Blend::kUsed; ++k) row.values[k] = by_blend[item][k];
      for (int k = Blend::kUsed; k < 12; ++k) row.values[k] = own.pivot[item][k - Blend::kUsed];
      shared.rows[item][vertex] = row;
    });
    GEOMOPS_DEVICE_UNROLL(1)
    for (int joint = 0; weight_sums && joint < int(rig.joints); ++joint) {
      T total = 0;
      tile.for_items([&](int item) {
        const Pose pose = tile.pose(item, joint);
        T sum = 0;
        for (int k = 0; k < Blend::kUsed; ++k) sum += by_blend[item][k] * pose.values[k];
        if (item < tile.items) total += aligned<Blend>(sum, pose.values, own.pivot[item]);
      });
      T* target = weight_sums + (item_part * rig.joints + joint) * rig.count + tile.first_vertex + vertex;
      starts_sums ? void(*target = total) : add_to(target, total);
    }
  }

  // The product of the staged weights with the rows. A task takes one item and a few of the joints in use.
  GEOMOPS_INLINE void sum_poses(Team team, const Own& tile, const Shared& shared, int first,
                                T* by_poses) const {
    const JointSet used = shared.used;
    const int count = used.count(), pitch = Own::pitch(rig);
    const auto add = [&](int task, int lane, int stride, T* sums) {
      const int item = task % kItems;
      if (item >= tile.items) return;
      int joints[kJointsPerTask];
      Pose poses[kJointsPerTask];
      for (int n = 0; n < kJointsPerTask; ++n) {
        joints[n] = used.member(vmin(task / kItems * kJointsPerTask + n, count - 1));
        if constexpr (Blend::kAligns) poses[n] = tile.pose(item, first + joints[n]);
      }
      GEOMOPS_DEVICE_UNROLL(1)
      for (int vertex = lane; vertex < tile.vertices; vertex += stride) {
        const Row row = shared.rows[item][vertex];
        const T pivot[4] = {row.values[8], row.values[9], row.values[10], row.values[11]};
        for (int n = 0; n < kJointsPerTask; ++n) {
          const T signed_weight =
              aligned<Blend>(tile.staged[vertex * pitch + joints[n]], poses[n].values, pivot);
          for (int k = 0; k < Blend::kUsed; ++k) sums[n * Blend::kUsed + k] += signed_weight * row.values[k];
        }
      }
    };
    const auto finish = [&](int task, int k, T total) {
      const int item = task % kItems, rank = task / kItems * kJointsPerTask + k / Blend::kUsed;
      if (item >= tile.items || rank >= count) return;
      const int joint = first + used.member(rank);
      add_to(by_poses + (item * rig.joints + joint) * Blend::kStored + k % Blend::kUsed, total);
    };
    team.each_sum<T, kJointsPerTask * Blend::kUsed, kLanesPerTask>(
        int(ceil_div(count, kJointsPerTask)) * kItems, add, finish);
  }
};

// Sums (parts, rows, columns) over the parts. The result is transposed.
template <class T>
struct SumParts {
  static constexpr int kThreads = 128, kLanes = 4, kPerTeam = kThreads / kLanes;
  const T* source;
  T* target;
  int64_t parts, rows, columns;

  GEOMOPS_INLINE void operator()(Team team, int64_t index) const {
    const int64_t size = rows * columns, first = index * kPerTeam;
    const auto add = [&](int task, int lane, int stride, T* sum) {
      GEOMOPS_DEVICE_UNROLL(16)
      for (int part = lane; part < int(parts); part += stride) *sum += source[part * size + first + task];
    };
    team.each_sum<T, 1, kLanes>(vmin<int64_t>(kPerTeam, size - first), add, [&](int task, int, T total) {
      const int64_t at = first + task;
      target[rows == 1 ? at : at % columns * rows + at / columns] = total;
    });
  }

  void run() const { launch_teams<kThreads>(ceil_div(rows * columns, kPerTeam), 0, 0, *this); }
};

// Calls body with the blend, and the number of items in a tile.
template <class T, class Body>
void with_tile(const Rig<T>& rig, const Tensor& poses, Body body) {
  with_blend(poses, [&](auto blend) {
    if constexpr (sizeof(T) == 4) {
      if (rig.items > 1 && reinterpret_cast<uintptr_t>(rig.poses) % 16 == 0)
        return body(blend, std::integral_constant<int, 2>{});
    }
    body(blend, std::integral_constant<int, 1>{});
  });
}

template <class T>
void skin(const Tensor& vertices, const Tensor& poses, const Tensor& weights, const Tensor& starts,
          const Tensor& columns, const Tensor& out) {
  const Rig<T> rig(vertices, poses, weights, starts, columns);
  with_tile(rig, poses, [&](auto blend, auto items) {
    SkinForward<decltype(blend), T, decltype(items)::value>::run(rig, out.data<T>());
  });
}

// The scratch for each gradient holds some copies of it. More copies let more teams work at once.
template <class T>
void skin_backward(const Tensor& vertices, const Tensor& poses, const Tensor& weights, const Tensor& starts,
                   const Tensor& columns, const Tensor& upstream, const Tensor& grad_vertices,
                   const Tensor& grad_poses, const Tensor& grad_weights, const Tensor& pose_scratch,
                   const Tensor& weight_scratch) {
  const Rig<T> rig(vertices, poses, weights, starts, columns);
  const auto per_part = [](int64_t count, const Tensor& scratch) {
    return scratch && count ? ceil_div(count, scratch.size(0)) : 1;
  };
  with_tile(rig, poses, [&](auto blend, auto items) {
    using Body = SkinBackward<decltype(blend), T, decltype(items)::value>;
    const int64_t tiles = ceil_div(rig.count, kTileVertices), groups = ceil_div(rig.items, Body::kItems);
    const int64_t tiles_per_part = per_part(tiles, pose_scratch),
                  groups_per_part = per_part(groups, weight_scratch);
    const int64_t vertex_parts = ceil_div(tiles, tiles_per_part),
                  item_parts = ceil_div(groups, groups_per_part);
    T* pose_sums = (vertex_parts == 1 ? grad_poses : pose_scratch).data<T>();
    launch_teams<kTileVertices, kTeams<T>>(
        vertex_parts * item_parts,
        sizeof(typename Body::Shared) + kTileVertices * Body::Own::pitch(rig) * sizeof(T), 0,
        Body{rig, upstream.data<T>(), grad_vertices.data<T>(), pose_sums, weight_scratch.data<T>(),
             unsigned(vertex_parts), unsigned(tiles_per_part), unsigned(groups_per_part)});
    if (grad_poses && vertex_parts != 1)
      SumParts<T>{pose_sums, grad_poses.data<T>(), vertex_parts, 1, grad_poses.numel()}.run();
    if (grad_weights)
      SumParts<T>{weight_scratch.data<T>(), grad_weights.data<T>(), item_parts, rig.joints, rig.count}.run();
  });
}

GEOMOPS_REAL_KERNEL(skin);
GEOMOPS_REAL_KERNEL(skin_backward);

}  // namespace geomops
