"""The experiment file: its grids of systems, its tables and its backends."""

import math
import re
import tomllib
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from graphlib import CycleError, TopologicalSorter
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Self, get_args

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PlainSerializer,
    PlainValidator,
    SerializeAsAny,
    ValidationInfo,
    model_validator,
)

from harness._utils.settings import Names, Settings, UnknownKeyError, validate_settings
from harness._utils.values import as_list, find_similar_name, suggest_name
from harness.analysis.gates import Gate
from harness.analysis.records import CutoffSettings, DecisionSettings
from harness.backends.budget import DEFAULT_CAP_USD, DEFAULT_UNPRICED_TOKENS
from harness.backends.connection import CHAT_BATCH_SIZES
from harness.backends.factory import create_connection
from harness.backends.providers import PROVIDERS
from harness.backends.session import BackendClient, Session
from harness.backends.settings import BackendSettings
from harness.core import InputError, Job
from harness.data.qrels import Qrels
from harness.data.settings import DatasetSettings
from harness.experiment.generation import QueryGenerationSettings
from harness.inference.compute import ComputeSettings
from harness.labeling.judge import JudgeSettings
from harness.metrics import DEFAULT_METRICS
from harness.probes.suite import AdversarialSettings, OrderSettings
from harness.rankers.llm.settings import LlmSettings
from harness.rankers.registry import FEED_KINDS, RETRIEVERS, SYSTEM_KINDS, load_settings_class
from harness.rankers.settings import (
    CANDIDATES,
    SHADOW,
    CandidatesSettings,
    NodeSettings,
    SlateSettings,
    SystemSettings,
)
from harness.results.output_directory import GENERATED_QUERIES, HOLDOUT_DIRECTORY, is_reserved_name
from harness.statistics.descriptive import Test

MAX_GRID_SIZE = 1000  # systems


def expand_grids(tables: Mapping[str, Any]) -> dict[str, Any]:
    """A gate or a probe that names a grid applies to each of its systems."""
    tables = dict(tables)
    if not isinstance(tables.get("systems"), Mapping):
        return tables
    grids = {name: _expand_grid(name, system) for name, system in tables["systems"].items()}
    tables["systems"] = {name: system for grid in grids.values() for name, system in grid}
    if len(tables["systems"]) < sum(map(len, grids.values())):
        raise ValueError("systems: two systems would get the same name from their lists")

    def list_members(name: Any) -> list[Any]:
        is_known = isinstance(name, str) and name in grids
        return [member for member, _ in grids[name]] if is_known else [name]

    for key in ("order", "adversarial"):
        if isinstance(probe := tables.get(key), Mapping) and (names := probe.get("systems")):
            names = as_list(names)
            tables[key] = {
                **probe,
                "systems": [member for name in names for member in list_members(name)],
            }
    gates = tables.get("gates")
    if isinstance(gates, list) and all(isinstance(g, Mapping) and "system" in g for g in gates):
        tables["gates"] = [
            {**g, "system": member} for g in gates for member in list_members(g["system"])
        ]
    return tables


def _expand_grid(name: str, system: Any) -> list[tuple[str, Any]]:
    if not isinstance(system, Mapping):
        return [(name, system)]
    list_keys = _find_list_keys(system)
    axes = {k: values for k, values in system.items() if k not in list_keys and _is_axis(values)}
    if not 0 < math.prod(map(len, axes.values())) <= MAX_GRID_SIZE:
        raise ValueError(f"systems.{name}: its lists must make from 1 to {MAX_GRID_SIZE:,} systems")
    grid = []
    for values in product(*axes.values()):
        selection = dict(zip(axes, values, strict=True))
        parts = [
            _format_name_part(key, value, axes[key])
            for key, value in selection.items()
            if len(axes[key]) > 1
        ]
        grid.append(("-".join([name, *parts]), {**system, **selection}))
    return grid


def _find_list_keys(system: Mapping[str, Any]) -> set[str]:
    """The keys whose single value is a list."""
    kinds = [kind for kind in SYSTEM_KINDS if kind in as_list(system.get("kind"))]
    return {
        key
        for kind in kinds
        for key, field in load_settings_class(SYSTEM_KINDS, "kind", kind).model_fields.items()
        if field.annotation == tuple[str, ...]
    }


