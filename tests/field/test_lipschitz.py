"""extract_surface with a bound: the dense mesh if it is true, and an error if the samples show it false."""

import math

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import geomops
from geomops import Grid, MeshSDF, extract_surface, marching_cubes
from geomops.ops.field.steep_pairs import find_steep_pairs
from geomops.shapes import blob
from tests.field.surface_checks import assert_same_mesh, counted, distance
from tests.support import assert_close


@pytest.mark.parametrize("shape", [(33, 33, 33), (70, 37, 50), (2, 2, 2), (3, 90, 2)], ids=str)
@pytest.mark.parametrize(("level", "lipschitz"), [(0, 1), (0.1, 2.5), (-5, 1)])
def test_a_true_bound_gives_the_dense_mesh(device_backend, shape, level, lipschitz):
    vertices, faces = blob(2)
    sdf = (
        MeshSDF(vertices, faces)
        if device_backend.device == "cpu" and not device_backend.is_gpu
        else lambda p: (p - 0.2).norm(dim=-1) - 0.7
    )
    grid = Grid((-1.3, -0.6, -0.9), (1.4, 1.2, 0.1), shape, device=device_backend.device)
    dense, sparse = (
        extract_surface(sdf, grid, level=level),
        extract_surface(sdf, grid, level=level, lipschitz=lipschitz),
    )
    assert_close(dense, marching_cubes(geomops.sample_grid(sdf, grid), grid, level=level), 0)
    assert_same_mesh(sparse, dense)


