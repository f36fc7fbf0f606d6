"""Records an op for autograd and torch.func, and picks what computes each derivative."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from . import native
from . import torch_private as private
from .plan import Run
from .pullback import pullback
from .schema import Tensors

if TYPE_CHECKING:
    from .op import Op


def formula_gradients(
    op: "Op[Any]", a: Any, results: Tensors, gradients: Tensors, needs: Sequence[bool]
) -> Tensors:
    """What `op.backward` returns, from the formula, so that it can be differentiated in any mode."""
    names = [name for name, need in zip(op.differentiable, needs, strict=True) if need]
    intermediates = results[len(op.outputs) :]

    def outputs(*values: Tensor) -> Tensors:
        return op.formula(a._replace(**dict(zip(names, values, strict=True))), intermediates)

    with private.without_autocast():
        found = iter(pullback(outputs, [getattr(a, name) for name in names], gradients))
    return [next(found) if need else None for need in needs]


class Recorder:
    """The autograd function of one op. It is applied to what runs the kernel, and then to the arguments."""

    def __init__(self, op: "Op[Any]", has_adjoint: bool) -> None:
        self.op, self.schema, self.has_adjoint = op, op.schema, has_adjoint
        fields, tensors = self.schema.fields, self.schema.tensors
        self.inputs = [fields.index(name) for name in op.differentiable]
        self.constants = [i for i in tensors if i not in self.inputs]
        self.kept = [i for i in tensors if fields[i] not in op.forward_only]
        methods = {"forward": staticmethod(self._forward), "backward": staticmethod(self._backward)}
        self.function: Any = type(op.name.title().replace("_", ""), (private.SingleLevelFunction,), methods)

    def dispatch(self, keys: Any, arguments: Sequence[Any]) -> Tensors:
        """What the dispatcher's Autograd key does with a call that a transform, mode or tracer sees."""
        op, schema = self.op, self.schema
        duals = [i for i in schema.tensors if arguments[i] is not None and private.has_tangent(arguments[i])]
        if duals:
            for i in set(duals) - set(self.inputs):
                self._refuse(i)
            primal = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
            intermediates = schema.as_tuple(op.overload(*schema.to_dispatcher(primal)))[len(op.outputs) :]
            with private.without_autocast():
                return *op.formula(op.Arguments(*arguments), intermediates), *intermediates

        def run(inner: Sequence[Any]) -> Tensors:
            return schema.as_tuple(private.redispatch(op.overload, keys, schema.to_dispatcher(inner)))

        if (torch.is_grad_enabled() and schema.requires_grad(arguments)) or private.transforms_active():
            return private.apply_at_this_level(self.function, run, arguments)
        return run(arguments)

    def _refuse(self, index: int) -> NoReturn:
        raise NotImplementedError(
            f"geomops::{self.op.name} has no derivative by {self.schema.fields[index]}; detach it"
        )

    def _forward(self, context: Any, run: Run, *arguments: Any) -> Tensors:
        op, wanted = self.op, context.needs_input_grad[1:]
        for i in self.constants:
            if wanted[i]:
                self._refuse(i)
        results, count = run(arguments), len(op.outputs)
        outputs, intermediates = results[:count], results[count:]
        if not op.backward_reads_outputs(op.Arguments._make(arguments)):
            outputs = (None,) * count
        kept = [arguments[i] for i in self.kept]
        context.by_adjoint = self.has_adjoint and True not in wanted[1:]
        if context.by_adjoint:
            kept[0] = None
        context.save_for_backward(*kept, *outputs, *intermediates)
        context.options = [None if isinstance(x, Tensor) else x for x in arguments]
        context.set_materialize_grads(False)
        if intermediates:
            context.mark_non_differentiable(*intermediates)
        return results

    def _backward(self, context: Any, *gradients: Any) -> Tensors:
        op, saved, arguments = self.op, context.saved_tensors, list(context.options)
        for i, tensor in zip(self.kept, saved, strict=False):
            arguments[i] = tensor
        a, results = op.Arguments._make(arguments), saved[len(self.kept) :]
        gradients = gradients[: len(op.outputs)]
        answer: list[Tensor | None] = [None] * len(a)
        if all(gradient is None for gradient in gradients):
            return None, *answer
        if context.by_adjoint:
            answer[0] = op.adjoint(gradients[0], a)
            return None, *answer
        eager, recorded = private.is_plain_eager(), torch.is_grad_enabled()
        # An eikonal term asks first only for the gradient by the points, and then only for that by the field.
        prunes = eager and (recorded or op.is_gradient)
        _, *wanted = private.requested_gradients(context) if prunes else context.needs_input_grad
        needs = [wanted[i] for i in self.inputs]
        plain = eager and not recorded and native.signature(gradients + saved)
        if op.gradient_op is None or (not plain and private.forward_mode_active()):
            found = formula_gradients(op, a, results, gradients, needs)
        elif plain:
            found = op.backward(a, results, gradients, needs)
        else:
            found = op.gradient_op(*a, *results, *gradients, needs)
        for i, need, gradient in zip(self.inputs, needs, found, strict=True):
            answer[i] = gradient if need else None
        return None, *answer
