"""Between samples and their codes in a basis: the products behind PCA and blend shapes."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_floating
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.reference.skinning.basis_product import basis_product as reference


class _Arguments(NamedTuple):
    x: Tensor  # In the basis's dtype, except that samples may have 16 bits where that is float32.
    basis: Tensor  # (K, *shape)
    mean: Tensor | None
    scale: Tensor | None
    projects: bool  # Whether x holds samples, and the result codes. Otherwise it is the other way round.
    divide: bool  # Whether samples are divided by the scale, and not multiplied by it.


class _BasisProduct(Op[_Arguments]):
    name = "basis_product"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="skinning.basis_product")
    differentiable = ("x", "basis", "mean", "scale")
    batched = ("x",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        dtype = a.x.dtype if a.x.dtype == a.basis.dtype else accumulation_dtype(a.x.dtype)
        check_floating("x", a.x)
        check_exact("basis", a.basis, dtype, ..., "K", "N")
        count, *shape = a.basis.shape
        check_exact("mean", a.mean, dtype, *shape)
        check_exact("scale", a.scale, dtype, *shape)
        if a.projects:
            check_exact("x (the samples)", a.x, a.x.dtype, ..., *shape)
            return (((*a.x.shape[: -len(shape)], count), dtype),)
        check_exact("x (the codes)", a.x, dtype, ..., count)
        return (((*a.x.shape[:-1], *shape), dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return *contiguous(a.x, a.basis, a.mean, a.scale), a.projects, a.divide

    def adjoint(self, gradient: Tensor, a: _Arguments) -> Tensor:
        (by_x,) = self(gradient, a.basis, None, a.scale, not a.projects, a.divide)
        return by_x

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (reference(a.x, a.basis, a.mean, a.scale, projects=a.projects, divide=a.divide),)


_op = _BasisProduct()


def project(
    samples: Tensor, basis: Tensor, mean: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    """The products of (samples - mean) · scale with each of (K, *shape) directions, as (..., K)."""
    (codes,) = _op(samples, basis, mean, scale, True, False)
    return codes


def combine(codes: Tensor, basis: Tensor, mean: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
    """mean + (codes @ basis) / scale, from (..., K) to (..., *shape)."""
    (samples,) = _op(codes, basis, mean, scale, False, True)
    return samples
