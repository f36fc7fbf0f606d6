import math
import pickle

import pytest
import torch

import geomops
from geomops import LaplacianEditor
from geomops.ops.sparse.nearest_rotation import nearest_rotation
from tests.meshes import bowl, cube, joined, sheet
from tests.support import assert_close, with_gradients

pytest.importorskip("qdldl")


def bar(level=3):
    """A long, irregular ellipsoid along x, with the vertices at each end as handles."""
    vertices, faces = geomops.icosphere(level, dtype=torch.float64)
    vertices = (vertices + 0.1 / 2**level * torch.randn_like(vertices)) * torch.tensor([3, 0.6, 0.6])
    return vertices, faces, (vertices[:, 0].abs() > 2.3).nonzero().flatten()


def about_z(angle):
    cosine, sine = math.cos(angle), math.sin(angle)
    return torch.tensor([[cosine, sine, 0], [-sine, cosine, 0], [0, 0, 1]], dtype=torch.float64)


def bent(points, angle):
    return torch.where(points[:, :1] > 0, points @ about_z(angle), points)


def volume(vertices, faces):
    return vertices[faces].det().sum() / 6


def test_the_displacement_bends_least(device_backend):
    """With the gradient of the energy written out densely, and zero at every free vertex."""
    vertices, faces = bowl()
    vertices, handles = vertices[:42] + 0.05 * torch.randn(42, 3), torch.tensor([30, 2, 17, 9])
    topology, positions = geomops.Topology(faces), torch.randn(2, 3, 4, 3, dtype=torch.float64)
    laplacian = geomops.reference.laplacian(
        torch.eye(42).double(), topology, weights="cotangent", normalize=None, vertices=vertices
    )
    energy = laplacian @ (laplacian / geomops.reference.vertex_areas(vertices, topology).unsqueeze(1))
    energy[handles] = torch.eye(42).double()[handles]

    def expected(positions):
        return vertices + energy.inverse()[:, handles] @ (positions - vertices[handles])

    editor = LaplacianEditor(vertices.to(device_backend.device), topology, handles)
    assert_close(
        with_gradients(editor, [positions.to(device_backend.device)]),
        with_gradients(expected, [positions]),
        1e-10,
    )


@pytest.mark.parametrize("steps", [0, 1, 6])
def test_against_libigl(device_backend, steps):
    igl = pytest.importorskip("igl")
    vertices, faces, handles = bar(2)
    positions, mesh = bent(vertices[handles], 1.2), (vertices.numpy(), faces.numpy())
    laplacian = igl.cotmatrix(*mesh).toarray()
    energy = torch.from_numpy(
        laplacian / igl.massmatrix(*mesh, igl.MASSMATRIX_TYPE_BARYCENTRIC).diagonal() @ laplacian
    )
    energy[handles] = torch.eye(len(vertices)).double()[handles]
    expected = (vertices + energy.inverse()[:, handles] @ (positions - vertices[handles])).numpy()
    data = igl.ARAPData()
    data.max_iter = steps
    igl.arap_precomputation(*mesh, 3, handles.int().numpy(), data)
    expected = igl.arap_solve(positions.numpy(), data, expected)
    editor = LaplacianEditor(vertices.to(device_backend.device), faces, handles)
    assert_close(editor(positions.to(device_backend.device), rigid_iterations=steps), expected, 1e-5)


def test_a_turned_limb_keeps_its_volume():
    vertices, faces, handles = bar()
    ends = vertices[handles]
    twisted = torch.where(ends[:, :1] > 0, (ends.roll(-1, 1) @ about_z(math.pi / 2)).roll(1, 1), ends)
    editor = LaplacianEditor(vertices, faces, handles)
    linear, rigid = (
        volume(editor(twisted, rigid_iterations=n), faces) / volume(vertices, faces) for n in (0, 30)
    )
    assert linear < 0.85
    assert 0.95 < rigid < 1.05


def test_a_rigid_motion_of_the_handles_becomes_one_of_the_mesh():
    vertices, faces, handles = bar(2)
    editor, moved = LaplacianEditor(vertices, faces, handles), vertices @ about_z(1) + 5
    assert_close(editor(vertices[handles] + 5), vertices + 5, 1e-12)
    assert_close(editor(moved[handles], rigid_iterations=300), moved, 1e-7)


