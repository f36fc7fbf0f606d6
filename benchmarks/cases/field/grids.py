import torch

import geomops
from benchmarks.case import FORWARD, UNCOMPILED, Problem, case, library, nbytes, plain
from benchmarks.checks import surface_error

GRIDS = {"tiny": (4, 5, 6), "odd": (45, 37, 53)}
# Triangles within a cell are chosen in different ways, which changes the area of a coarse surface.
SURFACES = {"check": surface_error, "tolerance": 2e-2}


def lattice(shape, dtype):
    axes = [torch.linspace(-1, 1, n, dtype=dtype) for n in shape]
    return torch.stack(torch.meshgrid(axes, indexing="ij"), -1)


def in_chunks(field, shape, dtype):
    return torch.cat([field(part) for part in lattice(shape, dtype).view(-1, 3).split(2**16)]).view(shape)


def ball(radius):
    return lambda points: points.norm(dim=-1) - radius


@case("Grid.points", **GRIDS, more=[(256, 256, 256)], passes=(FORWARD,))
def points(setting, *shape):
    grid = geomops.Grid(-1, 1, shape)
    return Problem([], lambda: grid.points(dtype=setting.dtype), plain(lambda: lattice(shape, setting.dtype)))


@case("sample_grid, a formula", **GRIDS, more=[(256, 256, 256)], variants=UNCOMPILED)
def formula(setting, *shape):
    grid = geomops.Grid(-1, 1, shape)
    return Problem(
        [torch.tensor([0.75])],
        lambda radius: geomops.sample_grid(ball(radius), grid, dtype=setting.dtype),
        {"eager": lambda radius: in_chunks(ball(radius), shape, setting.dtype)},
    )


@case("sample_grid, a network", **GRIDS, more=[(128, 128, 128)], variants=UNCOMPILED)
def network(setting, *shape):
    grid, nn = geomops.Grid(-1, 1, shape), torch.nn
    field = nn.Sequential(nn.Linear(3, 32), nn.Tanh(), nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 1))
    parameters = list(field.to(setting.dtype).parameters())
    peers = {"eager": lambda: in_chunks(field, shape, setting.dtype)}
    return Problem([], lambda: geomops.sample_grid(field, grid), peers, parameters=parameters)


def scikit_image():
    from skimage.measure import marching_cubes

    return lambda values: marching_cubes(values.float().numpy(), 0)[:2]


def flying_edges():
    from vtkmodules import vtkCommonCore, vtkCommonDataModel, vtkFiltersCore
    from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy

    vtkCommonCore.vtkSMPTools.SetBackend("STDThread")
    vtkCommonCore.vtkSMPTools.Initialize(torch.get_num_threads())

    def extract(values):
        image = vtkCommonDataModel.vtkImageData(dimensions=values.shape[::-1])
        image.GetPointData().SetScalars(numpy_to_vtk(values.float().numpy().ravel()))
        edges = vtkFiltersCore.vtkFlyingEdges3D(
            compute_normals=False, compute_gradients=False, compute_scalars=False
        )
        edges.SetInputData(image)
        edges.SetValue(0, 0)
        edges.Update()
        mesh = edges.GetOutput()
        faces = vtk_to_numpy(mesh.GetPolys().GetConnectivityArray()).reshape(-1, 3)
        return vtk_to_numpy(mesh.GetPoints().GetData())[:, ::-1], faces

    return extract


@case(
    "marching_cubes",
    "{1}³, {0}",
    tiny=("blob 2", 9),
    sizes=[("spot", 256)],
    odd=("blob 4", 45),
    more=[("blob 4", 512)],
    gpu=[("spot", 512)],
    passes=(FORWARD,),
    variants=UNCOMPILED,
)
def marching_cubes(setting, name, side):
    mesh = setting.mesh(name)
    values = geomops.sample_grid(
        geomops.MeshSDF(*mesh).to(setting.device), geomops.Grid.around(mesh.vertices, side)
    )
    # Both peers run on the host. On CUDA one is enough to check the result.
    peers = {
        "VTK Flying Edges": library(flying_edges),
        "scikit-image": library(scikit_image, devices=("cpu", "cuda")),
    }
    return Problem([values], geomops.marching_cubes, peers, **SURFACES, floor=[(nbytes(values), 0)])


@case(
    "extract_surface, a formula",
    tiny=(7, 8, 9),
    odd=GRIDS["odd"],
    more=[(384, 384, 384)],
    passes=(FORWARD,),
    variants=("float64", "1 thread"),
)
def extract_surface(setting, *shape):
    grid, spacing = geomops.Grid(-1, 1, shape), 2 / (torch.tensor(shape).numpy() - 1)

    def after_sampling(prepare):
        extract = prepare()

        def run(radius):
            vertices, faces = extract(in_chunks(ball(radius), shape, setting.dtype))
            return vertices * spacing - 1, faces

        return run

    peers = {
        "VTK Flying Edges": library(after_sampling, flying_edges),
        "scikit-image": library(after_sampling, scikit_image),
    }

    def ours(radius):
        return geomops.extract_surface(ball(radius), grid, dtype=setting.dtype)

    return Problem([torch.tensor([0.7])], ours, peers, **SURFACES)
