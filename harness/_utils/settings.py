"""The base class and field types of settings tables, and the keys of stored formats."""

import os
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Annotated, Any, ClassVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainSerializer,
    SerializationInfo,
    ValidationError,
    ValidationInfo,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
    with_config,
)

from harness._utils.values import as_list, as_sources, iter_leaves, suggest_name
from harness.core import InputError

_FROM_PYTHON = "<from Python>"
Names = Annotated[tuple[str, ...], BeforeValidator(as_list)]
# "package.module:name", or from Python the object itself.
CallableReference = Annotated[
    str | Callable[..., Any],
    PlainSerializer(lambda v: getattr(v, "__qualname__", None) or str(v), when_used="json"),
]


class UnknownKeyError(InputError, ValueError):
    """A table has an unknown key. `table_path` is its dotted name, or empty for the root."""

    def __init__(
        self,
        key: str,
        valid_keys: Collection[str] = (),
        feed_keys: Collection[str] = (),
        table_path: str = "",
    ) -> None:
        super().__init__(key, valid_keys, feed_keys, table_path)
        self.key, self.valid_keys = key, valid_keys
        self.feed_keys, self.table_path = feed_keys, table_path

    def describe_with(self, hint: str) -> str:
        return f"{self.table_path and f'{self.table_path}: '}unknown key '{self.key}'. {hint}"

    def __str__(self) -> str:
        return self.describe_with(suggest_name(self.key, self.valid_keys, self.feed_keys))


@contextmanager
def suggest_keywords(keywords: Collection[str]) -> Iterator[None]:
    """Lets an unknown option also suggest `keywords`, which a function takes beside a table's."""
    try:
        yield
    except UnknownKeyError as error:
        if not error.table_path:
            error.valid_keys = [*error.valid_keys, *keywords]
        raise


class Settings(BaseModel):
    """Rejects an unknown key, and suggests the most similar valid one."""

    boolean_number_keys: ClassVar[tuple[str, ...]] = ()  # numeric keys that accept a boolean
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, data: Any) -> Any:
        for key in data if isinstance(data, dict) else ():
            if key not in cls.model_fields:
                raise UnknownKeyError(str(key), list(cls.model_fields), cls.list_feed_keys(data))
        return data

    @classmethod
    def list_feed_keys(cls, data: Mapping[str, Any]) -> Collection[str]:
        """Lists the keys that only feeds use, unless the raw table `data` describes a feed."""
        return ()

    @field_validator("*", mode="wrap")
    @classmethod
    def _reject_boolean_as_number(
        cls, value: Any, validate: ValidatorFunctionWrapHandler, info: ValidationInfo
    ) -> Any:
        """Pydantic would read `top_n = true` as 1."""
        result = validate(value)
        is_converted = isinstance(value, bool) and type(result) in (int, float)
        if is_converted and info.field_name not in cls.boolean_number_keys:
            raise ValueError(f"expected a number, got {str(value).lower()}")
        return result


def _resolve_location(value: Any, info: ValidationInfo) -> Any:
    """Resolves a path against the experiment's directory. In-memory tables pass through."""
    if isinstance(value, str | os.PathLike):
        return (
            Path((info.context or {}).get("base_directory", ".")) / Path(value).expanduser()
        ).resolve()
    if isinstance(value, dict) or not hasattr(value, "__iter__"):
        raise ValueError("expected a path")
    if isinstance(value, list | tuple) and value and isinstance(value[0], str | os.PathLike):
        raise ValueError("expected one path, got a list of paths. Concatenate the files into one")
    return list(value) if iter(value) is value else value


def _serialize_location(value: Any, info: SerializationInfo) -> str:
    """Serializes an in-memory table as a placeholder, so that its contents are never stored."""
    if isinstance(value, Path):
        return value.name if info.context == "names only" else str(value)
    return value if isinstance(value, str) else _FROM_PYTHON


def has_python_source(table: object) -> bool:
    """Whether a saved `table` has the placeholder of data that was given from Python."""
    return any(leaf == _FROM_PYTHON for _, leaf in iter_leaves(table))


def _check_encoding(encoding: str | dict[str, str]) -> str | dict[str, str]:
    for name in encoding.values() if isinstance(encoding, dict) else [encoding]:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError(f"unknown encoding '{name}'. Examples: cp1252, utf-16") from None
    return encoding


# For all text files, or by file name. The default is omitted from dumps and so from their hashes.
Encoding = Annotated[
    str | dict[str, str],
    AfterValidator(_check_encoding),
    Field(exclude_if=lambda encoding: encoding == "utf-8"),
]
Location = Annotated[
    Any, AfterValidator(_resolve_location), PlainSerializer(_serialize_location, when_used="json")
]
Locations = Annotated[tuple[Location, ...], BeforeValidator(as_sources)]


def iter_paths(value: Any) -> Iterator[Path]:
    if isinstance(value, Path):
        yield value
    elif isinstance(value, Settings | dict | tuple):
        for part in value if isinstance(value, tuple) else dict(value).values():
            yield from iter_paths(part)


def validate_settings[S: Settings](model: type[S], data: Any, base_directory: Path = Path()) -> S:
    """Validates settings. The first error is reported by key, never by value, which could be a
    secret.

    Args:
        model: The settings class.
        data: The raw settings.
        base_directory: The base of relative paths.
    """
    try:
        return model.model_validate(data, context={"base_directory": base_directory})
    except ValidationError as error:
        detail = error.errors()[0]
    # Pydantic's `loc` also contains the names of union members, which are not keys.
    keys, table = [], data
    for key in detail["loc"]:
        is_key = key in table if isinstance(table, dict) else isinstance(key, int)
        if is_key and isinstance(table, dict | list):
            table = table[key]  # type: ignore[index]
            keys.append(f"{key + 1}" if isinstance(key, int) else key)
    if isinstance(cause := detail.get("ctx", {}).get("error"), UnknownKeyError):
        cause.table_path = ".".join(keys)
        raise cause from None
    reason = detail["msg"].removeprefix("Value error, ")
    if detail["type"] == "missing":
        reason = f"'{detail['loc'][-1]}' is missing"
    elif detail["type"] in ("model_type", "dict_type", "model_attributes_type"):
        reason = "it should be a table"
    elif detail["type"] == "tuple_type":
        reason = f"it should be a list; for a list of tables, write [[{'.'.join(keys)}]]"
    raise InputError(f"{'.'.join(keys)}: {reason}" if keys else reason)


def declare_stored_keys(record_type: type[Any], keys: str, **renamed_keys: str) -> None:
    """Fixes the keys under which pydantic reads and writes `record_type`, and forbids any other.

    Adding or renaming an attribute without updating its declaration fails on import.

    Args:
        record_type: A dataclass.
        keys: The space-separated keys that are also attribute names.
        **renamed_keys: The key of each other attribute.
    """
    key_by_attribute = {key: key for key in keys.split()} | renamed_keys
    if mismatches := key_by_attribute.keys() ^ {field.name for field in fields(record_type)}:
        raise TypeError(f"{record_type.__name__} and its stored keys differ in {mismatches}")
    config = ConfigDict(
        alias_generator=lambda name: key_by_attribute.get(name, name),  # nested dicts inherit it
        serialize_by_alias=True,
        extra="forbid",
    )
    with_config(config)(record_type)
