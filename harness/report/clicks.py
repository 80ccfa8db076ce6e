"""The output of `judgments`."""

from collections.abc import Iterator

from harness._utils.formatting import format_count, format_number, format_percent
from harness.clicks.labels import MIN_RELIABLE_USERS
from harness.clicks.manifest import Manifest
from harness.clicks.models import MIN_HELD_OUT_REQUESTS
from harness.report.table import Table, format_list, format_table, join_paragraphs, wrap_text

_EXCLUSION_LABELS = {
    "impressions_repeated": "impressions logged twice",
    "impressions_unexposed": "impressions not exposed",
    "impressions_without_query": "impressions with an empty query",
    "impressions_outside_period": "impressions outside the period",
    "outcomes_repeated": "outcomes with a repeated event id",
    "outcomes_without_impression": "outcomes that join no impression",
    "outcomes_before_impression": "outcomes before their impression",
    "outcomes_past_window": "outcomes past the attribution window",
    "outcomes_unexposed": "outcomes of an unexposed impression",
    "outcomes_without_query": "outcomes of an empty query",
    "outcomes_outside_period": "outcomes of a request outside the period",
    "outcomes_after_cutoff": "outcomes after the period's end",
    "outcomes_not_clicks": "outcomes that are not clicks",
    "requests_without_click": "requests with no click",
    "pairs_never_examined": "query and document pairs never examined",
    "pairs_below_min_users": "query and document pairs with too few users",
}


def format_click_report(manifest: Manifest) -> str:
    """Format the label counts, the excluded rows and the diagnostics.

    Args:
        manifest: The contents of `manifest.json`.
    """
    audit, evidence, rule = manifest["audit"], manifest["evidence"], manifest["rule"]
    headline = (
        f"{format_count(evidence['labels'], 'label')} for "
        f"{format_count(evidence['queries'], 'query')} by {rule['model'].upper()}, from "
        f"{format_count(audit['impressions'], 'impression')} and "
        f"{format_count(audit['outcomes'], 'outcome')}. "
        "Period: {first} to {last}.".format_map(manifest["period"])
    )
    counts = dict(audit)
    if rule["model"] != "sdbn":  # the other models use these requests
        counts["requests_without_click"] = 0
    rows = [[label, f"{counts[key]:,}"] for key, label in _EXCLUSION_LABELS.items() if counts[key]]
    return join_paragraphs(
        wrap_text(headline),
        format_table(Table(["left out", "count"], rows)) or "Nothing was left out.",
        format_list(_iter_notes(manifest)),
    )


def _iter_notes(manifest: Manifest) -> Iterator[str]:
    evidence, rule = manifest["evidence"], manifest["rule"]
    grades = (
        f"{grade} (from {threshold:g}): {evidence['grades'].get(str(grade), 0):,}"
        for grade, threshold in enumerate([0, *rule["thresholds"]])
    )
    yield f"Grades, by estimate: {'; '.join(grades)}."
    if count := evidence["queries_without_relevant"]:
        yield f"Queries with no grade above 0, on which every system scores 0: {count:,}."
    yield (
        f"Evidence: the median label has a user count of {evidence['median_users']:g}, and "
        f"{format_percent(evidence['thin_share'])} have fewer than {MIN_RELIABLE_USERS}."
    )
    correlations = manifest["follows_old_ranking"]
    yield (
        f"Rank correlation with the old ranking: {format_number(correlations['estimate'], '.2f')} "
        f"(raw click rate: {format_number(correlations['click_rate'], '.2f')}). Near 1, the labels "
        "only repeat it."
    )
    yield from _iter_model_notes(manifest)
    if share := manifest["explored_share"]:
        yield f"{format_percent(share)} of the impressions were exploration."
    if propensity := manifest.get("min_selection_propensity"):
        yield f"The lowest selection propensity of an explored document is {propensity:.2g}."
    if propensities := manifest.get("swap_propensities"):
        values = ",".join(f"{value:.3g}" for value in propensities)
        yield f"Position propensities, estimated from random swaps: {values}"
    if rule["quick_return_s"]:
        yield (
            f"Clicks with a dwell under {rule['quick_return_s']:g} s, each counted as "
            f"{rule['quick_return_weight']:g}: {manifest['audit']['quick_returns']:,}."
        )
    if clipping := manifest["clipping"]:
        yield (
            f"Clipping at {rule['clip']:g} lowered "
            f"{format_count(clipping['clicks_clipped'], 'click')} (the heaviest weighed "
            f"{clipping['largest_weight']:.3g}), took the mean estimate from "
            f"{clipping['mean_estimate_unclipped']:.3f} to {clipping['mean_estimate']:.3f}, and "
            f"changed {format_count(clipping['grades_changed'], 'grade')}."
        )
    if agreement := manifest["agreement"]:
        yield (
            "Rank correlation with the other judgments, on "
            f"{format_count(agreement['pairs'], 'pair')}: "
            f"estimates {format_number(agreement['estimate'], '.2f')}, "
            f"grades {format_number(agreement['grade'], '.2f')}, "
            f"raw click rate {format_number(agreement['click_rate'], '.2f')}, "
            f"the old ranking {format_number(agreement['old_ranking'], '.2f')}."
        )
    yield (
        "These labels cover only what the old ranker showed, so `run` and `score` count judged "
        "documents only. Keep manifest.json beside qrels.txt: it is what tells them."
    )


def _iter_model_notes(manifest: Manifest) -> Iterator[str]:
    model, selection = manifest["rule"]["model"], manifest.get("model_selection")
    if selection and (fits := selection["log_likelihood"]):
        yield (
            f"{model.upper()} was selected for its fit to "
            f"{format_count(selection['held_out_requests'], 'held-out request')}. Mean "
            f"log-likelihood: SDBN {fits['sdbn']:.3f}, PBM {fits['pbm']:.3f}."
        )
    elif selection:
        yield (
            f"SDBN was used without a comparison: that needs {MIN_HELD_OUT_REQUESTS} held-out "
            f"requests with a click, and the log has {selection['held_out_requests']}."
        )
    if model == "sdbn":
        yield (
            "SDBN sees a skip only above a click, so it overrates documents that are always "
            "displayed last. If you know your propensities, prefer --model ips."
        )
    if model == "pbm":
        values = ",".join(f"{value:.3g}" for value in manifest["position_bias"]["propensities"])
        yield f"Position propensities, fitted from the log: {values}"
    if (bias := manifest.get("position_bias")) and (positions := bias["confounded_positions"]):
        assumption = (
            "PBM attributes half of the decrease in log click rate to position"
            if model == "pbm"
            else "the labels depend on SDBN's assumption that users read from the top down"
        )
        yield (
            f"The log cannot separate position from relevance at {len(positions)} of the "
            f"{len(bias['positions']) - 1} positions below the top: too few clicked documents "
            f"changed position within a query. There, {assumption}. To measure the bias, log "
            "random swaps with harness.Explorer."
        )
