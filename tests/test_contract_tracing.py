"""The part of the op contract that concerns tracing: opcheck, torch.compile, torch.export and CUDA graphs."""

import contextlib

import pytest
import torch
from torch import func

from geomops._runtime import op as op_helper

from .case import dispatched_calls, for_cases
from .cases import every_case, main_cases
from .support import (
    EXACT,
    assert_close,
    floating,
    forbid_synchronisation,
    with_gradients,
)


@main_cases
def test_opcheck(case, device_backend):
    for op, arguments in dispatched_calls(case, device_backend.device).items():
        helper = op_helper.Op.registry[op._opname]
        for name, argument in zip(helper.Arguments._fields, arguments, strict=True):
            if name in helper.differentiable and argument is not None:
                argument.requires_grad_()
        torch.library.opcheck(op, arguments)


@main_cases
def test_an_op_that_synchronises_is_kept_out_of_cuda_graphs(case, gpu):
    for op, arguments in dispatched_calls(case, gpu.device).items():
        is_tagged = torch.Tag.cudagraph_unsafe in op.tags
        with contextlib.nullcontext() if is_tagged else forbid_synchronisation():
            op(*arguments)


def assert_compiles_with_a_dynamic_batch(case, device, compiler):
    torch.compiler.reset()
    function = case.function(device)
    compiled = torch.compile(function, fullgraph=True, backend=compiler)

    def dynamic(*inputs):
        for x in inputs[: case.batched]:
            torch._dynamo.mark_dynamic(x, 0)
        return compiled(*inputs)

    for size in 11, 13:
        inputs = case.make((size,), device=device)
        assert_close(with_gradients(dynamic, inputs), with_gradients(function, inputs), EXACT)


@every_case
def test_compile_with_a_dynamic_batch(case, device_backend):
    assert_compiles_with_a_dynamic_batch(case, device_backend.device, "aot_eager")


@for_cases(lambda case: case.main, usual=lambda case: case.op in ("soft_argmax", "spiral_conv", "mesh_sdf"))
def test_compile_by_inductor(case, device_backend):
    if device_backend.is_rehearsal:
        pytest.skip("the rehearsal device cannot run Inductor's code")
    assert_compiles_with_a_dynamic_batch(case, device_backend.device, "inductor")


@main_cases
def test_compile_of_grad(case):
    torch.compiler.reset()
    inputs, function = case.make(), case.function()
    gradient = func.grad(lambda *x: sum(y.square().sum() for y in floating(function(*x))))
    assert_close(
        torch.compile(gradient, fullgraph=True, backend="aot_eager")(*inputs), gradient(*inputs), EXACT
    )


@main_cases
@pytest.mark.parametrize("strict", [False, True])
def test_export(case, strict, tmp_path):
    function = case.function()

    class Module(torch.nn.Module):
        def forward(self, *inputs):
            return floating(function(*inputs))

    program = torch.export.export(Module(), tuple(case.make()), strict=strict)
    assert f"geomops.{case.op}" in str(program.graph)
    torch.export.save(program, tmp_path / "program.pt2")
    inputs = case.make()
    assert_close(
        torch.export.load(tmp_path / "program.pt2").module()(*inputs), floating(function(*inputs)), EXACT
    )
