import functools

import torch

import geomops
from benchmarks.case import BOTH, FORWARD, Problem, case, nbytes, plain, traffic

from .peers import product_peers

MESHES = {"tiny": (1, 12), "odd": (7, 4321), "more": [(16, 130_000)]}
BATCH = [(32, 13_000)]
LARGE_PRODUCTS = [(32, 3000, 3), (1, 160_000, 3), (16, 10_000, 64)]
PRODUCTS = [*LARGE_PRODUCTS, (1, 468, 3)]


def uniform_matrix(topology):
    """The identity less the mean over the neighbours, from the edges alone."""
    count, edges = topology.num_vertices, topology.edges.T.long()
    rows, columns = torch.cat([edges, edges.flip(0)], dim=1)
    diagonal = torch.arange(count, device=rows.device)
    places = torch.stack([torch.cat([rows, diagonal]), torch.cat([columns, diagonal])])
    values = torch.cat([-1 / rows.bincount()[rows].double(), torch.ones_like(diagonal)])
    return torch.sparse_coo_tensor(places, values, (count, count), check_invariants=False)


@case(
    "laplacian",
    tiny=(1, 12, 3),
    sizes=PRODUCTS,
    odd=(7, 4321, 3),
    more=[(1, 35_000, 3), (1, 10_000, 64), (16, 130_000, 3), (1, 130_000, 3)],
    gpu=[*PRODUCTS, (1024, 13_000, 3), (128, 13_000, 64)],
    passes=(FORWARD, BOTH),
)
def product(setting, batch, count, channels, shuffled=False):
    vertices, faces = setting.mesh_of(count)
    faces = torch.randperm(len(vertices))[faces] if shuffled else faces
    topology = geomops.Topology(faces.to(setting.device))
    x = torch.randn(batch, topology.num_vertices, channels).squeeze(0)
    peers = product_peers(setting, uniform_matrix(topology), batch)
    floor = ((2 * nbytes(x) + nbytes(topology.edges.int()), 0),) * 2
    return Problem([x], lambda x: geomops.laplacian(x, topology), peers, floor=floor, graph=x.numel() < 2**24)


@case("laplacian, shuffled vertices", tiny=(1, 12, 3), sizes=LARGE_PRODUCTS, passes=(FORWARD, BOTH))
def shuffled_product(setting, *size):
    return product(setting, *size, shuffled=True)


@case("laplacian, one mesh", tiny=(1, 12, 3), odd=(1, 4321, 3), passes=(FORWARD, BOTH), also=("compiled",))
def one_mesh(setting, *size):
    return product(setting, *size)


def weighted_sides(faces, vertices, weights_from):
    """Each side of each face times its weight, and those weights."""
    a, b, c = (vertices.index_select(1, corner) for corner in faces)
    sides = c - b, a - c, b - a
    fixed = [weights_from(side) for side in sides]
    size = 2 * torch.linalg.cross(fixed[1], fixed[2]).norm(dim=-1, keepdim=True)
    weights = [(fixed[k - 1] * fixed[k - 2]).sum(-1, keepdim=True) / size for k in range(3)]
    pulls = [side * weight for side, weight in zip(sides, weights, strict=True)]
    return pulls, weights


def onto_vertices(faces, by_corner, count):
    total = by_corner[0].new_zeros(len(by_corner[0]), count, by_corner[0].shape[-1])
    for corner, values in zip(faces, by_corner, strict=True):
        total = total.index_add(1, corner, values)
    return total


@case("laplacian, cotangent", **MESHES)
def cotangent(setting, batch, count):
    topology, vertices = setting.batch_of(batch, count)
    faces = topology.faces.T.contiguous()

    def formula(v):
        pulls, _ = weighted_sides(faces, v, lambda side: side)
        return onto_vertices(faces, [pulls[k - 1] - pulls[k - 2] for k in range(3)], v.shape[1])

    def ours(v):
        return geomops.laplacian(v, topology, weights="cotangent", normalize=None, vertices=v)

    # The peer subtracts nearly equal vectors, which costs it digits.
    return Problem([vertices], ours, plain(formula), tolerance=1e-3, gradient_tolerance=2e-2)


