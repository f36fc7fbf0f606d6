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


def scikit_image(level=0):
    from skimage.measure import marching_cubes

    return lambda values: marching_cubes(values.float().numpy(), level)[:2]


def flying_edges(level=0):
    from vtkmodules import vtkCommonCore, vtkCommonDataModel, vtkFiltersCore
    from vtkmodules.util.numpy_support import numpy_to_vtk, vtk_to_numpy

    vtkCommonCore.vtkSMPTools.SetBackend("STDThread")
    vtkCommonCore.vtkSMPTools.Initialize(torch.get_num_threads())

    def extract(values):
        image = vtkCommonDataModel.vtkImageData(dimensions=values.shape[::-1])
        image.GetPointData().SetScalars(
            numpy_to_vtk((values.float() if values.is_floating_point() else values).numpy().ravel())
        )
        edges = vtkFiltersCore.vtkFlyingEdges3D(
            compute_normals=False, compute_gradients=False, compute_scalars=False
        )
        edges.SetInputData(image)
        edges.SetValue(0, level)
        edges.Update()
        mesh = edges.GetOutput()
        faces = vtk_to_numpy(mesh.GetPolys().GetConnectivityArray()).reshape(-1, 3)
        return vtk_to_numpy(mesh.GetPoints().GetData())[:, ::-1], faces

    return extract


@case(
    "marching_cubes",
    "{1}³, {0}",
    tiny=("blob 2", 9),
    sizes=[("spot", 250)],
    odd=("blob 4", 45),
    more=[("spot", 100), ("blob 4", 512)],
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


def gyroid(shape, waves):
    x, y, z = (lattice(shape, torch.float32) * waves * torch.pi).unbind(-1)
    return x.sin() * y.cos() + y.sin() * z.cos() + z.sin() * x.cos() - 0.1


BUSY = {"tiny": (19, 20, 21), "sizes": [(250, 250, 250)], "odd": (301, 257, 33), "passes": (FORWARD,)}


@case("marching_cubes, a busy volume", **BUSY, variants=("float64", "strided", "1 thread"))
def busy_volume(setting, *shape):
    values = gyroid(shape, min(shape) // 50 + 1)
    peers = {"VTK Flying Edges": library(flying_edges), "scikit-image": library(scikit_image)}
    return Problem([values], geomops.marching_cubes, peers, **SURFACES, floor=[(nbytes(values), 0)])


@case("marching_cubes, an int16 scan", **BUSY, variants=("1 thread",))
def scan(setting, *shape):
    values, level = (1000 * gyroid(shape, 1)).to(torch.int16), 300.5
    peers = {"VTK Flying Edges": library(flying_edges, level), "scikit-image": library(scikit_image, level)}

    def ours(values):
        return geomops.marching_cubes(values, level=level, inside="above")

    return Problem([values], ours, peers, **SURFACES, floor=[(nbytes(values), 0)])


def after_sampling(field_of, shape, dtype):
    """Peers that evaluate field_of(input) at every node, and then extract its surface."""
    spacing = 2 / (torch.tensor(shape).numpy() - 1)

    def prepare(peer):
        extract = peer()

        def run(given):
            vertices, faces = extract(in_chunks(field_of(given), shape, dtype))
            return vertices * spacing - 1, faces

        return run

    return {
        "VTK Flying Edges": library(prepare, flying_edges),
        "scikit-image": library(prepare, scikit_image),
    }


@case(
    "extract_surface, a formula",
    tiny=(7, 8, 9),
    odd=GRIDS["odd"],
    more=[(384, 384, 384)],
    passes=(FORWARD,),
    variants=("float64", "1 thread"),
)
def extract_surface(setting, *shape):
    grid = geomops.Grid(-1, 1, shape)

    def ours(radius):
        return geomops.extract_surface(ball(radius), grid, dtype=setting.dtype)

    return Problem([torch.tensor([0.7])], ours, after_sampling(ball, shape, setting.dtype), **SURFACES)


@case(
    "extract_surface, a network",
    "{0}³, {1}={2}",
    tiny=(17, "coarse", 5),
    sizes=[(385, "coarse", 49)],
    odd=(100, "coarse", 14),
    more=[(257, "lipschitz", 1.5)],
    passes=(FORWARD,),
    variants=("1 thread",),
)
def searched_surface(setting, side, option, value):
    grid, nn = geomops.Grid(-1, 1, (side,) * 3), torch.nn
    network = nn.Sequential(nn.Linear(3, 32), nn.ReLU(), nn.Linear(32, 32), nn.ReLU(), nn.Linear(32, 1))
    network.requires_grad_(False)

    def bumpy_ball(radius):
        return lambda points: ball(radius)(points) + 0.3 * network(points)[:, 0]

    def ours(radius):
        return geomops.extract_surface(bumpy_ball(radius), grid, **{option: value})

    return Problem(
        [torch.tensor([0.7])], ours, after_sampling(bumpy_ball, grid.shape, setting.dtype), **SURFACES
    )
