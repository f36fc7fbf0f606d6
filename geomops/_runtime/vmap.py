"""The vmap rule of every op: one call where the mapped axis can join the batch, and else a loop."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import torch

from .schema import Tensors

if TYPE_CHECKING:
    from .op import Op


def _in_one_call(op: "Op[Any]", values: list[Any], mapped: Sequence[int], size: int) -> Tensors:
    for i in op.schema.tensors:
        if i not in mapped and values[i] is not None and op.schema.fields[i] in op.batched:
            values[i] = values[i].expand(size, *values[i].shape)
    return op.schema.as_tuple(op.overload(*values))


def _item_by_item(op: "Op[Any]", values: list[Any], mapped: Sequence[int], size: int) -> Tensors:
    # An empty batch still needs the shapes of one item.
    items = {i: values[i] if size else values[i].new_zeros((1, *values[i].shape[1:])) for i in mapped}
    calls = [
        op.schema.as_tuple(op.overload(*[items[i][n] if i in items else x for i, x in enumerate(values)]))
        for n in range(max(size, 1))
    ]
    return [torch.stack(parts)[:size] for parts in zip(*calls, strict=True)]


def vmap_rule(op: "Op[Any]", info: Any, axes: Sequence[Any], *arguments: Any) -> tuple[Any, Any]:
    schema, size, values = op.schema, info.batch_size, list(arguments)
    mapped = [i for i in schema.tensors if axes[i] is not None]
    for i in mapped:
        values[i] = values[i].movedim(axes[i], 0)
    batchable = op.is_batchable(op.Arguments(*values), [schema.fields[i] for i in mapped])
    results = (_in_one_call if batchable else _item_by_item)(op, values, mapped, size)
    results = [x if x.dim() and x.shape[0] == size else x.expand(size, *x.shape) for x in results]
    return schema.as_returned(results), schema.as_returned([0] * len(results))
