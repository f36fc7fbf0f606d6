"""Exported programs that run without geomops."""

from typing import TYPE_CHECKING, Any

import torch

from ._runtime import torch_private as private
from ._runtime.library import refuse_export
from ._runtime.op import Op

if TYPE_CHECKING:
    from torch.export import ExportedProgram


def _is_ours(value: object) -> bool:
    return type(value).__module__.partition(".")[0] == "geomops"


def _plain(value: Any) -> Any:
    """A structure of inputs or results, with tuples in place of our result types."""
    if not _is_ours(value):
        return value
    if not isinstance(value, tuple):
        raise TypeError(
            f"a standalone program cannot take or return a {type(value).__name__}; "
            "make it an attribute of the module"
        )
    return tuple(private.pytree.tree_map(_plain, part, is_leaf=_is_ours) for part in value)


def _plain_structure(structure: Any) -> Any:
    example = structure.unflatten(range(structure.num_leaves))
    return private.pytree.tree_structure(private.pytree.tree_map(_plain, example, is_leaf=_is_ours))


def standalone(program: "ExportedProgram") -> "ExportedProgram":
    """A copy of an exported `program` in ATen ops only, which loads and runs where geomops is not installed.

    Each op is replaced by its reference formula, and runs at that formula's speed. Dynamic shapes stay dynamic.
    Result types, such as `HeatmapMoments`, become plain tuples. An op that needs a tree or a factor, or whose
    result's size depends on the data, raises `NotImplementedError` with its name.

    >>> head = geomops.nn.SoftArgmax(2)
    >>> program = geomops.standalone(torch.export.export(head, (torch.zeros(1, 3, 5),)))
    >>> program.module()(torch.zeros(1, 3, 5))
    tensor([[2., 1.]])
    """
    result = program.run_decompositions({op.overload: op.decompose for op in Op.registry.values()})
    graphs = [part.graph for part in result.graph_module.modules() if isinstance(part, torch.fx.GraphModule)]
    for node in (node for graph in graphs for node in graph.nodes):
        if getattr(node.target, "namespace", None) == "geomops":
            refuse_export(node.target.name().removeprefix("geomops::"))
    for call in result.module_call_graph:
        if call.signature:
            call.signature.in_spec = _plain_structure(call.signature.in_spec)
            call.signature.out_spec = _plain_structure(call.signature.out_spec)
    if result.example_inputs:
        result.example_inputs = private.pytree.tree_map(_plain, result.example_inputs, is_leaf=_is_ours)
    return result
