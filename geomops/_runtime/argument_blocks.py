"""Lets ops that share a run of arguments declare it once, which a NamedTuple cannot do by inheritance."""

from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar, get_type_hints


class Block(tuple[Any, ...]):
    """Annotated fields, for `named_tuple`. As in a dataclass, those of a later base come first."""

    if TYPE_CHECKING:

        def __new__(cls, *values: Any, **named: Any) -> Any: ...


B = TypeVar("B", bound=Block)
_make_named_tuple: Any = NamedTuple  # Type checkers accept only fields that are written out.


def named_tuple(block: type[B]) -> type[B]:
    """A NamedTuple of the fields that the class inherits, and then of its own."""
    made = _make_named_tuple(block.__name__, list(get_type_hints(block).items()))
    made.__module__, made.__doc__ = block.__module__, block.__doc__
    return made
