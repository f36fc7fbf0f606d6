import pytest
import torch

from geomops.ops.skinning.basis_product import combine, project
from geomops.reference.skinning.basis_product import basis_product
from tests.support import TOLERANCE, assert_close, assert_matches_reference


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("rows", "count", "size"),
    [
        (1, 1, 1),
        (5, 0, 9),
        (7, 3, 9001),
        (1, 130, 1100),
        (100, 301, 79),
        (500, 9, 45),
        (96, 5, 1024),
        (97, 5, 1025),
        (145, 5, 3100),
    ],
)
def test_products_with_a_basis(fast_backend, threads, dtype, rows, count, size):
    arrays = torch.randn(count, size), torch.randn(size), 0.5 + torch.rand(size)
    for function, width, projects in (project, size, True), (combine, count, False):
        assert_matches_reference(
            function,
            lambda *inputs, projects=projects: basis_product(*inputs, projects=projects, divide=not projects),
            [x.to(fast_backend.device, dtype) for x in (torch.randn(rows, width), *arrays)],
        )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("rows", "count", "size"), [(1, 1, 1), (5, 0, 70), (7, 3, 2065), (2, 130, 1072), (101, 31, 79)]
)
def test_a_basis_of_16_bits_sums_in_float32(fast_backend, threads, dtype, rows, count, size):
    given = (
        torch.randn(rows, size),
        torch.randn(rows, count),
        torch.randn(count, size),
        *torch.rand(2, size) + 0.5,
    )
    samples, codes, basis, mean, scale = (x.to(dtype).double() for x in given)
    ours = [x.to(fast_backend.device, dtype) for x in (samples, codes, basis, mean, scale)]
    found = project(ours[0], *ours[2:]), combine(ours[1], *ours[2:]), combine(ours[1], ours[2])
    expected = ((samples - mean) * scale) @ basis.T, mean + codes @ basis / scale, codes @ basis
    assert [x.dtype for x in found] == [dtype] * 3
    assert_close(found, expected, torch.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16], ids=str)
@pytest.mark.parametrize(("count", "size"), [(0, 7), (6, 50_021), (203, 1031)])
def test_products_on_both_sides_of_the_few_samples(fast_backend, threads, dtype, count, size):
    shapes = (count, size), (size,), (3, count), (3, size)
    basis, mean, codes, samples = (fast_backend.tensor(torch.randn(shape), dtype) for shape in shapes)
    scale = mean.abs() + 1
    combined = codes.double() @ basis.double() / scale + mean
    projected = ((samples.double() - mean) * scale) @ basis.double().T
    for rows in 1, 2, 3:
        assert_close(combine(codes[:rows], basis, mean, scale), combined[:rows], TOLERANCE[dtype])
        assert_close(project(samples[:rows], basis, mean, scale), projected[:rows], TOLERANCE[dtype])
