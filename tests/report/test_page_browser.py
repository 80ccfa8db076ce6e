"""The page in headless Chromium. Most tests share one result.

The effects of pointer input, scrolling, resizing, history and media emulation are asynchronous, so
they are checked with `expect`, which retries. A plain `assert` follows only a page load, a
synchronous `input` or `click` handler, or an `expect` on the same effect.
"""

import json
import re
import shutil
from contextlib import chdir
from dataclasses import replace
from itertools import combinations
from math import dist
from pathlib import Path
from urllib.parse import quote

import pytest
from playwright.sync_api import expect, sync_playwright

import harness
from harness.analysis.summary import Summary
from harness.report.html import render_page
from helpers import run_toml, write_data, write_lines

CHROMIUM = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), ""
)
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="Chromium is not on PATH")]

BACKEND = '[backends.judge]\napi = "simulated"\nprice = { input = 1, output = 2 }\n'
LLM = '[systems.llm]\nkind = "llm"\nbackend = "judge"\n'
MARKUP = "</script><!--<script><img src=x onerror=alert(1)>{{7*7}}$\\frac$&amp;検索"
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 360, "height": 700}


@pytest.fixture(scope="module")
def browser_context():
    expect.set_options(timeout=30_000)  # the same as for actions
    with sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=CHROMIUM).new_context(has_touch=True)


@pytest.fixture(scope="module")
def shared_directory(tmp_path_factory):
    """Query n has one relevant document, at index n % 10, which `reverse` moves to the far end."""
    with chdir(tmp_path_factory.mktemp("page")):
        data = write_data(queries=105, depth=20, grade=lambda q, index: 2 * (index == q % 10))
        Path("reverse.trec").write_text(
            "".join(f"q{q} Q0 q{q}d{d} {20 - d} {d} r\n" for q in range(105) for d in range(20))
        )
        reverse = '[systems.reverse]\nkind = "run"\npath = "reverse.trec"\n'
        twin = LLM.replace("systems.llm", "systems.twin")
        constraint = "[decision]\nmax_cost_per_1000_usd = 2\n"
        command_result, summary = run_toml(data + BACKEND + LLM + twin + reverse + constraint)
        assert summary, command_result.err
        return Path("out").resolve()


@pytest.fixture
def open_report(browser_context):
    """Opens a report. Any console message, error, dialog or further request fails the test."""
    page, unexpected_events = browser_context.new_page(), []
    for event in ("console", "pageerror", "dialog"):
        page.on(event, lambda payload: unexpected_events.append(payload))
    page.on("request", lambda r: r.is_navigation_request() or unexpected_events.append(r))

    def load_page(directory="out", fragment="", viewport=DESKTOP):
        page.set_viewport_size(viewport)
        page.goto("about:blank")
        expect(page.locator("html")).to_have_js_property("clientWidth", viewport["width"])
        page.goto(Path(directory, "report.html").resolve().as_uri() + fragment)
        return page

    yield load_page
    page.close()
    assert not unexpected_events


def get_listed_query_ids(page):
    return page.locator("#list tbody td:first-child small").all_inner_texts()


def get_listed_systems(page):
    names = page.locator("#systems tbody tr:visible td:first-child").all_inner_texts()
    return [name.split()[0] for name in names]


def expect_selection(page, system, query_text):
    expect(page.locator("#system :checked")).to_have_text(system)
    expect(page.locator("#detail h3")).to_have_text(query_text)


def expect_no_overflow(locator):
    expect(locator).to_have_js_property("scrollWidth", locator.evaluate("e => e.clientWidth"))