@pytest.mark.parametrize("steps", [0, 2])
def test_parts_without_a_handle_stay(device_backend, steps):
    vertices, faces = joined(cube(), cube(), (torch.rand(2, 3), torch.zeros(1, 3, dtype=torch.int64)))
    shift = torch.zeros(18, 3).index_fill(0, torch.tensor([*range(8, 16), 17]), 2)
    editor = LaplacianEditor(vertices, faces, [17, 9]).to(device_backend.device)
    assert_close(
        editor(device_backend.tensor((vertices + shift)[[17, 9]]), rigid_iterations=steps),
        vertices + shift,
        1e-7,
    )
    assert torch.equal(LaplacianEditor(vertices, faces, [])(vertices[:0], rigid_iterations=steps), vertices)


def test_derivatives_at_a_flat_regular_mesh_at_rest(device_backend):
    """There two singular values of each ring are equal, and the third is zero."""
    vertices, faces = sheet(4, 4, torch.float64)
    editor = LaplacianEditor(vertices.to(device_backend.device), faces, [0, 3, 13])
    positions = device_backend.tensor(vertices[[0, 3, 13]], torch.float64, grad=True)
    options = {"fast_mode": True, "nondet_tol": 1e-12}
    assert torch.autograd.gradcheck(
        lambda p: editor(p, rigid_iterations=2), [positions], check_forward_ad=True, **options
    )
    assert torch.autograd.gradgradcheck(lambda p: editor(p, rigid_iterations=1), [positions], **options)


@pytest.mark.parametrize("scale", [1, 1e-6, 1e6])
def test_float32_at_any_scale_in_a_batch_a_copy_and_a_graph(scale):
    vertices, faces, handles = bar()
    positions = torch.stack([bent(vertices[handles], angle) for angle in (0.3, -1)])
    expected = [LaplacianEditor(vertices, faces, handles)(x, rigid_iterations=2) * scale for x in positions]
    editor = pickle.loads(pickle.dumps(LaplacianEditor(vertices * scale, faces, handles)))
    torch.compiler.reset()
    call = torch.compile(lambda x: editor(x, rigid_iterations=2), fullgraph=True, backend="eager")
    found = call((positions * scale).float())
    assert found.dtype == torch.float32
    assert_close(found.unbind(), expected, 1e-6)
    assert torch.equal(found[:, handles], (positions * scale).float())


def test_nearest_rotations_agree_with_the_svd(backend):
    """Reflections, flat and slender matrices among them."""
    left, right = (torch.linalg.qr(torch.randn(300, 3, 3, dtype=torch.float64))[0] for _ in range(2))
    values = torch.tensor([[1, 0.7, 0.5], [1, 1, 0], [1, 1e-5, 0], [1, 1, 0.99]], dtype=torch.float64).repeat(
        75, 1
    )
    signs = torch.ones_like(values).index_copy(1, torch.tensor([2]), (left @ right).det().unsqueeze(1))
    found = nearest_rotation((left * values.unsqueeze(1) @ right).to(backend.device))
    assert_close(found, left * signs.unsqueeze(1) @ right, 1e-10)


VERTICES, FACES = cube()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: LaplacianEditor(VERTICES, FACES, [1, 2, 1]), "vertex 1 is repeated"),
        (lambda: LaplacianEditor(VERTICES, FACES, [8]), "handles holds the index 8"),
        (lambda: LaplacianEditor(VERTICES.clone().requires_grad_(), FACES, [0]), "detach"),
        (lambda: LaplacianEditor(VERTICES, geomops.Topology.from_edges([[0, 7]]), [0]), "needs faces"),
        (
            lambda: LaplacianEditor(VERTICES, FACES, [0])(VERTICES),
            r"positions must have shape \(\.\.\., 1, 3\)",
        ),
        (lambda: LaplacianEditor(VERTICES, FACES, [0])(VERTICES[:1].to("meta")), "the editor is on cpu"),
        (
            lambda: LaplacianEditor(VERTICES, FACES, [0])(VERTICES[:1], rigid_iterations=-1),
            "rigid_iterations",
        ),
    ],
)
def test_errors_name_the_cause(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
