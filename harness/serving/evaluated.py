"""Rebuilds a system from a saved result."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, override

from harness._utils.settings import FROM_PYTHON, validate_settings
from harness._utils.validation import require_known
from harness.backends.session import Session
from harness.backends.settings import BackendSettings
from harness.core import Backend, InputError
from harness.data.corpus import DOCUMENTS, NO_DOCUMENTS, Corpus
from harness.data.dataset import Dataset, load_dataset
from harness.data.readers.columns import DOCUMENT_FIELDS, QUERY_FIELDS
from harness.data.settings import DatasetSettings
from harness.experiment.backend_pool import BackendPool
from harness.experiment.config import Experiment
from harness.inference.compute import ComputePool, ComputeSettings
from harness.rankers.bm25 import Bm25Ranker, Bm25Settings, CorpusStatistics
from harness.rankers.learned.settings import LearnedSettings
from harness.rankers.llm.prompts import Prompt
from harness.rankers.llm.settings import LlmSettings
from harness.rankers.policy import apply_policy
from harness.rankers.protocols import Ranker
from harness.rankers.registry import SYSTEM_KINDS, load_settings_class
from harness.rankers.settings import CANDIDATES, BuildContext, SystemSettings
from harness.results.loading import load_result
from harness.serving.cascade import Stage
from harness.serving.learned import load_learned_ranker

_KINDS_THAT_READ_THE_DATASET = ("bm25", "signals")
_FEED_KINDS = ("popularity", "matrix-factorization")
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
    ) -> None:
        """The parameters are those of `Reranker.from_result`."""
        result = load_result(directory)
        self._metadata, decision = result.metadata, result.typed_summary.decision
        if not (name := name or (decision and decision.system) or None):
            raise InputError(
                f"the result in {directory} recommends no system. To serve one anyway, pass "
                f"system, one of: {', '.join(self._metadata.experiment['systems'])}"
            )
        require_known([name], self._metadata.systems, "system")
        require_known(backends, self._metadata.experiment["backends"], "backend")
        saved_directory = Path(self._metadata.systems[name].base_directory or "")
        default_directory = saved_directory if saved_directory.is_dir() else Path()
        self._base_directory = Path(base_directory or default_directory).resolve()
        self._backend_overrides = backends
        self.dataset_table: dict[str, Any] = self._metadata.experiment["dataset"]
        self._systems = self._load_cascade(name, overrides)
        if not self._systems[name].deadline_ms:
            raise InputError(f"system '{name}' was evaluated without a deadline: pass deadline_ms")
        if decision and decision.provisional and decision.system == name:
            _logger.warning(
                "the recommendation of system '%s' is provisional: it depends on model labels "
                "without a current audit",
                name,
            )

    @property
    def snippet_table(self) -> dict[str, Any]:
        """`dataset_table` without the mappings of fields that no document has, such as `pool`."""
        columns = self.dataset_table.get("columns", {})
        names = columns.keys() - set(QUERY_FIELDS).difference(DOCUMENT_FIELDS)
        return self.dataset_table | {"columns": {name: columns[name] for name in names}}

    def build_stages(self, session: Session) -> list[Stage]:
        dataset = self._load_dataset()
        experiment = Experiment(
            dataset=dataset.settings, seed=self._metadata.seed, backends=self._load_backends()
        )
        context = BuildContext(
            name="",
            dataset=dataset,
            session=session,
            compute=ComputePool(ComputeSettings()),
            get_client=BackendPool(experiment, session, self._base_directory, {}).get_client,
            base_directory=self._base_directory,
            index_directory=None,
            seed=experiment.seed,
        )
        stages = []
        for name, settings in self._systems.items():
            try:
                ranker = self._build_ranker(settings, replace(context, name=name))
                routed_ranker = apply_policy(ranker, settings, self._base_directory)
            except InputError as error:
                raise InputError(f"systems.{name}: {error}") from None
            stages.append(
                Stage(
                    ranker,
                    routed_ranker,
                    settings.depth,
                    settings.deadline_ms,
                    name,
                    settings.after,
                    skips_empty_query=dataset.settings.is_feed and ranker.reads_query,
                )
            )
        return stages

    def _load_cascade(self, name: str, overrides: Mapping[str, Any]) -> dict[str, SystemSettings]:
        """The rerankers in the order in which they run. The caller is the first stage."""
        systems = self._metadata.systems
        if not systems[name].after:
            raise InputError(f"system '{name}' finds its own documents, so it is not a reranker")
        names = [stage for stage in self._metadata.get_stages(name) if systems[stage].after]
        # These need the interaction log. Where one only supplies a feature, the caller passes it.
        ordering_stages = {name, *(systems[stage].after for stage in names)}
        names = [s for s in names if s in ordering_stages or systems[s].kind not in _FEED_KINDS]
        # A stage has more dependencies than any of its dependencies.
        names.sort(key=lambda stage: len(systems[stage].upstream))
        first_stages = sorted({systems[stage].after or "" for stage in names}.difference(names))
        if len(first_stages) > 1:
            raise InputError(
                f"system '{name}' depends on rerankers of several first stages "
                f"({', '.join(first_stages)}), and a Reranker takes the results of one"
            )
        [self._first_stage] = first_stages
        # Without a depth, a stage reranked what the first stage returned, and no more.
        depth = systems[self._first_stage].depth or self._metadata.experiment[CANDIDATES]["depth"]
        return {
            stage: self._load_system(stage, depth, overrides if stage == name else {})
            for stage in names
        }

    def _load_system(self, name: str, depth: int, overrides: Mapping[str, Any]) -> SystemSettings:
        system, table = self._metadata.systems[name], self._metadata.experiment["systems"][name]
        settings_class = load_settings_class(SYSTEM_KINDS, "kind", system.kind)
        if settings_class.is_learned and (fixed_keys := overrides.keys() - _LEARNED_OVERRIDES):
            raise InputError(f"system '{name}' is trained, so {min(fixed_keys)} cannot be changed")
        # Some defaults depend on whether another key is set, so the others must stay unset.
        keys = system.explicit_keys or [
            key for key, value in table.items() if value != settings_class.model_fields[key].default
        ]
        table = {key: table[key] for key in ("kind", *keys) if key in table}
        table |= {"depth": min(table.get("depth") or depth, depth), **overrides}
        for key in _FUNCTION_KEYS:
            if isinstance(table.get(key), str) and ":" not in table[key]:
                raise InputError(
                    f"systems.{name}.{key} was a Python object, which a result cannot hold. "
                    f'Evaluate it as "package.module:name", or pass {key} to from_result'
                )
        if settings_class is LlmSettings and "prompt" not in overrides:
            settings_class, table["saved_prompt"] = _SavedLlmSettings, system.metadata["prompt"]
        settings = validate_settings(settings_class, table, self._base_directory)
        assert isinstance(settings, SystemSettings)
        return settings

    def _build_ranker(self, settings: SystemSettings, context: BuildContext) -> Ranker:
        if isinstance(settings, Bm25Settings):
            # A service can get any term, and not only those of the evaluated queries.
            statistics = CorpusStatistics(context.dataset, settings.language, counts_all_terms=True)
            return Bm25Ranker(settings, statistics)
        if isinstance(settings, LearnedSettings):
            saved_model = self._metadata.systems[context.name].saved_model
            return load_learned_ranker(settings, saved_model, self._first_stage)
        ranker = settings.build_ranker(context)
        assert ranker
        return ranker

    def _load_backends(self) -> dict[str, Any]:
        """Only those that the cascade names. An unnamed backend is the experiment's only one."""
        tables = self._metadata.experiment["backends"]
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
        elif masked_keys := [key for key, value in merged.items() if "'***'" in repr(value)]:
            reason = f"has a secret in {masked_keys[0]}, which was not saved"
        else:
            return validate_settings(BackendSettings, merged)
        raise InputError(f"backend '{name}' {reason}. Pass backends={{'{name}': ...}}")

    def _load_dataset(self) -> Dataset:
        """An empty one, unless a stage needs the corpus or the queries."""
        settings = validate_settings(DatasetSettings, self.dataset_table)
        for name, system in self._systems.items():
            if system.kind in _KINDS_THAT_READ_THE_DATASET:
                if FROM_PYTHON in str(self.dataset_table):
                    raise InputError(
                        f"system '{name}' needs the dataset, which was given from Python and is "
                        "not saved with the result. Evaluate it on files"
                    )
                return load_dataset(settings, keep=(), keep_unjudged=True)
        corpus = Corpus(settings.create_table(NO_DOCUMENTS, DOCUMENTS), settings.build_rules())
        return Dataset(settings, corpus, [])


class _SavedLlmSettings(LlmSettings):
    """Uses the prompt that was evaluated, even if its file has since changed or is absent."""

    saved_prompt: dict[str, str]

    @override
    def _load_prompt(self, is_embedded: bool, base_directory: Path) -> Prompt:
        return Prompt(**self.saved_prompt)