@case("LaplacianMatrix", tiny=(1, 12, 11), odd=(7, 4321, 11), more=[(16, 130_000, 11)])
def prebuilt(setting, batch, count, channels):
    vertices, faces = (x.to(setting.device) for x in setting.mesh_of(count))
    matrix = geomops.LaplacianMatrix(
        geomops.Topology(faces), weights="cotangent", vertices=vertices.to(setting.wide)
    )
    x = torch.randn(batch, len(vertices), channels)
    return Problem([x], matrix, product_peers(setting, matrix.to_sparse_csr(), batch))


@case("laplacian_loss, uniform", **MESHES, sizes=BATCH, gpu=BATCH)
def uniform_loss(setting, batch, count):
    topology, vertices = setting.batch_of(batch, count)
    peers = product_peers(
        setting, uniform_matrix(topology), batch, lambda multiply: lambda v: multiply(v).norm(dim=-1).mean()
    )
    # The peers subtract two nearly equal vectors, which costs their gradients digits.
    options = {"tolerance": 1e-3, "gradient_tolerance": 1e-2, "floor": traffic([vertices]), "graph": True}
    return Problem([vertices], lambda v: geomops.laplacian_loss(v, topology), peers, **options)


def rebuilt_cotangent_loss(faces):
    """The usual way: a packed sparse matrix from each step's vertices, with areas from the edge lengths."""

    def loss(vertices):
        batch, count = vertices.shape[:2]
        packed, points = (
            (faces + count * torch.arange(batch).to(faces)[:, None, None]).flatten(0, 1),
            vertices.flatten(0, 1),
        )
        with torch.no_grad():
            a, b, c = points[packed].unbind(1)
            squares = torch.stack(
                [(b - c).square().sum(1), (c - a).square().sum(1), (a - b).square().sum(1)], dim=1
            )
            cotangents = (squares.sum(1, keepdim=True) - 2 * squares) / torch.linalg.cross(b - a, c - a).norm(
                dim=1, keepdim=True
            )
            pairs = torch.stack([packed.roll(1, 1).flatten(), packed.roll(-1, 1).flatten()])
            pairs, weights = torch.cat([pairs, pairs.flip(0)], dim=1), cotangents.flatten().repeat(2)
            matrix = torch.sparse_coo_tensor(pairs, weights, (len(points),) * 2, check_invariants=False)
            degrees = weights.new_zeros(len(points)).index_add(0, pairs[0], weights)
        return (matrix @ points / degrees[:, None] - points).norm(dim=1).mean()

    return loss


@case("laplacian_loss, cotangent", tiny=(1, 12), sizes=BATCH, gpu=BATCH)
def cotangent_loss(setting, batch, count):
    topology, vertices = setting.batch_of(batch, count)
    faces = topology.faces.T.contiguous()

    def formula(v):
        pulls, weights = weighted_sides(faces, v, torch.Tensor.detach)
        total = onto_vertices(faces, [pulls[k - 1] - pulls[k - 2] for k in range(3)], v.shape[1])
        degrees = onto_vertices(faces, [weights[k - 1] + weights[k - 2] for k in range(3)], v.shape[1])
        return (total / degrees).norm(dim=-1).mean()

    return Problem(
        [vertices],
        lambda v: geomops.laplacian_loss(v, topology, weights="cotangent"),
        {"torch COO, rebuilt": rebuilt_cotangent_loss(topology.faces), **plain(formula)},
        tolerance=1e-3,
        gradient_tolerance=1e-2,
        floor=traffic([vertices]),
    )


def smoothing(setting, batch, count, smooth, steps):
    topology, vertices = setting.batch_of(batch, count)

    def job(multiply):
        return lambda v: functools.reduce(lambda v, step: v.sub(multiply(v), alpha=step), steps, v)

    peers = product_peers(setting, uniform_matrix(topology), batch, job)
    return Problem([vertices], lambda v: smooth(v, topology), peers, tolerance=1e-5)


@case("laplacian_smooth", **MESHES)
def one_step(setting, batch, count):
    return smoothing(setting, batch, count, geomops.laplacian_smooth, [0.5])


@case("taubin_smooth", **MESHES)
def taubin(setting, batch, count):
    return smoothing(setting, batch, count, geomops.taubin_smooth, [0.5, -0.53] * 10)
