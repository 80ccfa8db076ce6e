import time

import pytest

import harness
from harness.core import InputError
from helpers import run_cli

PRICE = "price = { input = 1, output = 2 }"


def format_limits(max_usd):
    return f"[limits]\nmax_usd = {max_usd}"


def test_spend_cap_holds_at_concurrency_64_and_run_resumes(write_experiment, server):
    server.usage, call_cost_usd = {"prompt_tokens": 1000, "completion_tokens": 50}, 0.0011
    server.script = lambda exchange: time.sleep(0.02)
    path = write_experiment(
        f"concurrency = 64\nmax_tokens = 50\n{PRICE}", queries=100, more=format_limits(0.15)
    )
    first_result = harness.run(path)
    paid_usd = len(server.requests) * call_cost_usd
    assert 0.95 * 0.15 < paid_usd <= 0.15
    assert first_result.summary["spent_usd"] == pytest.approx(paid_usd)
    assert "max_usd" in first_result.summary["causes"][0]
    resumed_result = harness.run(path)
    assert resumed_result.complete
    assert len(server.requests) == 200
    assert resumed_result.summary["spent_usd"] == pytest.approx(200 * call_cost_usd - paid_usd)
    assert resumed_result.summary["systems"]["s"]["tokens"]["input"] == 200 * 1000


def test_spend_cap_is_shared_by_all_backends_and_probes(write_experiment, server):
    second_backend = (
        f'[backends.c]\nbase_url = "{server.url}"\nmodel = "n"\nprice = {{ per_call = 1 }}'
    )
    more = (
        f'{second_backend}\n[systems.t]\nkind = "llm"\nbackend = "c"\n[order]\n{format_limits(15)}'
    )
    assert not harness.run(
        write_experiment("concurrency = 64\nprice = { per_call = 1 }", more=more)
    ).complete
    assert len(server.requests) == 15


@pytest.mark.parametrize("failure_method", ["block_response", "reset_connection"])
def test_possibly_billed_call_counts_against_spend_cap(failure_method, write_experiment, server):
    server.script = lambda exchange: getattr(exchange, failure_method)()
    backend = "concurrency = 4\ntimeout_s = 0.3\nprice = { per_call = 1 }"
    assert "max_usd" in str(
        harness.run(write_experiment(backend, more=format_limits(2))).summary["causes"]
    )
    assert len(server.requests) <= 2


def test_http_503_is_not_charged(write_experiment, server):
    server.script = lambda exchange: exchange.number % 2 or exchange.send_api_error(503)
    result = harness.run(write_experiment("price = { per_call = 1 }", more=format_limits(6)))
    assert (result.complete, result.summary["spent_usd"]) == (True, 6)


def test_rate_limit_wait_is_skipped_at_spend_cap(write_experiment, server):
    backend = "price = { per_call = 1 }\nrequests_per_minute = 0.001"
    assert not harness.run(write_experiment(backend, more=format_limits(1))).complete
    assert len(server.requests) == 1


def test_default_spend_cap_is_ten_usd(write_experiment, server):
    assert not harness.run(write_experiment("price = { per_call = 3 }")).complete
    assert len(server.requests) == 3


def test_unknown_price_reports_unknown_cost_and_refuses_max_usd(write_experiment, server):
    with pytest.raises(InputError, match="price is unknown"):
        harness.run(write_experiment(more=format_limits(5)))
    assert not server.requests
    summary = harness.run(write_experiment()).summary
    assert summary["spent_usd"] is summary["systems"]["s"]["cost_usd"] is None


def count_planned_calls(path, **options):
    return {
        phase: planned_calls.calls
        for (_, phase), planned_calls in harness.plan(path, **options).parts.items()
    }


@pytest.mark.parametrize("strategy", ["sliding", "heats", "pointwise"])
def test_dry_run_sends_nothing_and_predicts_call_count(strategy, write_experiment, server):
    system = f'kind = "llm"\nwindow = 20\nstride = 5\nstrategy = "{strategy}"'
    path = write_experiment(PRICE, system=system, depth=100, queries=1)
    plan = harness.plan(path).parts["s", "clean"]
    assert not server.requests
    assert not path.with_name(".harness").exists()
    harness.run(path)
    assert (
        plan.calls
        == len(server.requests)
        == {"sliding": 17, "heats": 6, "pointwise": 100}[strategy]
    )
    assert plan.cost_usd == pytest.approx((plan.input_tokens + 2 * plan.output_tokens) / 1e6)


def test_dry_run_excludes_stored_calls(write_experiment, server):
    path = write_experiment(
        PRICE, queries=4, depth=12, system='kind = "llm"', more="[order]\n[adversarial]"
    )
    initial_counts = count_planned_calls(path)
    assert initial_counts.keys() == {"clean", "order", "adversarial"}
    harness.run(path, limit=1)
    remaining_counts = count_planned_calls(path)
    assert (remaining_counts["clean"], remaining_counts["order"]) == (3, 15)
    server.reset_script()
    harness.run(path)
    # The injection target depends on replies, so the adversarial count is an estimate.
    assert sum(remaining_counts.values()) == pytest.approx(len(server.requests), rel=0.05)
    assert not any(count_planned_calls(path).values())
    assert count_planned_calls(path, fresh=True) == initial_counts


def test_dry_run_requires_no_api_key(write_experiment, server):
    command_result = run_cli(
        "run", write_experiment(f'api_key_env = "NOT_SET"\n{PRICE}'), "--dry-run"
    )
    assert (command_result.status, server.requests) == (0, [])
    assert "grade 2" in command_result.out


@pytest.mark.parametrize(("concurrency", "has_note"), [(1, True), (6, False)])
def test_note_is_added_if_latency_assumes_higher_concurrency(
    concurrency, has_note, write_experiment
):
    path = write_experiment(
        f"concurrency = {concurrency}", system='kind = "llm"\nstrategy = "pointwise"'
    )
    assert ("6 or so calls run at once" in str(harness.run(path).summary["notes"])) == has_note
