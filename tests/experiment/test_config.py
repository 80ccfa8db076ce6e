from pathlib import Path

import pytest

from helpers import run_cli, run_toml, write_data

BACKEND = '[backends.b]\napi = "counting:Backend"\n[systems.llm]\nkind = "llm"\n'
GATE = '[[gates]]\nsystem = "llm"\n'
BACKEND_SOURCE = """
from pathlib import Path

class Backend:
    def complete(self, request):
        Path("called").touch()
        return ""
"""


@pytest.mark.parametrize(
    ("toml_prefix", "toml_suffix", "expected_message"),
    [
        ("sead = 1", "", "unknown key 'sead'. Did you mean 'seed'?"),
        ("seed = true", "", "seed: expected a number, got true"),
        ("", "top_n = true", "systems.llm.top_n: expected a number, got true"),
        ("", "depth = [10, true]", "depth: expected a number, got true"),
        ("", "[limits]\nmax_usd = false", "limits.max_usd: expected a number, got false"),
        ("", "windwo = 4", "systems.llm: unknown key 'windwo'. Did you mean 'window'?"),
        ("", "window = 1", "systems.llm.window"),
        ("", "window = []", "systems.llm: its lists"),
        ("", "window = [4, 4]", "the same name"),
        ("", "stride = 20", "systems.llm: stride must be below window (20), got 20"),
        ("", 'strategy = "heat"', "Did you mean 'heats'?"),
        ("", "strategy = 3", "systems.llm.strategy"),
        ("", 'backend = "c"', "there is no backend 'c'"),
        ("", 'prompt = "gone.j2"', "gone.j2"),
        ("", 'after = "llm"', "depend on each other"),
        ("", 'after = "dense"', "there is no system 'dense'"),
        ("", '[systems.x]\nkind = "bm52"', "systems.x: unknown kind 'bm52'. Did you mean 'bm25'?"),
        ("", "[systems.x]\ndepth = 3", "systems.x: 'kind' is missing"),
        ("", '[systems.x]\nkind = "run"', "systems.x: 'path' is missing"),
        ("", '[systems.x]\nkind = "run"\npath = "gone.trec"', "gone.trec"),
        ("", '[systems.x]\nkind = "python"\nfunction = "nowhere:f"', "cannot load 'nowhere:f'"),
        ("", '[systems."../x"]\nkind = "bm25"', "valid as a file name"),
        ("", '[systems.LLM]\nkind = "bm25"', "is taken"),
        ("", '[systems.candidates]\nkind = "bm25"', "is taken"),
        ("", "[backends.c]\ntimeout = 3", "backends.c: unknown key 'timeout'"),
        ("", 'strategy = "top-down"\ntop = 11', "at most half the window"),
        ("", '[order]\nsystems = "candidates"', "cannot be probed"),
        ("", '[systems.x]\nkind = "python"\nfunction = "a:b"\nconcurrency = 2000', "concurrency"),
        ("", "[limits]\nmax_usd = 1", "price is unknown"),
        ("", '[order]\nsystems = ["lm"]', "Did you mean 'llm'?"),
        ("", '[adversarial]\nsuite = "gone.jsonl"', "gone.jsonl"),
        ("", '[adversarial]\ncases = ["pleas"]', "Did you mean 'plea'?"),
        ("", GATE + 'value = "fallback_rat"\nmax = 1', "Did you mean 'fallback_rate'?"),
        ("", GATE + 'value = "latency_ms.p96"\nmax = 1', "no figure 'latency_ms.p96'"),
        ("", GATE + 'value = "latency_ms"\nmax = 1', "no figure 'latency_ms'"),
        ("", GATE + 'value = "calls"', "gates.1: a gate needs min, max or max_drop"),
        ("", '[gates]\nsystem = "llm"', "write [[gates]]"),
        ('metrics = ["nDGC@10"]', "", "Did you mean 'nDCG'?"),
        ("metrics = []", "", "metrics"),
        ('baseline = "prod"', "", "there is no system 'prod'"),
        ("order = true", "", "order: it should be a table"),
        ("seed = ", "", "line 1"),
        ("seed = " + "[" * 5000, "", "nested too deeply"),
    ],
    ids=lambda text: text[:30],
)
def test_invalid_experiment_prints_one_error_before_any_call(
    toml_prefix, toml_suffix, expected_message
):
    Path("counting.py").write_text(BACKEND_SOURCE)
    command_result, summary = run_toml(f"{toml_prefix}\n{write_data()}{BACKEND}{toml_suffix}")
    assert (command_result.status, summary, Path("called").exists()) == (2, None, False)
    assert expected_message in command_result.err
    assert len(command_result.err.splitlines()) == 1


def test_missing_experiment_file_is_named_in_error():
    command_result = run_cli("run", "gone.toml", "--out", "out")
    assert (command_result.status, "gone.toml" in command_result.err) == (2, True)


def test_paths_are_relative_to_experiment_file_with_byte_order_mark():
    Path("sub").mkdir()
    Path("sub/e.toml").write_text(write_data("sub"), encoding="utf-8-sig", newline="\r\n")
    assert run_cli("run", "sub/e.toml", "--out", "out").status == 0
    assert Path("sub/.harness/calls.sqlite").exists()
