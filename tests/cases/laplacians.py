import torch

import geomops

from ..meshes import bowl, cube
from .case import Case, normal

VERTICES, FACES = bowl()


def topology():
    return geomops.Topology(FACES, len(VERTICES))


def packed():
    return geomops.Topology.pack([topology(), geomops.Topology(cube()[1])])


def shapes(batch, rest=VERTICES):
    return rest + 0.05 * normal(*batch, *rest.shape)


def uniform(channels, normalize, main=False):
    return Case(
        "laplacian",
        f"uniform-{normalize}-{channels}",
        lambda batch: [normal(*batch, len(VERTICES), channels)],
        lambda api, mesh, x: api.laplacian(x, mesh, normalize=normalize),
        topology,
        kernels=("sparse_product",),
        units=((1,), (1,)),
        main=main,
    )


def cotangent(channels, normalize, shared=False):
    return Case(
        "laplacian",
        f"cotangent-{normalize}-{channels}",
        lambda batch: [normal(*batch, len(VERTICES), channels), shapes(() if shared else batch)],
        lambda api, mesh, x, v: api.laplacian(x, mesh, weights="cotangent", normalize=normalize, vertices=v),
        topology,
        kernels=("sparse_product", "laplacian_weight_gradient", "face_geometry", "face_geometry_backward"),
        batched=1 if shared else 2,
        units=((0, 1), (-2 if normalize == "area" else 0,)),
        main=normalize == "degree",
    )


def loss(variant, meshes, prepare=topology, rest=VERTICES, main=False, **options):
    return Case(
        "laplacian_loss",
        variant,
        lambda batch: [shapes(batch, rest) for _ in range(meshes)],
        lambda api, mesh, v, target=None: api.laplacian_loss(
            v, mesh, target=target, detach_weights=False, **options
        ),
        prepare,
        kernels=("laplacian_loss", "sparse_product"),
        units=((1,) * meshes, (2 if options.get("squared") else 1,)),
        reduces=True,
        main=main,
    )


def geometry(name, power):
    return Case(
        "face_geometry",
        name,
        lambda batch: [shapes(batch)],
        lambda api, mesh, v: getattr(api, name)(v, mesh),
        topology,
        units=((1,), (power,)),
        main=name == "vertex_areas",
    )


CASES = [
    uniform(3, "degree", main=True),
    uniform(2, None),
    uniform(115, "degree"),
    cotangent(3, "degree"),
    cotangent(1, None),
    cotangent(19, "area", shared=True),
    loss("smooth", 1, main=True),
    loss("target", 2, weights="cotangent"),
    loss("packed", 2, packed, torch.cat([VERTICES, cube(torch.float64)[0]]), squared=True, normalize=None),
    geometry("face_normals", 0),
    geometry("vertex_normals", 0),
    geometry("vertex_areas", 2),
    Case(
        "sparse_product",
        "rectangular",
        lambda batch: [normal(*batch, 9, 21)],
        lambda api, matrix, x: api.sparse_product(x, matrix),
        lambda: geomops.SparseMatrix(normal(6, 9).bfloat16().relu()),
        kernels=("sparse_product",),
        main=True,
    ),
]

SPHERE = geomops.Topology(geomops.icosphere(4)[1])
_MESHES = (8, SPHERE.num_vertices, 3)
FULL_SIZE = [
    ("laplacian", lambda x: geomops.laplacian(x, SPHERE), [_MESHES], (torch.float32, torch.float64)),
    ("laplacian", lambda x: geomops.laplacian(x, SPHERE), [(2, SPHERE.num_vertices, 64)], (torch.bfloat16,)),
    ("laplacian_loss", lambda v: geomops.laplacian_loss(v, SPHERE), [_MESHES], (torch.float32,)),
    (
        "laplacian_loss",
        lambda v, t: geomops.laplacian_loss(
            v, SPHERE, target=t, weights="cotangent", normalize="area", detach_weights=False
        ),
        [_MESHES, _MESHES],
        (torch.float32,),
    ),
    (
        "face_geometry",
        lambda v: (geomops.face_normals(v, SPHERE), geomops.vertex_normals(v, SPHERE)),
        [_MESHES],
        (torch.float32,),
    ),
]
