"""The routes that only the CUDA mesh queries take, and a MeshSDF that moves to a GPU or into a graph."""

import math
import weakref

import pytest
import torch

import geomops
from geomops import Grid, MeshSDF, reference
from geomops.shapes import blob
from tests.meshes import box_distance, cube
from tests.messy_meshes import tiled_cube
from tests.rehearsal.device import launches
from tests.support import assert_close, forbid_synchronisation, with_gradients


@pytest.mark.parametrize(
    "shape", [(4096,), (4097,), (20_000,), (65_535,), (65_536,), (33, 2047), (32, 2048), (2, 70_001)], ids=str
)
def test_every_size_of_packet_with_and_without_the_sort(gpu, shape):
    vertices, faces = tiled_cube()
    shifts = torch.arange(math.prod(shape[:-1]), dtype=torch.float32).view(*shape[:-1], 1, 1)
    points = shifts + 1.6 * torch.rand(*shape, 3) - 0.3
    points[..., 5, 0], points[..., 9, 1] = math.nan, 1e4
    found = MeshSDF((vertices + shifts).cuda(), faces)(points.cuda()).cpu()
    torch.testing.assert_close(
        found.double(), box_distance(points.double() - shifts), rtol=2e-7, atol=0, equal_nan=True
    )


@pytest.mark.parametrize("max_distance", [math.inf, 0.01, (math.inf, 0), (0.02, 0.3)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_bricks_of_a_lattice_share_their_walk_and_their_signs(gpu, max_distance, dtype):
    vertices, faces = tiled_cube()
    grid = Grid(-0.31, 1.29, (43, 41, 42))
    found = geomops.sample_grid(MeshSDF(vertices.to("cuda", dtype), faces, max_distance=max_distance), grid)
    inside, outside = max_distance if isinstance(max_distance, tuple) else [max_distance] * 2
    assert_close(found, box_distance(grid.points(dtype=dtype).double()).clamp(-inside, outside), 1e-7)


def test_neighbours_across_an_opening_keep_their_own_signs(gpu):
    vertices, faces = tiled_cube(9)
    grid = Grid((-0.2, -0.2, 0.803), (1.2, 1.2, 1.2), (42, 42, 40))
    found = geomops.sample_grid(MeshSDF(vertices.cuda(), faces[:-128]), grid)
    # The rim lies in a plane, which is just where the box covers half of the view.
    assert torch.equal(found.cpu() < 0, box_distance(grid.points()) < 0)


def test_neighbours_that_every_face_is_nearly_closest_to(gpu):
    vertices, faces = geomops.icosphere(3)
    points = 0.003 * torch.randn(20_000, 3)
    found = MeshSDF(vertices.cuda(), faces)(points.cuda())
    assert_close(found[:60], reference.mesh_sdf(points[:60].double(), vertices.double(), faces), 2e-7)


def test_deterministic_mode_repeats_a_large_query(gpu):
    (vertices, faces), points = blob(2), torch.randn(66_000, 3)
    sdf = MeshSDF(vertices.cuda(), faces)

    def run():
        return with_gradients(lambda p, v: sdf.update(v)(p), [points.cuda(), vertices.cuda()])

    usual = run()
    torch.use_deterministic_algorithms(True)
    try:
        first, second = run(), run()
    finally:
        torch.use_deterministic_algorithms(False)
    assert_close(first, second, 0)
    assert_close(usual, first)


@pytest.mark.parametrize("width", [1, 1e-2, 1e-4])
@pytest.mark.parametrize("height", [1e-5, 1, 1e3, 1e5])
@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
def test_each_float32_result_is_right_to_its_last_bits(backend, width, height, scale):
    turn = torch.linalg.qr(torch.randn(3, 3, dtype=torch.float64))[0]
    corners = torch.tensor([[0, 0, 0], [1, 0, 0], [0.3, width, 0]], dtype=torch.float64)
    above = (torch.rand(300, 3, dtype=torch.float64) * 1.6 - 0.3) * torch.tensor(
        [1, width, 0]
    ) + height * torch.eye(3)[2]
    points, vertices = (((x @ turn + 0.1) * scale).float() for x in (above, corners))
    found = geomops.closest_points(
        backend.tensor(points), backend.tensor(vertices), [[0, 1, 2]], signed=False
    )
    exact = reference.closest_points(
        points.double(), vertices.double(), torch.tensor([[0, 1, 2]]), signed=False
    )
    assert (found.distance.cpu() / exact.distance - 1).abs().max() < 2e-7
    assert (found.gradient.cpu() - exact.gradient).abs().max() < 3e-7
    if height / width < 1e4:  # Beyond that, the reference's own weights are not this accurate.
        assert (found.barycentric.cpu() - exact.barycentric).abs().max() < 3e-7


class Collider(geomops.nn.PreparedModule):
    def __init__(self, holder):
        super().__init__()
        vertices, faces = cube()
        self.vertices = {"parameter": torch.nn.Parameter, "buffer": torch.nn.Buffer, "tensor": torch.clone}[
            holder
        ](vertices)
        self.sdf = MeshSDF(self.vertices, faces)

    def forward(self, points):
        return self.sdf(points)


def traced_results(module, points):
    torch.compiler.reset()
    return torch.compile(module, fullgraph=True, backend="aot_eager")(points), torch.func.vmap(module)(points)


@pytest.mark.parametrize("holder", ["parameter", "buffer", "tensor"])
def test_a_field_moves_with_its_module(gpu, holder):
    module, points = Collider(holder).cuda(), torch.randn(2, 9, 3)
    on_gpu = points.cuda()
    with forbid_synchronisation():
        torch.func.vmap(module)(on_gpu)
    assert_close(traced_results(module, on_gpu), [box_distance(points)] * 2)
    if holder != "tensor":
        module.vertices.detach().add_(1)
        assert_close(module(on_gpu), box_distance(points - 1))


def test_traced_code_follows_a_parameter_that_a_plain_module_moved(gpu):
    module, points = torch.nn.Module(), torch.randn(2, 9, 3)
    module.vertices = torch.nn.Parameter(cube()[0])
    module.sdf = MeshSDF(module.vertices, cube()[1])
    module.cuda()
    assert_close(traced_results(lambda p: module.sdf(p), points.cuda()), [box_distance(points)] * 2)


@pytest.mark.parametrize("captured", [False, True])
def test_a_refit_frees_only_geometry_that_no_graph_reads(rehearsed, monkeypatch, captured):
    vertices, faces = cube()
    sdf, points = MeshSDF(vertices.cuda(), faces), torch.randn(9, 3).cuda()
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: captured)
        sdf(points)
    geometry = weakref.ref(sdf._for_distances.geometry)
    sdf.update(2 * sdf.vertices)
    assert (geometry() is not None) == captured


def test_a_graph_outlives_refits_and_the_list_of_its_meshes(gpu):
    vertices, faces = tiled_cube()
    vertices, points = vertices.cuda(), torch.randn(2, 40_000, 3, device="cuda")
    sdf, pack = MeshSDF(vertices, faces), MeshSDF.pack([(vertices + 1, faces), (vertices, faces)])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = sdf(points), pack(points, mesh_index=[1, 1])
    size = sdf._for_distances.geometry.shape
    for shift in 0, 0.5:
        sdf.update(vertices * 2)
        litter = [torch.zeros(size, dtype=torch.uint8, device="cuda") for _ in range(4)]
        vertices += shift
        graph.replay()
        assert_close(found, [box_distance(points - shift)] * 2)
        assert not any(x.any() for x in litter)


def test_a_list_of_meshes_does_not_wait_for_the_card(card):
    pack = MeshSDF.pack([cube(), cube()]).to("cuda")
    points, busy = torch.randn(3, 9, 3, device="cuda"), torch.cuda.Event()
    pack(points, mesh_index=[1, 0, 1])
    torch.cuda._sleep(10**9)
    busy.record()
    pack(points, mesh_index=[1, 0, 1])
    assert not busy.query()


@pytest.mark.parametrize("query", ["__call__", "closest", "winding_number", "cast_rays"])
@pytest.mark.parametrize("kind", ["batch", "pack"])
def test_batches_and_packs_take_few_launches(rehearsed, query, kind):
    vertices, faces = cube()
    if kind == "pack":
        sdf, options = MeshSDF.pack([(vertices, faces)] * 2).to("cuda"), {"mesh_index": [1, 0]}
    else:
        sdf, options = MeshSDF(vertices.repeat(2, 1, 1).cuda(), faces), {}
    arguments = [torch.randn(2, 9, 3).cuda()] * (2 if query == "cast_rays" else 1)
    with launches() as names, forbid_synchronisation():
        getattr(sdf, query)(*arguments, **options)
    assert len(names) <= 3, names