class Waits(TorchDispatchMode):
    """Counts the torch ops that would wait for a GPU."""

    count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        masks = op._opname.startswith("index") and isinstance(args[1], list) and args[1][0] is not None
        if masks:
            self.count += args[1][0].dtype == torch.bool
        elif {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(op.tags):
            self.count += 1
        return op(*args, **(kwargs or {}))


def test_the_narrow_band_waits_three_times_per_halving():
    with Waits() as waits:
        extract_surface(lambda p: p.norm(dim=-1) - 0.7, Grid(-1, 1, (128,) * 3), lipschitz=1)
    assert 9 <= waits.count <= 3 * 9 + 12  # From cells of 8 nodes on each axis.


def test_nodes_exactly_on_the_level_with_the_bound_just_met():
    def box(points):
        return points.abs().amax(-1) - 0.5

    grid = Grid(-1, 1, (65, 65, 65))
    assert_close(extract_surface(box, grid, lipschitz=1), extract_surface(box, grid), 0)


BETWEEN_NODES = (0.07, 0.07, 0.07)  # As far as can be from the coarse lattice of 128³ nodes.
FALSE_BOUNDS = {
    "twice a sphere": (lambda p: 2 * distance(p, 0, 0.5), 1),
    "a steep speck": (lambda p: 50 * distance(p, BETWEEN_NODES, 0.02), 1),
    "a clamped logit": (lambda p: (100 * distance(p, 0, 0.5)).clamp(-10, 10), 5),
    "a clamped speck": (lambda p: (1000 * distance(p, BETWEEN_NODES, 0.02)).clamp(-10, 10), 5),
    "a clamped cavity": (lambda p: (-1000 * distance(p, BETWEEN_NODES, 0.02)).clamp(-10, 10), 5),
    "steep only on diagonals": (lambda p: (p - 0.07).abs().sum(1) - 0.05, 1),
    "a steep part": (lambda p: torch.minimum(distance(p, -0.5, 0.3), 6 * distance(p, 0.57, 0.03)), 1),
    # The lattice has a node at 0.638 on each axis, which the part lowers by less than the bound allows.
    "a part that only dents the lattice": (
        lambda p: torch.minimum(distance(p, -0.5, 0.3), 50 * distance(p, 0.669, 0.016)),
        1,
    ),
    "steep only between the lattice's nodes": (
        lambda p: (
            0.7 * distance(p, 0, 0.3)
            + 0.1 * (p.norm(dim=1) > 0.8) * (127 / 16 * math.pi * (p + 1)).sin().square().prod(1)
        ),
        1,
    ),
}


@pytest.mark.parametrize("name", FALSE_BOUNDS)
def test_a_false_bound_raises(device_backend, name):
    (field, lipschitz), grid = FALSE_BOUNDS[name], Grid(-1, 1, (128,) * 3, device=device_backend.device)
    with pytest.raises(ValueError, match=f"faster than lipschitz={lipschitz}"):
        extract_surface(field, grid, lipschitz=lipschitz)


@pytest.mark.parametrize("seed", range(12))
def test_a_bound_that_is_nearly_true_raises_or_gives_the_dense_mesh(seed):
    torch.manual_seed(seed)
    centers, radii = 1.6 * torch.rand(6, 3) - 0.8, 0.03 + 0.3 * torch.rand(6) ** 2
    grid, slope = Grid(-1, 1, torch.randint(40, 70, (3,)).tolist()), 0.8 + 0.1 * seed

    def field(points):
        return (slope * ((points[:, None] - centers).norm(dim=-1) - radii).amin(1)).clamp(-0.1, 0.1)

    try:
        found = extract_surface(field, grid, lipschitz=1)
    except ValueError:
        assert slope > 1
    else:
        assert_close(found, extract_surface(field, grid), 1e-7)


def test_a_surface_that_runs_into_a_discarded_cell_raises(device_backend):
    def pin(points):
        """A ball on a thin rod, which the samples touch only beside the ball."""
        rod = (points[:, 1:] - 3 / 64).abs().sum(1) - 0.005
        return torch.minimum(distance(points, 0, 0.5), rod).clamp_max(0.05)

    with pytest.raises(ValueError, match="faster than"):
        extract_surface(pin, Grid(-1, 1, (129,) * 3, device=device_backend.device), lipschitz=1)


def test_a_true_bound_saves_evaluations_with_and_without_a_surface():
    for level, saving in (0, 30), (-1, 300):
        field = counted(lambda p: distance(p, 0, 0.5))
        faces = extract_surface(field, Grid(-1, 1, (128,) * 3), level=level, lipschitz=1)[1]
        assert (len(faces) > 0) == (level == 0)
        assert field.count < 128**3 / saving


def test_a_bound_gives_the_dense_mesh_beside_undefined_values(device_backend):
    def field(points):
        return torch.where(points.sum(1) > 0.21, math.nan, distance(points, 0, 0.5))

    grid = Grid(-1, 1, (70,) * 3, device=device_backend.device)
    assert_close(extract_surface(field, grid, lipschitz=1), extract_surface(field, grid), 1e-7)


def test_the_error_gives_the_slope():
    with pytest.raises(ValueError, match=r"its slope is at least 3 near \("):
        extract_surface(lambda p: 3 * p[:, 1] - 0.1, Grid(-1, (1, 2, 3), 20), lipschitz=2)


@pytest.mark.parametrize("count", [1, 2, 16, 17, 256, 257, 1500])
@pytest.mark.parametrize(("dtype", "scale"), [(torch.float32, 1e-25), (torch.float64, 1e6)], ids=str)
def test_the_pairs_found_are_those_of_a_test_of_all(backend, threads, count, dtype, scale):
    grid, random = Grid(0, np.array([1, 3, 2]) * scale, (20, 31, 70)), np.random.default_rng(count)
    nodes = random.choice(math.prod(grid.shape), count, replace=False)
    points = np.stack(np.unravel_index(nodes, grid.shape), 1) * grid.spacing
    values = 2 * np.linalg.norm(points - scale, axis=1) + scale * (0.01 * random.normal(size=count) - 1.5)
    values[5::50] = math.nan
    sizes, distances = (
        np.maximum(abs(values)[:, None], abs(values)),
        np.linalg.norm(points[:, None] - points, axis=2),
    )
    excess = (abs(values[:, None] - values) - 2 * distances - 0.001 * sizes) / scale - 0.002
    given = backend.tensor(nodes, torch.int64), backend.tensor(values, dtype)
    first, second = find_steep_pairs(*given, grid, 2, 0.002 * scale, 0.001).cpu().numpy().T
    assert (excess[first, second] > -1e-5).all()
    assert set(first) >= set(np.flatnonzero(((excess > 1e-5) & (sizes == abs(values)[:, None])).any(1)))
    assert len(first) > 0 or count < 256


@pytest.mark.parametrize("seed", range(8))
def test_it_raises_if_and_only_if_two_evaluated_nodes_break_the_bound(seed):
    """The field is a little too steep along one direction, in one place."""
    torch.manual_seed(seed)
    direction, center, seen = torch.nn.functional.normalize(torch.randn(3), dim=0), torch.rand(3) - 0.5, []

    def field(points):
        along = (points - center) @ direction
        seen.append(
            (points, 0.9 * along + 0.03 * seed * along * (-30 * (points - center).square().sum(1)).exp())
        )
        return seen[-1][1]

    try:
        raised = extract_surface(field, Grid(-1, 1, (13, 14, 15)), lipschitz=1) is None
    except ValueError:
        raised = True
    points, values = (torch.cat(parts).double() for parts in zip(*seen, strict=True))
    assert len(points.unique(dim=0)) == len(points)
    assert raised == bool((torch.pdist(values[:, None]) > 1.001 * torch.pdist(points)).any())
