"""An op's backward kernel as an op of its own, so that it can be compiled, mapped and differentiated."""

from collections import namedtuple
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .autograd import formula_gradients
from .checks import check_exact, check_tensor
from .op import Op
from .plan import Run
from .schema import Spec, Tensors


class GradientOp(Op[Any]):
    """Its formula recomputes everything from the primal op's inputs, so results are only a cache to it."""

    is_gradient = True

    def __init__(self, primal: Op[Any]) -> None:
        self.primal, self.synchronises, self.exportable = primal, primal.synchronises, primal.exportable
        self.name = f"{primal.name}_backward"
        self._results = [f"saved_{name}" for name in (*primal.outputs, *primal.intermediates)]
        self._gradients = [f"grad_{name}" for name in primal.outputs]
        is_second = primal.is_gradient
        self._needs = "second_needs" if is_second else "needs"
        self.Arguments = namedtuple(self.name, list(self._schema_types()))  # type: ignore[misc]
        self.outputs = primal.differentiable
        self.differentiable = (
            *primal.differentiable,
            *self._results[: len(primal.outputs)],
            *self._gradients,
        )
        # The results of a gradient op are gradients, which lack the batch where their arguments do.
        shared = set(primal.outputs) - set(primal.batched) if is_second else set()
        added = [name for name in (*self._results, *self._gradients) if name.partition("_")[2] not in shared]
        self.batched = (*primal.batched, *added)
        super().__init__()

    def _schema_types(self) -> dict[str, str]:
        extra = dict.fromkeys([*self._results, *self._gradients], "Tensor?")
        return {**self.primal.schema.types, **extra, self._needs: "bool[]"}

    def _split(self, a: Any) -> tuple[Any, Tensors, Tensors, Sequence[bool]]:
        """The arguments of the primal op's `backward`."""
        inner, results, gradients = (
            [getattr(a, name) for name in names]
            for names in (self.primal.schema.fields, self._results, self._gradients)
        )
        return self.primal.Arguments._make(inner), results, gradients, self._needs_of(a)

    def _needs_of(self, a: Any) -> Sequence[bool]:
        return getattr(a, self._needs)

    def is_batchable(self, a: Any, mapped: Sequence[str]) -> bool:
        # The gradient of an argument that the batch shares would be summed over the mapped axis.
        needed = [name for name, need in zip(self.outputs, self._needs_of(a), strict=True) if need]
        return super().is_batchable(a, [*mapped, *needed])

    def describe(self, a: Any) -> Sequence[Spec]:
        inner, results, gradients, needs = self._split(a)
        specs, count = self.primal.describe(inner), len(self._gradients)
        for i, (name, tensor) in enumerate(zip(self._results, results, strict=True)):
            if i >= count or self.primal.backward_reads_outputs(inner):
                check_tensor(name, tensor)
            check_exact(name, tensor, specs[i][1], *specs[i][0])
        for name, tensor, (shape, dtype) in zip(self._gradients, gradients, specs, strict=False):
            check_exact(name, tensor, dtype, *shape)
        if len(needs) != len(self.outputs) or all(gradient is None for gradient in gradients):
            raise ValueError(f"{self.name} takes at least one gradient, and needs for {self.outputs}")
        own: list[Spec] = []
        for name, need in zip(self.outputs, needs, strict=True):
            if need:
                check_tensor(name, tensor := getattr(a, name))
            own.append((tensor.shape, tensor.dtype) if need else ((0,), a[0].dtype))
        return own

    def _filled(self, a: Any, gradients: Tensors) -> Tensors:
        """An op cannot return None, so an unwanted gradient is an empty tensor."""
        return tuple(
            x if need else a[0].new_empty(0) for x, need in zip(gradients, self._needs_of(a), strict=True)
        )

    def empty_results(self, a: Any) -> Tensors:
        self._check(a)
        return self._filled(a, self.primal.new_gradients(a, self._needs_of(a)))

    def _prepare(self, a: Any) -> Run:
        self._check(a)

        def run(arguments: Sequence[Any]) -> Tensors:
            named = self.Arguments._make(arguments)
            return self._filled(named, self.primal.backward(*self._split(named)))

        return run

    def formula(self, a: Any, intermediates: Tensors) -> Tensors:
        return self._filled(a, formula_gradients(self.primal, *self._split(a)))


class FusedGradientOp(GradientOp):
    """For a primal op that has `second_backward`, which is this op's backward."""

    def new_gradient(self, name: str, tensor: Tensor) -> Tensor:
        if name in self.outputs:
            return self.primal.new_gradient(name, tensor)
        return super().new_gradient(name, tensor)

    def backward(self, a: Any, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        inner, saved, upstream, computed = self._split(a)
        directions = [x if present else None for x, present in zip(gradients, computed, strict=True)]
        if all(x is None for x in directions):
            return [x if x is None else x.zero_() for x in self.new_gradients(a, needs)]
        first, last = len(self.outputs), len(needs) - len(upstream)
        found = self.primal.second_backward(
            inner, saved, upstream, directions, [*needs[:first], *needs[last:]]
        )
        by_saved = [
            torch.zeros_like(x, memory_format=torch.contiguous_format) if need else None
            for x, need in zip(saved, needs[first:last], strict=False)
        ]
        return *found[:first], *by_saved, *found[first:]
