"""Retries, timeouts and rate limits, against a server with scripted failures."""

import json
import random
import time
from pathlib import Path

import pytest

import harness
from backends.loopback import find_free_port, wait_until
from harness.backends.retry_policy import RetryPolicy, use_retry_policy
from harness.core import InputError
from helpers import run_cli

PRICE = "price = { input = 1, output = 2 }"
ONE_CALL = 'kind = "llm"'


def get_comparable_values(result):
    system_summary = result.summary["systems"]["s"]
    names = ("metrics", "calls", "outcomes", "tokens", "cost_usd", "order")
    return [system_summary[name] for name in names], [
        record.entries["s"].final_order for record in result.records
    ]


def test_result_is_unchanged_when_30_percent_of_requests_fail(write_experiment, server):
    path = write_experiment(f"concurrency = 8\nretries = 30\n{PRICE}", queries=20, more="[order]")
    clean_result, clean_call_count = harness.run(path, store="clean.sqlite"), len(server.requests)
    rng = random.Random(0)
    failure_scripts = [
        lambda exchange: exchange.send_api_error(429, headers={"retry-after": "0.01"}),
        lambda exchange: exchange.send_api_error(500),
        lambda exchange: exchange.reset_connection(),
        lambda exchange: exchange.send_json(200, exchange.build_response(), sent_fraction=0.5),
    ]
    server.reset_script()
    server.script = lambda exchange: rng.random() < 0.3 and rng.choice(failure_scripts)(exchange)
    flaky_result = harness.run(path)
    assert len(server.requests) > 1.2 * clean_call_count
    assert flaky_result.complete
    assert get_comparable_values(flaky_result) == get_comparable_values(clean_result)


@pytest.mark.parametrize(
    ("status", "error_type"), [(401, ""), (429, "insufficient_quota"), (404, "")]
)
def test_fatal_status_stops_run_within_concurrency_limit(
    status, error_type, write_experiment, server
):
    server.script = lambda exchange: exchange.send_api_error(status, type=error_type)
    command_result = run_cli("run", write_experiment("concurrency = 8", queries=50), "--out", "out")
    assert command_result.status == 2
    assert f"HTTP {status}" in command_result.err
    assert len(server.requests) <= 8


def test_in_flight_calls_are_stored_when_credit_is_exhausted(write_experiment, server):
    def fail_first_request(exchange):
        wait_until(lambda: len(server.requests) >= 4)
        exchange.send_api_error(402) if exchange.number == 0 else time.sleep(0.1)

    server.script = fail_first_request
    path = write_experiment("concurrency = 4", queries=4, system=ONE_CALL)
    with pytest.raises(InputError):
        harness.run(path)
    server.reset_script()
    assert harness.run(path).complete
    assert len(server.requests) == 1


def test_stop_does_not_wait_for_rate_limited_calls(write_experiment, server):
    """At this requests_per_minute, waiting for the queued calls would take days."""
    server.script = lambda exchange: exchange.send_api_error(401)
    with pytest.raises(InputError):
        harness.run(write_experiment("concurrency = 4\nrequests_per_minute = 0.001"))
    assert len(server.requests) == 1


def test_persistent_outage_exits_3_and_keeps_previous_result(write_experiment, server):
    path = write_experiment("concurrency = 2", queries=40)
    assert run_cli("run", path, "--out", "out").status == 0
    original_files = {file: file.read_bytes() for file in Path("out").rglob("*") if file.is_file()}
    server.reset_script()
    server.script = lambda exchange: exchange.number >= 10 and exchange.send_api_error(503)
    command_result = run_cli("run", path, "--out", "out", "--fresh")
    assert command_result.status == 3
    assert "HTTP 503" in command_result.out
    assert len(server.requests) < 35 * 11  # retries end per backend, not per query
    assert {file: file.read_bytes() for file in original_files} == original_files
    assert json.loads(Path("out/incomplete/summary.json").read_text())["complete"] is False
    server.reset_script()
    assert harness.run(path, fresh=True).complete
    assert len(server.requests) == 80 - 10


def test_unreachable_backend_has_no_metrics(write_experiment, server):
    path = write_experiment()
    path.write_text(path.read_text().replace(server.url, f"http://127.0.0.1:{find_free_port()}"))
    summary = harness.run(path).summary
    system_summary = summary["systems"]["s"]
    assert "ConnectError at 127.0.0.1" in summary["causes"][0]
    assert system_summary["versus_baseline"] is None
    assert not any((system_summary["metrics"] or {}).values())


