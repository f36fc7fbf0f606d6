"""What only a real GPU shows. Without one, the tests of large sizes run on the CPU kernels."""

import pytest
import torch

import geomops

from .cases import CASES
from .support import assert_close, assert_matches_reference, floating, upstream, with_gradients

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.skipif(DEVICE == "cpu", reason="needs a GPU")
# A case that is given bare faces builds its tree on the host in every call.
PREPARED = [case for case in CASES if not isinstance(case.prepare(), torch.Tensor)]
prepared_cases = pytest.mark.parametrize("case", PREPARED, ids=[case.id for case in PREPARED])


def warmed_step(case):
    function, inputs = (
        case.function("cuda"),
        [x.requires_grad_() for x in case.make(dtype=torch.float32, device="cuda")],
    )
    gradients = upstream(floating(function(*inputs)))

    def step():
        outputs = floating(function(*inputs))
        return [y.detach() for y in outputs], torch.autograd.grad(outputs, inputs, gradients)

    return inputs, step


def refill(case, inputs):
    with torch.no_grad():
        for x, fresh in zip(inputs, case.make(dtype=torch.float32, device="cuda"), strict=True):
            x.copy_(fresh)


@needs_gpu
@prepared_cases
def test_a_side_stream_is_respected(case):
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream), torch.no_grad():
        function, inputs = case.function("cuda"), case.make(dtype=torch.float32, device="cuda")
        expected, late = floating(function(*inputs)), [torch.zeros_like(x) for x in inputs]
        torch.cuda._sleep(10**8)  # A kernel on another stream would overtake the copies.
        for target, x in zip(late, inputs, strict=True):
            target.copy_(x)
        found = floating(function(*late))
    stream.synchronize()
    assert_close(found, expected)


@needs_gpu
@prepared_cases
def test_a_graph_replays_on_new_values(case):
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.cuda.stream(stream):
        inputs, step = warmed_step(case)
        step()
        stream.synchronize()
        with torch.cuda.graph(graph, stream=stream):
            captured = step()
        refill(case, inputs)
        graph.replay()
        assert_close(captured, step())


@needs_gpu
@prepared_cases
def test_no_hidden_synchronisation(case):
    _, step = warmed_step(case)
    expected = step()
    torch.cuda.set_sync_debug_mode("error")
    try:
        found = step()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert_close(found, expected)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@prepared_cases
def test_a_device_that_is_not_the_current_one(case):
    assert_matches_reference(case.function("cuda:1"), case.reference(), case.make(device="cuda:1"))


@needs_gpu
def test_spiral_conv_uses_tf32_only_when_torch_allows_it(monkeypatch):
    spirals = geomops.Spirals(torch.randint(500, (500, 9))).to("cuda")
    x, weight = torch.randn(500, 64, device="cuda"), torch.randn(64, 576, device="cuda")
    exact, errors = geomops.reference.spiral_conv(x.double(), spirals, weight.double()), {}
    for precision in "ieee", "tf32":
        monkeypatch.setattr(torch.backends.cuda.matmul, "fp32_precision", precision)
        errors[precision] = (geomops.spiral_conv(x, spirals, weight) - exact).norm() / exact.norm()
    assert errors["ieee"] < 2e-6 < 1e-4 < errors["tf32"] < 2e-3


MAIN = [case for case in CASES if case.main and not case.reduces and case.batched is None]


@pytest.mark.parametrize("case", MAIN, ids=[case.id for case in MAIN])
def test_a_batch_above_65535(case):
    small = case.make(dtype=torch.float32, device=DEVICE)
    function, large = case.function(DEVICE), [x.repeat(33_000, *[1] * (x.dim() - 1)) for x in small]
    outputs, gradients = with_gradients(function, large)
    assert_close([y[-2:] for y in outputs], floating(function(*small)))
    assert all(gradient[-1].any() for gradient in gradients)


def needs_memory(gigabytes):
    try:
        geomops._runtime.checks.check_memory("this test", gigabytes * 1e9, torch.device(DEVICE))
    except MemoryError as error:
        pytest.skip(str(error))


def test_alone_heatmaps_of_more_than_two_billion_elements():
    needs_memory(20)
    logits = torch.zeros(513, 2048, 2048, dtype=torch.float16, device=DEVICE)
    logits[-1, 2000, 7] = logits[-1, 2000, 9] = 40
    position = geomops.soft_argmax(logits.requires_grad_(), 2)
    assert_close(position[[0, -1]], [[1023.5, 1023.5], [8, 2000]])
    assert torch.autograd.grad(position[-1, 0], logits)[0][-1, 2000, 7:10].tolist() == [-0.5, 0, 0.5]


@needs_gpu
@pytest.mark.parametrize("op", ["laplacian", "spiral_conv"])
def test_alone_features_of_more_than_two_billion_elements(op):
    needs_memory(40)
    vertices, faces = geomops.icosphere(4, device="cuda")
    topology, spirals = (
        geomops.Topology(faces),
        geomops.Spirals(geomops.spiral_indices(vertices, faces, 3, order="nearest")),
    )
    weight = torch.randn(64, 3 * 64, dtype=torch.float16, device="cuda") / 14
    x = torch.randn(13_200, len(vertices), 64, dtype=torch.float16, device="cuda")
    found = []
    for part in x.requires_grad_(), x[-1:].detach().requires_grad_():
        y = (
            geomops.laplacian(part, topology)
            if op == "laplacian"
            else geomops.spiral_conv(part, spirals, weight)
        )
        found.append([y[-1].detach().clone(), torch.autograd.grad(y, part, part.detach())[0][-1].clone()])
    assert_close(*found, 1e-3)
