import functools

import torch

import geomops
from geomops.reference.gaussian_field import factors_of

from ..work import BOTH, FORWARD, OURS, Problem, Work, compiled, nbytes
from . import lookups


def plain_gaussians(points, means, scales, rotations, weights):
    """One (points, Gaussians) expression per coordinate, which Inductor vectorises best."""
    factors = factors_of(3, None, scales, rotations)
    offsets = [points[:, j, None] - means[:, j] for j in range(3)]
    square = sum(sum(factors[:, i, j] * offsets[j] for j in range(3)).square() for i in range(3))
    return (weights * torch.exp(-square / 2)).sum(1)


def wide_gaussians(setting):
    point_count, count = setting.size((65536, 256), (50, 5))
    inputs = [
        setting.normal(point_count, 3),
        setting.normal(count, 3),
        1 + setting.normal(count, 3).abs(),
        setting.normal(count, 4),
        setting.normal(count),
    ]

    prepare = {
        OURS: lambda: lambda p, m, s, r, w: geomops.gaussian_field(p, m, scales=s, rotations=r, weights=w),
        "eager": lambda: plain_gaussians,
        "compiled": lambda: compiled(plain_gaussians),
    }
    return Problem(inputs, prepare)


def small_gaussians(setting):
    side, count = setting.size((128, 100_000), (6, 50))
    points = geomops.Grid(-1, 1, (side,) * 3).points(device=setting.device).view(-1, 3)
    means, scales = (
        (2 * torch.rand(count, 3) - 1).to(setting.device),
        ((0.3 + 0.7 * torch.rand(count, 3)) * 2 / side).to(setting.device),
    )
    field = functools.partial(
        geomops.gaussian_field, means=means, scales=scales, rotations=setting.normal(count, 4)
    )
    return Problem(
        [points], {OURS: lambda: field, "geomops, unculled": lambda: functools.partial(field, cull=False)}
    )


def surface_error(theirs, ours):
    """Vertex and axis orders differ, and scikit-image adds vertices in ambiguous cells."""
    return max(
        abs(len(theirs) / len(ours) - 1),
        abs(float(torch.as_tensor(theirs.copy()).double().mean() / ours.double().mean().cpu()) - 1),
    )


def surface(setting, side):
    mesh = setting.mesh_near(3000)
    grid = geomops.Grid.around(mesh.vertices, setting.size(side, 24))
    values = geomops.sample_grid(geomops.MeshSDF(mesh.vertices, mesh.faces).to(setting.device), grid)

    def flying_edges():
        from vtkmodules import vtkCommonCore, vtkCommonDataModel, vtkFiltersCore
        from vtkmodules.util import numpy_support

        vtkCommonCore.vtkSMPTools.SetBackend("STDThread")
        vtkCommonCore.vtkSMPTools.Initialize(torch.get_num_threads())
        image = vtkCommonDataModel.vtkImageData(dimensions=grid.shape[::-1])
        image.GetPointData().SetScalars(numpy_support.numpy_to_vtk(values.numpy().ravel()))

        def extract(_):
            edges = vtkFiltersCore.vtkFlyingEdges3D(
                compute_normals=False, compute_gradients=False, compute_scalars=False
            )
            edges.SetInputData(image)
            edges.SetValue(0, 0)
            edges.Update()
            return numpy_support.vtk_to_numpy(edges.GetOutput().GetPoints().GetData())

        return extract

    def scikit_image():
        from skimage.measure import marching_cubes

        on_host = values.cpu().numpy()
        return lambda _: marching_cubes(on_host, 0)[0]

    prepare = {
        OURS: lambda: lambda v: geomops.marching_cubes(v)[0],
        "VTK Flying Edges": flying_edges,
        "scikit-image": scikit_image,
    }
    return Problem([values], prepare, ((nbytes(values), 0),) * 2, error=surface_error, tolerance=1e-2)


def works(setting):
    yield from lookups.works(setting)
    yield Work(
        "gaussian_field",
        "65,536 points × 256 wide",
        ("eager", "compiled"),
        {FORWARD: 2, BOTH: 15},
        lambda: wide_gaussians(setting),
        small=True,
    )
    yield Work(
        "gaussian_field",
        "128³ points × 100,000 small",
        ("geomops, unculled",),
        {FORWARD: 50},
        lambda: small_gaussians(setting),
    )
    side, name = 256 if setting.device == "cpu" else 512, setting.mesh_near(3000).name
    # Both peers run on the host. On CUDA one is enough to check the result.
    peers = [("VTK Flying Edges", 2)] if setting.device == "cpu" else []
    for peer, target in *peers, ("scikit-image", 20):
        yield Work(
            "marching_cubes",
            f"{side}³ against {peer.split()[0]}",
            (peer,),
            {FORWARD: target},
            lambda: surface(setting, side),
            name,
        )
