"""Rebuilds a system from a saved result."""

import logging
import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from harness._utils.settings import has_python_source, validate_settings
from harness._utils.values import require_known
from harness.analysis.cutoff import CascadeCutoff
from harness.backends.session import Session
from harness.backends.settings import BackendSettings, has_masked_secret
from harness.core import Backend, InputError
from harness.data.dataset import Dataset
from harness.data.loading import load_corpus, load_dataset
from harness.data.readers.columns import DOCUMENT_FIELDS, QUERY_FIELDS
from harness.data.settings import DatasetSettings
from harness.experiment.config import BackendPool, Experiment
from harness.pipeline.builder import sort_stages
from harness.rankers.registry import SYSTEM_KINDS, load_settings_class
from harness.rankers.settings import CANDIDATES, NodeSettings, ReadingSettings, SystemSettings
from harness.results.loading import load_result
from harness.serving.cascade import Cascade, CutoffFunction, create_context

_LEARNED_OVERRIDES = {"deadline_ms", "depth", "when"}
_FUNCTION_KEYS = ("function", "when", "parser")
_logger = logging.getLogger("harness")


class EvaluatedSystem:
    def __init__(
        self,
        directory: Path,
        name: str | None,
        overrides: Mapping[str, Any],
        backends: Mapping[str, Backend | Mapping[str, Any]],
        base_directory: str | Path | None,
        min_default_deadline_ms: float | None,
    ) -> None:
        """The parameters are those of `Reranker.from_result`. With `min_default_deadline_ms`, a
        system without a deadline gets that, or twice its p99 latency if that is longer."""
        result = load_result(directory)
        self._run, decision = result.run, result.typed_summary.decision
        if not (name := name or (decision and decision.system) or None):
            raise InputError(
                f"the result in {directory} recommends no system. To serve one anyway, pass "
                f"system (--system), one of: {', '.join(list(self._run.tables)[1:])}"
            )
        require_known([name], self._run.systems, "system")
        require_known(backends, self._run.backend_tables, "backend")
        saved_directory = Path(self._run.systems[name].base_directory or "")
        default_directory = saved_directory if saved_directory.is_dir() else Path()
        self._base_directory = Path(base_directory or default_directory).resolve()
        self._backend_overrides = backends
        self.dataset_table: dict[str, Any] = self._run.dataset_table
        if words := overrides.get("snippet_words"):  # it is the earlier stages' default too
            self.dataset_table = self.dataset_table | {"snippet_words": words}
        systems = result.typed_summary.systems
        if min_default_deadline_ms and not self._run.tables[name].get("deadline_ms"):
            p99_ms = systems[name].latency_ms.p99 or 0
            default_ms = max(min_default_deadline_ms, math.ceil(2 * p99_ms))
            overrides = {"deadline_ms": default_ms, **overrides}
        self._systems = self._load_cascade(name, overrides)
        self._prompts = {
            stage: system.metadata["prompt"]
            for stage, system in self._run.systems.items()
            if "prompt" in system.metadata and not (stage == name and "prompt" in overrides)
        }
        if not self._systems[name].deadline_ms:
            raise InputError(f"system '{name}' was evaluated without a deadline: pass deadline_ms")
        cutoffs = {stage: system.cutoff for stage, system in systems.items() if system.cutoff}
        self._count_kept: CutoffFunction | None = None
        if name in cutoffs:
            import harness.statistics.cutoff  # noqa: F401 - or the first query would load numpy

            self._count_kept = partial(CascadeCutoff.from_run(name, self._run).count_kept, cutoffs)
            if changed_keys := ", ".join(sorted(overrides.keys() - {"deadline_ms"})):
                _logger.warning(
                    "the cut-off of '%s' was fitted with another %s", name, changed_keys
                )
        elif cause := systems[name].cutoff_cause:
            _logger.warning("system '%s' has no cut-off, so kept is None: %s", name, cause)
        if decision and decision.provisional and decision.system == name:
            _logger.warning(
                "the recommendation of system '%s' is provisional: %s",
                name,
                result.typed_summary.provisional_cause,
            )

    @property
    def snippet_table(self) -> dict[str, Any]:
        """`dataset_table` without the mappings of fields that no document has, such as `pool`."""
        columns = self.dataset_table.get("columns", {})
        names = columns.keys() - set(QUERY_FIELDS).difference(DOCUMENT_FIELDS)
        return self.dataset_table | {"columns": {name: columns[name] for name in names}}

    def build_cascade(self, session: Session) -> Cascade:
        settings = validate_settings(DatasetSettings, self.dataset_table)
        experiment = Experiment(
            dataset=settings, seed=self._run.seed, backends=self._load_backends()
        )
        backends = BackendPool(experiment, session, self._base_directory, {})
        context = create_context(session, backends.get_client, settings)
        context = replace(
            context,
            dataset=self._load_dataset(settings) or context.dataset,
            base_directory=self._base_directory,
            seed=experiment.seed,
            has_cutoff=self._count_kept is not None,
            saved_models={name: self._run.systems[name].saved_model for name in self._systems},
            saved_prompts=self._prompts,
        )
        return Cascade(self._systems, context, self._count_kept)

    def _load_cascade(self, name: str, overrides: Mapping[str, Any]) -> dict[str, SystemSettings]:
        """The rerankers in the order in which they run. The caller is the first stage."""
        systems = self._run.systems
        if any(map(self._run.is_logged, self._run.get_stages(name))):
            raise InputError(
                f"system '{name}' replays the orders in dataset.shadow_log, so it cannot rank a "
                "new query. Serve the result that wrote the log, without shadow mode"
            )
        if not systems[name].after:
            raise InputError(f"system '{name}' finds its own documents, so it is not a reranker")
        names = [stage for stage in self._run.get_stages(name) if systems[stage].after]
        # The caller passes the scores of a system that needs interactions and is only a feature.
        inputs = {name, *(systems[stage].after for stage in names)}
        names = [s for s in names if s in inputs or not self._load_class(s).needs_interactions]
        first_stages = sorted({systems[stage].after or "" for stage in names}.difference(names))
        if len(first_stages) > 1:
            raise InputError(
                f"system '{name}' depends on rerankers of several first stages "
                f"({', '.join(first_stages)}), and a Reranker takes the results of one"
            )
        # Without a depth, a stage reranked what the first stage returned, and no more.
        depth = systems[first_stages[0]].depth or self._run.tables[CANDIDATES]["depth"]
        settings = {s: self._load_system(s, depth, overrides if s == name else {}) for s in names}
        return {stage: settings[stage] for stage in sort_stages(settings, name)}

    def _load_class(self, name: str) -> type[NodeSettings]:
        return load_settings_class(SYSTEM_KINDS, "kind", self._run.systems[name].kind)

    def _load_system(self, name: str, depth: int, overrides: Mapping[str, Any]) -> SystemSettings:
        system, table = self._run.systems[name], self._run.tables[name]
        settings_class = self._load_class(name)
        if not issubclass(settings_class, ReadingSettings):
            overrides = {key: overrides[key] for key in overrides.keys() - {"snippet_words"}}
        if settings_class.is_learned and (fixed_keys := overrides.keys() - _LEARNED_OVERRIDES):
            raise InputError(f"system '{name}' is trained, so {min(fixed_keys)} cannot be changed")
        # Some defaults depend on whether another key is set, so the others must stay unset.
        keys = ("kind", *(system.explicit_keys or ()))
        table = {key: table[key] for key in keys if key in table}
        table |= {"depth": min(table.get("depth") or depth, depth), **overrides}
        for key in _FUNCTION_KEYS:
            if isinstance(table.get(key), str) and ":" not in table[key]:
                raise InputError(
                    f"systems.{name}.{key} was a Python object, which a result cannot hold. "
                    f'Evaluate it as "package.module:name", or pass {key} to from_result'
                )
        settings = validate_settings(settings_class, table, self._base_directory)
        assert isinstance(settings, SystemSettings)
        return settings

    def _load_backends(self) -> dict[str, Any]:
        """Loads the cascade's backends. The name "" means the experiment's only backend."""
        tables = self._run.backend_tables
        names = {getattr(settings, "backend", None) for settings in self._systems.values()}
        return {n: self._load_backend(n, tables[n]) for n in tables if names & {n, ""}}

    def _load_backend(self, name: str, table: Mapping[str, Any]) -> Backend | BackendSettings:
        overrides = self._backend_overrides.get(name, {})
        if not isinstance(overrides, Mapping):
            return overrides
        # The same requests are sent live, whether or not they were evaluated in a batch job.
        merged = {**table, "batch": False, **overrides}
        if table.keys() == {"api"} and not overrides:
            reason = "was a Python object, which a result cannot hold"
        elif merged["api"] == "simulated":
            reason = "is simulated from the judgments, so it cannot rank a new query"
        elif masked_keys := [key for key, value in merged.items() if has_masked_secret(value)]:
            reason = f"has a secret in {masked_keys[0]}, which was not saved"
        else:
            return validate_settings(BackendSettings, merged)
        raise InputError(f"backend '{name}' {reason}. Pass backends={{'{name}': ...}}")

    def _load_dataset(self, settings: DatasetSettings) -> Dataset | None:
        """Returns None unless a stage needs the dataset."""
        names = [name for name, system in self._systems.items() if system.needs_dataset]
        if names and has_python_source(self.dataset_table):
            raise InputError(
                f"system '{names[0]}' needs the dataset, which was given from Python and is not "
                "saved with the result. Evaluate it on files"
            )
        if names and self._run.generation:
            return load_corpus(settings, keep=())
        settings = settings.model_copy(update={"holdout": 0})  # no query is evaluated
        return (
            load_dataset(settings, keep=(), keep_unjudged=True).require_corpus() if names else None
        )
