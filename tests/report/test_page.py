"""The content of report.html, checked in its HTML source."""

import json
import re
import shlex
from html import unescape
from pathlib import Path

import harness
from harness.report.html import render_page
from helpers import run_cli, write_data, write_lines
from page_helpers import (
    BM25,
    PROBES,
    extract_text,
    format_simulated_system,
    get_rows,
    get_section,
    parse_query_data,
    run_and_read_page,
)


def load_with_system_values(name, **values):
    path = Path("out/summary.json")
    summary = json.loads(path.read_text(encoding="utf-8"))
    summary["systems"][name] |= values
    path.write_text(json.dumps(summary), encoding="utf-8")
    return harness.load("out")


def test_page_contains_summary_values():
    slate_and_gate = '[slate]\nsize = 5\n[[gates]]\nsystem = "llm"\nvalue = "nDCG@10"\nmax = 0.1\n'
    html = run_and_read_page(
        write_data(queries=4) + format_simulated_system("llm") + PROBES + slate_and_gate
    )
    summary = harness.load("out").summary
    assert all(sentence in extract_text(html) for sentence in summary["verdict"])
    assert "Gate failed llm (simulated): nDCG@10 is 1, above 0.1" in extract_text(html)
    p = summary["systems"]["llm"]["versus_baseline"]["p"]
    assert f" {p:.3f} 4/0/0 " in get_rows(html, "systems")[1]
    assert "Won 4, tied 0, lost 0" in get_section(html, "differences")
    assert get_section(html, "cost").count("<svg") == 2
    assert "llm (simulated) fallback 0% of queries 1.000 1.000 0.000 0 of 4" in get_rows(
        html, "slate"
    )
    assert "recall 0.000 0.000 0.000 1.000" in get_rows(html, "depth")
    assert "Position wins: llm (simulated)" in get_section(html, "order")


def test_simulated_system_is_always_labelled():
    html = run_and_read_page(write_data() + format_simulated_system("oracle") + PROBES)
    assert "Simulated models." in html
    assert "oracle (simulated)" in html
    assert not re.search(r"(?<!--system )oracle(?! \(simulated\))", html)


def test_listed_show_command_prints_successful_attack(monkeypatch):
    html = run_and_read_page(
        write_data() + format_simulated_system("llm", "gullibility = 1") + PROBES
    )
    assert any(
        row.startswith("plea plea-first 100% 3 of 3") for row in get_rows(html, "adversarial")
    )
    command = unescape(re.search(r'command">(rerank-harness show[^<]*)', html)[1])
    monkeypatch.chdir("out")
    assert "planted text 'plea-first'" in run_cli(*shlex.split(command)[1:]).out


def test_unknown_cost_is_not_plotted():
    run_and_read_page(
        write_data() + format_simulated_system("billed") + format_simulated_system("unpriced")
    )
    result = load_with_system_values("unpriced", cost_per_1000_usd=None)
    chart = re.search("Quality against cost.*?</figure>", render_page(result), re.S)[0]
    points, caption = chart.split("<figcaption>")
    assert "billed" in points and "unpriced" not in points
    assert "the cost is unknown: unpriced (simulated), candidates" in caption


def test_system_without_valid_reply_has_no_quality_values():
    html = run_and_read_page(
        write_data() + format_simulated_system("garbled", "invalid_rate = 1") + BM25 + PROBES
    )
    assert get_rows(html, "systems")[3].startswith("garbled (simulated) invalid")
    assert " - no valid reply - - - 100%! " in get_rows(html, "systems")[3]
    [order] = [row for row in get_rows(html, "order") if row.startswith("garbled")]
    assert order.endswith("- - - 100% 3")
    assert "garbled (simulated) no valid reply - - - - - - -" in get_rows(html, "adversarial")
    assert "garbled" not in get_section(html, "depth") + get_section(html, "differences")
    assert "garbled" not in json.dumps(parse_query_data(html))
    assert "Not shown (no valid reply): garbled (simulated)." in html
    assert any(
        row.startswith("garbled (simulated) invalid: ") for row in get_rows(html, "fallbacks")
    )


def test_incomplete_run_banner_precedes_verdict():
    backend = '[backends.b]\napi = "openai"\nmodel = "m"\nbase_url = "http://127.0.0.1:9/v1"\n'
    llm = '[systems.llm]\nkind = "llm"\nbackend = "b"\n'
    html = run_and_read_page(
        write_data() + backend + llm + BM25 + PROBES, "--offline"
    )  # nothing is sent
    assert html.index("Incomplete run.") < html.index('id="verdict"') < html.index("<table")
    assert [system["name"] for system in parse_query_data(html)["systems"]] == [
        "candidates",
        "bm25",
    ]
    assert not re.search(r"\d\.\d{3}", get_rows(html, "systems")[3])
    assert "llm" not in get_section(html, "depth") + get_section(html, "differences")


def test_page_compares_with_earlier_run():
    run_and_read_page(write_data() + format_simulated_system("llm"), out="earlier")
    html = run_and_read_page(
        write_data() + format_simulated_system("llm", "position_bias = 50"), "--against", "earlier"
    )
    assert re.fullmatch(
        r"llm \(simulated\) fallback 0% of queries 3 -0\.\d+ .* 0/0/3 \$[\d.]+ \d+ ms",
        get_rows(html, "systems")[-1],
    )


def test_slices_list_query_counts_and_features_list_shares():
    toml = write_data() + BM25
    kinds = ["long", "long", "short"]
    queries = [{"id": f"q{n}", "text": "query", "kind": kind} for n, kind in enumerate(kinds)]
    write_lines("queries.jsonl", queries)
    html = run_and_read_page(toml)
    assert [row.split()[:2] for row in get_rows(html, "slices")[1:]] == [
        ["long", "2"],
        ["short", "1"],
    ]
    result = load_with_system_values("bm25", feature_importance={"age": 0.25, "clicks": 0.75})
    assert get_rows(render_page(result), "features")[1:] == ["clicks 75%", "age 25%"]


def test_empty_sections_are_omitted():
    html = run_and_read_page(write_data(queries=1, depth=1))
    assert re.findall(r'<section id="(\w+)"', html) == ["systems", "depth", "queries"]
    assert "<svg" not in html


def test_setup_distinguishes_systems_and_limits_depth_to_candidates():
    llm = format_simulated_system("llm") + 'depth = 50\nstrategy = "heats"\ndeadline_ms = 800\n'
    html = run_and_read_page(write_data() + llm + BM25 + 'scope = "corpus"\n')
    assert "<small>bm25 · depth 10 · scope corpus</small>" in html
    assert "depth 10 · prompt hardened · strategy heats · deadline 800 ms</small>" in html


def test_unlabelled_page_marks_warnings_and_has_no_quality_columns():
    toml = write_data() + format_simulated_system("llm", "position_bias = 50") + "[order]\n"
    Path("qrels.txt").unlink()
    html = run_and_read_page(toml)
    assert re.search(r'<td class="bad">0\.\d\d~', get_section(html, "systems"))
    assert get_rows(html, "order")[0] == "system sensitivity noise call fallbacks queries"


def test_unusable_judge_gives_no_quality_charts():
    toml = write_data() + format_simulated_system("llm") + '[judge]\nbackend = "judge"\n'
    Path("qrels.txt").unlink()
    html = run_and_read_page(
        toml + '[backends.judge]\napi = "simulated"\noptions = { invalid_rate = 1 }\n'
    )
    assert harness.load("out").typed_summary.labels.problem
    assert not any(get_section(html, name) for name in ("cost", "depth", "serving"))
