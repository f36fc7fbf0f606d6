"""A MeshSDF answers for the current vertices of its module, and for the right mesh of a large pack."""

import copy
import pickle

import pytest
import torch
from torch.func import functional_call
from torch.nn.utils import parametrize

import geomops
from geomops import MeshSDF
from tests.meshes import box_distance, cube, unwelded
from tests.messy_meshes import double_sided
from tests.support import assert_close

HOLDERS = {"parameter": torch.nn.Parameter, "buffer": torch.nn.Buffer}
every_holder = pytest.mark.parametrize("holder", HOLDERS)


class Collider(geomops.nn.PreparedModule):
    def __init__(self, holder, shift=0):
        super().__init__()
        self.vertices = HOLDERS[holder](cube()[0] + shift)
        self.sdf = MeshSDF(self.vertices, cube()[1])

    def forward(self, points):
        return self.sdf(points)


def loaded(module, assign):
    module.load_state_dict({"vertices": module.vertices.detach() + 1}, assign=assign)
    return module


def reassigned(module):
    module.vertices = type(module.vertices)(module.vertices.detach() + 1)
    return module


CHANGES = {
    "deepcopy": copy.deepcopy,
    "pickle": lambda module: pickle.loads(pickle.dumps(module)),
    "half": lambda module: module.half(),
    "load": lambda module: loaded(module, assign=False),
    "load with assign": lambda module: loaded(module, assign=True),
    "copy, then assign": lambda module: loaded(copy.deepcopy(module), assign=True),
    "through meta": lambda module: loaded_afresh(module.to("meta")),
    "reassign": reassigned,
    "update with its own": lambda module: loaded(
        module if module.sdf.update(module.vertices) else None, assign=True
    ),
}


def loaded_afresh(module):
    module.to_empty(device="cpu").load_state_dict({"vertices": cube()[0] + 1})
    return module


@every_holder
@pytest.mark.parametrize("change", CHANGES)
def test_a_field_follows_its_modules_vertices(device_backend, holder, change):
    module, points = Collider(holder), 2 * torch.randn(20, 3)
    module(points)
    module = CHANGES[change](module).to(device_backend.device)
    module.vertices.detach().add_(0.5)
    module.vertices.requires_grad_()
    shift = module.vertices.detach()[0].float().cpu().requires_grad_()
    found, expected = module(device_backend.tensor(points)), box_distance(points - shift)
    assert_close(found, expected)
    by_vertices = torch.autograd.grad(found.sum(), module.vertices)[0].float().sum(0)
    assert_close(
        by_vertices, torch.autograd.grad(expected.sum(), shift)[0], 2e-3 if change == "half" else 2e-5
    )


@every_holder
@pytest.mark.parametrize("mode", ["eager", "compiled"])
def test_functional_call_and_compiled_modules(holder, mode):
    torch.compiler.reset()
    wrap = (
        (lambda f: torch.compile(f, fullgraph=True, backend="aot_eager"))
        if mode == "compiled"
        else lambda f: f
    )
    module, points, shift = Collider(holder), 2 * torch.randn(20, 3), torch.tensor([0.3, 0.2, -0.4])

    def total(shift):
        return functional_call(module, {"vertices": corners + shift}, (points,)).sum()

    corners, expected = cube()[0], torch.func.grad_and_value(lambda s: box_distance(points - s).sum())(shift)
    assert_close(wrap(total)(shift), expected[1])
    assert_close(wrap(torch.func.grad(total))(shift), expected[0])
    call = wrap(module)
    assert_close(call(points), box_distance(points))
    loaded(module, assign=True)
    assert_close(call(points), box_distance(points - 1))


def test_vertices_in_a_submodule_registered_later_or_parametrised():
    class Doubled(torch.nn.Module):
        def forward(self, vertices):
            return 2 * vertices

    module, shape, points = geomops.nn.PreparedModule(), torch.nn.Module(), torch.randn(20, 3)
    shape.vertices = torch.nn.Parameter(cube()[0])
    module.sdf = MeshSDF(shape.vertices, cube()[1])
    module.shape = shape
    parametrize.register_parametrization(shape, "vertices", Doubled())
    assert_close(module.sdf(points), 2 * box_distance(points / 2))


def test_an_update_or_a_lone_copy_leaves_the_module():
    module, other, points = Collider("buffer"), Collider("buffer", shift=5), torch.randn(20, 3)
    other.sdf = copy.deepcopy(module.sdf)
    assert_close(other(points), box_distance(points))
    module.sdf.update(module.vertices + 2)
    assert_close(loaded(module, assign=True).double().float()(points), box_distance(points - 2))
    assert_close(Collider("buffer", shift=3).sdf(points), box_distance(points - 3))


@pytest.mark.parametrize("count", [15, 16])
@pytest.mark.parametrize("mesh_index", [7, [7], torch.tensor(7)], ids=["int", "list", "tensor"])
def test_one_mesh_of_a_pack(device_backend, count, mesh_index):
    kinds = [geomops.icosphere(1), double_sided(unwelded(*cube())), (cube()[0], cube()[1][:-2])]
    parts = [device_backend.tensor(kinds[i % 3][0] + i) for i in range(count)]
    pack = MeshSDF.pack([(part, kinds[i % 3][1]) for i, part in enumerate(parts)])
    points = 7 + torch.randn(1, 50, 3)

    def check(shift):
        found = pack(device_backend.tensor(points), mesh_index=mesh_index)
        assert_close(found, box_distance(points - shift))
        return found

    check(7)
    parts[7].data += 0.5
    check(7.5)
    whole = (pack.vertices - 1).requires_grad_()
    pack.update(whole)
    gradients = torch.autograd.grad(check(6.5).sum(), whole)[0].split([len(part) for part in parts])
    assert [bool(x.any()) for x in gradients] == [i == 7 for i in range(count)]
    pack.update([part.requires_grad_() for part in parts])
    assert_close(torch.autograd.grad(check(7.5).sum(), parts)[0], torch.zeros_like(parts[0]))


@pytest.mark.parametrize("sign", ["solid", "normal"])
@pytest.mark.parametrize(
    "copied",
    [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), lambda x: x.to("cpu")],
    ids=["deepcopy", "pickle", "to"],
)
def test_a_copy_keeps_its_options(sign, copied):
    sdf = copied(MeshSDF(*cube(), signed=False, sign=sign, max_distance=0.25))
    points = torch.tensor([[0.5, 0.5, 0.875], [0.5, 0.5, 3]])
    assert sdf(points).tolist() == [0.125, 0.25]
    assert sdf(points, signed=True, max_distance=None).tolist() == [-0.125, 2]


@pytest.mark.parametrize("tracked", [False, True])
def test_a_lattice_meets_each_mesh_of_a_pack_in_order(tracked):
    vertices, faces = cube()
    pack = MeshSDF.pack([(vertices.requires_grad_(tracked), faces), (vertices + 1, faces)])
    axes = torch.linspace(-1, 2, 3), torch.linspace(0, 2, 4), torch.linspace(0, 3, 5)
    points = torch.cartesian_prod(*axes).view(3, 4, 5, 3)
    found = pack.on_lattice(*axes)
    assert found.requires_grad == tracked
    assert_close(found, torch.stack([box_distance(points), box_distance(points - 1)]))
