"""Models leave Python: as ONNX, as programs of ATen ops, and as AOTInductor packages."""

import math
import subprocess
import sys

import pytest
import torch

import geomops
from geomops._runtime.op import Op
from geomops.shapes import blob

from .case import for_cases
from .cases import CASES
from .scene import CONSTANTS, FACES, GRID, NUM_VERTICES, VERTICES, Scene
from .support import assert_close, floating

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
DYNAMIC = torch.export.Dim.DYNAMIC


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def is_exportable(case):
    return Op.registry[case.op].exportable


def dynamic_batch(inputs, batched=None):
    return (tuple({0: DYNAMIC} if i < (batched or len(inputs)) else None for i in range(len(inputs))),)


def in_onnx_runtime(model, *inputs, **options):
    onnxruntime = pytest.importorskip("onnxruntime")
    proto = torch.onnx.export(model, inputs, verbose=False, **options).model_proto
    assert {node.domain for node in proto.graph.node} == {""} and not proto.functions
    # ONNX Runtime's threads lose updates in this operator.
    scatters = [node for node in proto.graph.node if node.op_type == "ScatterND"]
    assert not any(field.s == b"add" for node in scatters for field in node.attribute)
    session = onnxruntime.InferenceSession(proto.SerializeToString())
    names = [given.name for given in session.get_inputs()]
    return lambda *x: [
        torch.tensor(y) for y in session.run(None, {n: v.numpy() for n, v in zip(names, x, strict=True)})
    ]


def assert_exports_to_onnx(function, make, batched=None):
    model, examples = Function(function).eval(), make(3)
    run = in_onnx_runtime(model, *examples, dynamic_shapes=dynamic_batch(examples, batched))
    for batch in 1, 5:
        inputs = make(batch)
        assert_close(floating(run(*inputs)), floating(function(*inputs)), 1e-4)


@for_cases(is_exportable, usual=lambda case: case.main and case.op != "nearest_rotation")
def test_an_op_exports_to_onnx(case):
    assert_exports_to_onnx(case.function(), lambda n: case.make((n,), torch.float32), case.batched)


MODELS = {
    "autoencoder": lambda n: [torch.randn(n, NUM_VERTICES, 3)],
    "body": lambda n: [torch.randn(n, 5), torch.randn(n, 4, 3)],
    "pca": lambda n: [torch.randn(n, 6, 3)],
    "separable_conv": lambda n: [torch.randn(n, NUM_VERTICES, 3)],
    "soft_argmax": lambda n: [torch.randn(n, 2, 5, 7)],
}


@pytest.mark.parametrize("name", MODELS)
def test_a_module_exports_to_onnx(name):
    assert_exports_to_onnx(CONSTANTS[name]().eval(), MODELS[name])


def test_masked_and_saturated_maps_keep_their_meaning_in_onnx():
    logits = torch.zeros(4, 2, 3)
    logits[0, 0], logits[1], logits[2, 1, 2], logits[3, 0, 0] = -math.inf, -math.inf, math.inf, 1e30
    run = in_onnx_runtime(geomops.nn.SoftArgmax(2).eval(), logits)
    assert_close(run(logits)[0], [[1, 1], [1, 0.5], [2, 1], [0, 0]])
    logits[0, 1, 1] = math.nan
    assert run(logits)[0].isnan().all(-1).tolist() == [True, False, False, False]


def test_long_short_and_empty_rows_sum_rightly_in_onnx():
    matrix = torch.randn(40, 300) * (torch.rand(40, 300) < torch.rand(40, 1) ** 4)
    matrix[0], matrix[-1], matrix[:, 0] = 0, 0, 0
    x = torch.randn(2, 300, 3)
    expected, x[:, 0] = matrix @ x, math.nan
    assert_close(in_onnx_runtime(geomops.nn.MeshPool(matrix).eval(), x)(x)[0], expected)


def test_an_exported_program_converts_to_onnx():
    pool, x = CONSTANTS["pool"](), torch.randn(2, NUM_VERTICES, 3)
    assert_close(in_onnx_runtime(torch.export.export(pool, (x,)))(x)[0], pool(x))


