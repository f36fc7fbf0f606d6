import copy
import math
import pickle

import pytest
import torch

import geomops
from geomops import LaplacianSolver, Topology, reference
from geomops.ops.sparse import factored_solve
from tests.meshes import bowl, cube, joined, sheet
from tests.support import assert_close

from .meshes import KINDS, for_meshes, named_mesh

pytest.importorskip("qdldl")
sparse = pytest.importorskip("scipy.sparse")


def direct_solve(vertices, faces, strength, weights, fixed, b):
    """By SciPy in float64, from the textbook formulas and with rows of the identity where fixed."""
    count, corners = len(vertices), vertices.double()[faces]
    u, v = corners.roll(-1, 1) - corners, corners.roll(1, 1) - corners
    doubled = torch.linalg.cross(u, v).norm(dim=-1)
    halves = torch.where(doubled > 0, (u * v).sum(-1) / doubled / 2, 0)
    ends = faces.roll(-1, 1).flatten().numpy(), faces.roll(1, 1).flatten().numpy()
    entries = halves.flatten().numpy() if weights == "cotangent" else ends[0] != ends[1]
    adjacency = sparse.csr_array((entries, ends), (count, count))
    adjacency = (adjacency + adjacency.T).astype(float)
    mass = torch.ones(count, dtype=torch.float64)
    if weights == "cotangent":
        areas = torch.zeros_like(mass).index_add(0, faces.flatten(), doubled.flatten())
        mass[areas > 0] = areas[areas > 0] / areas[areas > 0].mean()
    free = torch.ones_like(mass)
    free[fixed], mass[fixed] = 0, 1
    laplacian = sparse.diags_array(adjacency.sum(1)) - adjacency
    system = sparse.diags_array(mass.numpy()) + strength * sparse.diags_array(free.numpy()) @ laplacian
    columns = b.double().movedim(-2, 0)
    x = sparse.linalg.splu(system.tocsc()).solve((mass[:, None] * columns.flatten(1)).numpy())
    return torch.from_numpy(x).view(columns.shape).movedim(0, -2)


def rough_sphere(level):
    vertices, faces = geomops.icosphere(level, dtype=torch.float64)
    return vertices + 0.2 / 2**level * torch.randn_like(vertices), faces


def slivers():
    vertices, faces = sheet(12, 12, torch.float64)
    vertices[::5, 0] += 0.999
    return vertices, faces


def soup():
    """Random triples: not a manifold, and with much fill. One face repeats, and one has no area."""
    faces = torch.rand(150, 60).argsort(1)[:, :3]
    return torch.randn(62, 3, dtype=torch.float64), torch.cat([faces, faces[:1], torch.tensor([[60, 60, 5]])])


def strip():
    return sheet(700, 2, torch.float64)


MESHES = {
    "closed": lambda: rough_sphere(3),
    "open": bowl,
    "parts": lambda: joined(bowl(), cube(torch.float64), rough_sphere(2)),
    "slivers": slivers,
    "soup": soup,
    "strip": strip,
}


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("weights", ["uniform", "cotangent"])
def test_against_a_direct_solve(backend, mesh, weights):
    vertices, faces = MESHES[mesh]()
    b = torch.stack([vertices, torch.randn_like(vertices)]).float()
    for strength, fixed in (0.01, []), (1000, []), (30, torch.randint(len(vertices), (9,)).tolist()):
        solver = LaplacianSolver(faces, strength, weights=weights, vertices=vertices, fixed=fixed).to(
            backend.device
        )
        expected = direct_solve(vertices, faces, strength, weights, fixed, b)
        assert_close(solver(b.double().to(backend.device)).unbind(), expected, 1e-8)
        found = solver(b.to(backend.device))
        assert_close(found.unbind(), expected, 1e-4)
        assert torch.equal(found[:, fixed].cpu(), b[:, fixed])
        if len(vertices) < 100 or not backend.is_rehearsal:  # Triton's interpreter is slow.
            assert_close(solver.inverse(expected.to(backend.device)), b, 1e-6)


@for_meshes(*KINDS, "makehuman_body.obj", "fixed_top.ply", "cycloidal.ply")
@pytest.mark.parametrize("weights", ["uniform", "cotangent"])
def test_meshes_as_files_hold_them(fast_backend, name, weights):
    vertices, faces = named_mesh(name)
    b = torch.stack([vertices, torch.randn_like(vertices)])
    solver = LaplacianSolver(faces, 1000, weights=weights, vertices=vertices.to(fast_backend.device))
    assert_close(
        solver(b.to(fast_backend.device)).unbind(), direct_solve(vertices, faces, 1000, weights, [], b), 1e-4
    )