def test_outage_timeout_applies_regardless_of_retries(write_experiment, server):
    server.script = lambda exchange: exchange.send_api_error(429)
    with use_retry_policy(RetryPolicy(initial_delay_s=0.001, outage_timeout_s=0.2)):
        assert not harness.run(write_experiment("retries = 1000000000")).complete


def test_long_retry_after_ends_run(write_experiment, server):
    server.script = lambda exchange: exchange.send_api_error(429, headers={"retry-after": "86400"})
    assert not harness.run(write_experiment()).complete
    assert len(server.requests) == 1


def test_permanently_failing_request_does_not_stop_other_requests(write_experiment, server):
    server.script = lambda exchange: "q0d" in exchange.text and exchange.send_api_error(500)
    path = write_experiment("retries = 2", queries=20)
    assert harness.run(path).summary["systems"]["s"]["unfinished_queries"] == 1
    server.reset_script()
    assert harness.run(path).complete
    assert len(server.requests) == 2


def test_slow_response_body_times_out_without_retry(write_experiment, server):
    server.script = lambda exchange: exchange.stream_slowly()
    result = harness.run(write_experiment("timeout_s = 1", queries=1, system=ONE_CALL))
    system_summary = result.summary["systems"]["s"]
    assert result.complete
    assert (
        system_summary["outcomes"]["timeout"]
        == len(server.requests)
        == system_summary["fallback_rate"]
        == 1
    )
    assert result.records[0].entries["s"].ranking.latency_ms == 1000


def test_http_429_pauses_backend_and_is_recorded_as_waited_ms(write_experiment, server):
    server.script = lambda exchange: (
        exchange.number < 2 and exchange.send_api_error(429, headers={"retry-after": "0.3"})
    )
    result = harness.run(write_experiment(queries=4, system=ONE_CALL))
    request_times = [request.received_at for request in server.requests]
    assert min(request_times[1] - request_times[0], request_times[2] - request_times[1]) >= 0.3
    calls = [call for record in result.records for call in record.entries["s"].ranking.calls]
    assert min(call.waited_ms for call in calls) >= 500


@pytest.mark.parametrize("limit", ["requests_per_minute = 600", "tokens_per_minute = 30000"])
def test_rate_limits(limit, write_experiment, server):
    """A prompt is over 50 tokens, so either limit allows at most ten calls per second."""
    path, start_time = (
        write_experiment(f"concurrency = 8\n{limit}", queries=4, system=ONE_CALL),
        time.monotonic(),
    )
    assert harness.run(path).complete
    assert server.requests[-1].received_at - start_time >= 0.3


@pytest.mark.parametrize(("setting", "concurrency"), [("", 1), ("concurrency = 5", 5)])
def test_in_flight_count_reaches_and_never_exceeds_concurrency(
    setting, concurrency, write_experiment, server
):
    server.script = lambda exchange: wait_until(lambda: len(server.requests) >= concurrency)
    result = harness.run(write_experiment(setting, queries=12))
    calls = [call for record in result.records for call in record.entries["s"].ranking.calls]
    assert max(call.in_flight for call in calls) == concurrency


def test_mixed_model_versions_add_note(write_experiment, server):
    server.script = lambda exchange: exchange.send_json(
        200, exchange.build_response() | {"model": f"m-{exchange.number % 2}"}
    )
    summary = harness.run(write_experiment("temperature = 0")).summary
    assert summary["systems"]["s"]["models"] == ["m-0", "m-1"]
    assert summary["systems"]["s"]["sampling"]["temperature"] == 0
    assert any("mix of model versions" in note for note in summary["notes"])


def test_reasoning_that_exhausts_max_tokens_is_invalid_and_adds_note(write_experiment, server):
    choice = {"message": {"content": "<think>Let me see"}, "finish_reason": "length"}
    server.script = lambda exchange: exchange.send_json(200, {"choices": [choice]})
    summary = harness.run(write_experiment()).summary
    assert summary["systems"]["s"]["reasons"] == {"invalid: cut off": 6}
    assert any("max_tokens" in note for note in summary["notes"])


def test_outage_is_logged_once(write_experiment, server, caplog):
    server.script = lambda exchange: exchange.number < 3 and exchange.send_api_error(503)
    assert harness.run(write_experiment()).complete
    [message] = caplog.messages
    assert "backend 'b': HTTP 503" in message


def test_text_only_in_reasoning_content_adds_note(write_experiment, server):
    message = {"content": "", "reasoning_content": "[a] > [b]"}
    server.script = lambda exchange: exchange.send_json(200, {"choices": [{"message": message}]})
    notes = harness.run(write_experiment()).summary["notes"]
    assert any("reasoning_content" in note and "--reasoning-parser" in note for note in notes)
