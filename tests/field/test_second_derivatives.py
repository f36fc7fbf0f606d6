"""The backward of a backward, for every op that declares a kernel for it."""

import itertools

import pytest
import torch
from torch import func

import geomops
from geomops._runtime.op import Op
from tests.case import for_cases
from tests.support import TOLERANCE, Calls, assert_close, deterministic_algorithms, floating, upstream


def is_fused(case):
    return f"{case.op}_backward_backward" in Op.registry


fused_cases = for_cases(is_fused)


def second_gradients(function, inputs, first=None, second=None):
    """Takes the gradients by the inputs listed in `first`, and differentiates those by the ones in `second`.

    The upstream gradients count as further inputs.
    """
    inputs = [x.detach().requires_grad_() for x in inputs]
    outputs = floating(function(*inputs))
    leaves = [*inputs, *(x.requires_grad_() for x in upstream(outputs))]
    chosen = inputs if first is None else [inputs[i] for i in first]
    gradients = torch.autograd.grad(outputs, chosen, leaves[len(inputs) :], create_graph=True)
    wanted = leaves if second is None else [leaves[i] for i in second]
    return torch.autograd.grad(gradients, wanted, upstream(gradients), materialize_grads=True)


@pytest.mark.small
@fused_cases
@pytest.mark.parametrize("dtype", [torch.float64, torch.float32, torch.float16], ids=str)
def test_second_derivatives_match_without_the_formula(case, backend, dtype, monkeypatch):
    for op in Op.registry.values():
        monkeypatch.setattr(op, "formula", lambda *_: pytest.fail("the formula ran"))
    inputs = case.make(dtype=dtype, device=backend.device)
    for first in [0], range(1, len(inputs)), None:
        assert_close(
            second_gradients(case.function(backend.device), inputs, first),
            second_gradients(case.reference(), [x.cpu().double() for x in inputs], first),
            2 * TOLERANCE[dtype],
        )


@fused_cases
def test_each_pair_of_inputs_alone(case, device_backend):
    inputs = case.make()
    for pair in itertools.product(range(len(inputs)), repeat=2):
        found = []
        for function, device in (
            (case.function(device_backend.device), device_backend.device),
            (case.reference(), "cpu"),
        ):
            leaves = [x.to(device).detach().requires_grad_(i in pair) for i, x in enumerate(inputs)]
            total = sum(y.sum() for y in floating(function(*leaves)))
            (gradient,) = torch.autograd.grad(total, leaves[pair[0]], create_graph=True)
            loss = gradient.square().sum() + total
            found.append(torch.autograd.grad(loss, leaves[pair[1]])[0])
        assert_close(*found, 1e-10)


@fused_cases
def test_third_derivatives_and_mapped_second_ones(case, device_backend):
    def derivatives(function, inputs):
        def slope_penalty(*x):
            slopes = func.grad(lambda *x: sum(y.sin().sum() for y in floating(function(*x))))(*x)
            return slopes.square().sum()

        def by_first(x):
            return func.grad(slope_penalty)(x, *inputs[1:])

        third = func.grad(lambda x: by_first(x).square().sum())(inputs[0])
        return third, func.vmap(by_first)(torch.stack([inputs[0], inputs[0] * 1.01]))

    inputs, device = case.make(), device_backend.device
    assert_close(
        derivatives(case.function(device), [x.to(device) for x in inputs]),
        derivatives(case.reference(), inputs),
        1e-9,
    )


@for_cases(lambda case: is_fused(case) and case.main)
def test_the_second_op_passes_opcheck_and_repeats_its_bits(case, fast_backend, threads):
    function = case.function(fast_backend.device)
    with Calls() as calls:
        second_gradients(function, case.make(device=fast_backend.device))
    op = getattr(torch.ops.geomops, f"{case.op}_backward_backward").default
    torch.library.opcheck(op, calls.seen[op], test_utils=("test_schema", "test_faketensor"))
    inputs = case.make((301,), torch.float32, fast_backend.device)
    with deterministic_algorithms():
        assert_close(second_gradients(function, inputs), second_gradients(function, inputs), 0)


@fused_cases
def test_deterministic_mode_gives_the_same_second_derivatives(case, gpu):
    inputs = case.make(device=gpu.device)
    with deterministic_algorithms():
        found = second_gradients(case.function(gpu.device), inputs)
    assert_close(found, second_gradients(case.reference(), [x.cpu() for x in inputs]), 1e-10)


@pytest.mark.parametrize("leaves", [True, False])
def test_a_recorded_backward_computes_only_what_was_asked_for(leaves, monkeypatch):
    op, asked = Op.registry["grid_sdf"], []
    backward = op.backward
    monkeypatch.setattr(op, "backward", lambda *given: asked.append(list(given[-1])) or backward(*given))
    inputs = [torch.randn(shape, requires_grad=True) for shape in ((5, 2), (4, 4))]
    inputs = inputs if leaves else [2 * x for x in inputs]
    total = geomops.grid_sdf(*inputs, geomops.Grid(-1, 1, (4, 4))).sum()
    for wanted in inputs[:1], inputs[1:], inputs:
        torch.autograd.grad(total, wanted, create_graph=True)
    assert asked == [[True, False], [False, True], [True, True]]
