import torch

import geomops
from tests.case import Case, normal
from tests.meshes import bowl, cube

VERTICES, FACES = bowl()
# An open octahedron, and a vertex in no face. Triton's interpreter takes time for each block of rows and each
# four entries of a row, and the cases with several launches would be slow on the bowl.
SMALL = torch.cat([torch.eye(3), -torch.eye(3), torch.ones(1, 3)]).double()


def small():
    return geomops.Topology([[0, 1, 2], [1, 3, 2], [3, 4, 2], [4, 0, 2], [1, 0, 5], [3, 1, 5]], len(SMALL))


def topology():
    return geomops.Topology(FACES, len(VERTICES))


def packed():
    return geomops.Topology.pack([topology(), geomops.Topology(cube()[1])])


def shapes(batch, rest=VERTICES):
    return rest + 0.05 * normal(*batch, *rest.shape)


def uniform(channels, normalize, prepare=topology, main=False):
    return Case(
        "laplacian",
        f"uniform-{normalize}-{channels}",
        lambda batch: [normal(*batch, prepare().num_vertices, channels)],
        lambda api, mesh, x: api.laplacian(x, mesh, normalize=normalize),
        prepare,
        kernels=("sparse_product",),
        units=((1,), (1,)),
        main=main,
    )


def cotangent(channels, normalize, shared=False):
    return Case(
        "laplacian",
        f"cotangent-{normalize}-{channels}",
        lambda batch: [normal(*batch, len(SMALL), channels), shapes(() if shared else batch, SMALL)],
        lambda api, mesh, x, v: api.laplacian(x, mesh, weights="cotangent", normalize=normalize, vertices=v),
        small,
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


CASES = [
    uniform(3, "degree", main=True),
    uniform(2, None),
    uniform(115, "degree", small),
    cotangent(3, "degree"),
    cotangent(1, None),
    cotangent(19, "area", shared=True),
    loss("smooth", 1, small, SMALL, main=True),
    loss("target", 2, small, SMALL, weights="cotangent"),
    loss("packed", 2, packed, torch.cat([VERTICES, cube(torch.float64)[0]]), squared=True, normalize=None),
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
SPHERES = (8, SPHERE.num_vertices, 3)
FULL_SIZE = [
    ("laplacian", lambda x: geomops.laplacian(x, SPHERE), [SPHERES], (torch.float32, torch.float64)),
    ("laplacian", lambda x: geomops.laplacian(x, SPHERE), [(2, SPHERE.num_vertices, 64)], (torch.bfloat16,)),
    ("laplacian_loss", lambda v: geomops.laplacian_loss(v, SPHERE), [SPHERES], (torch.float32,)),
    (
        "laplacian_loss",
        lambda v, t: geomops.laplacian_loss(
            v, SPHERE, target=t, weights="cotangent", normalize="area", detach_weights=False
        ),
        [SPHERES, SPHERES],
        (torch.float32,),
    ),
]
