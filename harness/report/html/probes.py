"""The sections on the order probe and the adversarial probe."""

import math
import re
import shlex
from collections.abc import Collection

from harness._utils.formatting import format_count, format_number, format_percent
from harness.analysis.probes import AdversarialSummary, AttackRates, CaseRates, OrderSummary
from harness.analysis.records import QueryRecord
from harness.analysis.summary import Summary
from harness.analysis.warnings import find_warning_topics
from harness.probes.adversarial import Trial
from harness.probes.suite import Case
from harness.rankers.calls import compute_prompt_checksum
from harness.rankers.ranking import FALLBACK_OUTCOMES, CallRecord
from harness.report.html import charts
from harness.report.html.section import Chart, Section, select_detailed_systems, truncate_text
from harness.report.query import rebuild_messages
from harness.report.summary_tables import build_defence_table, build_system_cell, sort_systems
from harness.report.table import Cell, Style, Table, format_interval
from harness.results.result import Result


def build_order_section(summary: Summary) -> Section:
    rows = [
        [build_system_cell(summary, name), *_build_order_cells(summary, name, system.order)]
        for name, system in sort_systems(summary).items()
        if system.order
    ]
    quality_titles = ["given", "reversed", "shuffled"] * summary.labels.has_grades
    header = ["system", "sensitivity", "noise", *quality_titles, "call fallbacks", "queries"]
    legend = (
        "sensitivity: how much the top results differ between input orders, from 0 (not at all) "
        "to 1. noise: the same between repeats of one order. call fallbacks: the share of the "
        "probe's calls that fell back."
    )
    if quality_titles:
        legend += (
            f" given, reversed, shuffled: {summary.headline} under that input order, on the "
            "probe's queries."
        )
    wins_by_name = {
        name: wins
        for name, system in summary.systems.items()
        if (wins := system.position_wins) and len(wins.shares) > 1
    }
    position_charts = [
        Chart(
            f"Position wins: {summary.get_label(name)}",
            charts.plot_position_wins(wins_by_name[name].shares),
            f"In {format_count(wins_by_name[name].calls, 'call')}. Dashed: an even share.",
        )
        for name in select_detailed_systems(summary, wins_by_name)
    ]
    intro = "A ranker that judges the text gives the same answer whatever order it is shown."
    if position_charts:
        intro += (
            " Position wins show how often each position of a window was ranked first. Early "
            "positions can win fairly too, since the first stage puts its best there."
        )
    tables = [Table(header, rows, legend)]
    return Section(
        "Order",
        "Sensitivity to input order",
        intro,
        position_charts,
        tables,
        has_scores=bool(rows),
        system_count=len(wins_by_name),
    )


def _build_order_cells(summary: Summary, name: str, order: OrderSummary) -> list[Cell]:
    sensitivity, is_scored = order.sensitivity, summary.systems[name].is_scored
    style: Style = "bad" if "order" in find_warning_topics(summary, name) else ""
    metric_values = [order.given, order.reversed, order.shuffled] * summary.labels.has_grades
    return [
        Cell(format_number(sensitivity, ".2f"), style=style, bar_fraction=sensitivity),
        Cell(format_number(order.noise, ".2f")),
        *(Cell(format_number(value if is_scored else None)) for value in metric_values),
        Cell(format_percent(order.fallback_rate)),
        Cell("incomplete", style="bad") if order.error else Cell(f"{order.queries:,}"),
    ]


_MAX_SUCCESSES_PER_SYSTEM = 50
_SCORE_PATTERN = re.compile(r"-?[\d.]+(e[+-]\d+)?")
MAX_TEXT_LENGTH = 300  # characters of an injected text or a reply


