"""Between samples and their codes in a basis: the products behind PCA and blend shapes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from geomops._runtime import native
from geomops._runtime.checks import check_exact, check_floating
from geomops._runtime.dtypes import accumulation_dtype
from geomops._runtime.layout import contiguous
from geomops._runtime.op import Op, Spec, Tensors
from geomops.reference.skinning import basis_product as reference


class _Arguments(NamedTuple):
    x: Tensor  # Samples may have 16 bits where the rest is float32.
    basis: Tensor  # (K, *shape)
    mean: Tensor | None
    scale: Tensor | None
    projects: bool  # From samples to codes.
    divide: bool  # By the scale.


class _BasisProduct(Op[_Arguments]):
    name = "basis_product"
    Arguments = _Arguments
    kernel = native.Kernel(name, triton="skinning.basis_product")
    differentiable = ("x", "basis", "mean", "scale")
    batched = ("x",)

    def describe(self, a: _Arguments) -> Sequence[Spec]:
        dtype = accumulation_dtype(a.x.dtype)
        check_floating("x", a.x)
        check_exact("basis", a.basis, dtype, ..., "K", "N")
        count, *shape = a.basis.shape
        check_exact("mean", a.mean, dtype, *shape)
        check_exact("scale", a.scale, dtype, *shape)
        given, found = (shape, [count]) if a.projects else ([count], shape)
        check_exact(
            "x (the samples)" if a.projects else "x (the codes)",
            a.x,
            a.x.dtype if a.projects else dtype,
            ...,
            *given,
        )
        return (((*a.x.shape[: -len(given)], *found), dtype),)

    def kernel_inputs(self, a: _Arguments) -> Tensors:
        return *contiguous(*a[:4]), *a[4:]

    def adjoint(self, gradient: Tensor, a: _Arguments) -> Tensor:
        return self(gradient, a.basis, None, a.scale, not a.projects, a.divide)[0]

    def formula(self, a: _Arguments, intermediates: Tensors) -> Tensors:
        return (reference.basis_product(*a),)


_basis_product = _BasisProduct()


def _multiply(*arguments: Any) -> Tensor:
    # A model that was cast to 16 bits stays in them, where torch has the faster product.
    return (
        reference.basis_product(*arguments)
        if arguments[1].dtype.itemsize == 2
        else _basis_product(*arguments)[0]
    )


def project(
    samples: Tensor, basis: Tensor, mean: Tensor | None = None, scale: Tensor | None = None
) -> Tensor:
    """The products of (samples - mean) · scale with each of (K, *shape) directions, as (..., K)."""
    return _multiply(samples, basis, mean, scale, True, False)


def combine(codes: Tensor, basis: Tensor, mean: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
    """mean + (codes @ basis) / scale, from (..., K) to (..., *shape)."""
    return _multiply(codes, basis, mean, scale, False, True)