def _is_axis(value: Any) -> bool:
    """From Python, a list of records is one table."""
    return isinstance(value, list) and not any(isinstance(item, Mapping) for item in value)


def _format_name_part(key: str, value: Any, axis: list[Any]) -> str:
    if key == "instruction":  # its text is too long for a name
        return f"{key}{axis.index(value) + 1}"
    text = str(getattr(value, "__name__", value))
    if isinstance(value, int | float):
        text = f"{key}{text}"
    elif key in ("prompt", "path"):
        text = Path(text).stem
    return re.sub(r"[^\w.+-]", "_", text)


MAX_FILE_LENGTH = 1_000_000  # characters
_FILE_NAME = re.compile(r'[^./\\:*?"<>|\x00-\x1f][^/\\:*?"<>|\x00-\x1f]*')
_MAX_NAME_BYTES = 200
_MAX_LOCATIONS = 3  # in the message about a key that is in the wrong table
UNNAMED_DATASET = ""  # the name of the [dataset] table


def _validate_backend(value: Any) -> Any:
    """A table, or from Python the backend itself."""
    return value if hasattr(value, "complete") else BackendSettings.model_validate(value)


def _serialize_backend(value: Any) -> Any:
    is_table = isinstance(value, BackendSettings)
    return value.model_dump(mode="json") if is_table else {"api": type(value).__name__}


def _validate_system(table: Any, info: ValidationInfo) -> Any:
    if not isinstance(table, Mapping):
        return table  # pydantic reports the type
    if "kind" not in table:
        raise ValueError("'kind' is missing")
    settings_class = load_settings_class(SYSTEM_KINDS, "kind", table["kind"])
    return settings_class.model_validate(table, context=info.context)


def _validate_candidates(table: Any, info: ValidationInfo) -> Any:
    if not isinstance(table, Mapping):
        return table
    default = "opensearch" if table.keys() & {"function", "url"} else "bm25"  # selects the keys
    settings_class = load_settings_class(RETRIEVERS, "retriever", table.get("retriever") or default)
    return settings_class.model_validate(table, context=info.context)


_Backend = Annotated[Any, PlainValidator(_validate_backend), PlainSerializer(_serialize_backend)]
_System = Annotated[SerializeAsAny[SystemSettings], BeforeValidator(_validate_system)]
_Candidates = Annotated[SerializeAsAny[CandidatesSettings], BeforeValidator(_validate_candidates)]


def _validate_file_names(names: Collection[str], description: str) -> None:
    """Each name becomes a file or a directory, and some file systems ignore letter case."""
    counts = Counter(name.casefold() for name in names)
    for name in names:
        if not _FILE_NAME.fullmatch(name) or len(name.encode()) > _MAX_NAME_BYTES:
            raise ValueError(f"the {description} name '{name}' must be valid as a file name")
        if counts[name.casefold()] > 1:
            raise ValueError(f"the {description} name '{name}' is taken")


class Limits(Settings):
    """The limits on what one run may spend.

    Each call first reserves its highest possible cost: one token for each byte of the prompt,
    plus `max_tokens` of output, at the most expensive tier that could serve it. For OpenAI and
    Azure that is the priority tier, unless `extra` sets `service_tier`. A timed-out call keeps
    its reservation, because it may have been billed. OpenRouter's charge can exceed the listed
    rate that was reserved.
    """

    max_usd: NonNegativeFloat | None = None
    """The spend cap of one run, over all backends and probes. The default is $10, on backends whose
    price is known; setting it with an unknown price is an error."""
    max_unpriced_tokens: NonNegativeInt = DEFAULT_UNPRICED_TOKENS
    """The token limit that remote HTTP backends with no known price share. Loopback servers are
    exempt."""

    @property
    def cap_usd(self) -> float:
        return DEFAULT_CAP_USD if self.max_usd is None else self.max_usd


