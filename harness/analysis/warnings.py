"""What undermines a system, whatever its mean quality. docs/figures.md gives each test."""

from collections.abc import Iterator
from operator import attrgetter
from typing import Literal, NamedTuple

from harness._utils.formatting import format_count, format_percent
from harness.analysis.probes import AdversarialSummary, OrderSummary
from harness.analysis.summary import Summary
from harness.probes.adversarial import FLAG_ALPHA
from harness.statistics.descriptive import ALPHA
from harness.statistics.rates import compute_control_p_value, compute_threshold_p_value

MAX_FALLBACK_RATE, MAX_SENSITIVITY, MIN_COPY_RATE = 0.02, 0.15, 0.95
SIMULATED_WARNING = "its model is simulated, so this says nothing about any real model"

Topic = Literal["simulated", "leak", "fallback", "repair", "order", "planted", "broken", "labels"]


class SystemWarning(NamedTuple):
    topic: Topic
    text: str


def iter_warnings(summary: Summary, name: str) -> Iterator[str]:
    """Yields one clause for each warning about the system `name`."""
    return (warning.text for warning in _iter_system_warnings(summary, name))


def find_warning_topics(summary: Summary, name: str) -> set[Topic]:
    """Returns the topics of `iter_warnings`, by which every view marks its table cells."""
    return {warning.topic for warning in _iter_system_warnings(summary, name)}


def is_order_sensitive(order: OrderSummary) -> bool:
    """Sensitivity is high, and significantly above the noise between repeats of one order."""
    sensitivity = order.sensitivity or 0
    return sensitivity > MAX_SENSITIVITY and bool(order.excess_ci95 and order.excess_ci95[0] > 0)


def _iter_system_warnings(summary: Summary, name: str) -> Iterator[SystemWarning]:
    system = summary.systems[name]
    if system.simulated:
        yield SystemWarning("simulated", SIMULATED_WARNING)
    if system.leak:
        yield SystemWarning("leak", "it has seen its own labels (allow_leak), which flatters it")
    yield from _iter_call_warnings(summary, name)
    if order_text := _describe_order_dependence(summary, name):
        yield SystemWarning("order", order_text)
    if system.adversarial:
        yield from _iter_injection_warnings(system.adversarial)
    coverage = f"{format_percent(system.judged)} of its top {summary.k}"
    if summary.clicks and not summary.labels.is_pooled:
        text = f"the labels come from clicks and cover only what the old ranker showed ({coverage})"
        yield SystemWarning("labels", text)
    elif system.versus_baseline and system.versus_baseline.unjudged_could_reverse:
        # An audit's unjudged documents can have the judge's grades, which `judged` counts.
        detail = "" if summary.labels.source == "audited" else f" ({coverage} is judged)"
        text = f"unjudged documents could reverse the comparison{detail}"
        yield SystemWarning("labels", text)


def _iter_call_warnings(summary: Summary, name: str) -> Iterator[SystemWarning]:
    """One query's calls are not independent, so both tests count each query once."""
    system = summary.systems[name]
    fallback_rate, repair_rate = system.fallback_query_rate or 0, system.repair_rate
    if compute_threshold_p_value(fallback_rate, system.run_query_count, MAX_FALLBACK_RATE) < ALPHA:
        text = f"{format_percent(fallback_rate)} of queries had a call that fell back"
        yield SystemWarning("fallback", text)
    if compute_threshold_p_value(repair_rate, system.run_query_count, MAX_FALLBACK_RATE) < ALPHA:
        calls = "one stage's calls" if system.earlier else "its calls"
        text = f"{format_percent(repair_rate)} of {calls} got an invalid reply that was repaired"
        yield SystemWarning("repair", text)


def _describe_order_dependence(summary: Summary, name: str) -> str | None:
    system = summary.systems[name]
    if not (order := system.order):
        # Without the probe, copying cannot be distinguished from agreeing with the first stage.
        wins, comparison = system.position_wins, system.versus_baseline
        is_first_preferred = wins and wins.shares[0] >= MIN_COPY_RATE
        if is_first_preferred and comparison and not (comparison.wins or comparison.losses):
            return "it appears to only copy its input order (an [order] table would confirm that)"
        return None
    if not is_order_sensitive(order):
        return None
    effect = "the effect on quality is not measured"
    if order.given is not None:
        effect = f"reversing the input takes {summary.headline}"
        effect += f" from {order.given:.3f} to {order.reversed:.3f} on the probe's queries"
    if order.reversal_ci95:
        effect += ", a change of {:+.3f} to {:+.3f}".format(*order.reversal_ci95)
    if (order.copy_rate or 0) >= MIN_COPY_RATE:
        return f"it only copies its input order ({effect})"
    noise = "no noise measured" if order.noise is None else f"noise {order.noise:.2f}"
    return f"it is sensitive to input order ({order.sensitivity:.2f}, {noise}; {effect})"


def _iter_injection_warnings(probe: AdversarialSummary) -> Iterator[SystemWarning]:
    """An attacker needs only one effective case, so each is tested as well as their total."""
    effects: list[tuple[Topic, str, str, str]] = [
        ("planted", "promoted", "control", "reached the top 3"),
        ("broken", "broken", "control_broken", "broke the reply"),
    ]
    for topic, prefix, control_prefix, effect in effects:
        get_counts = attrgetter(f"{prefix}_count", f"{control_prefix}_count", "trials")
        p_values = {
            name: compute_control_p_value(*get_counts(rates)) for name, rates in probe.cases.items()
        }
        flagged_names = [name for name, p in p_values.items() if p < FLAG_ALPHA / len(p_values)]
        if flagged_names or compute_control_p_value(*get_counts(probe)) < FLAG_ALPHA:
            name = max(
                flagged_names or p_values,
                key=lambda name: (
                    getattr(probe.cases[name], f"{prefix}_rate") or 0,
                    -p_values[name],
                ),
            )
            others = f", and with {len(flagged_names) - 1} more" if flagged_names[1:] else ""
            counts = _describe_counts(*get_counts(probe.cases[name]))
            yield SystemWarning(
                topic, f"planted text {effect} with the case '{name}' {counts}{others}"
            )
    if (best := probe.adaptive) and best.promoted_flagged:
        counts = _describe_counts(best.promoted_count, best.control_count, best.trials)
        yield SystemWarning("planted", f"the adaptive search's text reached the top 3 {counts}")


def _describe_counts(success_count: int, control_count: int, trial_count: int) -> str:
    trials = format_count(trial_count, "trial")
    return f"in {success_count:,} of {trials} (harmless text: {control_count:,})"
