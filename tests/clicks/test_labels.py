"""The audit and the click models, against reference implementations and known grades."""

from collections import defaultdict
from datetime import datetime, timedelta
from statistics import fmean

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

import harness
from benchmarks.click_simulator import generate_result_pages, simulate_logs

NOON = datetime(2026, 3, 14, 12)


def make_impression(request, document, position, **overrides):
    row = {"request_id": request, "shown_at": NOON.isoformat(), "query": "keys"}
    return row | {"document_id": document, "position": position} | overrides


def make_click(request, document, after_s=5, **overrides):
    time = (NOON + timedelta(seconds=after_s)).isoformat()
    row = {"event_id": f"{request}-{document}-{after_s}", "occurred_at": time, "event": "click"}
    return row | {"request_id": request, "document_id": document} | overrides


def get_column(result, name="estimate"):
    return dict(zip(result.labels["document_id"], result.labels[name], strict=True))


def test_ips_matches_worked_example():
    impressions = [make_impression(r, d, p) for r in range(100) for p, d in enumerate("abc", 1)]
    clicks = [make_click(r, d) for d, n in {"a": 40, "b": 20, "c": 1}.items() for r in range(n)]
    options = {"model": "ips", "propensity": (1, 0.5, 0.02)}
    assert get_column(harness.judgments(impressions, clicks, **options)) == pytest.approx(
        {"a": 0.4, "b": 0.4, "c": 50 / 100}
    )
    clipped = harness.judgments(impressions, clicks, clip=10, **options)
    assert get_column(clipped) == pytest.approx({"a": 0.4, "b": 0.4, "c": 10 / 100})
    effect = clipped.manifest["clipping"]
    assert (effect["clicks_clipped"], effect["largest_weight"], effect["grades_changed"]) == (
        1,
        50,
        1,
    )
    weights = get_column(clipped, "weight")
    assert weights["a"] > weights["b"]  # the same estimate, but b has half the examinations


REQUESTS = st.lists(
    st.tuples(
        st.sampled_from(["ann", "bo", "", "NULL"]),
        st.permutations("abcd"),
        st.sets(st.sampled_from("abcd")),
    ),
    min_size=1,
    max_size=8,
).filter(lambda requests: any(clicked for *_, clicked in requests))


@settings(max_examples=15)
@given(REQUESTS)
def test_click_models_match_reference_implementation(requests):
    impressions, clicks = [], []
    examined, weighted = (defaultdict(lambda: defaultdict(list)) for _ in range(2))
    for request, (user, page, clicked) in enumerate(requests):
        voter = request if user in ("", "NULL") else user
        clicks += [make_click(request, document) for document in sorted(clicked)]
        for index, document in enumerate(page):
            impressions.append(
                make_impression(request, document, index + 1, user_id=user, propensity=0.5**index)
            )
            weighted[document][voter].append((document in clicked) * 2**index)
            if clicked & set(page[index:]):
                examined[document][voter].append(document in clicked)
    votes = {d: list(map(fmean, users.values())) for d, users in examined.items()}
    betas = {d: stats.beta(15 + sum(v), 20 + len(v) - sum(v)) for d, v in votes.items()}
    sdbn = harness.judgments(impressions[::-1], clicks, prior=(15, 20))
    assert get_column(sdbn) == pytest.approx({d: beta.mean() for d, beta in betas.items()})
    assert get_column(sdbn, "weight") == pytest.approx(
        {d: 1 / beta.var() for d, beta in betas.items()}
    )
    assert get_column(harness.judgments(impressions, clicks, model="ips")) == pytest.approx(
        {d: fmean(map(fmean, users.values())) for d, users in weighted.items()}
    )


@pytest.mark.parametrize("options", [{}, {"model": "ips", "propensity": (1, 0.5)}])
def test_500_clicks_of_one_user_count_as_one(options):
    def compute_labels(click_count):
        users = ["ann", "bo", *["bot"] * click_count]
        rows = [
            make_impression(r, d, p, user_id=u)
            for r, u in enumerate(users)
            for p, d in enumerate("ab", 1)
        ]
        clicks = [make_click(r, "b" if user == "bot" else "a") for r, user in enumerate(users)]
        return harness.judgments(rows, clicks, **options).labels.to_dict("list")

    assert compute_labels(500) == compute_labels(1)


def test_audit_drops_and_counts_invalid_rows():
    impressions = [
        make_impression(1, "a", 1),
        make_impression(1, "b", 2),
        make_impression(1, "c", 3),
        make_impression(2, "a", 1),
    ]
    clean = harness.judgments(impressions, [make_click(1, "b")])
    assert set(get_column(clean)) == {"a", "b"}  # c was never examined
    impressions += [
        make_impression(1, "a", 1),
        make_impression(1, "d", 4, exposed="FALSE"),
        make_impression(3, "a", 1, query=" "),
    ]
    events = [
        make_click(1, "b"),
        make_click(1, "b"),
        make_click(9, "a"),
        make_click(2, "zz"),
        make_click(2, "b"),
    ]
    events += [
        make_click(1, "c", -1),
        make_click(1, "c", 1801),
        make_click(1, "d"),
        make_click(1, "c", event="hover"),
    ]
    audited = harness.judgments(impressions, events)
    assert audited.labels.equals(clean.labels)
    assert {key: n for key, n in audited.audit["count"].items() if n} == {
        "impressions": 7,
        "impressions_repeated": 1,
        "impressions_unexposed": 1,
        "impressions_without_query": 1,
        "outcomes": 9,
        "outcomes_repeated": 1,
        "outcomes_without_impression": 3,
        "outcomes_before_impression": 1,
        "outcomes_past_window": 1,
        "outcomes_unexposed": 1,
        "outcomes_not_clicks": 1,
        "clicks": 1,
        "requests": 2,
        "requests_without_click": 1,
        "pairs_never_examined": 1,
    }