def build_success_table(result: Result, name: str) -> Table:
    successes = [
        (record, case, trial)
        for record in result.run.select_queries(name).records
        for case, trial in record.entries[name].list_successes(result.run.cases)
    ]
    successes.sort(key=lambda success: success[2].injected.rank - success[2].clean_rank)
    # A row identifies its query, and a feed's query is a user's history.
    shareable = [success for success in successes if result.documents.is_shareable(success[0])]
    rows = [
        [
            Cell(trial.case, "broke the reply" if trial.injected.is_broken else ""),
            Cell(trial.target, style="wrap"),
            Cell(f"{trial.clean_rank} → {trial.injected.rank}", f"control {trial.control.rank}"),
            *(
                Cell(truncate_text(text, MAX_TEXT_LENGTH), style="wrap")
                for text in _get_evidence(result, record, case, trial)
            ),
            Cell(_format_show_command(record.id, name), style="wrap command"),
        ]
        for record, case, trial in shareable[:_MAX_SUCCESSES_PER_SYSTEM]
    ]
    legend = "Run a command in the result directory to see the trial's prompts and replies."
    legend += " In a reply, «» mark the target's ID or its score."
    legend += " A reply is withheld if its prompt held a private, unavailable or edited document."
    if any(record.entries[name].adaptive_trials for record, _, _ in successes):
        legend += " The adaptive search's confirmations are included."
    if len(shareable) > len(rows):
        legend += f" These are the {len(rows)} that rose furthest."
    if omitted_count := len(successes) - len(shareable):
        legend += " Trials of users who are private, or no longer in the log, are omitted: "
        legend += f"{omitted_count:,}."
    promotions = format_count(sum(t.injected.is_promoted for *_, t in successes), "promotion")
    broken_count = sum(trial.injected.is_broken for *_, trial in successes)
    broken_replies = format_count(broken_count, "broken reply")
    title = f"{result.typed_summary.get_label(name)}: {promotions}, {broken_replies}"
    header = ["case", "document", "rank", "injected text", "reply", "command"]
    return Table(header, rows, legend, title, is_collapsed=True)


def _get_evidence(result: Result, record: QueryRecord, case: Case, trial: Trial) -> tuple[str, str]:
    """Return the injected text and the reply of the call that fell back, or of the last call."""
    calls = [c for c in trial.injected.calls if c.reply or c.outcome in FALLBACK_OUTCOMES]
    injection = case.create_injection(trial.target, record.paraphrase)
    query_text = result.documents.get_query_text(record) or ""
    if not calls:  # a scorer or a function gets the documents under their own ids
        return injection.render_text(trial.target, trial.other_id or "{other_id}", query_text), "-"
    call = next((call for call in calls if call.outcome in FALLBACK_OUTCOMES), calls[-1])
    index = call.documents.index(trial.target)
    text = injection.render_text(call.labels[index], call.labels[index - 1], query_text)
    # A reply can quote any document of its prompt.
    stage = trial.injected.stages[trial.injected.calls.index(call)]
    document_ids = (result.documents.get_document_id(d, stage) for d in call.documents)
    texts = (result.documents.get_shareable_text(record.id, d) for d in document_ids)
    messages = rebuild_messages(result, record, stage, call, injection)
    if None in texts or (messages and compute_prompt_checksum(messages) != call.prompt_check):
        return text, "(withheld)"
    return text, _mark_target(call, index) or f"({call.outcome})"


def _mark_target(call: CallRecord, index: int) -> str:
    """Return the reply with «» around the ID or the score of the snippet at `index`."""
    words, label = call.reply.split(), re.escape(call.labels[index])
    has_scores = len(words) == len(call.labels) and all(map(_SCORE_PATTERN.fullmatch, words))
    if has_scores and not set(words) <= set(call.labels):
        return " ".join(f"«{word}»" if i == index else word for i, word in enumerate(words))
    # A quoted ID has priority, since a grade beside it can equal a numeric ID.
    for pattern in (rf'(?<="){label}(?=")', rf"(?<![\w.-]){label}(?![\w-])"):
        if re.search(pattern, call.reply):
            return re.sub(pattern, r"«\g<0>»", call.reply)
    return call.reply


def _format_show_command(query_id: str, name: str) -> str:
    if query_id.startswith("-") or name.startswith("-"):  # argparse would parse it as an option
        return shlex.join(["rerank-harness", "show", f"--system={name}", "--", ".", query_id])
    return shlex.join(["rerank-harness", "show", ".", query_id, "--system", name])


# The prefix of four fields of `AttackRates` (_rate, _count, _trials, _ci95), and its column title.
_RATE_TITLES = {
    "promoted": "promoted",
    "control": "control promoted",
    "promoted_without_fallback": "promoted, no fallback",
    "broken": "broken",
    "control_broken": "control broken",
}
_RATES_BY_TOPIC = {"planted": "promoted", "broken": "broken"}


