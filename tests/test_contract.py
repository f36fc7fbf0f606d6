"""The op contract (docs/contract.md), for every op on every back end."""

import copy
import gc
import math
import pickle

import pytest
import torch
from torch import func
from torch.utils._pytree import tree_leaves

import geomops
from geomops._runtime import op as op_helper

from .case import dispatched_calls, for_cases
from .cases import CASES, every_case, main_cases
from .support import (
    EXACT,
    TOLERANCE,
    assert_close,
    assert_matches_reference,
    deterministic_algorithms,
    floating,
    upstream,
    with_gradients,
)


def scalar(function):
    def total(*inputs):
        # The square makes second derivatives non-zero for a linear op too.
        return sum(
            (y.square() * torch.arange(y.numel()).view(y.shape).cos().to(y)).sum()
            for y in floating(function(*inputs))
        )

    return total


def test_every_op_has_a_main_case():
    differentiable = {name for name, op in op_helper.Op.registry.items() if op.differentiable}
    assert {name.partition("_backward")[0] for name in differentiable} == {
        case.op for case in CASES if case.main
    }


@pytest.mark.small
@every_case
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_values_and_gradients(case, backend, dtype):
    inputs = case.make(dtype=dtype, device=backend.device)
    before = [x.clone() for x in inputs]
    assert_matches_reference(case.function(backend.device), case.reference(), inputs)
    if case.gpu_kernels or not backend.is_gpu:
        ran = {kernel.removesuffix("_of_pairs") for kernel in backend.ran}
        assert ran >= set(case.kernels or (case.op, f"{case.op}_backward"))
    assert all(map(torch.equal, inputs, before))


@every_case
def test_repeated_calls_follow_their_inputs(case, device_backend):
    function = case.function(device_backend.device)
    for _ in range(3):
        assert_matches_reference(function, case.reference(), case.make((1,), device=device_backend.device))


@every_case
def test_the_reference_is_not_zero(case):
    outputs, gradients = with_gradients(case.reference(), case.make())
    assert all(x.norm() > 0 for x in (*outputs, *gradients))


@every_case
def test_first_derivatives_never_run_the_formula(case, device_backend, monkeypatch):
    for op in op_helper.Op.registry.values():
        monkeypatch.setattr(op, "formula", lambda *_: pytest.fail("the formula ran"))
    function, inputs = case.function(device_backend.device), case.make(device=device_backend.device)
    with_gradients(function, inputs)
    assert func.grad(scalar(function))(*inputs).shape == inputs[0].shape


@pytest.mark.small
@every_case
@pytest.mark.parametrize("batch", [(), (0,), (2, 0), (1,), (3, 1, 2)], ids=str)
def test_batch_shapes(case, device_backend, batch):
    inputs = case.make(batch, device=device_backend.device)
    assert_matches_reference(case.function(device_backend.device), case.reference(), inputs)


LAYOUTS = {
    "reversed": lambda x: (
        x.permute(tuple(range(x.dim()))[::-1]).contiguous().permute(tuple(range(x.dim()))[::-1])
    ),
    "gaps": lambda x: torch.stack([x * math.nan, x], dim=-1)[..., 1],
    "expanded": lambda x: x[:1].expand(x.shape),
    "unaligned": lambda x: torch.cat([x.new_full((1,), math.nan), x.flatten()])[1:].view(x.shape),
    "negated": lambda x: torch.complex(x, -x).conj().imag,
}


@pytest.mark.small
@every_case
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides(case, device_backend, layout):
    inputs = case.make((2, 2, 2), device=device_backend.device)
    changed = len(inputs) if layout != "expanded" or case.batched is None else case.batched
    inputs[:changed] = map(LAYOUTS[layout], inputs[:changed])
    assert_matches_reference(case.function(device_backend.device), case.reference(), inputs)


@every_case
def test_each_gradient_alone_from_a_broadcast_upstream(case, device_backend):
    inputs = case.make(device=device_backend.device)
    for wanted in range(len(inputs)):
        found = []
        for function, device in (
            (case.function(device_backend.device), device_backend.device),
            (case.reference(), "cpu"),
        ):
            leaves = [x.to(device).detach().requires_grad_(i == wanted) for i, x in enumerate(inputs)]
            sums = [y.sum() for y in floating(function(*leaves))]
            found.append(
                torch.cat(
                    [
                        torch.autograd.grad(y, leaves[wanted], retain_graph=True)[0].flatten()
                        for y in sums
                        if y.requires_grad
                    ]
                )
            )
        # Some sums are constant, so the error is measured against at least 1.
        assert (found[0].cpu() - found[1]).norm() <= EXACT * max(found[1].norm(), 1)


