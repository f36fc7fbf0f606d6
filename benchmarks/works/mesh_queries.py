import functools
import os

import numpy as np
import torch

import geomops
from benchmarks.work import FORWARD, OURS, Problem, Work, nbytes

CPU_PEERS = "Open3D", "FCPW", "libigl"
_CHECKED = 64  # Results of each work that are compared with a search of every face.


def open3d_scene(vertices, faces):
    from open3d.t.geometry import RaycastingScene

    scene = RaycastingScene(nthreads=torch.get_num_threads())
    scene.add_triangles(as_array(vertices), faces)
    return scene


def as_array(points):
    return points.float().contiguous().numpy()


def signed_distances(scene, points):
    return scene.compute_signed_distance(as_array(points), nthreads=torch.get_num_threads()).numpy()


def open3d(mesh):
    return functools.partial(
        signed_distances, open3d_scene(mesh.vertices, mesh.faces.numpy().astype(np.uint32))
    )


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


def distance_error(theirs, ours, points=None, mesh=None):
    """The error in size, or a hundredth of the share of signs that differ: the peers' signs are not exact.

    Open3D's are often wrong where parts touch, so with a mesh the exact winding number settles a sample.
    """
    theirs = theirs if hasattr(theirs, "shape") else [interaction.d for interaction in theirs]
    theirs, ours = torch.as_tensor(theirs).cpu().flatten().float(), ours.detach().cpu().flatten()
    disputed = (theirs * ours < 0).nonzero()[:, 0]
    share = len(disputed) / len(ours)
    if mesh is not None and share:
        sample = disputed[:: len(disputed) // 32 + 1]
        winding = geomops.reference.winding_number(
            points.cpu()[sample].double(), mesh.vertices.double(), mesh.faces
        )
        share *= float(((winding.abs() > 0.5) != (ours[sample] < 0)).float().mean())
    return max(float((theirs.abs() - ours.abs()).norm() / ours.norm()), share / 100)


def checked(function, inputs, expected):
    """The function, once a sample of its results equals expected(their places). A GPU may have no peer."""
    found = function(*inputs).detach().flatten()
    places = torch.randint(len(found), (_CHECKED,)).to(found.device)
    exact = expected(places)
    size = float(exact.nan_to_num(posinf=0).abs().max())
    torch.testing.assert_close(found[places].double(), exact, rtol=0, atol=1e-5 * size)
    return function


def query_points(mesh, kind, side, device):
    vertices, count = mesh.vertices.to(device), side**3
    grid = geomops.Grid.around(vertices, side, padding=0)
    size = grid.upper[0] - grid.lower[0]
    if kind == "lattice":
        return grid.points(device=device).view(-1, 3)
    if kind == "near the surface":
        on_surface = geomops.sample_surface(
            vertices, geomops.Topology(mesh.faces, len(vertices)).to(device), count
        ).points
        away = torch.nn.functional.normalize(torch.randn_like(on_surface))
        return on_surface + away * torch.rand(count, 1, device=device) * 0.01 * size
    return vertices.new_tensor(grid.lower) + size * torch.rand(count, 3, device=device)


def queries(setting, mesh, kind, side, signed=True, as_grid=False):
    side = setting.size(side, 6)
    points = query_points(mesh, kind, side, setting.device)
    sdf = geomops.MeshSDF(mesh.vertices.to(setting.device), mesh.faces, signed=signed)
    grid = geomops.Grid.around(sdf.vertices, side, padding=0)

    def expected(places):
        return geomops.reference.mesh_sdf(
            points[places].double(), sdf.vertices.double(), sdf.faces, signed=signed
        )

    ours = (lambda _: geomops.sample_grid(sdf, grid)) if as_grid else sdf
    prepare = {
        OURS: lambda: checked(ours, [points], expected),
        "Open3D": lambda: open3d(mesh),
        "FCPW": lambda: fcpw(mesh, len(points)),
        "libigl": lambda: libigl(mesh),
        "Warp": lambda: warp(mesh, len(points)),
    }
    error = functools.partial(distance_error, points=points, mesh=mesh)
    moved = nbytes(mesh.vertices, mesh.faces.int(), points[:, 0], *([] if as_grid else [points]))
    return Problem([points], prepare, floor=((moved, 0), (0, 0)), error=error, tolerance=1e-3)


def rays(mesh, kind, side):
    """A camera that the mesh fills, row by row; or rays from anywhere in its box, in any direction."""
    low, high = mesh.vertices.aminmax(dim=0)
    if kind == "scattered":
        return low + (high - low) * torch.rand(side**2, 3), torch.randn(side**2, 3)
    # The camera faces the broad side of the box, and its picture just covers that.
    depth, across, up = torch.eye(3)[(high - low).argsort()] * (high - low) / 2
    steps = torch.linspace(-1, 1, side)
    eye = torch.nn.functional.normalize(depth + 0.1 * (across + up), dim=0) * 1.5 * (high - low).norm()
    pixels = (steps.view(-1, 1, 1) * up + steps.view(-1, 1) * across).view(-1, 3)
    return ((low + high) / 2 + eye).expand_as(pixels).contiguous(), pixels - eye


def open3d_rays(scene, origins, directions):
    """A function that casts these rays. Packing them as Open3D takes them is left out of its time."""
    from open3d.core import Tensor

    packed = Tensor.from_numpy(as_array(torch.cat([origins, directions], -1)))
    return lambda *_: scene.cast_rays(packed, nthreads=torch.get_num_threads())["t_hit"].numpy()


def ray_error(theirs, ours):
    """The share of rays whose hits differ."""
    return float(
        (~torch.isclose(torch.as_tensor(theirs).to(ours), ours, rtol=1e-3, atol=1e-4)).float().mean()
    )


def casting(setting, mesh, kind, side):
    inputs = [x.to(setting.device) for x in rays(mesh, kind, setting.size(side, 12))]
    sdf = geomops.MeshSDF(mesh.vertices.to(setting.device), mesh.faces)

    def expected(places):
        chosen = [x[places].double() for x in inputs]
        return geomops.reference.cast_rays(*chosen, sdf.vertices.double(), sdf.faces).distance

    prepare = {
        OURS: lambda: checked(lambda *given: sdf.cast_rays(*given).distance, inputs, expected),
        "Open3D": lambda: open3d_rays(
            open3d_scene(mesh.vertices, mesh.faces.numpy().astype(np.uint32)), *inputs
        ),
    }
    moved = nbytes(mesh.vertices, mesh.faces.int(), *inputs, *sdf.cast_rays(*inputs))
    return Problem(inputs, prepare, floor=((moved, 0), (0, 0)), error=ray_error, tolerance=1e-3)


def build(setting, mesh):
    """One query forces the build of Open3D, which is lazy."""
    point, faces = mesh.vertices[:1] + 1, mesh.faces.numpy().astype(np.uint32)
    prepare = {
        OURS: lambda: lambda v: geomops.MeshSDF(v, mesh.faces)(point),
        "Open3D": lambda: lambda v: signed_distances(open3d_scene(v, faces), point),
    }
    return Problem([mesh.vertices], prepare, error=distance_error)


def poses(setting, mesh):
    """Ours refits and runs a backward. Open3D rebuilds per pose, and has only a forward."""
    batch, count = setting.size((32, 4096), (2, 50))
    unit = (mesh.vertices - mesh.vertices.mean(0)) / mesh.vertices.std()
    vertices = unit + 0.3 * torch.sin(unit @ (0.5 * torch.randn(batch, 3, 3)) + torch.randn(batch, 1, 3))
    low, high = vertices.aminmax(dim=1, keepdim=True)
    points, faces = low + (high - low) * torch.rand(batch, count, 3), mesh.faces.numpy().astype(np.uint32)
    sdf = geomops.MeshSDF(unit.to(setting.device), mesh.faces)

    def ours(p, v):
        leaves = p.detach().requires_grad_(), v.detach().requires_grad_()
        distances = sdf.update(leaves[1])(leaves[0])
        torch.autograd.grad(distances, leaves, distances.detach())
        return distances

    def theirs(p, v):
        return np.stack(
            [signed_distances(open3d_scene(pose, faces), own) for own, pose in zip(p, v, strict=True)]
        )

    inputs = [points.to(setting.device), vertices.to(setting.device)]

    def expected(places):
        return geomops.reference.mesh_sdf(inputs[0][-1, places].double(), inputs[1][-1].double(), sdf.faces)

    def prepare_ours():
        checked(lambda *given: ours(*given)[-1], inputs, expected)
        return ours

    moved = 2 * nbytes(points, vertices, points[..., 0])
    prepare = {OURS: prepare_ours, "Open3D": lambda: theirs}
    return Problem(inputs, prepare, floor=((moved, 0), (0, 0)), error=distance_error, tolerance=1e-3)


def works(setting):
    on_cpu = setting.device == "cpu"

    def work(mesh, name, peer, target, setup, *arguments, op="MeshSDF", small=False, **options):
        peers = (peer, "Warp") if not on_cpu and peer == "Open3D" and setup is queries else (peer,)
        prepare = functools.partial(setup, setting, mesh, *arguments, **options)
        return Work(op, name, peers, {FORWARD: target}, prepare, mesh.name, cpu_only=CPU_PEERS, small=small)

    meshes = [mesh for mesh in setting.meshes if len(mesh.faces) >= 5000] or setting.meshes
    closed = [mesh for mesh in meshes if geomops.MeshSDF(mesh.vertices, mesh.faces).is_closed]
    opened = [mesh for mesh in meshes if not any(mesh is other for other in closed)]
    by_size = sorted(closed or meshes, key=lambda mesh: len(mesh.faces))
    if not on_cpu:  # Time on a GPU is scarce, so only the largest meshes run there.
        closed, opened = by_size[:-3:-1], sorted(opened, key=lambda mesh: len(mesh.faces))[-1:]
    side = 64 if on_cpu else 256
    for kind in "lattice", "uniform", "near the surface":
        name = f"{side}³ points, {kind}"
        for mesh in closed:
            yield work(mesh, f"{name}, signed", "Open3D", 6 if "near" in kind else 15, queries, kind, side)
        for mesh in closed if on_cpu else ():
            yield work(mesh, f"{name}, unsigned", "FCPW", 6, queries, kind, side, signed=False)
        for mesh in opened:
            yield work(mesh, f"{name}, open mesh", "libigl", 10, queries, kind, side)
    for mesh in closed if on_cpu else closed[:1]:
        yield work(mesh, "1,000 points", "Open3D", 2, queries, "uniform", 10, small=True)
    for mesh in closed if on_cpu else ():
        yield work(mesh, "building the tree", "Open3D", 1, build)
    yield work(
        by_size[0 if on_cpu else -1],
        "sample_grid at 256³",
        "Open3D",
        30,
        queries,
        "lattice",
        256,
        as_grid=True,
    )
    name = "32 poses × 4,096 points, with refit and backward"
    yield work(setting.mesh_near(13_000), name, "Open3D", 5, poses, small=True)
    side = 500 if on_cpu else 2048
    for kind, target in ("camera", 2), ("scattered", 1):
        for mesh in closed if on_cpu else closed[:1]:
            yield work(mesh, f"{side}² {kind} rays", "Open3D", target, casting, kind, side, op="cast_rays")