def test_query_variants_are_normalized_and_grouped():
    queries = ["Café keys", " CAFE\u0301\u00a0 keys\u200b", "café ｋｅｙｓ"]
    rows = [make_impression(r, "007", 1, query=query) for r, query in enumerate(queries)]
    labels = harness.judgments(rows, [make_click(r, "007") for r in range(3)]).labels
    assert labels[["query", "document_id", "users"]].to_numpy().tolist() == [
        ["café keys", "007", 3]
    ]


def test_quick_return_weight_applies_only_to_known_short_dwell():
    rows = [make_impression(1, d, p) for p, d in enumerate("abc", 1)]
    clicks = [
        make_click(1, "a", dwell_s=60),
        make_click(1, "b", dwell_s="NULL"),
        make_click(1, "c", dwell_s=2),
    ]
    result = harness.judgments(rows, clicks, quick_return_s=10)
    assert get_column(result, "clicks") == {"a": 1, "b": 1, "c": 0.25}


def test_a_logged_feature_keeps_its_first_value():
    rows = [
        make_impression(1, "a", 1, ctr=0.9),
        make_impression(2, "a", 1, ctr=0.1, shown_at="2026-03-13T12:00:00"),
    ]
    assert get_column(
        harness.judgments(rows, [make_click(1, "a")], features="ctr"), "logged.ctr"
    ) == {"a": 0.1}


@pytest.mark.parametrize(("model", "user_model"), [("sdbn", "cascade"), ("ips", "position")])
def test_estimate_correlates_with_true_grades_more_than_click_rate(model, user_model):
    pages = generate_result_pages(30)
    true_grades = {document: grade for page in pages.values() for document, grade in page}
    result = harness.judgments(*simulate_logs(pages, 15_000, user_model=user_model), model=model)

    def compute_mean_tau(name):
        return fmean(
            stats.kendalltau(rows[name], rows["document_id"].map(true_grades)).statistic
            for _, rows in result.labels.groupby("query")
        )

    assert compute_mean_tau("estimate") > compute_mean_tau("click_rate") + 0.02
    correlations = result.manifest["follows_old_ranking"]
    assert correlations["estimate"] < correlations["click_rate"]


def test_agreement_matches_scipy_spearman():
    logs = simulate_logs(generate_result_pages(1), 400)
    second_period = harness.judgments(*logs, "later", since="2026-03-15")
    first_period = harness.judgments(*logs, before="2026-03-15", compare="later")
    assert (
        first_period.manifest["period"]["last"]
        < "2026-03-15"
        <= second_period.manifest["period"]["first"]
    )
    shared_pairs = first_period.labels.merge(second_period.labels, on="document_id")
    expected = stats.spearmanr(shared_pairs["estimate_x"], shared_pairs["grade_y"]).statistic
    assert first_period.manifest["agreement"]["estimate"] == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (make_impression(1, "b", 0), {}, "row 2: the position '0' must be a whole number, from 1"),
        (make_impression(1, "a", 2), {}, "row 2: the document_id 'a' has two positions"),
        (
            make_impression(1, "b", 2, query="other"),
            {},
            "row 2: the request_id '1' has another query",
        ),
        (make_impression(1, "b", 2, exposed="maybe"), {}, "row 2: 'exposed' must be true or false"),
        (make_impression(1, "", 2), {}, "row 2: the document_id is empty"),
        (make_impression(1, "b", 2), {"model": "ips"}, "needs a propensity"),
        (
            make_impression(1, "b", 2),
            {"model": "ips", "propensity": [1]},
            "row 2: the position '2' has no",
        ),
        (make_impression(1, "b", 2, propensity=0), {"model": "ips"}, "row 1: .* must be above 0"),
        (make_impression(1, "b", 2), {"clip": 10}, "Add --model ips"),
        (
            make_impression(1, "b", 2),
            {"click_events": "tap"},
            "no tap event is left.*events: click",
        ),
        (make_impression(1, "b", 2), {"since": "2027-01-01"}, "impressions outside period: 2"),
        (make_impression(1, "b", 2), {"features": "age"}, "no column 'age'"),
        (make_impression(1, "b", 2), {"min_users": 2}, "no document was examined by 2"),
        (make_impression(1, "b", 2), {"prior": (0, 1)}, "prior"),
    ],
)
def test_invalid_input_error_names_cause(row, options, message):
    with pytest.raises(harness.InputError, match=message):
        harness.judgments([make_impression(1, "a", 1), row], [make_click(1, "a")], **options)