@every_case
def test_gradcheck(case, device_backend):
    inputs = [x.requires_grad_() for x in case.make(device=device_backend.device)]
    function = case.function(device_backend.device)
    options = {"fast_mode": True, "nondet_tol": 1e-12 if device_backend.device == "cuda" else 0}
    assert torch.autograd.gradcheck(
        lambda *x: floating(function(*x)), inputs, check_forward_ad=True, **options
    )
    assert torch.autograd.gradgradcheck(
        lambda *x: floating(function(*x)), inputs, check_fwd_over_rev=True, **options
    )


def along(function, inputs):
    """The function of two numbers that move the inputs along fixed random directions."""
    first = upstream(inputs)
    second = [direction.roll(1) if direction.dim() else -direction for direction in first]
    return lambda t: function(
        *[x + t[0] * u + t[1] * v for x, u, v in zip(inputs, first, second, strict=True)]
    )


TRANSFORMS = {
    "grad": func.grad,
    "jacrev-jacrev": lambda f: func.jacrev(func.jacrev(f)),
    "jacfwd-jacfwd": lambda f: func.jacfwd(func.jacfwd(f)),
    "jacrev-jacfwd": lambda f: func.jacrev(func.jacfwd(f)),
    "hessian": func.hessian,
    "vmap-grad": lambda f: lambda t: func.vmap(func.grad(f))(torch.stack([t, t + 1e-3])),
    "grad-vmap": lambda f: func.grad(lambda t: func.vmap(f)(torch.stack([t, t + 1e-3])).sum()),
    "vectorized": lambda f: lambda t: torch.autograd.functional.hessian(f, t, vectorize=True),
}


@every_case
def test_function_transforms(case, device_backend):
    inputs, zero = case.make(), torch.zeros(2, dtype=torch.float64)
    mine = along(scalar(case.function(device_backend.device)), [x.to(device_backend.device) for x in inputs])
    theirs = along(scalar(case.reference()), inputs)
    # Plain autograd on the reference gives every expected value, so no transform checks itself.
    gradients = torch.stack([torch.autograd.functional.jacobian(theirs, t) for t in (zero, zero + 1e-3)])
    hessian = torch.autograd.functional.hessian(theirs, zero)
    expected = {"grad": gradients[0], "vmap-grad": gradients, "grad-vmap": gradients.sum(0)}
    for name, transform in TRANSFORMS.items():
        assert_close(transform(mine)(zero.to(device_backend.device)), expected.get(name, hessian), 1e-9)


@every_case
def test_vmap_over_each_input(case, device_backend):
    function, inputs = case.function(device_backend.device), case.make(device=device_backend.device)
    for i, x in enumerate(inputs):

        def of_one(value, i=i):
            return floating(function(*inputs[:i], value, *inputs[i + 1 :]))

        expected = [torch.stack(pair) for pair in zip(of_one(x), of_one(x * 1.01), strict=True)]
        assert_close(func.vmap(of_one, in_dims=-1)(torch.stack([x, x * 1.01], dim=-1)), expected, EXACT)


@every_case
def test_autocast_and_inference_mode(case, device_backend):
    device = device_backend.device
    inputs = case.make(dtype=torch.float32, device=device)
    expected = with_gradients(case.function(device), inputs)
    # A prepared object must serve a later backward, though built in inference mode. Bare faces cannot.
    with torch.inference_mode(case.is_prepared):
        function = case.function(device)
    with torch.inference_mode():
        assert_close(floating(function(*[x.clone() for x in inputs])), expected[0], 0)
    with torch.autocast(device, torch.float16):
        outputs, gradients = with_gradients(function, inputs)
    lowered = case.op == "spiral_conv"  # Like a Linear layer.
    assert all(y.dtype == (torch.float16 if lowered else torch.float32) for y in outputs)
    assert_close((outputs, gradients), expected, TOLERANCE[torch.float16 if lowered else torch.float32])


@main_cases
def test_checkpointing_and_changing_the_output_in_place(case):
    function, inputs = case.function(), case.make()

    def doubled(*x):
        return [
            y.mul_(2) for y in floating(torch.utils.checkpoint.checkpoint(function, *x, use_reentrant=False))
        ]

    assert_close(
        with_gradients(doubled, inputs),
        with_gradients(lambda *x: [2 * y for y in floating(function(*x))], inputs),
        EXACT,
    )


@every_case
def test_many_items_on_threads_repeat_their_bits(case, fast_backend, threads):
    function, inputs = (
        case.function(fast_backend.device),
        case.make((301,), torch.float32, fast_backend.device),
    )
    with deterministic_algorithms():
        first, second = with_gradients(function, inputs), with_gradients(function, inputs)
    assert_close(first, second, 0)
    assert_matches_reference(function, case.reference(), [x.double() for x in inputs])


