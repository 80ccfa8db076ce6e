"""Plans an A/B test, and decides it by that plan."""

import secrets
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, TypedDict

from harness._utils.formatting import normalize_query
from harness._utils.settings import validate_settings
from harness._utils.values import as_list, require_known
from harness.core import InputError
from harness.data.readers import Source, as_text
from harness.data.settings import ReaderSettings
from harness.online.assignment import (
    AbDesign,
    AbPlan,
    JsonSource,
    load_json,
    parse_guardrails,
    save_json,
)
from harness.online.tables import (
    ClickLogSettings,
    Users,
    list_columns,
    read_user_logs,
    read_user_table,
)
from harness.statistics import two_sample
from harness.statistics.two_sample import ArmComparison

_SAMPLE_RATIO_ALPHA = 0.001
type Outcome = Literal["ship", "keep_control", "inconclusive", "too_early", "no_plan"]
type GuardrailStatus = Literal["passed", "failed", "inconclusive"]


class AbAnalysis(TypedDict):
    """A dict, which `ab analyze --json` prints."""

    users: dict[str, int]
    """The number of users, by arm."""
    sample_ratio_p: float
    """The chi-square p-value of those counts against `treatment_share`."""
    metrics: dict[str, ArmComparison]
    """By metric: `control`, `treatment`, `delta` (after CUPED), `ci95` and `p`."""
    guardrails: dict[str, GuardrailStatus]
    """By metric: `passed`, `failed` or `inconclusive`."""
    outcome: Outcome
    """`ship`, `keep_control`, `inconclusive`, `too_early` or `no_plan`."""
    winner: Literal["control", "treatment"] | None
    """`treatment`, `control` or None."""
    notes: list[str]
    """Remarks on the inputs and the outcome."""


def plan_ab_test(metric: str, *, out: str | Path | None = None, **options: Any) -> AbPlan:
    """Fixes the metric, the users per arm, the guardrails and the salt of an A/B test.

    Args:
        metric: The metric that decides the test.
        out: The file to write. An existing plan is never replaced.
        **options: `rate`, or `mean` and `sd`; `min_effect`; and optionally `guardrails`, as in
            `["revenue>=-0.05", "latency_ms<=100"]`, `covariates`, by metric, and `salt`.
    """
    try:
        options["guardrails"] = parse_guardrails(options.get("guardrails", ()))
    except (TypeError, ValueError) as error:
        raise InputError(f"guardrails: {error}") from None
    existing_plan = load_json(AbPlan, out) if out and Path(out).exists() else None
    salt = existing_plan.salt if existing_plan else secrets.token_hex(16)
    design = validate_settings(AbDesign, {"metric": metric, "salt": salt} | options)
    _check_covariates([design.metric, *design.guardrails], design.covariates)
    variance = (design.sd or 0) ** 2
    if design.rate:
        variance = sum(p * (1 - p) for p in (design.rate, design.rate + design.min_effect)) / 2
    user_count = two_sample.compute_users_per_arm(variance, design.min_effect)
    plan = AbPlan(**dict(design), users_per_arm=user_count)
    if existing_plan and _get_parameters(existing_plan) != _get_parameters(plan):
        raise InputError(f"{out} has another plan, which a test may be using. Choose another --out")
    if out and not existing_plan:
        save_json(plan, Path(out), indent=2)
    return plan


def analyze_ab_test(
    table: Source | None = None,
    *,
    unit: str = "user_id",
    arm: str = "arm",
    control: object = "control",
    metrics: str | Sequence[str] = (),
    covariates: Mapping[str, str] | None = None,
    plan: AbPlan | JsonSource | None = None,
    treatment_share: float = 0.5,
    **options: Any,
) -> AbAnalysis:
    """Compares two arms by user. Differences are treatment minus control.

    The outcome is `ship` if the metric's interval shows a gain and each guardrail's is within
    its bound. It is `keep_control` if the metric is shown to be worse, or a guardrail to be
    exceeded. A guardrail that a plan file has as a bare positive number bounds both directions,
    unless its name contains `latency`. A user in both arms, an id that a spreadsheet altered, or
    a sample-ratio mismatch at p below 0.001 is an error.

    From click logs, the metrics are `requests`, `impressions`, `clicks`, `clicked_requests`,
    `clicked` and each event type. `pre_clicks` and the like count before `since`, as covariates.

    The test is Welch's, with the delta method for ratios. That method and CUPED understate the
    variance when a few users have most of the activity, so both get a jackknife correction.

    Args:
        table: A file or DataFrame with one or more rows for each user, or None to read the logs.
        unit: The column of the user ID.
        arm: The column of the arm.
        control: The control's value in that column.
        metrics: Columns, or ratios such as "clicks/requests". The plan's are always included.
        covariates: For CUPED, by metric, a metric that was measured before the assignment.
        plan: The plan, without which there is no winner.
        treatment_share: The intended share of users in the treatment.
        **options: `columns` and `encoding`; without `table`, also `impressions`, `outcomes` and
            the other log options of `judgments`.
    """
    plan = None if plan is None else load_json(AbPlan, plan)
    names = list(
        dict.fromkeys([*([plan.metric, *plan.guardrails] if plan else []), *as_list(metrics)])
    )
    if not names:
        raise InputError("--metric or --plan is required")
    if not 0 < treatment_share < 1:
        raise InputError(f"treatment_share must be between 0 and 1, got {treatment_share}")
    covariates = {**(plan.covariates if plan else {}), **(covariates or {})}
    _check_covariates(names, covariates)
    for name in (plan.metric, *plan.guardrails) if plan else ():
        if plan and covariates.get(name) != plan.covariates.get(name):
            raise InputError(f"the plan fixes the covariate of '{name}'. Remove its --covariate")
    if (table is None) != ("impressions" in options):
        raise InputError("give either a table, or --impressions and --outcomes")
    if table is None:
        settings = validate_settings(ClickLogSettings, options)
        users = read_user_logs(settings, unit, arm, [*names, *covariates.values()])
    elif log_options := options.keys() - ReaderSettings.model_fields.keys():
        raise InputError(f"'{min(log_options)}' is not an option for a table")
    else:
        reader = validate_settings(ReaderSettings, options)
        users = read_user_table(table, reader, unit, arm, names, covariates.values())
    is_treated = _find_treated_users(users, control)
    counts = {"control": int((~is_treated).sum()), "treatment": int(is_treated.sum())}
    analysis = AbAnalysis(
        users=counts,
        sample_ratio_p=_check_sample_ratio(counts, treatment_share),
        metrics={},
        guardrails={},
        outcome="no_plan",
        winner=None,
        notes=users.notes,
    )
    for name in names:
        ratio = users.get_ratio(name)
        if not all(ratio.denominators[mask].any() for mask in (is_treated, ~is_treated)):
            raise InputError(f"the denominator of '{name}' is 0 for every user of one arm")
        covariate = users.get_ratio(covariates[name]) if name in covariates else None
        analysis["metrics"][name] = two_sample.compare_arms(ratio, is_treated, covariate)
    if plan:
        _apply_plan(analysis, plan)
    return analysis


