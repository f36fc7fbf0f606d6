import importlib.util

import torch

import geomops
from geomops.ops.sparse.nearest_rotation import nearest_rotation
from geomops.reference.sparse.nearest_rotation import formula
from tests.case import Case, normal
from tests.meshes import bowl


def solve(api, solver, b):
    if api is geomops:
        return solver(b)
    options = {"weights": solver.weights, "vertices": solver.vertices, "fixed": solver.fixed}
    return api.laplacian_solve(b, solver.topology, solver.strength, **options)


def solves(weights, channels, fixed=None, main=False):
    def prepare():
        vertices, faces = bowl()
        vertices = vertices + 0.05 * torch.randn_like(vertices)
        return geomops.LaplacianSolver(faces, 7.5, weights=weights, vertices=vertices, fixed=fixed)

    return Case(
        "factored_solve",
        weights,
        lambda batch: [normal(*batch, 43, channels)],
        solve,
        prepare,
        kernels=("factored_solve",),
        units=((1,), (1,)),
        cuda_module=True,
        main=main,
    )


# The editor keeps the rotations to itself, so it is no loss that they cannot be changed in place.
ROTATIONS = Case(
    "nearest_rotation",
    "matrices",
    lambda batch: [normal(*batch, 7, 3, 3)],
    lambda api, _, x: nearest_rotation(x).clone() if api is geomops else formula(x),
    units=((1,), (0,)),
    cuda_module=True,
    main=True,
)
CASES = [ROTATIONS]

# Cases are prepared while tests are collected, so a missing extra would stop the whole suite.
if importlib.util.find_spec("qdldl"):
    CASES += [solves("uniform", 3, main=True), solves("cotangent", 5, fixed=[4, 30, 12])]