def get_center(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_first_screen_has_decision_and_setup(open_report, shared_directory):
    page = open_report(shared_directory)
    assert page.inner_text("#verdict").startswith("Ship llm (simulated).")
    assert page.locator("#setup li").first.inner_text() == (
        "llm (simulated) recommended\nllm · simulated · depth 20 · prompt hardened"
    )
    assert f"Dataset {shared_directory.parent.name}" in page.inner_text("#run")
    assert page.locator("#systems .recommended").inner_text() == "llm (simulated)\nrecommended"
    assert page.locator("nav").bounding_box()["y"] < DESKTOP["height"]


def test_systems_table_sorts_by_value_and_filters(open_report, shared_directory):
    page = open_report(shared_directory)
    page.locator("#systems").get_by_role("button", name="vs baseline").click()
    assert get_listed_systems(page) == ["reverse", "candidates", "llm", "twin"]
    for _ in range(2):  # systems without a value are last in both directions
        page.locator("#systems").get_by_role("button", name="fallback").click()
        assert get_listed_systems(page)[:2] == ["llm", "twin"]
    page.get_by_label("Filter systems").fill("LLM")  # matches the kind too
    assert get_listed_systems(page) == ["llm", "twin"]
    assert "Systems shown: 2 of 4." in page.inner_text("#systems")


def test_coincident_points_are_identified_by_hover_tap_and_focus(open_report, shared_directory):
    page = open_report(shared_directory)
    chart = page.locator("#cost .chart").first
    chart.scroll_into_view_if_needed()
    points = chart.locator(".point").all()
    assert "limit $2.00" in chart.text_content()
    assert all(dist(*pair) > 16 for pair in combinations(map(get_center, points), 2))
    for action in ("hover", "tap", "focus"):
        for point, name in zip(points[:2], ("llm", "twin"), strict=True):
            getattr(point, action)()
            expect(page.locator("#tooltip")).to_have_text(re.compile(rf"^{name} \(simulated\)"))
    page.locator("#differences .point").first.focus()
    page.keyboard.press("End")
    expect(page.locator("#tooltip")).to_have_text(re.compile(r"0\ndifference \+0\.000$"))
    assert page.locator(".chart:not(:has(.point))").count() == 0


@pytest.mark.parametrize(
    ("container", "hovered", "focused", "indicator"),
    [
        ("#cost .chart", "#cost .point", "#differences .point", "#differences #tooltip"),
        ("#cost .chart", "#cost .point", "#cost .point ~ .point", ".point.active:focus"),
        ("#detail", "#detail li", "#detail li ~ li", ".highlighted:focus"),
    ],
)
def test_stationary_mouse_does_not_override_focus(
    open_report, shared_directory, container, hovered, focused, indicator
):
    page = open_report(shared_directory)
    element = page.locator(hovered).first
    element.scroll_into_view_if_needed()
    x, y = map(round, get_center(element))
    page.mouse.move(x, y)
    expect(element).to_have_class(re.compile("active|highlighted"))
    page.locator(focused).first.focus()
    # The events that follow a scroll, dispatched here so that the test does not depend on timing.
    position = {"clientX": x, "clientY": y, "pointerType": "mouse"}
    for event_type in ("mouseover", "pointermove"):
        element.dispatch_event(event_type, position)
    page.locator(container).first.dispatch_event("pointerleave", position)
    assert page.locator(indicator).count() == 1


def test_tooltip_is_closed_only_by_its_source(open_report, shared_directory):
    page = open_report(shared_directory)
    focused, hovered = page.locator("#differences .point").first, page.locator("#cost .point").first
    focused.focus()
    hovered.hover()
    expect(page.locator("#cost #tooltip")).to_be_visible()
    focused.blur()
    assert page.locator("#cost #tooltip").count() == 1
    page.mouse.move(0, 0)
    expect(page.locator("#tooltip")).to_have_count(0)
    focused.focus()
    expect(page.locator("#differences #tooltip")).to_be_visible()
    focused.blur()
    expect(page.locator("#tooltip")).to_have_count(0)


def test_query_list_searches_sorts_and_shows_demotions(open_report, shared_directory):
    page = open_report(shared_directory)
    assert get_listed_query_ids(page)[:2] == ["q0", "q10"]
    page.get_by_label("Sort").select_option("gains")
    assert get_listed_query_ids(page)[:2] == ["q9", "q19"]
    page.get_by_label("Search").fill("Q10")
    assert get_listed_query_ids(page)[:2] == ["q10", "q104"]
    page.get_by_role("button", name="query 102").click()
    page.locator("#system").select_option(label="reverse")
    expect_selection(page, "reverse", "query 102")
    demotions = page.locator("#detail .demotions").all_inner_texts()
    assert demotions[1].split("\n")[-2:] == ["grade 2q102d2", "rank 3 → 18"]
    assert not any(demotions[:1] + demotions[2:])
    page.locator("#detail .demotions p").hover()
    expect(page.locator("#detail .highlighted")).to_have_count(4)
    page.get_by_label("Search").fill("nothing like it")
    assert page.inner_text("#count") == "No query matches."


def test_url_restores_selection_after_reload_and_back(open_report, shared_directory):
    page = open_report(shared_directory, "#queries&system=reverse&query=q7")
    expect_selection(page, "reverse", "query 7")
    page.locator("#system").select_option(label="twin (simulated)")
    page.get_by_role("button", name="query 20").click()
    page.get_by_role("link", name="Cost").click()
    expect(page).to_have_url(re.compile("#cost&.*query=q20$"))
    page.reload()
    expect_selection(page, "twin (simulated)", "query 20")
    page.goto("about:blank")
    for fragment, system, query_text in [
        ("#cost&.*q20$", "twin (simulated)", "query 20"),
        ("#queries&.*q20$", "twin (simulated)", "query 20"),
        ("#queries&system=twin.*q7$", "twin (simulated)", "query 7"),
        ("#queries&system=reverse&query=q7$", "reverse", "query 7"),
    ]:
        page.go_back()
        expect(page).to_have_url(re.compile(fragment))
        expect_selection(page, system, query_text)
    page.get_by_role("button", name="Show more").click()
    assert page.locator("#list tbody td:nth-child(3)").all_inner_texts() == ["0.000"] * 105


def test_keyboard_focus_is_visible_and_reaches_rankings(open_report, shared_directory):
    page = open_report(shared_directory, "#queries&query=q5")
    expect(page.locator("#list")).to_have_attribute("style", re.compile("--header-height"))
    page.locator("#list [aria-current] button").focus()
    for _ in range(3):
        page.keyboard.press("ArrowUp")
    expect(page.locator("#list :focus")).to_have_text("query 84")
    header, focused = (page.locator(s).bounding_box() for s in ("#list thead", "#list :focus"))
    assert focused["y"] >= header["y"] + header["height"]
    expect_selection(page, "llm (simulated)", "query 84")
    for _ in range(2):  # the first stop is "Show more"
        page.keyboard.press("Tab")
    expect(page.locator("#detail li").first).to_be_focused()


def test_phone_dark_theme_and_print_clip_nothing(open_report, shared_directory):
    page = open_report(shared_directory, viewport=PHONE)
    for locator in page.locator("html, section:not(#queries) > .scroll").all():
        expect_no_overflow(locator)
    list_box, fifth_row = page.locator("#list"), page.locator("#list tbody tr").nth(4)
    assert get_center(fifth_row)[1] < sum(list_box.bounding_box()[k] for k in ("y", "height"))
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", "rgb(20, 24, 31)")
    expect(page.locator("figure text").first).to_have_css("fill", "rgb(160, 171, 186)")
    page.emulate_media(media="print")
    page.set_viewport_size({"width": 700, "height": 1000})  # A4, without margins
    expect(page.locator("body")).to_have_css("background-color", "rgb(255, 255, 255)")
    expect(page.locator("html")).to_have_js_property("clientWidth", 700)
    expect(page.locator("#detail .ranking:visible")).to_have_count(4)
    expect_no_overflow(page.locator("html"))
    expect(page.locator("#systems thead")).to_have_css("display", "table-header-group")
    expect(page.locator("#systems thead")).to_have_css("break-inside", "avoid")
    page.evaluate("dispatchEvent(new Event('beforeprint'))")
    assert page.locator("details[open]").count() == page.locator("details").count() > 0


def test_page_at_size_limit_reports_omissions(open_report, shared_directory, monkeypatch):
    result = harness.load(shared_directory)
    max_bytes = len(render_page(result).encode()) - 70_000
    monkeypatch.setattr("harness.report.html.page.MAX_PAGE_BYTES", max_bytes)
    assert Path("report.html").write_bytes(render_page(result).encode()) <= max_bytes
    page = open_report(".", "#queries&query=q9")
    assert "To keep the file small, this view has" in page.inner_text("#queries")
    page.get_by_label("Search").fill("q104")
    assert "left out to keep the file small" in page.inner_text("#detail")


def test_gates_slate_earlier_run_and_withheld_text_are_shown(open_report):
    toml = write_data() + BACKEND + LLM.replace("systems.llm", f"systems.{'long' * 15}")
    corpus = [json.loads(line) for line in Path("corpus.jsonl").read_text().splitlines()]
    write_lines("corpus.jsonl", [{**d, "allow_external": d["id"][-1] != "0"} for d in corpus])
    toml += '[slate]\nsize = 5\n[[gates]]\nsystem = "candidates"\nvalue = "nDCG@10"\nmin = 0.9\n'
    run_toml(toml, out="earlier")
    run_toml(toml, "--against", "earlier")
    page = open_report(viewport=PHONE)
    expect(page.locator("html")).to_have_js_property("scrollWidth", PHONE["width"])
    assert page.inner_text("#gates").startswith("Gate failed candidates")
    assert "Against the earlier run" in page.inner_text("#systems")
    assert "0 of 3" in page.inner_text("#slate")
    assert page.inner_text("#detail li small") == "text withheld"
    assert "text q0d0" not in page.content()


def test_changing_system_starts_at_worst_query_and_shows_position(open_report, shared_directory):
    page = open_report(shared_directory, "#queries&system=reverse&query=q99")
    assert page.locator("#list").evaluate("e => e.scrollTop") > 0
    page.locator("#system").select_option(label="twin (simulated)")
    expect(page.locator("#list")).to_have_js_property("scrollTop", 0)
    position = get_listed_query_ids(page).index("q99") + 1
    assert page.inner_text("#position") == f"Selected: {position} of 105."


@pytest.mark.parametrize("action", ["click", "tap", "keyboard"])
def test_bar_opens_its_query(open_report, shared_directory, action):
    page = open_report(shared_directory, "#queries&search=absent")
    bar = page.locator('#differences [data-system="reverse"] .point').nth(30)
    query_id, query_text = bar.get_attribute("aria-label").split("\n")[0].split(": ")
    if action == "keyboard":
        bar.press("Enter")
    else:
        bar.scroll_into_view_if_needed()
        x, y = get_center(bar)
        (page.mouse.click if action == "click" else page.touchscreen.tap)(x, y)
    expect_selection(page, "reverse", query_text)
    expect(page.locator("#detail li").first).to_be_in_viewport()
    expect(page).to_have_url(re.compile(f"query={query_id}$"))


def test_each_chart_is_one_tab_stop(open_report, shared_directory):
    page = open_report(shared_directory)
    assert page.locator('.point[tabindex="0"]').count() == page.locator(".chart").count()


def test_tapping_query_on_phone_reveals_rankings(open_report, shared_directory):
    page = open_report(shared_directory, viewport=PHONE)
    row = page.locator("#list tbody tr").nth(1)
    row.evaluate("e => e.scrollIntoView(false)")
    expect(page.locator("#detail")).not_to_be_in_viewport()
    row.tap()
    expect(page.locator("#detail li").first).to_be_in_viewport(ratio=1)


def test_many_systems_fit_desktop_and_changes_are_on_first_screen(open_report):
    grid = f"window = {list(range(10, 21))}\n"
    gate = '[[gates]]\nsystem = "llm-window10"\nvalue = "nDCG@10"\nmin = 0.5\n'
    toml = write_data(queries=10, grade=lambda q, index: index == q) + BACKEND + LLM + grid + gate
    run_toml(toml, out="monday")
    run_toml(toml.replace("1, output = 2", "59, output = 118"), "--against", "monday")
    page = open_report()
    for selector in ("#verdict", "#earlier", "#gates"):
        expect(page.locator(selector)).to_be_in_viewport(ratio=1)
    for text in ("'monday' of 20", "(59 times higher)", "price.input from 1.0 to 59.0"):
        assert text in page.inner_text("#earlier")
    assert page.inner_text("#gates").endswith("(limit: at least 0.5)")
    assert page.locator("#slices table").count() and not page.locator(".stacked").count()
    for locator in page.locator("html, #slices .scroll").all():
        expect_no_overflow(locator)


def test_query_view_shows_passage_and_fields_that_system_read(open_report):
    reader = 'snippet_words = 4\npassages = "lexical"\nfields = ["year"]\n'
    toml = write_data(queries=1, depth=2) + BACKEND + LLM + reader
    text = "alpha beta gamma delta " * 2 + "query query query query"
    documents = [
        {"id": "q0d0", "text": text, "year": 1999},
        {"id": "q0d1", "text": "secret", "year": 1888, "allow_external": False},
    ]
    write_lines("corpus.jsonl", documents)
    run_toml(toml)
    page = open_report()
    assert sorted(page.locator("#detail li small").all_inner_texts()) == [
        text,
        "query query query query | year: 1999",
        *["text withheld"] * 2,
    ]
    assert "the best passage of 4 words" in page.inner_text("#reading")
    assert "secret" not in page.content() and "year: 1888" not in page.content()


def test_feed_page_lists_users_and_unobserved_items(open_report):
    run_toml('[dataset]\nname = "feed"\n[candidates]\nretriever = "popularity"\n', "--limit", "8")
    page = open_report()
    expect(page.get_by_text("its users simulated").first).to_be_in_viewport()
    assert len(get_listed_query_ids(page)) == 7  # the eighth user is private
    assert "are omitted: 1." in page.inner_text("#queries")
    assert "coverage" in page.inner_text("#feed") and "unobserved" in page.inner_text("#detail")


def test_datasets_link_to_each_other(open_report):
    write_data()
    harness.run({"datasets": {"help": {"path": "."}, "shop": {"path": "."}}}, out="out")
    page = open_report("out/help", "#queries&query=q1")
    page.locator("#run").get_by_role("link", name="shop").click()
    expect(page).to_have_url(re.compile("/shop/report.html$"))
    page.locator("#datasets").get_by_role("link", name="help").click()
    expect(page).to_have_url(re.compile("/help/report.html$"))


def test_unlabelled_query_view_shows_overlap_without_grades(open_report):
    toml = write_data() + BACKEND + LLM
    Path("qrels.txt").unlink()
    run_toml(toml)
    page = open_report()
    assert page.inner_text("#sort :checked") == "least overlap first"
    assert page.locator("#list th").count() == 2
    assert page.locator("#detail h4").first.inner_text().startswith("candidates")
    assert page.locator("#detail li").count() == 20 and page.locator(".grade").count() == 0


def test_incomplete_run_with_unscored_baseline_is_usable(open_report):
    backend = '[backends.judge]\napi = "openai"\nmodel = "m1"\nbase_url = "http://127.0.0.1:9/v1"\n'
    run_toml('baseline = "llm"\n' + write_data() + backend + LLM, "--offline")  # nothing is sent
    page = open_report()
    assert page.get_by_role("alert").inner_text().startswith("Incomplete run.")
    assert page.locator("#setup small").all_inner_texts() == [
        "llm · m1 · depth 10 · prompt hardened",
        "first stage: run · depth 10",
    ]
    assert get_listed_query_ids(page) == ["q0", "q1", "q2"]
    assert "llm" not in page.inner_text("#list") + page.inner_text("#detail")


@pytest.mark.filterwarnings("error")
def test_markup_in_data_and_url_is_rendered_as_text(open_report, caplog):
    toml = write_data(queries=2) + BACKEND + LLM + '[adversarial]\ncases = ["plea-first"]\n'
    queries = [{"id": f"q{n}", "text": MARKUP, MARKUP: f"{MARKUP}{n}"} for n in range(2)]
    write_lines("queries.jsonl", queries)
    corpus = map(json.loads, Path("corpus.jsonl").read_text().splitlines())
    write_lines("corpus.jsonl", [{**document, "text": MARKUP} for document in corpus])
    run_toml(toml)
    result = harness.load("out")
    summary = result.summary
    by_system = [summary["systems"], *(record.entries for record in result.records)]
    by_system += [group["systems"] for group in summary["slices"][MARKUP].values()]
    by_system += [result.run.systems, result.run.experiment["systems"]]
    for mapping in by_system:  # validation would reject this name
        mapping[MARKUP] = mapping.pop("llm")
    result = replace(result, typed_summary=Summary.model_validate(summary))
    result.records[1].id = MARKUP
    Path("out/report.html").write_text(render_page(result), encoding="utf-8")
    page = open_report(fragment=f"#{quote(MARKUP)}&query=%zz{quote(MARKUP)}&sort=__proto__")
    assert f'no query "%zz{MARKUP}"' in page.inner_text("#link-notice")
    assert get_listed_query_ids(page) == ["q0", MARKUP]
    assert page.inner_text("#detail h3") == page.inner_text("#detail li small") == MARKUP
    assert f"By {MARKUP}" in page.inner_text("#slices")
    page.locator("#cost .point").first.focus()
    for selector in ("#setup", "#systems", "#tooltip"):
        expect(page.locator(selector)).to_contain_text(MARKUP)
    assert page.locator("img").count() == 0 and page.locator("script").count() == 2
    page.locator("#list button").last.click()
    expect(page).to_have_url(re.compile("#queries&"))
    page.reload()
    expect(page.locator("#list [aria-current] small").first).to_have_text(MARKUP)
    assert not caplog.records
