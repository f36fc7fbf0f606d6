"""Libraries that query meshes. Each function prepares one, and returns what is timed."""

import os

import numpy as np
import torch


def as_array(points):
    return points.float().contiguous().numpy()


def open3d_scene(vertices, faces):
    """`faces` is an array of uint32. Open3D builds its tree at the first query."""
    from open3d.t.geometry import RaycastingScene

    scene = RaycastingScene(nthreads=torch.get_num_threads())
    scene.add_triangles(as_array(vertices), faces)
    return scene


def signed_distances(scene, points):
    return scene.compute_signed_distance(as_array(points), nthreads=torch.get_num_threads()).numpy()


def closest_points(scene, points):
    return scene.compute_closest_points(as_array(points), nthreads=torch.get_num_threads())["points"].numpy()


def occupancy(scene, points):
    return scene.compute_occupancy(as_array(points), nthreads=torch.get_num_threads()).numpy()


def built_scene(mesh):
    scene = open3d_scene(mesh.vertices, mesh.faces.numpy().astype(np.uint32))
    closest_points(scene, mesh.vertices[:1])
    return scene


def open3d(mesh, query=signed_distances):
    """A function of the points, on a prebuilt tree."""
    scene = built_scene(mesh)
    return lambda points: query(scene, points)


def open3d_with_build(faces, query=signed_distances):
    """A function of the points and the vertices."""
    import open3d  # noqa: F401

    faces = faces.numpy().astype(np.uint32)
    return lambda points, vertices: query(open3d_scene(vertices, faces), points)


def open3d_rays(mesh, origins, directions):
    """Packing the rays as Open3D takes them is left out of its time."""
    from open3d.core import Tensor

    scene, rays = built_scene(mesh), Tensor.from_numpy(as_array(torch.cat([origins, directions], -1)))
    return lambda *_: scene.cast_rays(rays, nthreads=torch.get_num_threads())["t_hit"].numpy()


def fcpw(mesh, count):
    import fcpw

    scene = fcpw.scene_3D()
    scene.set_object_count(1)
    scene.set_object_vertices(mesh.vertices.numpy(), 0)
    scene.set_object_triangles(mesh.faces.int().numpy(), 0)
    scene.build(fcpw.aggregate_type.bvh_surface_area, True)
    radii = np.full(count, np.inf, dtype=np.float32)

    def distances(points):
        found = fcpw.interaction_3D_list()
        scene.find_closest_points(points.numpy(), radii, found)
        return found  # Unpacked only for the check, outside the timing.

    return distances


def libigl_winding_numbers(vertices, faces):
    os.environ["IGL_NUM_THREADS"] = str(torch.get_num_threads())
    import igl

    hierarchy = igl.FastWindingNumberBVH()
    hierarchy.init(vertices.double().numpy(), faces.numpy())
    return lambda points: hierarchy.winding_number(points.double().numpy())


def libigl(mesh):
    """Its tree and its fast-winding-number hierarchy are prebuilt."""
    winding_numbers = libigl_winding_numbers(mesh.vertices, mesh.faces)
    import igl

    vertices, faces = mesh.vertices.double().numpy(), mesh.faces.numpy()
    tree = igl.AABB()
    tree.init(vertices, faces)

    def distances(points):
        points = points.double()
        squares = tree.squared_distance(vertices, faces, points.numpy())[0]
        return np.sqrt(squares) * np.where(np.abs(winding_numbers(points)) > 0.5, -1, 1)

    return distances


def warp(mesh, count):
    import warp as wp

    wp.init()
    shape = wp.Mesh(
        wp.from_torch(mesh.vertices.cuda(), dtype=wp.vec3), wp.from_torch(mesh.faces.int().flatten().cuda())
    )

    @wp.kernel
    def query(mesh: wp.uint64, points: wp.array(dtype=wp.vec3), distances: wp.array(dtype=float)):
        i = wp.tid()
        found = wp.mesh_query_point(mesh, points[i], 1.0e9)
        distances[i] = found.sign * wp.length(
            points[i] - wp.mesh_eval_position(mesh, found.face, found.u, found.v)
        )

    def distances(points):
        result = points.new_empty(count)
        arguments = [shape.id, wp.from_torch(points, dtype=wp.vec3), wp.from_torch(result)]
        wp.launch(query, count, arguments, stream=wp.stream_from_torch(torch.cuda.current_stream()))
        return result

    return distances