class Experiment(Settings):
    """An experiment is a TOML file of up to 1,000,000 characters, whose paths are relative to
    the file.

    Several datasets share all other tables and one spend cap, and all are validated before the
    first call. `--limit` applies to each, and `--out DIR` and `--against DIR` use `DIR/NAME/`.
    """

    seed: int = 0
    """The seed of query samples, shuffles, adversarial targets and simulated judges."""
    metrics: Names = Field(default=DEFAULT_METRICS, min_length=1)
    """The metrics to report. The first is the headline metric, on which systems are compared."""
    baseline: str = CANDIDATES
    """The system that the others are compared with. `candidates` is the first stage."""
    test: Test = "t"
    """The paired test against the baseline: Student's t-test, or 10,000 random sign flips."""
    dataset: DatasetSettings
    """The documents, queries and judgments. For several datasets, write `[datasets.NAME]` tables
    with the same keys; each may have a `candidates` table that replaces `[candidates]`."""
    query_generation: QueryGenerationSettings | None = Field(
        default=None, exclude_if=lambda value: not value
    )
    """If present, a model writes the queries from sampled documents, and `[judge]` grades the
    results. The queries and judgments under `dataset.path` or `dataset.name` are not read."""
    candidates: _Candidates = Field(default={}, validate_default=True)
    """The first stage, which retrieves the documents that the systems rerank."""
    backends: dict[str, _Backend] = Field(default_factory=dict)
    """The models and how to call them, by name."""
    systems: dict[str, _System] = Field(default_factory=dict)
    """The rankers to compare, by name. A list in place of a single value makes a grid: one system
    for each combination, up to 1,000."""
    judge: JudgeSettings | None = Field(default=None, exclude_if=lambda value: not value)
    """If present, an LLM grades the top results that have no judgment."""
    order: OrderSettings | None = None
    """If present, the run measures sensitivity to the input order."""
    adversarial: AdversarialSettings | None = None
    """If present, the run measures the effect of text that is injected into a document."""
    slate: SlateSettings | None = None
    """If present, metrics, probes and run files use the list that a user would be shown: eligible
    documents that do not repeat an earlier one's text. It is left short if too few qualify."""
    cutoff: CutoffSettings | None = Field(default=None, exclude_if=lambda value: not value)
    """If present, each system gets the rule that keeps the fewest results at a given recall."""
    decision: DecisionSettings = Field(default_factory=DecisionSettings)
    """The minimum gain and the constraints of the recommendation."""
    limits: Limits = Field(default_factory=Limits)
    """The limits on what one run may spend."""
    compute: ComputeSettings = Field(default_factory=ComputeSettings)
    """A Dask cluster for local models."""
    gates: tuple[Gate, ...] = ()
    """Bounds on the results, which set the exit status."""

    @property
    def nodes(self) -> dict[str, NodeSettings]:
        """Every system, starting with the first stage."""
        return {CANDIDATES: self.candidates, **self.systems}

    @model_validator(mode="after")
    def _add_shadow_system(self) -> Self:
        if not self.dataset.shadow_log:
            return self
        from harness.rankers.retrieval.run_file import ShadowSettings

        if [source is None for source in self.candidates.list_run_files()] != [True]:
            raise ValueError(
                "candidates: dataset.shadow_log is the first stage, so only depth can be set. To "
                "compare another first stage, add it under [systems]"
            )
        if SHADOW in self.systems:
            raise ValueError(f"systems.{SHADOW}: dataset.shadow_log defines it. Use another name")
        systems = {SHADOW: ShadowSettings(kind="run"), **self.systems}
        self.systems.clear()
        self.systems.update(systems)
        return self

    @model_validator(mode="after")
    def _validate_names(self) -> Self:
        names = [CANDIDATES, *self.systems]
        _validate_file_names(names[::-1], "system")
        references = [("baseline", self.baseline), *(("gates", gate.system) for gate in self.gates)]
        references += [(f"systems.{n}", d) for n, s in self.systems.items() for d in s.dependencies]
        for key, probe in (("order", self.order), ("adversarial", self.adversarial)):
            references += [(f"{key}.systems", name) for name in (probe.systems if probe else ())]
        if self.adversarial:
            references += [("adversarial.unchanged_ids", n) for n in self.adversarial.unchanged_ids]
        for key, name in references:
            if name not in names:
                raise ValueError(f"{key}: there is no system '{name}'. {suggest_name(name, names)}")
        self.get_levels()
        return self

    @model_validator(mode="after")
    def _validate_query_generation(self) -> Self:
        if not self.query_generation:
            return self
        if not self.judge:
            raise ValueError("query_generation needs a [judge], since its queries have no qrels")
        if self.dataset.is_feed or self.dataset.shadow_log:
            raise ValueError("query_generation cannot be combined with a feed or a shadow_log")
        if self.dataset.queries is not None or self.dataset.qrels or self.dataset.more_qrels:
            raise ValueError(
                "query_generation replaces dataset.queries, qrels and more_qrels, so remove those. "
                "Real queries can be its examples, and people's grades can be audit_qrels"
            )
        for name, node in self.nodes.items():
            if any(source is not None for source in node.list_run_files()):
                raise ValueError(
                    f"query_generation: the run file of '{name}' cannot rank queries that are yet "
                    f"to be written. Run once without it, and then set dataset.queries to the "
                    f"result's {GENERATED_QUERIES} in place of [query_generation]"
                )
        return self

    @model_validator(mode="after")
    def _set_default_strategies(self) -> Self:
        """A default that depends on the backend is set here, so that the result records it."""
        for name, system in self.systems.items():
            if isinstance(system, LlmSettings):
                backend = self.backends.get(system.backend or next(iter(self.backends), ""))
                if provider := PROVIDERS.get(getattr(backend, "api", "")):
                    self.systems[name] = system.with_default_strategy(
                        is_decision_model=provider.is_decision_model
                    )
        return self

    def get_levels(self) -> list[list[str]]:
        """The systems, in groups that depend on earlier groups only."""
        nodes = self.nodes
        sorter = TopologicalSorter({name: node.dependencies for name, node in nodes.items()})
        try:
            sorter.prepare()
        except CycleError as error:
            raise ValueError(f"systems depend on each other: {' > '.join(error.args[1])}") from None
        levels = []
        while ready := sorter.get_ready():
            sorter.done(*ready)
            levels.append([name for name in nodes if name in ready])
        return levels