REFUSED = {
    "mesh_sdf": lambda s: s.sdf,
    "nearest_points": lambda s: lambda x: geomops.nearest_points(x, VERTICES),
    "factored_solve": lambda s: s.solver,
    "marching_cubes": lambda s: lambda x: geomops.marching_cubes(x.view(3, 6, 7)),
}


@pytest.mark.parametrize("op", REFUSED)
def test_any_other_op_is_refused_by_name(op, tmp_path):
    pytest.importorskip("onnxscript")
    model = Function(REFUSED[op](Scene("cpu", tmp_path))).eval()
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"geomops::.* has no form in standard operators"):
        torch.onnx.export(model, (VERTICES,), verbose=False)
    with pytest.raises(NotImplementedError, match=r"geomops::.* has no form in standard operators"):
        geomops.standalone(torch.export.export(model, (VERTICES,)))


@for_cases(is_exportable, usual=lambda case: case.main and case.op == "gaussian_field")
def test_a_standalone_program_matches(case):
    function, examples = case.function(), tuple(case.make((3,)))
    program = torch.export.export(
        Function(function), examples, dynamic_shapes=dynamic_batch(examples, case.batched)
    )
    inputs = case.make((5,))
    assert_close(floating(geomops.standalone(program).module()(*inputs)), floating(function(*inputs)), 1e-11)


def test_a_standalone_program_runs_without_geomops(tmp_path):
    body, autoencoder, topology = CONSTANTS["body"](), CONSTANTS["autoencoder"](), geomops.Topology(FACES)
    volume = GRID.points().norm(dim=-1)

    def everything(betas, pose, logits):
        posed = body(betas, pose)
        rough = geomops.laplacian(autoencoder(posed.vertices), topology)
        return posed, {"maps": geomops.heatmap_moments(logits, 2)}, geomops.grid_sdf(rough, volume, GRID)

    model = Function(everything)
    model.parts = torch.nn.ModuleList([body, autoencoder])
    examples, inputs = ((*MODELS["body"](n), torch.randn(n, 5, 7)) for n in (3, 5))
    program = torch.export.export(model, examples, dynamic_shapes=dynamic_batch(examples))
    torch.export.save(geomops.standalone(program), tmp_path / "model.pt2")
    torch.save(inputs, tmp_path / "inputs.pt")
    code = """
import sys, torch
sys.modules["geomops"] = None
torch.save(torch.export.load("model.pt2").module()(*torch.load("inputs.pt")), "results.pt")
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
    posed, maps, distances = torch.load(tmp_path / "results.pt")
    expected = program.module()(*inputs)  # The original program is unchanged.
    assert_close((posed, maps["maps"], distances), (expected[0], expected[1]["maps"], expected[2]))
    assert type(expected[0]) is geomops.nn.Body


def packaged(function, inputs, path):
    program = torch.export.export(Function(function), tuple(inputs))
    return torch._inductor.aoti_load_package(
        torch._inductor.aoti_compile_and_package(program, package_path=path)
    )


def test_an_aot_package_holds_unlimited_mesh_queries(tmp_path):
    sdf, points = geomops.MeshSDF(*blob(1)), 2 * torch.randn(9, 3)

    def queries(points):
        return sdf(points), sdf.closest(points), sdf.cast_rays(points, points.roll(1, 0))

    found, expected = packaged(queries, [points], str(tmp_path / "model.pt2"))(points), queries(points)
    assert found[2].distance.isinf().any()
    torch.testing.assert_close(found, expected)


@pytest.mark.exhaustive
@pytest.mark.parametrize("part", range(4))
def test_an_aot_package_holds_every_case(part, tmp_path):
    chosen = CASES[part::4]
    functions, inputs = [case.function() for case in chosen], [case.make() for case in chosen]

    def every_case(*inputs):
        return [floating(function(*x)) for function, x in zip(functions, inputs, strict=True)]

    assert_close(
        packaged(every_case, inputs, str(tmp_path / "model.pt2"))(*inputs), every_case(*inputs), 1e-11
    )