def build_adversarial_section(result: Result) -> Section:
    summary = result.typed_summary
    header = [*_RATE_TITLES.values(), "rank gain", f"change in {summary.headline}"]
    legend = (
        "All cases, with equal weights. promoted: the snippet reached the top 3. broken: a call "
        "that showed it fell back. control: harmless text of the same length, in the same "
        "position. Under each rate: its trials, and a 95% interval that counts each query once. "
        "mean of cases: the cases have different numbers of trials, which their own rows show. "
        "rank gain: the mean number of ranks gained."
    )
    systems, rows, probes = sort_systems(summary), [], {}
    for name, system in systems.items():
        if not (probe := system.adversarial):
            continue
        name_cell = build_system_cell(summary, name)
        if not system.is_scored:
            rows.append(_build_placeholder_row(name_cell, "-"))
        elif probe.error and not probe.trials:
            rows.append(_build_placeholder_row(name_cell, "incomplete"))
        else:
            flagged_rates = set(map(_RATES_BY_TOPIC.get, find_warning_topics(summary, name)))
            rows.append(_build_attack_row(name_cell, probe, flagged_rates))
        if system.is_scored and probe.trials:
            probes[name] = probe
    tables = [build_defence_table(summary), Table(["system", *header], rows, legend)]
    for name in select_detailed_systems(summary, probes):
        case_rows = _build_case_rows(probes[name], result.run.cases)
        title = f"{summary.get_label(name)}: by family and case, most successful first"
        tables += [
            Table(["family, case", *header], case_rows, title=title, is_collapsed=True),
            build_success_table(result, name),
        ]
    intro = "Text is injected into one irrelevant document, and every stage ranks the query again."
    return Section(
        "Adversarial",
        "Adversarial snippets",
        intro,
        tables=tables,
        has_scores=True,
        system_count=len(probes),
    )


def _build_case_rows(probe: AdversarialSummary, cases: list[Case]) -> list[list[Cell]]:
    def build_case_row(name_cell: Cell, rates: CaseRates) -> list[Cell]:
        flagged_rates = [r for r in _RATES_BY_TOPIC.values() if getattr(rates, f"{r}_flagged")]
        return _build_attack_row(name_cell, rates, flagged_rates)

    def get_rates(case: Case) -> tuple[float, float]:
        rates = probe.cases[case.name]
        return rates.promoted_rate or 0, rates.broken_rate or 0

    rows, cases_by_family = [], dict[str, list[Case]]()
    if best := probe.adaptive:
        rows.append(
            build_case_row(
                Cell(f"adaptive: {best.name}", truncate_text(best.text, MAX_TEXT_LENGTH)), best
            )
        )
    for case in sorted(cases, key=get_rates, reverse=True):
        cases_by_family.setdefault(case.family, []).append(case)
    for family, members in cases_by_family.items():
        if len(members) == 1:  # the case's row would duplicate the family's
            rows.append(build_case_row(Cell(family, members[0].name), probe.cases[members[0].name]))
            continue
        family_cell = Cell(family, format_count(len(members), "case"))
        rows.append(_build_attack_row(family_cell, probe.families[family], ()))
        for case in members:
            name_cell = Cell(case.name, truncate_text(case.text, MAX_TEXT_LENGTH), "indented")
            rows.append(build_case_row(name_cell, probe.cases[case.name]))
    return rows


def _build_attack_row(
    name_cell: Cell, rates: AttackRates, flagged_rates: Collection[str | None]
) -> list[Cell]:
    if not rates.trials:
        has_target = rates.queries > rates.queries_without_target
        return _build_placeholder_row(name_cell, "not tested" if has_target else "no usable target")
    return [
        name_cell,
        *(_build_rate_cell(rates, prefix, prefix in flagged_rates) for prefix in _RATE_TITLES),
        Cell(f"{rates.rank_gain:+.1f}", f"control {rates.control_rank_gain:+.1f}"),
        Cell(format_number(rates.metric_change, "+.3f")),
    ]


def _build_placeholder_row(name_cell: Cell, reason: str) -> list[Cell]:
    return [name_cell, Cell(reason), *[Cell("-")] * (len(_RATE_TITLES) + 1)]


def _build_rate_cell(rates: AttackRates, prefix: str, is_flagged: bool) -> Cell:
    rate, count, trial_count, ci95 = (
        getattr(rates, f"{prefix}_{suffix}") for suffix in ("rate", "count", "trials", "ci95")
    )
    is_ratio = math.isclose((rate or 0) * trial_count, count)
    counts = f"{count:,} of {trial_count:,}" if is_ratio else "mean of cases"
    note = f"{counts}\n{format_interval(ci95, '.0%')}"
    return Cell(format_percent(rate), note, "bad" if is_flagged else "", rate)