def read_experiments(
    source: Path | Mapping[str, Any], base_directory: Path
) -> dict[str, Experiment]:
    """Returns an experiment for each dataset, from a TOML file or the same tables as a dict."""
    name = str(source) if isinstance(source, Path) else "the experiment"
    try:
        if isinstance(source, Path):
            with source.open(encoding="utf-8-sig") as file:
                text = file.read(MAX_FILE_LENGTH + 1)
            if len(text) > MAX_FILE_LENGTH:
                raise ValueError(f"it exceeds the limit of {MAX_FILE_LENGTH:,} characters")
            source = tomllib.loads(text)
        tables = expand_grids(source)
        if "datasets" in tables:
            return _validate_datasets(tables, base_directory)
        return {UNNAMED_DATASET: _validate_experiment(tables, base_directory)}
    except RecursionError:
        raise InputError(f"{name}: it is nested too deeply") from None
    except (OSError, ValueError, InputError) as error:
        raise InputError(f"{name}: {getattr(error, 'strerror', None) or error}") from None


def _validate_experiment(tables: Mapping[str, Any], base_directory: Path) -> Experiment:
    try:
        return validate_settings(Experiment, tables, base_directory)
    except UnknownKeyError as error:
        if not (locations := _list_key_locations(error.key, error.table_path)):
            raise
        hint = f"It belongs {', or '.join(locations[:_MAX_LOCATIONS])}."
        if similar_key := find_similar_name(error.key, error.valid_keys, error.feed_keys):
            hint = f"Did you mean '{similar_key}'? Otherwise i{hint[1:]}"
        raise InputError(error.describe_with(hint)) from None


def _list_key_locations(key: str, table_path: str) -> list[str]:
    """Describes the tables, other than `table_path`, that have `key`."""
    if table_path and key in Experiment.model_fields:
        is_value = key in ("seed", "metrics", "baseline", "test")
        return ["at the top of the file, before any table" if is_value else "in a table of its own"]
    classes: dict[str, type[Settings]] = {
        name: member
        for name, info in Experiment.model_fields.items()
        for member in (info.annotation, *get_args(info.annotation))
        if isinstance(member, type) and issubclass(member, Settings)
    }
    classes["candidates"] = load_settings_class(RETRIEVERS, "retriever", "bm25")
    classes.pop("systems", None)
    headers = {name: "[[gates]]" if name == "gates" else f"[{name}]" for name in classes}
    locations = ["under [backends.NAME]"] * (key in BackendSettings.model_fields)
    locations += [
        f"under {headers[name]}"
        for name, table in classes.items()
        if name != table_path and key in table.model_fields.keys() - table.list_feed_keys({})
    ]
    kinds = [
        kind
        for kind in SYSTEM_KINDS
        if kind not in FEED_KINDS
        and key in load_settings_class(SYSTEM_KINDS, "kind", kind).model_fields
    ]
    if kinds and (len(kinds) <= _MAX_LOCATIONS or not table_path.startswith("systems.")):
        condition = f" with kind {' or '.join(map(repr, kinds))}" * (len(kinds) <= _MAX_LOCATIONS)
        locations.append(f"under [systems.NAME]{condition}")
    return locations


