import math

import pytest
import torch

import geomops
from geomops import Grid, MeshSDF, sample_grid, voxelize
from geomops.fields import sampling
from geomops.prepared.grid import NodePoints
from tests.meshes import box_distance, cube
from tests.support import assert_close, assert_matches_reference


def test_nodes_include_both_bounds():
    grid = Grid((0.1, -1, 5), (0.7, 2, 5), (4, 31, 1))
    points = grid.points(dtype=torch.float64)
    assert points.shape == (4, 31, 1, 3)
    assert (points[0, 0, 0].tolist(), points[-1, -1, 0].tolist(), points[0, 10, 0, 1]) == (
        [0.1, -1, 5],
        [0.7, 2, 5],
        0,
    )
    assert Grid(torch.zeros(2), 1, 3) == Grid((0, 0), (1, 1), (3, 3))


def test_a_grid_around_points_is_a_padded_cube():
    points = torch.tensor([[[0.0, 1, 5], [8, 3, 5]], [[4, 2, 4], [1, 1, 6]]])
    grid = Grid.around(points, 7, padding=0.25)
    assert (grid.lower, grid.upper, grid.spacing) == ((-2, -4, -1), (10, 8, 11), (2, 2, 2))
    assert Grid.around(points, 7).lower[0] == pytest.approx(-0.4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    "shape", [(9001,), (1, 5), (70, 61), (3, 2, 4100), (19, 1, 17), (31, 33, 1)], ids=str
)
def test_the_kernels_points_are_those_of_the_formula(fast_backend, threads, monkeypatch, shape, dtype):
    lower = torch.randn(len(shape), dtype=torch.float64)
    grid, total = Grid(lower, lower + (torch.tensor(shape) > 1) * 1.7, shape), math.prod(shape)
    chosen = range(total), range(total // 3, total - 1), torch.randint(total, (99,))

    def everything():
        points_of = NodePoints(grid, dtype, torch.device("cpu"))
        return [grid.points(dtype=dtype), *grid.axes(dtype=dtype), *map(points_of, chosen)]

    found = everything()
    assert fast_backend.is_gpu or "grid_points" in fast_backend.ran
    monkeypatch.setattr("geomops.prepared.grid.fill_constant", lambda *arguments: None)
    assert all(map(torch.equal, found, everything()))


@pytest.mark.parametrize("chunk_size", [1, 7, 1000])
def test_networks_are_sampled_in_chunks_with_gradients(chunk_size):
    network = torch.nn.Sequential(torch.nn.Linear(2, 5), torch.nn.Tanh(), torch.nn.Linear(5, 1)).double()
    grid, codes = Grid(-1, 1, (4, 6)), torch.randn(3, 1, 2, dtype=torch.float64)
    points = grid.points(dtype=torch.float64)
    assert_close(sample_grid(network, grid, chunk_size=chunk_size), network(points)[..., 0], 1e-12)

    def conditioned(z):
        return sample_grid(lambda p: network(p + z), grid, chunk_size=chunk_size, dtype=torch.float64)

    assert_matches_reference(conditioned, lambda z: network(points + z[:, None])[..., 0], [codes])


def test_a_mesh_is_sampled_in_slabs_with_and_without_gradients(device_backend, monkeypatch, capsys):
    pytest.importorskip("tqdm")
    monkeypatch.setattr(sampling, "_LATTICE_NODES", 1)
    vertices, faces = cube()
    vertices, grid = vertices + 0.1 * torch.randn(2, 8, 3), Grid(-0.4, 1.3, (19, 3, 4))

    def expected(v):
        return geomops.reference.mesh_sdf(grid.points().view(-1, 3), v, faces).view(2, *grid.shape)

    assert_close(
        sample_grid(MeshSDF(device_backend.tensor(vertices), faces), grid, progress=True), expected(vertices)
    )
    assert "3/3" in capsys.readouterr().err
    assert "mesh_sdf_lattice" in device_backend.ran
    assert_matches_reference(
        lambda v: sample_grid(MeshSDF(v, faces), grid), expected, [device_backend.tensor(vertices)]
    )


def test_voxels_of_the_cube(backend):
    grid = Grid(-0.5, 1.5, (9, 9, 9))
    distances, (vertices, faces) = box_distance(grid.points()), cube()
    assert torch.equal(voxelize(backend.tensor(vertices), faces, grid).cpu(), distances <= 0)
    assert torch.equal(voxelize(backend.tensor(vertices), faces, grid, mode="surface").cpu(), distances == 0)
    # A face on the border between two cells touches both.
    assert voxelize(backend.tensor(vertices + 0.125), faces, grid, mode="surface").sum() == 6**3 - 2**3


@pytest.mark.parametrize("seed", range(4))
def test_surface_voxels_lie_between_two_bounds(backend, seed):
    torch.manual_seed(seed)
    vertices, grid = torch.randn(2, 12, 3), Grid((-1, -2, -1), (1, 1, 2), (14, 9, 17))
    faces = torch.tensor([[0, 1, 2], [3, 4, 5], [6, 7, 7], [8, 8, 8]])
    marked = voxelize(backend.tensor(vertices), faces, grid, mode="surface").cpu()
    # Dense samples of the faces mark the cells that they fall in, and come close to every marked cell.
    weights = torch.cartesian_prod(*[torch.linspace(0, 1, 200)] * 2)
    weights = torch.cat([weights, 1 - weights.sum(1, keepdim=True)], dim=1)[weights.sum(1) <= 1]
    for item in range(2):
        cells = ((weights @ vertices[item, faces]).view(-1, 3) - torch.tensor(grid.lower)) / torch.tensor(
            grid.spacing
        )
        inside = cells[((cells > -0.5) & (cells < torch.tensor(grid.shape) - 0.5)).all(1)].round().long()
        assert marked[item][tuple(inside.T)].all()
        assert torch.cdist(marked[item].nonzero().float(), cells, p=torch.inf).amin(1).max() < 0.6


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Grid(1, 0, (3, 3)), ValueError, "below upper"),
        (lambda: Grid(0, float("nan"), (3, 3)), ValueError, "finite"),
        (lambda: Grid((0, 0), (1, 1, 1), 3), ValueError, "equally many"),
        (lambda: Grid(0, 1, (3, 0)), ValueError, "shape"),
        (lambda: Grid(0, 1, (3, 2.5)), TypeError, "integer"),
        (
            lambda: sample_grid(lambda p: p, Grid(0, 1, (3, 3))),
            ValueError,
            r"must return shape \(\.\.\., 9\).*\(9, 2\)",
        ),
        (lambda: sample_grid(MeshSDF(*cube()), Grid(0, 1, (3, 3))), ValueError, "3 axes"),
        (lambda: sample_grid(MeshSDF(*cube()), Grid(0, 1, (10**5,) * 3)), MemoryError, "4,000,000.0 GB"),
        (lambda: voxelize(*cube(), Grid(0, 1, (10**5,) * 3), mode="surface"), MemoryError, "100000"),
        (lambda: voxelize(*cube(), Grid(0, 1, (3,) * 3), mode="shell"), ValueError, "mode"),
    ],
)
def test_bad_input(call, error, message):
    with pytest.raises(error, match=message):
        call()
