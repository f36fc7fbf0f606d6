import functools

import numpy as np
import torch

import geomops
from benchmarks.case import (
    FORWARD,
    UNCOMPILED,
    Peer,
    Problem,
    case,
    compiled,
    library,
    nbytes,
    plain,
    traffic,
)

LEFT_OUT = {"only a container": "Neighbors SurfaceMetrics"}
TREES = "pykdtree", "napf", "SciPy"
PAIRS = "{} × {} points against {}"


def near_surface(setting, *shape):
    """Points within a few thousandths of the surface of a mesh whose size is 1."""
    vertices, faces = setting.mesh("bunny" if shape[-1] > 100 else "blob 2")
    vertices = (vertices - vertices.mean(0)) / (vertices.amax(0) - vertices.amin(0)).max()
    points = geomops.sample_surface(
        vertices, geomops.Topology(faces, len(vertices)), int(np.prod(shape))
    ).points
    return (points + 0.002 * torch.randn(points.shape)).view(*shape, 3)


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


def trees(prepare, *arguments, on_gpu=False):
    """One tree on the host is enough to check a result on CUDA."""
    devices = {"pykdtree": ("cpu", "cuda")} if on_gpu else {}
    return {name: library(prepare, name, *arguments, devices=devices.get(name, ("cpu",))) for name in TREES}


@case(
    "chamfer_distance",
    "{} × {} points, {} apart",
    tiny=(1, 7, 0),
    sizes=[(1, 100_000, 0), (32, 2048, 0), (1, 100_000, 0.5), (1, 1_000_000, 0)],
    more=[(1, 400_000, 0)],
    gpu=[(1, 1_000_000, 0)],
    passes=(FORWARD,),
)
def chamfer(setting, batch, count, apart):
    a, b = near_surface(setting, batch, count), near_surface(setting, batch, count)
    b[..., 0] += apart
    peers = trees(tree_chamfer, on_gpu=True)
    if count <= 2048:
        peers["compiled"] = compiled(all_pairs_chamfer)
    return Problem([a, b], geomops.chamfer_distance, peers, floor=traffic([a, b]))


@case(
    "chamfer_distance, with gradients",
    PAIRS,
    tiny=(1, 5, 7),
    odd=(3, 701, 1103),
    gpu=[(32, 2048, 2048), (1, 100_000, 100_000)],
)
def chamfer_with_gradients(setting, batch, count, other_count):
    a, b = near_surface(setting, batch, count), near_surface(setting, batch, other_count)
    # Eagerly, all pairs of 100,000 points take 40 GB a tensor.
    peers = plain(all_pairs_chamfer) if count < 10_000 else {"compiled": compiled(all_pairs_chamfer)}
    # A peer that rounds otherwise breaks a few near ties otherwise, which moves gradients but not the value.
    options = {"gradient_tolerance": 1e-2, "floor": traffic([a, b]), "graph": batch > 1}
    return Problem([a, b], geomops.chamfer_distance, peers | trees(tree_chamfer), **options)


@case(
    "nearest_points",
    "{1} neighbours of each of {0} points",
    tiny=(20, 3),
    sizes=[(100_000, 16)],
    more=[(400_000, 5)],
    gpu=[(100_000, 16)],
    passes=(FORWARD,),
)
def neighbors(setting, count, k):
    cloud = near_surface(setting, count)

    def own_neighbors(name):
        search = tree_neighbors(name, k)
        return lambda x: search(x, x)

    def all_pairs():
        return functools.partial(all_pairs_neighbors, k=k, squares=compiled(all_squares).prepare())

    peers = trees(own_neighbors) | {"compiled": Peer(all_pairs, compiled=True, devices=("cuda",))}
    floor = [(nbytes(cloud) + 12 * k * count, 0)]
    return Problem([cloud], lambda x: geomops.nearest_points(x, x, k).distance, peers, floor=floor)


@case("nearest_points, 5 with gradients", PAIRS, tiny=(1, 5, 7), odd=(3, 701, 1103))
def neighbors_with_gradients(setting, batch, count, other_count):
    def formula(points, cloud):
        index = all_squares(points.detach(), cloud.detach()).topk(5, largest=False).indices
        return (points[..., None, :] - cloud[..., None, :, :].take_along_dim(index[..., None], -2)).norm(
            dim=-1
        )

    return Problem(
        [near_surface(setting, batch, count), near_surface(setting, batch, other_count)],
        lambda points, cloud: geomops.nearest_points(points, cloud, 5).distance,
        plain(formula) | trees(tree_neighbors, 5),
        # Points rounded to bfloat16 have ties, which topk breaks in any order.
        gradient_tolerance=None if setting.dtype == torch.bfloat16 else 1e-3,
    )


CLOUDS = {"tiny": (5, 7), "odd": (2103, 3309), "more": [(300_000, 500_000)], "passes": (FORWARD,)}


@case("PointTree", "{} points against {}", **CLOUDS)
def prebuilt(setting, count, other_count):
    points, cloud = near_surface(setting, count), near_surface(setting, other_count)
    cloud = (cloud.bfloat16() if other_count < 10_000 else cloud).to(setting.wide)  # The same in every dtype.
    tree = geomops.PointTree(cloud)

    def pykdtree():
        from pykdtree.kdtree import KDTree

        theirs = KDTree(as_arrays(cloud)[0])
        return lambda x: theirs.query(as_arrays(x)[0])[0]

    def ours(x):
        return geomops.nearest_points(x.to(cloud.dtype), tree).distance

    return Problem([points], ours, {"pykdtree": library(pykdtree)})


@case("surface_metrics", "{} points against {}", **CLOUDS, variants=UNCOMPILED)
def metrics(setting, count, other_count):
    def ours(a, b):
        scores = geomops.surface_metrics(a, b, threshold=0.01)
        return torch.tensor([scores.accuracy, scores.completeness, scores.hausdorff])

    def by_tree(name):
        nearest = tree_neighbors(name, 1)

        def scores(a, b):
            there, back = nearest(a, b), nearest(b, a)
            return [there.mean(), back.mean(), max(there.max(), back.max())]

        return scores

    return Problem([near_surface(setting, count), near_surface(setting, other_count)], ours, trees(by_tree))
