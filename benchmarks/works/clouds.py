import functools

import numpy as np
import torch

import geomops
from benchmarks.measure import relative_error
from benchmarks.setting import shape_name
from benchmarks.work import BOTH, FORWARD, OURS, Problem, Work, compiled, nbytes

TREES = "pykdtree", "napf", "SciPy"


def near_surface(setting, *shape):
    """Points within a few thousandths of the surface of a mesh whose size is 1."""
    mesh = setting.mesh_near(35_000)
    vertices = (mesh.vertices - mesh.vertices.mean(0)) / (mesh.vertices.amax(0) - mesh.vertices.amin(0)).max()
    topology = geomops.Topology(mesh.faces, len(vertices))
    points = geomops.sample_surface(vertices.float(), topology, int(np.prod(shape))).points
    return (points + 0.002 * torch.randn(points.shape)).view(*shape, 3).to(setting.device)


def tree_search(library):
    """(points, cloud, k) -> distances, with the build, on torch's number of threads."""
    threads = torch.get_num_threads()
    if library == "pykdtree":
        from pykdtree.kdtree import KDTree

        return lambda points, cloud, k: KDTree(cloud).query(points, k)[0]
    if library == "napf":
        from napf import KDT

        return lambda points, cloud, k: np.sqrt(KDT(cloud, nthread=threads).knn_search(points, k, threads)[0])
    from scipy.spatial import KDTree

    return lambda points, cloud, k: KDTree(cloud, balanced_tree=False).query(points, k, workers=threads)[0]


def as_arrays(cloud):
    items = cloud.detach().reshape(-1, *cloud.shape[-2:])
    return items.to("cpu", torch.promote_types(cloud.dtype, torch.float32)).contiguous().numpy()


def tree_neighbors(library, k):
    search = tree_search(library)
    return lambda a, b: np.stack([search(x, y, k) for x, y in zip(as_arrays(a), as_arrays(b), strict=True)])


def tree_chamfer(library):
    nearest = tree_neighbors(library, 1)
    return lambda a, b: np.square(nearest(a, b)).mean() + np.square(nearest(b, a)).mean()


def all_squares(a, b):
    """By coordinates, which leaves the compiler one reduction."""
    return sum((a[..., :, None, axis] - b[..., None, :, axis]).square() for axis in range(3))


def all_pairs_chamfer(a, b):
    """Only the chosen pairs are differentiated, which is far faster than a gradient through the search."""

    def one_way(points, cloud):
        index = all_squares(points.detach(), cloud.detach()).argmin(-1, keepdim=True)
        return (points - cloud.take_along_dim(index, -2)).square().sum(-1).mean()

    return one_way(a, b) + one_way(b, a)


def all_pairs_neighbors(cloud, k, squares):
    parts = [squares(some, cloud).topk(k, largest=False).values for some in cloud.split(4000, -2)]
    return torch.cat(parts, -2).sqrt()


def farthest_step(cloud, nearest, last):
    nearest = torch.minimum(nearest, all_squares(cloud.take_along_dim(last[..., None], -2), cloud)[..., 0, :])
    return nearest, nearest.argmax(-1, keepdim=True)


def farthest_loop(cloud, count, step=farthest_step):
    nearest = torch.full_like(cloud[..., 0], torch.inf)
    chosen = [torch.zeros_like(nearest[..., :1], dtype=torch.int64)]
    while len(chosen) < count:
        nearest, last = step(cloud, nearest, chosen[-1])
        chosen.append(last)
    return torch.cat(chosen, -1)


def chamfer_error(theirs, ours):
    """A peer that rounds otherwise settles a few near ties otherwise, which moves gradients but not the value."""
    return relative_error(theirs, ours) / (100 if ours.dim() else 1)


def chamfer(setting, shape, apart):
    shape = setting.size(shape, (*shape[:-1], 40))
    a, b = near_surface(setting, *shape), near_surface(setting, *shape)
    b[..., 0] += apart
    prepare = {
        OURS: lambda: geomops.chamfer_distance,
        "eager": lambda: all_pairs_chamfer,
        "compiled": lambda: compiled(all_pairs_chamfer),
        **{library: functools.partial(tree_chamfer, library) for library in TREES},
    }
    floor = (nbytes(a, b), 0), (2 * nbytes(a, b), 0)
    return Problem([a, b], prepare, floor, chamfer_error)


def neighbors(setting, size, k):
    cloud = near_surface(setting, setting.size(size, 40))
    prepare = {
        OURS: lambda: lambda x: geomops.nearest_points(x, x, k).distance,
        "compiled": lambda: functools.partial(all_pairs_neighbors, k=k, squares=compiled(all_squares)),
        **{name: lambda name=name: lambda x: tree_neighbors(name, k)(x, x) for name in TREES},
    }
    return Problem([cloud], prepare, ((nbytes(cloud) + 12 * k * len(cloud), 0), (0, 0)))


def fpsample_buckets(count):
    from fpsample import bucket_fps_kdline_sampling

    return lambda cloud: bucket_fps_kdline_sampling(as_arrays(cloud)[0], count, 7, start_idx=0).astype(
        np.int64
    )


def covering_error(cloud, theirs, ours):
    """fpsample starts elsewhere, so this compares how far the cloud lies from each sample, by all pairs."""
    radii = [
        max(
            all_squares(some, cloud[torch.as_tensor(rows)]).amin(-1).max() for some in cloud.split(4000)
        ).sqrt()
        for rows in (theirs, ours)
    ]
    return float((radii[0] / radii[1] - 1).abs())


def farthest(setting, size, count):
    size, count = setting.size((size, count), (2000, 200))
    cloud = near_surface(setting, size)
    prepare = {
        OURS: lambda: lambda x: geomops.farthest_points(x, count),
        "compiled": lambda: functools.partial(farthest_loop, count=count, step=compiled(farthest_step)),
        "fpsample": lambda: fpsample_buckets(count),
    }
    floor = (nbytes(cloud) + 8 * count, 0), (0, 0)
    return Problem([cloud], prepare, floor, functools.partial(covering_error, cloud), tolerance=0.03)


def works(setting):
    on_cpu, mesh = setting.device == "cpu", setting.mesh_near(35_000).name
    for shape, apart, target in (
        ((32, 2048), 0, 3),
        ((100_000,), 0, 4),
        ((100_000,), 0.5, 10),
        ((1_000_000,), 0, 4),
    ):
        small = len(shape) > 1
        # Eagerly, all pairs of 100,000 points take 40 GB a tensor, and those of a million take seconds compiled.
        by_trees = on_cpu or shape[-1] > 100_000
        on_gpu = ("pykdtree",) if by_trees else ("eager", "compiled") if small else ("compiled",)
        yield Work(
            "chamfer_distance",
            f"{shape_name(*shape)} points" + (", half their size apart" if apart else ""),
            TREES if on_cpu else on_gpu,
            {FORWARD if by_trees else BOTH: target},
            functools.partial(chamfer, setting, shape, apart),
            mesh,
            small=small,
        )
    yield Work(
        "nearest_points",
        "16 neighbours of each of 100,000 points",
        TREES if on_cpu else ("compiled",),
        {FORWARD: 3},
        functools.partial(neighbors, setting, 100_000, 16),
        mesh,
    )
    yield Work(
        "farthest_points",
        "4,096 of 100,000 points",
        ("fpsample",) if on_cpu else ("compiled",),
        {FORWARD: 2},
        functools.partial(farthest, setting, 100_000, 4096),
        mesh,
    )
