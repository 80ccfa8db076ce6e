"""Python interface.

The public names of `harness`, `harness.adapters` and `harness.testing`, with their signatures and
docstrings.
"""

import inspect
import re
from annotationlib import Format, get_annotations
from collections.abc import Callable, Iterator
from functools import cached_property
from typing import Any

import harness
import harness.testing
from docs.generator.common import (
    describe_attribute,
    format_default,
    format_names,
    format_table,
    read_own_docstring,
)
from harness.backends.simulated import SimulatedBackend
from harness.clicks.labels import ClickJudgments
from harness.experiment.plan import Plan
from harness.online.ab_test import AbAnalysis
from harness.online.explorer import ExplorerSettings, Page
from harness.online.off_policy import OffPolicyEstimate
from harness.online.preference import Preference
from harness.rankers.ranking import Ranking
from harness.report.notebook import DisplayableDatasetResults, DisplayableResult
from harness.results.collection import DatasetResults
from harness.results.result import Result
from harness.results.scoring import Scores
from harness.serving.dispatcher import ServiceSettings
from harness.testing.resistance import SuccessRate

# Public functions return these. The other members of each are internal.
_RETURNED_MEMBERS = {
    Result: "complete passed verdict summary table per_query rankings calls "
    "find_worst_queries with_baseline",
    DatasetResults: "complete passed verdict table comparison",
    DisplayableResult: "figures",
    DisplayableDatasetResults: "figures",
    Plan: "parts queries cap_usd",
    Scores: "table per_query means versus_baseline notes",
    ClickJudgments: "labels queries qrels audit manifest",
    Ranking: "order scores kept fell_back error is_late is_skipped latency_ms cost_usd calls "
    "rounds",
    Page: "order group explored propensity build_impressions",
    SuccessRate: "promoted broken untested",
    **{
        keys: " ".join(get_annotations(keys))
        for keys in (AbAnalysis, Preference, OffPolicyEstimate)
    },
}
_OPTION_MODELS = {harness.Reranker: ServiceSettings, harness.Explorer: ExplorerSettings}


def iter_blocks() -> Iterator[str]:
    adapter_names = [name for name in vars(harness.adapters) if name.startswith("from_")]
    modules = {
        harness: [name for name in harness.__all__ if not name.startswith("_")],
        harness.adapters: adapter_names,
        harness.testing: harness.testing.__all__,
    }
    for module, names in modules.items():
        yield f"## `{module.__name__}`"
        for name in sorted(names, key=str.swapcase):
            yield f"### `{name}`"
            value = getattr(module, name)
            if inspect.isclass(value):
                yield from _iter_class_blocks(value)
            elif callable(value):
                yield from _iter_function_blocks(name, value)
            else:
                yield format_names(value)
    yield "## Return values"
    for owner, members in _RETURNED_MEMBERS.items():
        yield f"### `{owner.__name__}`"
        yield _format_docstring(owner)
        yield from _iter_member_blocks(owner, members.split())
    yield "## Options of the simulated backend"
    rows = [
        (f"`{name}`", f"`{parameter.default}`", describe_attribute(SimulatedBackend, name))
        for name, parameter in inspect.signature(SimulatedBackend).parameters.items()
        if parameter.default is not parameter.empty
    ]
    yield format_table(("Option", "Default", "Meaning"), rows)


def _iter_class_blocks(owner: type) -> Iterator[str]:
    constructor = vars(owner).get("__init__")
    if constructor and constructor.__module__ == owner.__module__:
        yield _format_signature(owner.__name__, constructor)
    yield _format_docstring(owner)
    yield _format_docstring(constructor) if constructor else ""
    if model := _OPTION_MODELS.get(owner):
        rows = [
            (f"`{name}`", format_default(field), describe_attribute(model, name))
            for name, field in model.model_fields.items()
        ]
        yield f"`{model.__name__}`:"
        yield format_table(("Option", "Default", "Meaning"), rows)
    names = dict.fromkeys([*get_annotations(owner, format=Format.STRING), *vars(owner)])
    yield from _iter_member_blocks(owner, [name for name in names if not name.startswith("_")])


def _iter_member_blocks(owner: type, names: list[str]) -> Iterator[str]:
    annotations = get_annotations(owner, format=Format.STRING)
    rows, method_names = [], []
    for name in names:
        member = getattr(owner, name, None)
        if name in annotations or isinstance(member, property | cached_property):
            rows.append((f"`{name}`", describe_attribute(owner, name)))
        elif callable(member):
            method_names.append(name)
    yield format_table(("Attribute", "Meaning"), rows)
    for name in method_names:
        yield f"#### `{owner.__name__}.{name}`"
        yield from _iter_function_blocks(name, getattr(owner, name))


def _iter_function_blocks(name: str, function: Callable[..., Any]) -> Iterator[str]:
    yield _format_signature(name, function)
    yield _format_docstring(function)


def _format_signature(name: str, function: Callable[..., Any]) -> str:
    """Parameter types are omitted, since many are internal aliases."""
    signature = inspect.signature(function, annotation_format=Format.STRING)
    parameters = [
        parameter.replace(annotation=parameter.empty)
        for parameter in signature.parameters.values()
        if parameter.name != "self"
    ]
    text = signature.replace(parameters=parameters).format(quote_annotation_strings=False)
    prefix = "await " if inspect.iscoroutinefunction(function) else ""
    return f"`{prefix}{name}{text.removesuffix(' -> None')}`"


def _format_docstring(owner: Any) -> str:
    """Converts the `Args:` section to a list."""
    description, _, arguments = read_own_docstring(owner).partition("Args:\n")
    items = re.sub(r"^    (\S+):", r"- `\1`:", re.sub(r"\n {8}", " ", arguments), flags=re.M)
    return f"{description.strip()}\n\n{items}".strip()
