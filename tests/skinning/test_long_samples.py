"""One or two samples are multiplied in long runs of columns, and more in tiles."""

import pytest
import torch

from geomops.ops.skinning.basis_product import combine, project
from tests.support import TOLERANCE, assert_close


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
