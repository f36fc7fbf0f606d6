"""Streams, graphs and large sizes. Without a card, the tests of large sizes run on the CPU kernels."""

import pytest
import torch

import geomops
from geomops._runtime.memory import check_memory

from .case import for_cases
from .cases import CASES
from .support import (
    assert_close,
    assert_matches_reference,
    floating,
    forbid_synchronisation,
    matmul_precision,
    upstream,
    with_gradients,
)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_gpu = pytest.mark.usefixtures("card")
prepared_cases = for_cases(lambda case: case.is_prepared)
OPS_ON_BARE_FACES = {case.op for case in CASES if not case.is_prepared}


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


@prepared_cases
def test_a_graph_replays_on_new_values(case, gpu):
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
@for_cases(lambda case: case.main or (case.is_prepared and case.op in OPS_ON_BARE_FACES))
def test_torch_compile_replays_its_graphs(case):
    from torch._inductor import cudagraph_trees

    torch.compiler.reset()
    function = case.function("cuda")
    compiled, steps = torch.compile(function, fullgraph=True, mode="reduce-overhead"), []
    # It warms up, records, and replays. No eager call comes first, so whatever an op caches is made in there.
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        inputs = case.make(dtype=torch.float32, device="cuda")
        steps.append(
            (inputs, [[x.detach().cpu() for x in part] for part in with_gradients(compiled, inputs)])
        )
    if case.is_prepared:
        assert any(cudagraph_trees.get_manager(0).get_roots())
    for inputs, found in steps:
        assert_close(found, with_gradients(function, inputs))
    torch.compiler.reset()


@prepared_cases
def test_no_hidden_synchronisation(case, gpu):
    _, step = warmed_step(case)
    with forbid_synchronisation():
        found = step()
    assert_close(found, step())


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@prepared_cases
def test_a_device_that_is_not_the_current_one(case):
    assert_matches_reference(case.function("cuda:1"), case.reference(), case.make(device="cuda:1"))


def test_spiral_conv_uses_tf32_only_when_torch_allows_it(gpu):
    spirals = geomops.Spirals(torch.randint(200, (200, 9))).to("cuda")
    x, weight = torch.randn(200, 64, device="cuda"), torch.randn(64, 576, device="cuda")
    exact, errors = geomops.reference.spiral_conv(x.double(), spirals, weight.double()), {}
    for precision in "ieee", "tf32":
        with matmul_precision(precision):
            errors[precision] = (geomops.spiral_conv(x, spirals, weight) - exact).norm() / exact.norm()
    assert errors["ieee"] < 2e-6 < 1e-4 < errors["tf32"] < 2e-3


@for_cases(lambda case: case.main and not case.reduces and case.batched is None)
def test_a_batch_above_65535(case):
    def repeated(tensors):
        return [x.detach().repeat(33_000, *[1] * (x.dim() - 1)) for x in tensors]

    function, small = case.function(DEVICE), case.make(dtype=torch.float32, device=DEVICE)
    expected, large = with_gradients(function, small), [x.requires_grad_() for x in repeated(small)]
    outputs = floating(function(*large))
    gradients = torch.autograd.grad(outputs, large, repeated(upstream(expected[0])))
    for items in slice(0, 2), slice(65_534, 65_536), slice(-2, None):
        assert_close([[x[items] for x in part] for part in (outputs, gradients)], expected)


def needs_memory(gigabytes):
    try:
        check_memory("this test", gigabytes * 1e9, torch.device(DEVICE))
    except MemoryError as error:
        pytest.skip(str(error))


@pytest.mark.exhaustive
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
