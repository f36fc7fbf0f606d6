"""The one helper that defines an op. docs/adding-an-op.md walks through its use."""

import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, ClassVar, Generic, TypeVar, get_type_hints

import torch
from torch import Tensor

from . import native
from . import torch_private as private
from .plan import Run, allocator, direct_run
from .plan import Spec as Spec
from .pullback import pullback

A = TypeVar("A", bound=tuple[Any, ...])
Tensors = Sequence[Any]  # Tensors, with None where one is absent or unwanted.

KERNEL_DEVICES = {"cpu", "cuda", "meta"}
_MOST_PLANS = 256
_LIBRARY = torch.library.Library("geomops", "DEF")
_SCHEMA_TYPES: dict[object, str] = {
    Tensor: "Tensor",
    Tensor | None: "Tensor?",
    int: "int",
    float: "float",
    bool: "bool",
    str: "str",
    list[int]: "int[]",
    list[float]: "float[]",
}


def define_unbatched(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    """Registers an op of integer results whose size depends on the data."""
    name = _LIBRARY.define(schema, tags=(torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe))
    _LIBRARY.impl(name, run, "CompositeExplicitAutograd")
    _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"geomops::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.geomops, name).default


class Op(Generic[A]):
    """Subclass this and make one instance: that registers `torch.ops.geomops.<name>` and its backward op.

    An op returns its differentiable `outputs`, then the `intermediates` that its backward kernel reads. First
    derivatives run `backward`, and its own backward runs `second_backward` if there is one. Forward-mode and
    all other derivatives differentiate `formula`.
    """

    name: str
    Arguments: Any  # A NamedTuple whose first field is a tensor.
    kernel: native.Kernel  # For a forward that is one kernel.
    outputs: Sequence[str] = ("output",)
    intermediates: Sequence[str] = ()
    differentiable: Sequence[str] = ()
    # Arguments that have the batch shape of the outputs. vmap loops over any other.
    batched: Sequence[str] = ()
    # Optional arguments that the backward does not read, and so does not keep alive.
    forward_only: Sequence[str] = ()
    # Whether a call on CUDA may wait for the device, so that torch.compile must keep it out of CUDA graphs.
    synchronises = False
    registry: ClassVar[dict[str, "Op[Any]"]] = {}

    def describe(self, a: A) -> Sequence[Spec]:
        """Check the arguments, and give the shape and dtype of each output and note."""
        raise NotImplementedError

    def kernel_inputs(self, a: A) -> Sequence[Any]:
        """What `kernel` takes before the results. It may depend on layouts, but not on values or settings."""
        raise NotImplementedError

    def forward(self, a: A, results: Tensors) -> None:
        """Fill the outputs and intermediates."""
        self.kernel(self.kernel_inputs(a), results)

    def backward(self, a: A, results: Tensors, gradients: Tensors, needs: Sequence[bool]) -> Tensors:
        """The gradient of each `differentiable` argument that needs one, laid out as `new_gradient`."""
        raise NotImplementedError

    def second_backward(
        self, a: A, results: Tensors, gradients: Tensors, directions: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        """The backward of `backward`: the gradients of Σ direction · gradient over what that returned.

        `directions` has one entry per `differentiable` argument, and not all are None. `needs` and the answer
        have one per such argument, laid out as `new_gradient`, then one per entry of `gradients`, contiguous.
        """
        raise NotImplementedError

    def adjoint(self, gradient: Tensor, a: A) -> Tensor:
        """For an op linear in its first argument: that argument's gradient, which then need not be kept."""
        raise NotImplementedError

    def formula(self, a: A, intermediates: Tensors) -> Tensors:
        """The outputs in plain PyTorch, following any discrete choices in the intermediates."""
        raise NotImplementedError

    def reference_intermediates(self, a: A) -> Tensors:
        """The intermediates that `formula` needs, on a device that has no kernel."""
        return [None] * len(self.intermediates)

    def backward_reads_outputs(self, a: A) -> bool:
        """Outputs are kept only on request, so that users may change them in place."""
        return False

    def new_gradient(self, name: str, tensor: Tensor) -> Tensor:
        return torch.empty_like(tensor, memory_format=torch.contiguous_format)

    def new_gradients(self, a: A, needs: Sequence[bool]) -> Tensors:
        wanted = zip(self.differentiable, needs, strict=True)
        return [self.new_gradient(name, getattr(a, name)) if need else None for name, need in wanted]

    def __init__(self) -> None:
        self._types = self._schema_types()
        self._fields = list(self._types)
        self._tensors = [i for i, kind in enumerate(self._types.values()) if kind.startswith("Tensor")]
        self._inputs = [self._fields.index(name) for name in self.differentiable]
        self._constants = [i for i in self._tensors if i not in self._inputs]
        self._kept = [i for i in self._tensors if self._fields[i] not in self.forward_only]
        self._options = [i for i in range(len(self._fields)) if i not in self._tensors]
        stored = [*self._options, None, *self._kept]
        # From the options, a None and the saved tensors, back to the arguments. A slice keeps one a tuple.
        places = [stored.index(i if i in stored else None) for i in range(len(self._fields))]
        self._restore = operator.itemgetter(*places if len(places) > 1 else [slice(1, 2)])
        self._has_adjoint = type(self).adjoint is not Op.adjoint
        self._plans: dict[Hashable, tuple[Run, bool] | None] = {}
        native.plan_caches.append(self._plans)
        self._function = self._autograd_function()
        parameters = ", ".join(f"{kind} {name}" for name, kind in self._types.items())
        returns = ", ".join(["Tensor"] * (len(self.outputs) + len(self.intermediates)))
        tags = [torch.Tag.pt2_compliant_tag, *([torch.Tag.cudagraph_unsafe] if self.synchronises else [])]
        _LIBRARY.define(f"{self.name}({parameters}) -> ({returns})", tags=tags)
        self.overload = getattr(torch.ops.geomops, self.name).default
        self._single = returns == "Tensor"
        _LIBRARY.impl(self.name, self._flat(self._run), "CompositeExplicitAutograd")
        _LIBRARY.impl(self.name, self._flat(self._allocate), "Meta")
        _LIBRARY.impl(self.name, self._autograd_kernel, "Autograd", with_keyset=True)
        torch.library.register_vmap(self.overload, self._vmap, lib=_LIBRARY)
        self.gradient_op = self._define_gradient_op()
        Op.registry[self.name] = self

    def __call__(self, *arguments: Any) -> Any:
        """The outputs and intermediates, as a tuple."""
        # The dispatcher would only lead here, at several times the cost of a small kernel.
        if private.is_plain_eager() and (key := native.signature(arguments)):
            run, tracked = self._plans.get(key) or self._remember(key, arguments)
            if tracked and torch.is_grad_enabled():
                return self._function.apply(run, *arguments)
            return run(arguments)
        if arguments[0].device.type not in KERNEL_DEVICES:
            a = self.Arguments(*arguments)
            self.describe(a)
            intermediates = self.reference_intermediates(a)
            return (*self.formula(a, intermediates), *intermediates)
        return self._as_tuple(self.overload(*arguments))

    def _remember(self, key: Hashable, arguments: Sequence[Any]) -> tuple[Run, bool]:
        """Checks depend only on shapes, dtypes and options, so a repeated call skips them."""
        if len(self._plans) >= _MOST_PLANS:
            self._plans.clear()
        # The fastest plan takes time to make, which shapes that never come back should not pay.
        repeated = key in self._plans
        plan = self._plan(self.Arguments(*arguments), repeated), self._is_tracked(arguments)
        self._plans[key] = plan if repeated else None
        return plan

    def _plan(self, a: A, repeated: bool) -> Run:
        """Checks the arguments, and returns what runs the kernel on any like them."""
        allocate = allocator(self._check(a), a[0].device)

        def run(arguments: Sequence[Any]) -> Tensors:
            results = allocate()
            self.forward(tuple.__new__(self.Arguments, arguments), results)
            return results

        if repeated and type(self).forward is Op.forward:
            return direct_run(self.kernel, self.kernel_inputs, a, allocate) or run
        return run

    def _define_gradient_op(self) -> "Op[Any] | None":
        from .gradient_op import (
            FusedGradientOp,
            GradientOp,  # They derive from this class.
        )

        if type(self).second_backward is not Op.second_backward:
            return FusedGradientOp(self)
        return None if type(self).backward is Op.backward else GradientOp(self)

    def _schema_types(self) -> dict[str, str]:
        return {name: _SCHEMA_TYPES[kind] for name, kind in get_type_hints(self.Arguments).items()}

    def _as_tuple(self, returned: Any) -> Tensors:
        return (returned,) if self._single else returned

    def _as_returned(self, results: Tensors) -> Any:
        return results[0] if self._single else tuple(results)

    def _flat(self, method: Callable[[A], Tensors]) -> Callable[..., Any]:
        return lambda *arguments: self._as_returned(method(self.Arguments(*arguments)))

    def _check(self, a: A) -> Sequence[Spec]:
        specs = self.describe(a)
        device = a[0].device
        for i in self._tensors:
            if a[i] is not None and a[i].device != device:
                raise ValueError(
                    f"{self._fields[i]} is on {a[i].device}, but {self._fields[0]} is on {device}. "
                    "Move one with .to(device); prepared objects such as a Topology have it too."
                )
        return specs

    def _allocate(self, a: A) -> Tensors:
        return tuple([a[0].new_empty(shape, dtype=dtype) for shape, dtype in self._check(a)])

    def _run(self, a: A) -> Tensors:
        key = native.signature(a)
        if key is None:
            return self._plan(a, repeated=False)(a)
        return (self._plans.get(key) or self._remember(key, a))[0](a)

    def _is_tracked(self, arguments: Sequence[Any]) -> bool:
        return any(arguments[i] is not None and arguments[i].requires_grad for i in self._tensors)

    def _refuse_derivative(self, index: int) -> None:
        raise NotImplementedError(
            f"geomops::{self.name} has no derivative by {self._fields[index]}; detach it"
        )

    def _autograd_kernel(self, keys: Any, *arguments: Any) -> Any:
        # Compiled code arrives here, and needs none of the layers below.
        if private.is_plain_eager() and native.signature(arguments):
            return self._as_returned(self(*arguments))
        duals = [i for i in self._tensors if arguments[i] is not None and private.has_tangent(arguments[i])]
        if duals:
            for i in set(duals) - set(self._inputs):
                self._refuse_derivative(i)
            primal = [x.detach() if isinstance(x, Tensor) else x for x in arguments]
            intermediates = self._as_tuple(self.overload(*primal))[len(self.outputs) :]
            with private.without_autocast():
                return self._as_returned(
                    (*self.formula(self.Arguments(*arguments), intermediates), *intermediates)
                )

        def run(a: Sequence[Any]) -> Tensors:
            return self._as_tuple(private.redispatch(self.overload, keys, a))

        if (torch.is_grad_enabled() and self._is_tracked(arguments)) or private.transforms_active():
            return self._as_returned(private.apply_at_this_level(self._function, run, arguments))
        return self._as_returned(run(arguments))

    def _autograd_function(self) -> Any:
        methods = {"forward": staticmethod(self._record), "backward": staticmethod(self._differentiate)}
        return type(self.name.title().replace("_", ""), (private.SingleLevelFunction,), methods)

    def _record(self, context: Any, run: Run, *arguments: Any) -> Tensors:
        wanted = context.needs_input_grad
        for i in self._constants:
            if wanted[i + 1]:
                self._refuse_derivative(i)
        results, count = run(arguments), len(self.outputs)
        by_adjoint = self._has_adjoint and True not in wanted[2:]
        kept = [arguments[i] for i in self._kept]
        if by_adjoint:
            kept[0] = None
        reads_outputs = self.backward_reads_outputs(tuple.__new__(self.Arguments, arguments))
        context.save_for_backward(*kept, *(results if reads_outputs else (None,) * count + results[count:]))
        context.state = by_adjoint, [arguments[i] for i in self._options]
        context.set_materialize_grads(False)
        if self.intermediates:
            context.mark_non_differentiable(*results[count:])
        return results

    def _differentiate(self, context: Any, *gradients: Any) -> Tensors:
        (by_adjoint, options), saved = context.state, context.saved_tensors
        a = tuple.__new__(self.Arguments, self._restore((*options, None, *saved)))
        results, gradients = saved[len(self._kept) :], gradients[: len(self.outputs)]
        answer: list[Tensor | None] = [None] * (len(a) + 1)
        if gradients[0] is None and all(gradient is None for gradient in gradients):
            return tuple(answer)
        if by_adjoint:
            answer[1] = self.adjoint(gradients[0], a)
            return tuple(answer)
        eager, recorded = private.is_plain_eager(), torch.is_grad_enabled()
        # An eikonal term asks only for the gradient by the points, though the field requires one too.
        wanted = private.requested_gradients(context) if eager and recorded else context.needs_input_grad
        needs = [wanted[i + 1] for i in self._inputs]
        plain = eager and not recorded and native.signature(gradients + saved)
        if self.gradient_op is None or (not plain and private.forward_mode_active()):
            found = self.formula_gradients(a, results, gradients, needs)
        elif plain:
            found = self.backward(a, results, gradients, needs)
        else:
            found = self.gradient_op(*a, *results, *gradients, needs)
        for i, need, gradient in zip(self._inputs, needs, found, strict=True):
            answer[i + 1] = gradient if need else None
        return tuple(answer)

    def formula_gradients(
        self, a: Any, results: Tensors, gradients: Tensors, needs: Sequence[bool]
    ) -> Tensors:
        names = [name for name, need in zip(self.differentiable, needs, strict=True) if need]

        def outputs(*values: Tensor) -> Tensors:
            return self.formula(
                a._replace(**dict(zip(names, values, strict=True))), results[len(self.outputs) :]
            )

        with private.without_autocast():
            found = iter(pullback(outputs, [getattr(a, name) for name in names], gradients))
        return [next(found) if need else None for need in needs]

    def _is_batchable(self, a: A, mapped: Sequence[str]) -> bool:
        return all(name in self.batched for name in mapped)

    def _vmap(self, info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
        size, values = info.batch_size, list(arguments)
        mapped = [i for i in self._tensors if axes[i] is not None]
        for i in mapped:
            values[i] = values[i].movedim(axes[i], 0)
        if self._is_batchable(self.Arguments(*values), [self._fields[i] for i in mapped]):
            for i in self._tensors:
                if i not in mapped and values[i] is not None and self._fields[i] in self.batched:
                    values[i] = values[i].expand(size, *values[i].shape)
            results = self._as_tuple(self.overload(*values))
        else:
            # An empty batch still needs the shapes of one item.
            items = {i: values[i] if size else values[i].new_zeros((1, *values[i].shape[1:])) for i in mapped}
            calls = [
                self._as_tuple(
                    self.overload(*[items[i][n] if i in items else x for i, x in enumerate(values)])
                )
                for n in range(max(size, 1))
            ]
            results = [torch.stack(parts)[:size] for parts in zip(*calls, strict=True)]
        results = [x if x.dim() and x.shape[0] == size else x.expand(size, *x.shape) for x in results]
        return self._as_returned(results), self._as_returned([0] * len(results))
