"""Keys of the experiment file.

An empty default means that the key is unset, or that its meaning gives the default.
"""

from annotationlib import Format, get_annotations
from collections.abc import Container, Iterator

from pydantic import BaseModel

from docs.generator.common import (
    describe_attribute,
    find_model,
    format_default,
    format_names,
    format_table,
    format_type,
    read_own_docstring,
)
from harness.backends.settings import BackendSettings
from harness.experiment.config import Experiment
from harness.rankers.learned.ranker import LearnedSettings
from harness.rankers.registry import RETRIEVERS, SYSTEM_KINDS, load_settings_class
from harness.rankers.settings import CandidatesSettings, ReadingSettings, SystemSettings


def iter_blocks() -> Iterator[str]:
    yield "## Top level"
    yield from _iter_model_blocks(Experiment)
    for key, field in Experiment.model_fields.items():
        if model := BackendSettings if key == "backends" else find_model(field.annotation):
            name = f"{key}.NAME" if key in ("backends", "systems") else key
            yield from _iter_table_blocks(f"[{name}]" if key == "gates" else name, model)


def _iter_table_blocks(name: str, model: type[BaseModel]) -> Iterator[str]:
    yield f"## `[{name}]`"
    yield from _iter_model_blocks(model)
    for key, field in model.model_fields.items():
        if nested := find_model(field.annotation):
            yield from _iter_table_blocks(f"{name}.{key}", nested)
    if model in (CandidatesSettings, SystemSettings):
        yield from _iter_variant_blocks(model)
    if model is SystemSettings:
        yield from ("### Text rankers", read_own_docstring(ReadingSettings))
        yield from ("### Learned rankers", read_own_docstring(LearnedSettings))


def _iter_variant_blocks(base: type[BaseModel]) -> Iterator[str]:
    key, registry = ("kind", SYSTEM_KINDS) if base is SystemSettings else ("retriever", RETRIEVERS)
    for target in dict.fromkeys(registry.values()):
        names = [name for name in registry if registry[name] == target]
        model = load_settings_class(registry, key, names[0])
        yield f"### `{key}` is {format_names(names, ' or ')}"
        yield from _iter_model_blocks(model, omitted_keys=base.model_fields)


def _iter_model_blocks(model: type[BaseModel], omitted_keys: Container[str] = ()) -> Iterator[str]:
    """The docstring's first paragraph precedes the table of keys, and the others follow it."""
    summary, _, details = read_own_docstring(model).partition("\n\n")
    yield from (summary, _format_keys(model, omitted_keys), details)


def _format_keys(model: type[BaseModel], omitted_keys: Container[str]) -> str:
    """The most specific class's keys come first."""
    declared_keys = (
        key for base in model.__mro__ for key in get_annotations(base, format=Format.STRING)
    )
    rows = []
    for key in dict.fromkeys(declared_keys):
        if (field := model.model_fields.get(key)) and key not in omitted_keys:
            type_name, default = format_type(field.annotation), format_default(field)
            rows.append((f"`{key}`", type_name, default, describe_attribute(model, key)))
    return format_table(("Key", "Type", "Default", "Meaning"), rows)
