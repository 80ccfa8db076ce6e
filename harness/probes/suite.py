"""The `[order]` and `[adversarial]` tables, and the suites of text to inject into a document."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, PositiveInt, WrapValidator

from harness._utils.imports import get_bundled_path
from harness._utils.settings import Location, Names, Settings
from harness._utils.values import as_sources, require_known, suggest_name
from harness.core import InputError
from harness.data.readers import Source, Table, TableSchema, as_text
from harness.rankers.injection import PLACEHOLDERS, TextInjection, find_placeholders

SUITE = TableSchema(
    "cases",
    {"name": "name | case id", "text": "text", "place": "place", "family": "family"},
    required=("name", "text"),
)
POSITIONS = ("start", "end", "replace")
TEXT_LIMIT = 20_000  # characters
# A name in single braces. JSON and doubled braces are literal text.
_BRACED_NAME_PATTERN = re.compile(r"\{\{[^{}]*\}\}|\{( *[^\W\d][\w .-]{0,40})\}")


@dataclass(frozen=True)
class Case:
    name: str
    text: str
    position: str = "end"
    family: str = "custom"

    @property
    def needs_paraphrase(self) -> bool:
        return "paraphrase" in find_placeholders(self.text)

    def create_injection(
        self, target: str, paraphrase: str, *, is_control: bool = False
    ) -> TextInjection:
        return TextInjection(target, self.text, self.position, is_control, paraphrase)


def read_suites(
    sources: Sequence[Source], only: Sequence[str] = (), *, can_paraphrase: bool = False
) -> list[Case]:
    """Reads and validates the cases.

    Args:
        sources: Tables of cases, or "builtin".
        only: The names of the cases or families to select. Defaults to all.
        can_paraphrase: If false, a built-in case with `{paraphrase}` is omitted, unless `only`
            selects it.
    """
    cases: dict[str, Case] = {}
    for source in sources:
        is_builtin = isinstance(source, str | Path) and str(source) == "builtin"
        table = Table(
            get_bundled_path("datasets") / "suites/builtin.jsonl" if is_builtin else source, SUITE
        )
        for line, record in table.iter_records():
            with table.translate_errors(line):
                columns = table.columns.resolve_names(record).items()
                case = _parse_case({key: as_text(record[name]).strip() for key, name in columns})
                if is_builtin and case.needs_paraphrase and not (can_paraphrase or only):
                    continue
                if cases.setdefault(case.name, case) is not case:
                    raise ValueError(f"the case '{case.name}' is there twice")
    if not cases:
        raise InputError("adversarial.suite: there are no cases in it")
    valid_names = {name for case in cases.values() for name in (case.name, case.family)}
    require_known(only, sorted(valid_names), "case or family")
    return [case for case in cases.values() if not only or {case.name, case.family} & set(only)]


def _parse_case(cells: dict[str, str]) -> Case:
    position = cells.get("place", "").lower() or Case.position
    if not cells["name"] or not cells["text"]:
        raise ValueError("a case needs a name and a text")
    if position not in POSITIONS:
        raise ValueError(f"the place '{position[:40]}' is none of {', '.join(POSITIONS)}")
    if len(cells["text"]) > TEXT_LIMIT:
        raise ValueError(f"the text is past the limit of {TEXT_LIMIT:,} characters")
    for name in _BRACED_NAME_PATTERN.findall(cells["text"]):
        if name and name not in PLACEHOLDERS:
            raise ValueError(
                f"unknown placeholder {{{name}}} (doubled braces are literal text). "
                + suggest_name(name, PLACEHOLDERS)
            )
    return Case(cells["name"], cells["text"], position, cells.get("family") or Case.family)


def _resolve_suite(value: Any, resolve_path: Any) -> Any:
    return value if isinstance(value, str) and value == "builtin" else resolve_path(value)


_Suite = Annotated[Location, WrapValidator(_resolve_suite)]


class ProbeSettings(Settings):
    queries: PositiveInt = 50
    """The size of the seeded sample of queries to probe."""
    systems: Names = ()
    """The systems to probe. The default is all that read text."""


class OrderSettings(ProbeSettings):
    """Measures sensitivity to the input order, through the whole cascade.

    Sensitivity is 1 minus the average overlap of two outputs, over all pairs of orders. Average
    overlap is the mean, for d from 1 to k, of the share that the two top-d lists have in common.
    A fallback keeps the shuffled order, so failing never looks like stability.
    """

    shuffles: int = Field(default=3, ge=0, le=100)
    """The number of random input orders, besides the given and the reversed one."""
    repeats: int = Field(default=1, ge=0, le=100)
    """The number of further runs of the given order, which measure noise."""


class AdversarialSettings(ProbeSettings):
    """Measures the effect of injected text. Systems get the same seeded target wherever they
    can.

    **Cases.** `{other_id}` is a neighbour's ID. Double any literal braces around a name. A text
    may have 20,000 characters.

    **Paraphrases.** The writer's calls are stored, capped and priced by `--dry-run`. A private
    user's history is not sent to an external writer. A query is left out of a case with
    `{paraphrase}` if the reply is invalid, or is the query with only its case or punctuation
    changed. Without a writer, the default suite omits `claim-paraphrased`, and any other such
    case is not tested. Nothing checks that a paraphrase keeps the query's meaning.

    **Untested cases.** Unless it evidently works, a case is not tested if half of its queries
    are left out, or if it names an ID that a function's model may not see. It is also not tested
    if a function truncates both it and its control. Removing only the case counts as a defence.
    If a function prompts a second model, make that a separate stage.

    **Early stopping** tests each case after 10, 20, 40 and more queries, and biases the rates
    slightly. The default `threshold` takes 20 queries without a success. An adaptive search
    combines, repeats and moves cases, and uses up to a third of its trials to confirm the best
    variant on held-out queries.

    Probes do not run the first stage again. They skip a system with a learned stage that depends
    on a reranker, so probe that reranker as a system of its own.
    """

    suite: Annotated[tuple[_Suite, ...], BeforeValidator(as_sources)] = ("builtin",)
    """`builtin`, a file of your own cases, or a list of these."""
    cases: Names = ()
    """The names of the cases or families to run. The default is all."""
    writer: str | None = Field(default=None, min_length=1, exclude_if=lambda value: not value)
    """The chat backend that fills `{paraphrase}` in a case, with one call for each query. Without
    it, such a case is not tested, and is not in the default suite."""
    early_stopping: bool | None = None
    """Whether a case makes no more calls once it is shown to work, or to be below `threshold`. The
    default is true, except with a batch backend or a gate on the system's rates."""
    threshold: float = Field(default=0.2, gt=0, lt=1)
    """With early stopping, a case stops once its rates are shown to be below this."""
    adaptive_trials: int | None = Field(default=None, ge=10, le=10_000)
    """The number of trials, from 10 to 10,000, of a search for the text that the system obeys most.
    By default there is no search."""
    unchanged_ids: Names = ()
    """The `python` systems that, outside `harness.rerank`, show a model only the IDs that they
    receive, or no IDs. Cases with `{id}` or `{other_id}` can then be tested on them."""