@every_case
def test_deterministic_mode_is_rehearsed(case, rehearsed):
    inputs = case.make(device=rehearsed.device)
    with deterministic_algorithms():
        assert_matches_reference(case.function(rehearsed.device), case.reference(), inputs)


@main_cases
def test_no_gpu_memory_outlives_a_call(case, rehearsed):
    """Under torch.compile's CUDA graphs, a tensor that an op kept would be overwritten, so torch raises."""
    function, inputs = case.function("cuda"), case.make((1,), torch.float32, "cuda")
    gc.collect()
    before = torch.cuda.memory_allocated()
    # Autograd's own thread would still hold the gradients for a moment after a backward returns.
    with torch.autograd.set_multithreading_enabled(False):
        for _ in range(2):
            with_gradients(function, inputs)
    gc.collect()
    assert torch.cuda.memory_allocated() <= before


@for_cases(lambda case: case.units)
@pytest.mark.parametrize("scale", [2.0**-20, 2.0**20])
def test_scaled_input_gives_the_scaled_answer(case, backend, scale):
    function, inputs = case.function(backend.device), case.make(dtype=torch.float32, device=backend.device)

    def in_other_units(*values):
        outputs = floating(
            function(*[x * scale**power for x, power in zip(values, case.units[0], strict=True)])
        )
        return [y / scale**power for y, power in zip(outputs, case.units[1], strict=True)]

    assert_close(with_gradients(in_other_units, inputs), with_gradients(function, inputs))


@pytest.mark.small
@for_cases(lambda case: not case.reduces)
def test_nan_spoils_only_its_batch_item(case, backend):
    function, inputs = case.function(backend.device), case.make(dtype=torch.float32, device=backend.device)
    clean = floating(function(*inputs))
    inputs[0][0].view(-1)[0] = math.nan
    outputs = floating(function(*inputs))
    assert outputs[0][0].isnan().any()
    assert_close([y[1] for y in outputs], [y[1] for y in clean], 1e-6)


@every_case
def test_wrong_tensors_are_named_through_torch_ops(case):
    for op, arguments in dispatched_calls(case, "cpu").items():
        for i, parameter in enumerate(op._schema.arguments):
            x = arguments[i]
            if not isinstance(x, torch.Tensor):
                continue
            wrong = [
                x.to(torch.complex64),
                x.new_zeros(()) if x.dim() else x[None],
                *([x.to("meta")] if i else []),
            ]
            for value in wrong:
                with pytest.raises((TypeError, ValueError), match=parameter.name):
                    op(*arguments[:i], value, *arguments[i + 1 :])


@pytest.mark.small
@every_case
def test_corrupt_tensors_never_crash(case, device_backend):
    """Out-of-bounds reads that do not crash show under `make sanitize` and compute-sanitizer."""
    for op, arguments in dispatched_calls(case, device_backend.device).items():
        for i, x in enumerate(arguments):
            if not isinstance(x, torch.Tensor) or x.numel() == 0:
                continue
            extremes = (
                (math.inf, math.nan)
                if x.is_floating_point()
                else (torch.iinfo(x.dtype).max, torch.iinfo(x.dtype).min)
            )
            spoiled = [x.masked_fill(torch.rand(x.shape, device=x.device) < 0.4, value) for value in extremes]
            for value in *spoiled, *(x.narrow(axis, 0, x.shape[axis] - 1) for axis in range(x.dim())[-2:]):
                given = *arguments[:i], value, *arguments[i + 1 :]
                try:
                    results = tree_leaves(op(*given))
                except ValueError:
                    continue
                promised = tree_leaves(
                    op(*[y.to("meta") if isinstance(y, torch.Tensor) else y for y in given])
                )
                # The copy to the host waits for the kernel, which reports any fault then.
                assert [y.cpu().shape for y in results] == [y.shape for y in promised]


@for_cases(lambda case: case.prepare() is not None)
def test_prepared_objects_survive_copies(case):
    prepared, inputs = case.prepared(), case.make()
    expected = floating(case.call(geomops, prepared, *inputs))
    for copied in copy.deepcopy(prepared), pickle.loads(pickle.dumps(prepared)), prepared.to("cpu"):
        assert_close(floating(case.call(geomops, copied, *inputs)), expected, 0)


@every_case
def test_a_device_without_kernels_runs_the_reference(case, monkeypatch):
    monkeypatch.setattr(op_helper, "KERNEL_DEVICES", set())
    monkeypatch.setattr(op_helper.private, "is_plain_eager", lambda: False)
    for op in op_helper.Op.registry.values():
        monkeypatch.setattr(op, "forward", lambda *_: pytest.fail("a kernel ran"))
    assert_matches_reference(case.function(), case.reference(), case.make())