def _validate_datasets(tables: dict[str, Any], base_directory: Path) -> dict[str, Experiment]:
    datasets, experiments = tables.pop("datasets"), {}
    if "dataset" in tables:
        raise ValueError("use either [dataset] or [datasets.NAME] tables, not both")
    is_table = isinstance(datasets, Mapping) and datasets
    if not is_table or not all(isinstance(table, Mapping) for table in datasets.values()):
        raise ValueError("datasets: expected one table for each dataset, as in [datasets.NAME]")
    _validate_file_names(datasets, "dataset")
    for name, table in datasets.items():
        if is_reserved_name(name):
            raise ValueError(f"the dataset name '{name}' is reserved in a result directory")
        overrides = {"dataset": dict(table)}
        if "candidates" in table:
            overrides["candidates"] = overrides["dataset"].pop("candidates")
        try:
            experiments[name] = _validate_experiment(tables | overrides, base_directory)
        except InputError as error:
            key, message = re.split(r"[.:]", str(error))[0], str(error)
            if key not in overrides:
                raise
            suffix = message.removeprefix(key) if key == "dataset" else f".{message}"
            raise InputError(f"datasets.{name}{suffix}") from None
    has_holdout = any(experiment.dataset.holdout for experiment in experiments.values())
    if has_holdout and HOLDOUT_DIRECTORY in map(str.casefold, datasets):
        raise ValueError(f"the dataset name '{HOLDOUT_DIRECTORY}' is reserved if holdout is set")
    return experiments


_MODEL_TYPES: dict[Job, str] = {
    "grade": "chat",
    "score": "rerank",
    "embed": "embeddings",
    "write": "text-generating",
}


@dataclass
class BackendPool:
    experiment: Experiment
    session: Session
    base_directory: Path
    qrels: Qrels  # for simulated backends
    _clients: dict[str, BackendClient] = field(default_factory=dict)

    def get_client(self, name: str, job: Job) -> BackendClient:
        """An empty `name` selects the experiment's only backend."""
        backends = self.experiment.backends
        name = name or (next(iter(backends)) if len(backends) == 1 else "")
        if name not in backends:
            reason = f"there is no backend '{name}'" if name else "backend is required"
            raise InputError(f"{reason}. {suggest_name(name, backends)}")
        try:
            if name not in self._clients:
                self._clients[name] = self._create_client(name)
            connection = self._clients[name].connection
            connection.validate_price(job)
        except InputError as error:
            raise InputError(f"backend '{name}': {error}") from None
        if job not in connection.batch_sizes:
            hint = '. Use kind = "rerank-api"' if job == "grade" else ""
            hint = '. Use kind = "llm"' if connection.is_decision_model and job == "score" else hint
            raise InputError(f"backend '{name}' offers no {_MODEL_TYPES[job]} model{hint}")
        if connection.is_batch and job not in CHAT_BATCH_SIZES:
            raise InputError(
                f"backend '{name}' has batch = true, which applies to chat models only. "
                f"Use a backend without it for the {_MODEL_TYPES[job]} model"
            )
        return self._clients[name]

    def _create_client(self, name: str) -> BackendClient:
        experiment = self.experiment
        source = experiment.backends[name]
        connection = create_connection(source, self.base_directory, self.qrels, experiment.seed)
        connection.name = name
        is_unpriced = connection.price is None and not connection.is_simulated
        if is_unpriced and experiment.limits.max_usd is not None:
            raise InputError(
                "its price is unknown, so max_usd could not be enforced. "
                "Set price = { input = 0.15, output = 0.60 }, in USD per million tokens"
            )
        return self.session.create_client(connection)
