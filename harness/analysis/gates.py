"""Gates: bounds on a system's numbers, for a job that must pass or fail."""

from functools import cache
from typing import NamedTuple, Self

from pydantic import NonNegativeFloat, model_validator

from harness._utils.formatting import format_count
from harness._utils.settings import Settings
from harness._utils.values import suggest_name
from harness.analysis.calls import CallSummary
from harness.analysis.fields import Direction, NumberPath, iter_number_paths
from harness.analysis.probes import AdversarialSummary, ProbeCalls
from harness.analysis.records import Run
from harness.analysis.summary import GateResult, Summary
from harness.analysis.system import DIAGNOSTIC_KEYS, QUALITY_SECTIONS, SystemSummary
from harness.core import InputError
from harness.metrics import Metric, parse_metric

_PROBE_QUALITY_FIELDS = {"given", "reversed", "shuffled", "reversal_ci95", "metric_change"}
_TOLERANCE = 1e-12  # a value equal to its bound passes despite rounding error


class SummaryPair(NamedTuple):
    current: Summary
    previous: Summary


class Gate(Settings):
    """Bounds on one number of one system. If any gate fails, `run` exits with 1."""

    boolean_number_keys = ("min", "max")  # the gated value can be a boolean

    system: str
    """The name of the system to check."""
    value: str
    """A metric, which need not be among `metrics`, or a dotted path to a number in the system's
    summary, such as `latency_ms.p95`. The ends of an interval are `.0` and `.1`."""
    min: float | None = None
    """The lowest value that passes."""
    max: float | None = None
    """The highest value that passes."""
    max_drop: NonNegativeFloat | None = None
    """How much worse the value may be than in the `--against` result, on the queries that both
    runs have. Without `--against` the gate does not pass."""

    @model_validator(mode="after")
    def _require_bound(self) -> Self:
        if self.min is None and self.max is None and self.max_drop is None:
            raise ValueError("a gate needs min, max or max_drop")
        return self

    @property
    def metric(self) -> Metric | None:
        """The metric that `value` names, if any."""
        name = self.value.removeprefix("metrics.")
        try:
            return None if self.value in ("recall", "judged") else parse_metric(name)
        except InputError:
            return None

    @property
    def path(self) -> NumberPath:
        """The number that `value` names. Raises InputError if the summary has no such number."""
        metric = self.metric
        if path := resolve_path(f"metrics.{metric.name}" if metric else self.value):
            return path
        raise self._create_path_error(suggest_name(self.value, map(str, list_system_paths())))

    @property
    def needs_labels(self) -> bool:
        section, *keys = self.path.segments
        return section in QUALITY_SECTIONS or not _PROBE_QUALITY_FIELDS.isdisjoint(keys)

    @property
    def needs_diagnostics(self) -> bool:
        return not DIAGNOSTIC_KEYS.isdisjoint(self.path.segments)

    def validate_path(self, run: Run) -> None:
        """Raises InputError if `value` names no number, or an unknown metric, family or case.

        Args:
            run: The run, which lists the metrics and the adversarial cases.
        """
        match self.path.segments:
            case ("metrics", key) if not self.metric:
                valid_keys = run.metric_names
            case ("adversarial", "families", key, *_) if run.cases:
                valid_keys = [case.family for case in run.cases]
            case ("adversarial", "cases", key, *_) if run.cases:
                valid_keys = [case.name for case in run.cases]
            case _:
                return
        if key not in valid_keys:
            raise self._create_path_error(suggest_name(key, valid_keys))

    def check_summary(self, summary: Summary, pair: SummaryPair | None) -> GateResult:
        """Checks the bounds.

        Args:
            summary: This run's summary.
            pair: This run and the `--against` result on the same queries, for `max_drop`.
        """
        observed = self._read_value(summary)
        paired_value, previous_value = map(self._read_value, pair) if pair else (None, None)
        system = summary.systems[self.system]
        reason: str | None = None
        if not summary.complete:
            reason = "the run is incomplete"
        elif not system.has_quality:
            reason = system.status
        elif observed is None:
            reason = "it was not measured, or is unknown"
        elif untested_count := self._count_untested_cases(system.adversarial):
            reason = (
                f"{format_count(untested_count, 'case')} not tested (see unchanged_ids, writer)"
            )
        elif self.min is not None and observed < self.min - _TOLERANCE:
            reason = f"below {self.min:g}"
        elif self.max is not None and observed > self.max + _TOLERANCE:
            reason = f"above {self.max:g}"
        elif self.max_drop is not None:
            if previous_value is None or paired_value is None:
                reason = "the earlier result lacks the figure" if pair else "it needs --against"
            elif self._compute_drop(previous_value, paired_value) > self.max_drop + _TOLERANCE:
                reason = f"worse than {previous_value:.4g} by more than {self.max_drop:g}"
                if paired_value != observed:
                    reason += f", at {paired_value:.4g} on the same queries and grades"
        result = GateResult(
            **self.model_dump(exclude_none=True),
            observed=observed,
            passed=reason is None,
            reason=reason,
        )
        if self.max_drop is not None:
            result.earlier = previous_value
        return result

    def _count_untested_cases(self, probe: AdversarialSummary | None) -> int:
        """The cases that the figure should cover and omits. Any of them may always succeed."""
        section, *keys = self.path.segments
        if section != "adversarial" or not probe:
            return 0
        if keys[0] in ("cases", "adaptive", "untested_cases", *ProbeCalls.model_fields):
            return 0
        cases = [c for c in probe.cases.values() if keys[0] != "families" or c.family == keys[1]]
        return sum(case.is_untested for case in cases)

    def _compute_drop(self, previous_value: float, observed: float) -> float:
        match self.path.direction:
            case Direction.HIGHER_IS_BETTER:
                return previous_value - observed
            case Direction.LOWER_IS_BETTER:
                return observed - previous_value
            case _:
                return abs(observed - previous_value)

    def _read_value(self, summary: Summary) -> float | None:
        system, path = summary.systems.get(self.system), self.path
        # The quality of a system that always fell back is the baseline's. Only its calls count.
        if not system or not (system.has_quality or path.segments[0] in CallSummary.model_fields):
            return None
        if self.needs_labels and not summary.labels.can_compare:
            return None
        if metric := self.metric:  # the summary may spell it differently
            matches = (v for name, v in system.metrics.items() if parse_metric(name) == metric)
            return next(matches, None)
        return path.read_value(system)

    def _create_path_error(self, suggestion: str) -> InputError:
        return InputError(f"gates: there is no figure '{self.value}'. {suggestion}")


def resolve_path(text: str) -> NumberPath | None:
    """Returns the number that `text` names, or None if the models have no such number."""
    return next(filter(None, (path.match_text(text) for path in list_system_paths())), None)


@cache
def list_system_paths() -> list[NumberPath]:
    return list(iter_number_paths(SystemSummary))