@pytest.mark.parametrize("shape", [(1, 1), (1, 4), (1, 12), (13, 1), (5, 7), (2, 50)])
def test_any_number_of_columns(backend, threads, shape, monkeypatch):
    vertices, faces = rough_sphere(2)
    monkeypatch.setattr(factored_solve, "SCRATCH_LIMIT", 20_000)
    b = torch.randn(shape[0], len(vertices), shape[1])
    found = LaplacianSolver(faces.to(backend.device), 5)(b.to(backend.device))
    assert_close(found, direct_solve(vertices, faces, 5, "uniform", [], b))


def test_a_graph_too_dense_for_one_front(device_backend):
    """On a complete graph, the mean stays and the rest shrinks by 1 + strength · V."""
    count = 700
    solver = LaplacianSolver(Topology.from_edges(torch.combinations(torch.arange(count))), 0.01)
    b = torch.randn(count, 3)
    found = solver.to(device_backend.device)(b.to(device_backend.device))
    assert_close(found, b.mean(0) + (b - b.mean(0)) / 8)


def test_nothing_to_solve(device_backend):
    vertices, faces = cube()
    b, faces = device_backend.tensor(vertices), faces.to(device_backend.device)
    for solver in (
        LaplacianSolver(faces, 0),
        LaplacianSolver(faces, 9, fixed=range(8)),
        LaplacianSolver(Topology(faces[:0], 8), 9),
    ):
        assert torch.equal(solver(b), b)
        assert torch.equal(solver.inverse(b), b)
        assert solver(b[:, :0]).shape == (8, 0)
    assert LaplacianSolver(faces[:0], 1)(b[:0]).shape == (0, 3)


def test_nan_stays_in_its_column_and_its_part(device_backend):
    vertices, faces = joined(cube(), cube())
    vertices[2, 1] = math.nan
    spoiled = LaplacianSolver(faces.to(device_backend.device), 3)(device_backend.tensor(vertices)).isnan()
    assert spoiled.nonzero().tolist() == [[vertex, 1] for vertex in range(8)]


def test_a_solver_keeps_its_own_copy_of_its_sources():
    vertices, faces = bowl()
    fixed = torch.tensor([3, 4], dtype=torch.int32)
    solver = LaplacianSolver(faces, 4, weights="cotangent", vertices=vertices, fixed=fixed)
    b = torch.randn_like(vertices)
    vertices[:, 0] *= 3
    fixed += 1
    for copied in copy.deepcopy(solver), pickle.loads(pickle.dumps(solver)):
        assert torch.equal(copied(b), solver(b))


VERTICES, FACES = cube()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LaplacianSolver(FACES, -1), "strength must be finite and not negative"),
        (lambda: reference.laplacian_solve(VERTICES, Topology(FACES), -1), "strength must be finite"),
        (lambda: reference.laplacian_solve(VERTICES, Topology(FACES), 1, weights="cot"), "weights must be"),
        (lambda: LaplacianSolver(FACES, math.nan), "strength must be finite"),
        (lambda: LaplacianSolver(FACES, "1"), "strength must be a number"),
        (lambda: LaplacianSolver(FACES, torch.ones((), requires_grad=True)), "strength requires a gradient"),
        (lambda: LaplacianSolver(FACES, 1e18), "singular.*strength 1e\\+18 is too large"),
        (lambda: LaplacianSolver(FACES, 1e308), "singular"),
        (lambda: LaplacianSolver(FACES, 1, weights="cot"), "weights must be one of"),
        (lambda: LaplacianSolver(FACES, 1, weights="cotangent"), "needs vertices"),
        (lambda: LaplacianSolver(FACES, 1, vertices=VERTICES.clone().requires_grad_()), "detach"),
        (lambda: LaplacianSolver(FACES, 1, vertices=VERTICES[None]), r"vertices must have shape \(V, 3\)"),
        (lambda: LaplacianSolver(FACES, 1, vertices=1 / VERTICES), "vertex 0 is"),
        (lambda: LaplacianSolver(FACES, 1, fixed=[8]), "fixed holds the index 8"),
        (lambda: LaplacianSolver(FACES, 1, fixed=[-1]), "fixed holds the negative index"),
        (
            lambda: LaplacianSolver(FACES, 1, fixed=torch.ones(8, dtype=torch.bool)),
            "fixed must hold integers",
        ),
        (lambda: LaplacianSolver(FACES, 1)(VERTICES[:7]), "b has 7 vertices"),
        (lambda: LaplacianSolver(FACES, 1)(VERTICES.to("meta")), "b is on meta, but the solver is on cpu"),
        (lambda: LaplacianSolver(FACES, 1).inverse(VERTICES.long()), "x must be float32"),
    ],
)
@pytest.mark.filterwarnings("ignore:overflow")
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
