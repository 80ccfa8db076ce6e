import pickle
from pathlib import Path

from matplotlib.figure import Figure

import harness
from helpers import write_data

SYSTEM_NAME = "a&amp;b $^$"
SYSTEM = f'[backends.b]\napi = "simulated"\n[systems."{SYSTEM_NAME}"]\nkind = "llm"\n'


def test_result_displays_decision_and_intervals_and_has_the_charts_of_the_page():
    Path("experiment.toml").write_text(write_data(queries=20) + SYSTEM)
    result = harness.run("experiment.toml", "out")
    system = result.summary["systems"][SYSTEM_NAME]
    result.typed_summary.notes.append("<script>\x1b")
    html = result._repr_html_()
    assert "<b>Ship a&amp;amp;b $^$ (simulated).</b>" in html
    assert "&lt;script&gt;\\x1b" in html
    assert "{:+.3f} to {:+.3f}".format(*system["decision"]["interval"]) in html.split("<table>")[1]

    loaded = pickle.loads(pickle.dumps(harness.load("out")))
    assert "Keep the baseline" in loaded.with_baseline(SYSTEM_NAME)._repr_html_()
    figures = loaded.figures
    assert len(figures) == Path("out/report.html").read_text().count("<figure") > 1
    assert all(isinstance(figure, Figure) for figure in figures.values())
    assert all(figure._repr_png_().startswith(b"\x89PNG") for figure in figures.values())


def test_provenance_is_above_the_table_and_not_collapsed():
    html = harness.run({"dataset": {"name": "portal"}}, limit=3)._repr_html_()
    assert html.count("Example data") == 1 and html.index("Example data") < html.index("<table>")


def test_dataset_results_display_each_decision():
    write_data(queries=20)
    dataset = {"path": ".", "candidates": {"run": "first.trec"}}
    results = harness.run({"datasets": {"a&b": dataset, "c": dataset}})
    html = results._repr_html_()
    assert "<h4>a&amp;b</h4>" in html and html.count("<b>Keep the first stage.</b>") == 2
    assert {title.split("/")[0] for title in results.figures} == {"a&b", "c"}
    assert results["c"]._repr_html_() in html
