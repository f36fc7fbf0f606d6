"""The short path of a repeated call, and the copies that make tensors contiguous."""

import random

import pytest
import torch

import geomops
from geomops._runtime import native
from geomops._runtime.layout import as_contiguous

from .support import Calls, assert_close, assert_matches_reference, with_gradients


def test_only_ordinary_tensors_have_a_signature():
    class Subclass(torch.Tensor):
        pass

    x, escaped = torch.ones(3), []
    torch.func.vmap(lambda y: escaped.append(y) or y)(x)
    unusual = [
        x.as_subclass(Subclass),
        x.to("meta"),
        x.to_sparse(),
        torch.complex(x, x).conj().imag,
        torch._efficientzerotensor(3),
        torch._to_functional_tensor(x),
        *escaped,
    ]
    assert native.signature((x, torch.nn.Parameter(x), x[:0], None))
    assert [native.signature((y,)) for y in unusual] == [None] * len(unusual)


def test_signatures_tell_apart_all_but_the_values_of_tensors():
    x = torch.ones(2, 2)
    tensors = [x, x.T, x.double(), x.int(), x.view(4), x.clone().requires_grad_(), x[:1].expand(2, 2)]
    options = [None, True, False, 0, 1, 1.0, 0.0, -0.0, "", "1", [], [1.0], [[1.0]], [1.0, 1.0]]
    signatures = [native.signature((a, b)) for a in tensors + options for b in tensors + options]
    assert len(set(signatures) - {None}) == len(signatures)
    assert native.signature((x, [2.0])) == native.signature((x + 1, (2.0,)))


def test_a_tensor_given_twice_does_not_shape_later_calls():
    first, second, scales = torch.rand(3, 5, 3) + 0.5
    for points, means in [(first, first)] * 3 + [(first, second)] + [(second.T.contiguous().T, first)] * 3:
        assert_close(
            geomops.gaussian_field(points, means, scales=scales),
            geomops.reference.gaussian_field(points, means, scales=scales),
        )


def test_a_repeated_call_follows_the_gradient_mode():
    x = torch.randn(3, 5, requires_grad=True)
    for enabled in False, False, True, False:
        with torch.set_grad_enabled(enabled):
            assert geomops.soft_argmax(x, 1).requires_grad == enabled
            assert not geomops.soft_argmax(x.detach(), 1).requires_grad
    with torch.inference_mode():
        assert geomops.soft_argmax(x.detach(), 1).is_inference()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_any_layout_is_packed(fast_backend, threads, dtype):
    choices = random.Random(0)
    for _ in range(300):
        shape = [choices.choice([1, 2, 3, 4, 5, 16, 19, 37]) for _ in range(choices.randint(0, 3))]
        shape.insert(
            choices.randint(0, len(shape)), choices.choice([3, 17, 130, 257, 4100][: 6 - len(shape)])
        )
        x = torch.randn(shape, dtype=dtype)
        x = x[
            tuple(
                choices.choice([slice(None)] * 4 + [slice(None, None, 2), slice(n // 2, None)]) for n in shape
            )
        ]
        x = x.expand(choices.choice([1, 1, 3]), *x.shape)
        x = x.permute(choices.sample(range(x.dim()), x.dim()))
        assert as_contiguous(x).is_contiguous()
        assert torch.equal(as_contiguous(x), x)


@pytest.mark.parametrize("order", [(3, 2, 1, 0), (0, 1, 3, 2), (0, 2, 3, 1), (2, 3, 0, 1)], ids=str)
def test_heatmaps_in_any_layout(fast_backend, order):
    def laid_out():
        x = torch.rand(9, 10, 11, 13, device=fast_backend.device)
        return x.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])

    def through(api):
        return lambda x, target: (api.soft_argmax(x, 2), api.heatmap_divergence(x, target=target, ndim=2))

    assert_matches_reference(through(geomops), through(geomops.reference), [laid_out(), laid_out()])
    # Compiled code trusts the layout that the fake implementation promises.
    with Calls() as calls:
        with_gradients(through(geomops), [laid_out(), laid_out()])
    for op, arguments in calls.seen.items():
        faked = [x.to("meta") if isinstance(x, torch.Tensor) else x for x in arguments]
        assert [y.stride() for y in op(*faked)] == [y.stride() for y in op(*arguments)]
