"""Reads and validates loosely typed values: arguments, parsed JSON, and numpy or pandas objects.

Neither library is imported: while one is not loaded, no value can be of its types.
"""

import difflib
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, TypeIs

from harness.core import InputError

if TYPE_CHECKING:
    import numpy as np
    import pandas as pd

_MAX_LISTED_NAMES = 6
_MAX_COMPARED_NAMES = 1000  # without a cutoff, difflib compares every name in full


def as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def as_sources(value: Any) -> Any:
    """Normalizes one table or several to a list of tables. A list of records is one table."""
    is_records = isinstance(value, list) and value and isinstance(value[0], dict)
    return [value] if is_records else as_list(value)


def find_similar_name(
    name: str, valid_names: Iterable[str], feed_names: Collection[str] = ()
) -> str | None:
    """Returns the valid name that `name` probably stands for, ignoring case.

    Args:
        name: The unknown name.
        valid_names: The names to choose from.
        feed_names: The valid names that only feeds use, which must be nearly equal to `name`.
    """
    name, names = name.lower()[:100], {valid.lower(): valid for valid in valid_names}
    common_names = [key for key in names if names[key] not in feed_names]
    # A name with the same word, as `base_url` for `url`, can differ in most of its characters.
    words = set(name.split("_"))
    related_names = [key for key in common_names if words <= set(key.split("_"))]
    for candidates, cutoff in ((names, 0.8), (related_names, 0), (common_names, 0.6)):
        if matches := difflib.get_close_matches(name, candidates, n=1, cutoff=cutoff):
            return names[matches[0]]
    return None


def suggest_name(name: str, valid_names: Iterable[str], feed_names: Collection[str] = ()) -> str:
    """Returns a sentence with the result of `find_similar_name`. Without one, the sentence lists
    the valid names if they are few, and otherwise gives the nearest."""
    names = list(dict.fromkeys(valid_names))
    if similar_name := find_similar_name(name, names, feed_names):
        return f"Did you mean '{similar_name}'?"
    names = [valid_name for valid_name in names if valid_name not in feed_names]
    if len(names) <= _MAX_LISTED_NAMES:
        return f"Known: {', '.join(names) or 'none'}."
    [nearest] = difflib.get_close_matches(name[:100], names[:_MAX_COMPARED_NAMES], n=1, cutoff=0)
    return f"The nearest is '{nearest}'."


def describe_id_mismatch(entity_type: str, *sides: tuple[str, Iterable[str]]) -> str:
    """Describes disjoint ID sets, with one example from each, which usually shows the cause."""
    names = " and ".join(name for name, _ in sides)
    examples = " and ".join(repr(next(iter(ids), "")[:40]) for _, ids in sides)
    return f"{names}: no {entity_type} in common. Their ids are like {examples}"


def require_known(names: Iterable[str], valid_names: Collection[str], entity_type: str) -> None:
    for name in names:
        if name not in valid_names:
            raise InputError(
                f"there is no {entity_type} '{name}'. {suggest_name(name, valid_names)}"
            )


def is_array(value: object) -> TypeIs[np.ndarray[Any, Any]]:
    return isinstance(value, getattr(sys.modules.get("numpy"), "ndarray", ()))


def is_frame(value: object) -> TypeIs[pd.DataFrame]:
    return isinstance(value, getattr(sys.modules.get("pandas"), "DataFrame", ()))


def is_missing_value(value: object) -> bool:
    """Returns true for None, and for pandas' NA and NaT."""
    pandas = sys.modules.get("pandas")
    return value is None or bool(pandas and (value is pandas.NA or value is pandas.NaT))


def get_field(json_value: Any, *path: str) -> Any:
    """Returns the nested field at `path`, or None if it is absent or null at any level."""
    for key in path:
        json_value = json_value.get(key) if isinstance(json_value, dict) else None
    return json_value


def iter_leaves(json_value: object, key: object = None) -> Iterator[tuple[object, object]]:
    """Yields each scalar at any depth, with the key of the innermost table that contains it."""
    if isinstance(json_value, Mapping):
        for item_key, item in json_value.items():
            yield from iter_leaves(item, item_key)
    elif isinstance(json_value, list | tuple):
        for item in json_value:
            yield from iter_leaves(item, key)
    else:
        yield key, json_value
