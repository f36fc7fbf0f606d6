"""Nearest points, chamfer distance and farthest points, against NumPy's all-pairs answers."""

import copy
import math
import pickle

import numpy as np
import pytest
import torch

import geomops
from tests.support import assert_close, deterministic_algorithms, forbid_synchronisation, with_gradients


def surface(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    points = torch.randn(count, 3, generator=generator, dtype=torch.float64)
    return points / points.norm(dim=-1, keepdim=True) * torch.tensor([1.0, 0.7, 0.4])


def with_outlier(points):
    points[len(points) // 3] = 1e9
    return points


def two_clusters(points):
    points[::2] += 1e5
    return points


SHAPES = {
    "surface": surface,
    "flat": lambda n, seed: surface(n, seed)[:, :2],
    "plane": lambda n, seed: surface(n, seed) * torch.tensor([1.0, 0.0, 1.0]),
    "line": lambda n, seed: surface(n, seed)[:, :1] * torch.tensor([1.0, -2.0, 0.5]),
    "lattice": lambda n, seed: (surface(n, seed) * 6).round() / 10,
    "repeats": lambda n, seed: surface(3, seed)[torch.arange(n) ** 2 % 7 % 3],
    "one point": lambda n, seed: surface(1, seed).expand(n, 3),
    "outlier": lambda n, seed: with_outlier(surface(n, seed)),
    "clusters": lambda n, seed: two_clusters(surface(n, seed)),
    "apart": lambda n, seed: surface(n, seed) + 30 * seed,
    "survey": lambda n, seed: surface(n, seed) + torch.tensor([4.5e5, 5.4e6, 300.0]),
}


def all_squares(points, cloud):
    """(P, N), in the precision of the inputs."""
    points, cloud = points.detach().cpu().numpy(), cloud.detach().cpu().numpy()
    return sum(np.subtract.outer(points[:, axis], cloud[:, axis]) ** 2 for axis in range(points.shape[1]))


def assert_nearest(found, points, cloud):
    squares, k = all_squares(points, cloud), found.index.shape[-1]
    index = squares.argmin(1)[:, None] if k == 1 else np.argsort(squares, kind="stable")[:, :k]
    assert np.array_equal(found.index.cpu(), index)
    assert np.array_equal(found.distance.detach().cpu(), np.sqrt(np.take_along_axis(squares, index, 1)))


def expected_chamfer(a, b, power=1.0):
    squares = all_squares(a, b).astype(np.float64)
    return (squares.min(0) ** power).mean() + (squares.min(1) ** power).mean()


def plain_farthest(cloud, count, start=0):
    chosen, nearest = [start], np.inf
    while len(chosen) < count:
        nearest = np.minimum(nearest, all_squares(cloud[chosen[-1], None], cloud)[0])
        chosen.append(int(nearest.argmax()))
    return chosen


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_kind_of_cloud_gives_the_exact_answer(backend, shape, dtype):
    points, cloud = (SHAPES[shape](n, seed).to(backend.device, dtype) for n, seed in ((700, 0), (2300, 1)))
    assert_nearest(geomops.nearest_points(points, cloud), points, cloud)
    assert_nearest(geomops.nearest_points(points[:60], cloud, 40), points[:60], cloud)
    assert_nearest(geomops.nearest_points(cloud[:60], cloud, 7), cloud[:60], cloud)
    assert_close(geomops.chamfer_distance(points, cloud), expected_chamfer(points, cloud), 1e-6)
    assert geomops.farthest_points(cloud, 100, start=5).tolist() == plain_farthest(cloud, 100, 5)


@pytest.mark.small
@pytest.mark.parametrize("size", [1, 2, 31, 32, 33, 1024, 1025, 2048, 2049, 8192, 8193, 32768, 32769])
def test_sizes_on_both_sides_of_each_level(backend, size):
    points, cloud = backend.tensor(surface(70, 1) * 1.1), backend.tensor(surface(size))
    assert_nearest(geomops.nearest_points(points, cloud), points, cloud)
    assert_nearest(geomops.nearest_points(cloud, points), cloud, points)
    assert_nearest(geomops.nearest_points(points[:9], cloud, min(size, 5)), points[:9], cloud)
    assert_close(
        geomops.chamfer_distance(cloud, points, squared=False), expected_chamfer(cloud, points, 0.5), 1e-6
    )
    assert geomops.farthest_points(cloud, min(size, 33)).tolist() == plain_farthest(cloud, min(size, 33))


@pytest.mark.parametrize("shape", ["surface", "lattice", "flat"])
@pytest.mark.parametrize("count", [1, 24, 25])
def test_a_few_queries_search_a_cloud_that_is_not_sorted(fast_backend, shape, count):
    points, cloud = (fast_backend.tensor(SHAPES[shape](n, seed)) for n, seed in ((count, 0), (1100, 1)))
    for k, length in (1, 1100), (1, 1030), (40, 1030):
        assert_nearest(geomops.nearest_points(points, cloud, k, lengths=length), points, cloud[:length])


def test_a_million_points(device_backend, threads):
    cloud = device_backend.tensor(surface(2**20 + 1))
    points, tree = device_backend.tensor(surface(6, 1) * 1.01), geomops.PointTree(cloud)
    assert_nearest(geomops.nearest_points(points, tree), points, cloud)
    assert geomops.farthest_points(tree, 4).tolist() == plain_farthest(cloud, 4)


@pytest.mark.parametrize("apart", [0, 0.5, 40])
def test_dense_clouds(backend, threads, apart):
    a, b = backend.tensor(surface(40_000) + apart), backend.tensor(surface(35_000, 1))
    found, some = geomops.nearest_points(a, b), slice(None, None, 197)
    assert_nearest(geomops.Neighbors(found.distance[some], found.index[some]), a[some], b)


@pytest.mark.small
@pytest.mark.parametrize("k", [2, 4, 5, 8, 9, 16, 17, 31, 32, 33, 64, 65, 150])
def test_any_number_of_neighbours(backend, k):
    points, cloud = (backend.tensor(SHAPES["lattice"](n, seed)) for n, seed in ((40, 0), (150, 1)))
    assert_nearest(geomops.nearest_points(points, cloud, k), points, cloud)


def test_distances_that_overflow_tie_by_index(backend):
    cloud = backend.tensor(surface(100) * 1e30)
    found = geomops.nearest_points(cloud[50:51], cloud, 3)
    assert found.index.tolist() == [[50, 0, 1]] and found.distance.tolist() == [[0, math.inf, math.inf]]
    assert geomops.farthest_points(cloud, 4, start=2).tolist() == [2, 0, 1, 3]


@pytest.mark.small
@pytest.mark.parametrize(
    "batches", [((2, 1, 3), (4, 1)), ((), (3,)), ((3,), ()), ((2, 3), (2, 3)), ((1,), (2, 2))]
)
def test_batches_broadcast(device_backend, batches):
    a, b = (
        torch.randn(*batch, n, 3).to(device_backend.device)
        for batch, n in zip(batches, (37, 45), strict=True)
    )
    batch = torch.broadcast_shapes(*batches)
    found, each = geomops.nearest_points(a, b, 2), geomops.chamfer_distance(a, b, reduction="none")
    for item in np.ndindex(*batch):
        one, other = a.expand(*batch, -1, -1)[item], b.expand(*batch, -1, -1)[item]
        assert_nearest(geomops.Neighbors(found.distance[item], found.index[item]), one, other)
        assert_close(each[item], expected_chamfer(one, other))
    assert_close(geomops.chamfer_distance(a, b), each.mean())
    for call in geomops.nearest_points, geomops.chamfer_distance:
        expanded = with_gradients(lambda *x, call=call: call(*(y.expand(*batch, -1, -1) for y in x)), [a, b])
        assert_close(with_gradients(call, [a, b]), expanded)


@pytest.mark.small
@pytest.mark.parametrize("prepared", [False, True])
def test_rows_beyond_a_length_may_hold_anything(device_backend, prepared):
    a_lengths, b_lengths = [50, 1, 33], [4, 2100, 64]
    a, b = torch.randn(3, 50, 3), torch.randn(3, 2100, 3)
    for i in range(3):
        a[i, a_lengths[i] :], b[i, b_lengths[i] :] = math.nan, (math.inf, 0, 0.0)[i]
    a, b = device_backend.tensor(a, grad=True), device_backend.tensor(b, grad=True)
    cloud, lengths = (geomops.PointTree(b, lengths=b_lengths), None) if prepared else (b, b_lengths)
    found, chosen = (
        geomops.nearest_points(a, cloud, 4, lengths=lengths),
        geomops.farthest_points(cloud, 4, lengths=lengths),
    )
    loss = geomops.chamfer_distance(a, cloud, a_lengths=torch.tensor(a_lengths).int(), b_lengths=lengths)
    expected = 0
    for i, (n, m) in enumerate(zip(a_lengths, b_lengths, strict=True)):
        assert_nearest(geomops.Neighbors(found.distance[i, :n], found.index[i, :n]), a[i, :n], b[i, :m])
        assert chosen[i].tolist() == plain_farthest(b[i, :m], 4)
        squares = (a[i, :n, None] - b[i, :m]).square().sum(-1)
        expected += (squares.amin(0).mean() + squares.amin(1).mean()) / 3
    assert_close(loss, expected)
    assert_close(torch.autograd.grad(loss, (a, b)), torch.autograd.grad(expected, (a, b)))


@pytest.mark.small
@pytest.mark.parametrize("k", [1, 3])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_bad_query_spoils_only_its_own_row(backend, k, bad):
    points, cloud = backend.tensor(surface(200)), backend.tensor(surface(300, 1), grad=True)
    spoiled = torch.arange(200, device=backend.device) % 3 == 1
    points[spoiled, 1] = bad
    found = geomops.nearest_points(points.requires_grad_(), cloud, k)
    assert found.distance[spoiled].isnan().all() and (found.index[spoiled] == -1).all()
    assert_nearest(
        geomops.Neighbors(found.distance[~spoiled], found.index[~spoiled]), points[~spoiled], cloud
    )
    mine = torch.autograd.grad(found.distance.nansum(), (points, cloud))
    clean = torch.autograd.grad(
        geomops.nearest_points(points[~spoiled], cloud, k).distance.sum(), (points, cloud)
    )
    assert_close(mine, clean)


@pytest.mark.parametrize("api", [geomops, geomops.reference], ids=["kernel", "reference"])
def test_a_bad_cloud_spoils_only_its_own_batch_item(device_backend, api):
    points, cloud = device_backend.tensor(torch.randn(5, 3)), device_backend.tensor(torch.randn(2, 1500, 3))
    cloud[0, 1234, 2] = math.nan
    found = api.nearest_points(points, cloud)
    assert found.distance[0].isnan().all() and (found.index[0] == -1).all()
    assert_nearest(geomops.Neighbors(found.distance[1], found.index[1]), points, cloud[1])
    assert api.chamfer_distance(points, cloud, reduction="none").isnan().tolist() == [True, False]
    assert api.farthest_points(cloud, 3).tolist() == [[-1] * 3, plain_farthest(cloud[1], 3)]
    # Loss scaling looks for NaN in the gradients.
    assert geomops.chamfer_distance(points.requires_grad_(), cloud).isnan()
    assert torch.autograd.grad(geomops.chamfer_distance(points, cloud), points)[0].isnan().all()
    with pytest.raises(ValueError, match="cloud must be finite, but point 1234"):
        geomops.PointTree(cloud)


@pytest.mark.parametrize("ndim", [2, 3])
def test_the_references_agree_with_numpy(ndim):
    a, b = torch.randn(2, 3, 20, ndim), torch.randn(30, ndim)
    found, squares = geomops.reference.nearest_points(a[0, 0], b, 4), all_squares(a[0, 0], b)
    assert np.array_equal(found.index, squares.argsort()[:, :4])
    assert_close(found.distance.square(), np.sort(squares)[:, :4], 1e-6)
    assert geomops.reference.farthest_points(b, 9, start=3).tolist() == plain_farthest(b, 9, 3)
    expected = np.mean([expected_chamfer(one, b) for one in a.flatten(0, 1)])
    assert_close(geomops.reference.chamfer_distance(a, b), expected)


def test_the_gradient_is_zero_at_zero_distance(backend):
    cloud = backend.tensor(surface(50), grad=True)
    for loss in (
        geomops.nearest_points(cloud, cloud).distance.sum(),
        geomops.chamfer_distance(cloud, cloud, squared=False),
    ):
        assert loss == 0 and not torch.autograd.grad(loss, cloud)[0].any()
    assert not torch.func.jacfwd(lambda x: geomops.nearest_points(x, cloud.detach()).distance)(cloud).any()


def test_a_bad_length_raises_on_cpu_and_gives_nan_on_a_gpu(device_backend):
    cloud = device_backend.tensor(torch.randn(2, 40, 3))
    calls = {
        "lengths": lambda lengths: geomops.nearest_points(cloud, cloud, 3, lengths=lengths).distance,
        "a_lengths": lambda lengths: geomops.chamfer_distance(
            cloud, cloud, a_lengths=lengths, reduction="none"
        ),
        "b_lengths": lambda lengths: geomops.chamfer_distance(
            cloud, cloud, b_lengths=lengths, reduction="none"
        ),
        "count, lengths": lambda lengths: geomops.farthest_points(cloud, 3, lengths=lengths).float().sqrt(),
    }
    for name, call in calls.items():
        for bad in -1, 0, 41, 2**40, *([] if "_" in name else [2]):
            lengths = torch.tensor([30, bad], device=device_backend.device)
            if device_backend.is_gpu:
                result = call(lengths)
                assert result[0].isfinite().all() and result[1].isnan().all()
            else:
                with pytest.raises(ValueError, match=f"{name} must be .* 40 rows .* got {bad}"):
                    call(lengths)


CLOUD = torch.zeros(4, 3)


@pytest.mark.parametrize("api", [geomops, geomops.reference], ids=["kernel", "reference"])
@pytest.mark.parametrize(
    ("name", "arguments", "options", "error", "message"),
    [
        ("nearest_points", (CLOUD, CLOUD, 5), {}, ValueError, "k must be from 1 to the 4 points"),
        ("nearest_points", (CLOUD, CLOUD, 0), {}, ValueError, "k must be"),
        ("nearest_points", (CLOUD, CLOUD, 1.0), {}, TypeError, "k must be an integer"),
        ("nearest_points", (CLOUD, CLOUD[:0]), {}, ValueError, "cloud is empty"),
        ("nearest_points", (CLOUD[0], CLOUD), {}, ValueError, "points must have shape"),
        ("nearest_points", (CLOUD[:, :2], CLOUD), {}, ValueError, "points has 2 coordinates"),
        ("nearest_points", (CLOUD.double(), CLOUD), {}, TypeError, "points is torch.float64"),
        ("nearest_points", (CLOUD, CLOUD.numpy()), {}, TypeError, "cloud must be a torch.Tensor"),
        ("nearest_points", (CLOUD, CLOUD), {"lengths": [1, 2]}, ValueError, "lengths must broadcast"),
        ("nearest_points", (CLOUD, CLOUD), {"lengths": 2.0}, TypeError, "lengths must hold integers"),
        ("chamfer_distance", (CLOUD[:0], CLOUD), {}, ValueError, "a is empty"),
        ("chamfer_distance", (CLOUD, CLOUD[:0]), {}, ValueError, "b is empty"),
        ("chamfer_distance", (CLOUD, CLOUD.double()), {}, TypeError, "b is torch.float64"),
        ("chamfer_distance", (CLOUD.expand(2, 4, 3), CLOUD.expand(3, 4, 3)), {}, ValueError, "broadcast"),
        ("chamfer_distance", (CLOUD, CLOUD), {"reduction": "sum"}, ValueError, "reduction must be"),
        ("farthest_points", (CLOUD, 5), {}, ValueError, "count must be from 0 to the 4 points"),
        ("farthest_points", (CLOUD, 2), {"start": 4}, ValueError, "start must be one of the 4 rows"),
        ("farthest_points", (CLOUD, 2), {"start": torch.ones(())}, TypeError, "start must hold integers"),
    ],
)
def test_errors_name_the_argument(api, name, arguments, options, error, message):
    with pytest.raises(error, match=message):
        getattr(api, name)(*arguments, **options)


def test_errors_of_trees_and_lengths():
    for call, message in (
        (lambda: geomops.nearest_points(CLOUD, geomops.PointTree(CLOUD), lengths=2), "own lengths"),
        (lambda: geomops.PointTree(CLOUD, lengths=5), "lengths must be from 1 to the 4 rows"),
        (lambda: geomops.PointTree(torch.zeros(4, 4)), "cloud must have shape"),
        (lambda: geomops.farthest_points(CLOUD, 2, start=3, lengths=2), "start must be one of the 2"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_no_queries_and_no_samples(device_backend):
    cloud = device_backend.tensor(surface(40), grad=True)
    found = geomops.nearest_points(cloud[:0], cloud, 2)
    assert found.index.shape == (0, 2) and not torch.autograd.grad(found.distance.sum(), cloud)[0].any()
    assert geomops.farthest_points(cloud, 0).shape == (0,)
    assert geomops.farthest_points(cloud.expand(0, -1, -1), 3).shape == (0, 3)


def test_a_tree_keeps_its_points_and_passes_gradients_on(device_backend):
    points, cloud = device_backend.tensor(surface(60)), device_backend.tensor(surface(90, 1), grad=True)
    tree, expected = geomops.PointTree(cloud), geomops.chamfer_distance(points, cloud)
    for _ in range(2):
        found = torch.autograd.grad(geomops.chamfer_distance(points, tree), cloud)
        assert_close(found, torch.autograd.grad(expected, cloud, retain_graph=True))
    cloud.detach().zero_()
    for same in tree, copy.deepcopy(tree), pickle.loads(pickle.dumps(tree)), tree.to("cpu").to(tree.device):
        assert_close(geomops.chamfer_distance(same, geomops.PointTree(points)), expected)


def test_a_tree_serves_the_other_device(device_backend):
    points, cloud = surface(50), surface(3000, 1)
    tree = geomops.PointTree(cloud)
    found = geomops.nearest_points(points.to(device_backend.device), tree.to(device_backend.device))
    assert_nearest(found, points, cloud)
    tree = geomops.PointTree(cloud.to(device_backend.device)).to("cpu")
    assert_nearest(geomops.nearest_points(points, tree, 2), points, cloud)


def test_farthest_points_take_a_start_for_each_cloud_and_can_be_traced(device_backend):
    cloud = device_backend.tensor(torch.randn(3, 100, 2), grad=True)
    start = torch.tensor([7, 0, 99], device=cloud.device)
    expected = [plain_farthest(cloud[i], 100, int(start[i])) for i in range(3)]

    def sample(cloud, start, api=geomops):
        return api.farthest_points(cloud, 100, start=start)

    compiled = torch.compile(sample, fullgraph=True, backend="aot_eager")
    for call in sample, torch.func.vmap(sample), compiled, lambda *x: sample(*x, geomops.reference):
        assert call(cloud, start).tolist() == expected
    torch.library.opcheck(torch.ops.geomops.farthest_points, (cloud.detach(), None, None, start, 0, 5))


def test_deterministic_mode_gives_the_same_gradients(device_backend):
    inputs = [device_backend.tensor(torch.randn(shape)) for shape in ((3, 300, 3), (40, 3))]
    for call in (
        lambda a, b: geomops.nearest_points(a, b, 3),
        lambda a, b: geomops.chamfer_distance(a, b, b_lengths=33),
    ):
        expected = with_gradients(call, inputs)
        with deterministic_algorithms():
            assert_close(with_gradients(call, inputs), expected)


def test_nothing_waits_for_the_gpu(gpu):
    points, cloud = gpu.tensor(torch.randn(2, 50, 3), grad=True), gpu.tensor(torch.randn(2, 9000, 3))
    with forbid_synchronisation():
        loss = geomops.chamfer_distance(points, cloud, b_lengths=[9000, 70])
        loss.backward()
        chosen = geomops.farthest_points(cloud, 5, start=torch.tensor([3, 4]), lengths=70)
    assert_close(2 * loss, expected_chamfer(points[0], cloud[0]) + expected_chamfer(points[1], cloud[1, :70]))
    assert chosen[1].tolist() == plain_farthest(cloud[1, :70], 5, 4)
    with pytest.raises(ValueError, match="lengths must be from 3 to the 9000 rows of the cloud, got 2"):
        geomops.nearest_points(points, cloud, 3, lengths=[5, 2])


def test_lengths_on_another_device_are_named(gpu):
    with pytest.raises(ValueError, match=r"lengths is on cuda.*cloud is on cpu"):
        geomops.PointTree(CLOUD, lengths=torch.tensor(2, device=gpu.device))


def test_compiled_calls_take_any_size_with_lengths_and_trees():
    tree = geomops.PointTree(surface(100).expand(2, -1, -1), lengths=[100, 60])

    def loss(points, tree):
        nearest = geomops.nearest_points(points, tree, 2).distance.sum()
        return nearest + geomops.chamfer_distance(points, tree, a_lengths=[20, 30])

    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for size in 40, 1500:
        points = torch.randn(2, size, 3, dtype=torch.float64)
        assert_close(*(with_gradients(lambda x, f=f: f(x, tree), [points]) for f in (compiled, loss)))


@pytest.mark.small
def test_a_corrupt_tree_never_crashes(device_backend):
    cloud = device_backend.tensor(surface(1500))
    tree = geomops.PointTree(cloud).tree
    for value in 2**31 - 1, 2**30, 0:
        spoiled = tree.masked_fill(torch.rand(tree.shape, device=tree.device) < 0.4, value)
        assert torch.ops.geomops.farthest_points(cloud, None, spoiled, None, 0, 20).max() < 1500
        assert torch.ops.geomops.nearest_points(cloud[:40], cloud, None, spoiled, 1)[1].cpu().shape == (40, 1)


def test_a_point_that_is_the_neighbour_of_very_many_keeps_its_digits(fast_backend, threads):
    points = fast_backend.tensor([[0.3, 0.4]]).expand(200_000, 2)
    cloud = fast_backend.tensor([[9, 9], [0, 0]], grad=True)
    (gradient,) = torch.autograd.grad(geomops.nearest_points(points, cloud).distance.mean(), cloud)
    assert_close(gradient, [[0, 0], [-0.6, -0.8]], 2e-4 if fast_backend.is_gpu else 1e-6)
