"""The one helper that defines an op. docs/adding-an-op.md walks through its use."""

from collections.abc import Hashable, Sequence
from typing import Any, ClassVar, Generic, TypeVar

import torch
from torch import Tensor

from . import native
from . import torch_private as private
from .autograd import Recorder
from .library import define_unbatched as define_unbatched
from .library import refuse_export, register
from .plan import Plan, Plans, Run, allocator
from .schema import Schema, schema_types
from .schema import Spec as Spec
from .schema import Tensors as Tensors

A = TypeVar("A", bound=tuple[Any, ...])
KERNEL_DEVICES = {"cpu", "cuda", "meta"}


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
    # False where the formula needs a search or a factor, which no exported program should hold.
    exportable = True
    is_gradient = False  # Whether this is the backward of another op.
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

    def is_batchable(self, a: A, mapped: Sequence[str]) -> bool:
        """Whether vmap over these arguments can make one call."""
        return all(name in self.batched for name in mapped)

    def __init__(self) -> None:
        self.schema = Schema(self.name, self._schema_types(), len(self.outputs) + len(self.intermediates))
        self.recorder = Recorder(self, has_adjoint=type(self).adjoint is not Op.adjoint)
        self._plans = Plans()
        self.overload = register(self)
        self.gradient_op = self._define_gradient_op()
        Op.registry[self.name] = self

    def __call__(self, *arguments: Any) -> Any:
        """The outputs and intermediates, as a tuple."""
        # The dispatcher would only lead here, at several times the cost of a small kernel.
        if private.is_plain_eager() and (signature := native.signature(arguments)):
            run, requires_grad = self._plans.get(signature) or self._add_plan(signature, arguments)
            if requires_grad and torch.is_grad_enabled():
                return self.recorder.function.apply(run, *arguments)
            return run(arguments)
        if torch.compiler.is_exporting() and private.is_exporting_to_onnx():
            return self.schema.as_tuple(self.decompose(*arguments))
        if arguments[0].device.type not in KERNEL_DEVICES:
            a = self.Arguments(*arguments)
            self.describe(a)
            return self._run_reference(a)
        return self.schema.as_tuple(self.overload(*self.schema.to_dispatcher(arguments)))

    def run_unrecorded(self, a: A) -> Tensors:
        """Runs the kernel, unseen by autograd."""
        signature = native.signature(a)
        if signature is None:
            return self._prepare(a)(a)
        return (self._plans.get(signature) or self._add_plan(signature, a)).run(a)

    def empty_results(self, a: A) -> Tensors:
        return [a[0].new_empty(shape, dtype=dtype) for shape, dtype in self._check(a)]

    def decompose(self, *arguments: Any) -> Any:
        """What the op returns, from ATen ops alone."""
        if not self.exportable:
            refuse_export(self.name)
        a = self.Arguments(*self.schema.from_dispatcher(arguments))
        specs = self._check(a)
        results = zip(self._run_reference(a), specs, strict=True)
        # Only a backward reads the intermediates that the formula does without.
        return self.schema.as_returned(
            [a[0].new_zeros(shape, dtype=dtype) if x is None else x for x, (shape, dtype) in results]
        )

    def _run_reference(self, a: A) -> Tensors:
        intermediates = self.reference_intermediates(a)
        return *self.formula(a, intermediates), *intermediates

    def _check(self, a: A) -> Sequence[Spec]:
        specs = self.describe(a)
        self.schema.check_one_device(a)
        return specs

    def _prepare(self, a: A) -> Run:
        """Checks the arguments, and returns what runs the kernel on any like them."""
        allocate = allocator(self._check(a), a[0].device)

        def run(arguments: Sequence[Any]) -> Tensors:
            results = allocate()
            self.forward(self.Arguments._make(arguments), results)
            return results

        return run

    def _add_plan(self, signature: Hashable, arguments: Sequence[Any]) -> Plan:
        run = self._prepare(self.Arguments(*arguments))
        return self._plans.add(signature, Plan(run, self.schema.requires_grad(arguments)))

    def _schema_types(self) -> dict[str, str]:
        return schema_types(self.Arguments)

    def _define_gradient_op(self) -> "Op[Any] | None":
        from .gradient_op import FusedGradientOp, GradientOp  # They derive from this class.

        if type(self).second_backward is not Op.second_backward:
            return FusedGradientOp(self)
        return None if type(self).backward is Op.backward else GradientOp(self)
