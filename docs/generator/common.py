"""Reads docstrings and annotations, and formats Markdown tables."""

import ast
import inspect
import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property
from itertools import pairwise
from typing import Annotated, Any, Literal, TypeAliasType, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo

_TYPE_NAMES = {
    bool: "boolean",
    int: "integer",
    float: "number",
    str: "text",
    dict: "table",
    tuple: "list",
    list: "list",
    Any: "path or value",
    Callable: "function",
}


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Omits empty columns, and so returns an empty string if there are no rows."""
    columns = [column for column in zip(header, *rows, strict=True) if any(column[1:])]
    lines = [
        "| " + " | ".join(" ".join(cell.split()).replace("|", "\\|") for cell in row) + " |"
        for row in zip(*columns, strict=True)
    ]
    return "\n".join([lines[0], "|---" * len(columns) + "|", *lines[1:]]) if lines else ""


def format_names(names: Iterable[str], separator: str = ", ") -> str:
    return separator.join(f"`{name}`" for name in names)


def format_type(annotation: Any) -> str:
    return ", ".join(dict.fromkeys(_iter_type_names(annotation)))


def _iter_type_names(annotation: Any) -> Iterator[str]:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if isinstance(annotation, TypeAliasType):
        yield from _iter_type_names(annotation.__value__)
    elif origin is Literal:
        yield from (f"`{json.dumps(value)}`" for value in arguments)
    elif origin in _TYPE_NAMES:
        yield _TYPE_NAMES[origin]
    elif arguments:
        for argument in arguments[:1] if origin is Annotated else arguments:
            yield from _iter_type_names(argument)
    elif annotation is not type(None):
        yield "table" if issubclass(annotation, BaseModel) else annotation.__name__.lower()


def find_model(annotation: Any) -> type[BaseModel] | None:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return annotation
    return next(filter(None, map(find_model, get_args(annotation))), None)


@cache
def _read_attribute_docstrings(owner: type) -> dict[str, str]:
    """The string literal after each attribute of `owner` and its bases. Python discards them, so
    they are read from the source."""
    docstrings = {}
    for base in reversed(owner.__mro__):
        if not base.__module__.startswith("harness."):
            continue
        for pair in pairwise(ast.parse(inspect.getsource(base)).body[0].body):
            match pair:
                case ast.AnnAssign(target=ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    docstrings[name] = text
    return docstrings


def describe_attribute(owner: type, name: str) -> str:
    """The docstring of an attribute or a property, which is required."""
    member = getattr(owner, name, None)
    is_property = isinstance(member, property | cached_property)
    docstring = member.__doc__ if is_property else _read_attribute_docstrings(owner).get(name)
    if not docstring:
        raise ValueError(f"{owner.__name__}.{name} has no docstring")
    return docstring


def read_own_docstring(owner: Any) -> str:
    """Not an inherited one, nor the signature that dataclasses and named tuples generate."""
    docstring = inspect.cleandoc(owner.__doc__ or "")
    return "" if docstring.startswith(f"{getattr(owner, '__name__', '')}(") else docstring


def format_default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.get_default(call_default_factory=True)
    is_empty = value in (None, "", (), {}) or isinstance(value, BaseModel)
    return "" if is_empty else f"`{json.dumps(value, default=str)}`"