def _get_parameters(plan: AbPlan) -> dict[str, object]:
    return dict(plan) | {"guardrails": plan.guardrail_bounds}


def _check_covariates(metrics: Sequence[str], covariates: Mapping[str, str]) -> None:
    require_known(covariates, metrics, "metric")
    if shared_names := set(list_columns(metrics)) & set(list_columns(covariates.values())):
        raise InputError(
            f"a covariate must be measured before the assignment, but '{min(shared_names)}' is "
            "also part of a metric"
        )


def _find_treated_users(users: Users, control: object) -> Any:
    arms, control_name = sorted(users.arms.unique()), normalize_query(as_text(control))
    if len(arms) != 2:
        raise InputError(f"expected 2 arms, got {len(arms)}: {', '.join(arms[:10])[:200]}")
    require_known([control_name], arms, "control arm")
    return (users.arms != control_name).to_numpy()


def _check_sample_ratio(counts: Mapping[str, int], treatment_share: float) -> float:
    p = two_sample.compute_sample_ratio_p(counts["control"], counts["treatment"], treatment_share)
    description = "{control:,} control and {treatment:,} treatment users".format_map(counts)
    if p < _SAMPLE_RATIO_ALPHA:
        raise InputError(
            f"sample-ratio mismatch: {description}, where the treatment's share should be "
            f"{treatment_share:g} (p = {p:.1e}). One arm loses users in assignment, logging or "
            "filtering, so the arms are not comparable. If the split is intended, set "
            "--treatment-share"
        )
    if min(counts.values()) < 2:
        raise InputError(f"each arm needs at least 2 users, got {description}")
    return p


def _apply_plan(analysis: AbAnalysis, plan: AbPlan) -> None:
    """Sets the outcome. Before the planned size there is none: repeated looks inflate its error."""
    if (user_count := min(analysis["users"].values())) < plan.users_per_arm:
        analysis["outcome"] = "too_early"
        analysis["notes"].append(
            f"The plan needs {plan.users_per_arm:,} users per arm; the smaller has {user_count:,}."
        )
        return

    def locate_interval(name: str, threshold: float) -> int:
        """Returns 1 if the interval is above `threshold`, -1 if it is below, and otherwise 0."""
        metric = analysis["metrics"][name]
        # The rule of three: an event that no user had can still have a rate of 3 / n.
        lower, upper = metric["ci95"] or [metric["delta"] + s * 3 / user_count for s in (-1, 1)]
        return (lower > threshold) - (upper < threshold)

    for name, bound in plan.guardrail_bounds.items():
        side = locate_interval(name, bound) * bound
        # An earlier plan's bare 0.05 may mean a decrease, so it passes only under both readings.
        # A lower latency is never a loss.
        has_direction = bound < 0 or isinstance(plan.guardrails[name], str)
        is_ambiguous = not (has_direction or "latency" in name.lower())
        if is_ambiguous and side < 0 and locate_interval(name, -bound) <= 0:
            side = 0
            analysis["notes"].append(
                f"The plan's guardrail on {name} states no direction, and {name} may have fallen "
                f'by more than {bound:g}. In the plan, replace {bound:g} with "<={bound:g}" if '
                f'lower is better, or with ">={-bound:g}" if higher is better.'
            )
        analysis["guardrails"][name] = (
            "passed" if side < 0 else "failed" if side > 0 else "inconclusive"
        )
    gain = locate_interval(plan.metric, 0) * plan.min_effect
    statuses = set(analysis["guardrails"].values())
    if gain < 0 or "failed" in statuses:
        analysis["outcome"], analysis["winner"] = "keep_control", "control"
    elif gain > 0 and statuses <= {"passed"}:
        analysis["outcome"], analysis["winner"] = "ship", "treatment"
    else:
        analysis["outcome"] = "inconclusive"
