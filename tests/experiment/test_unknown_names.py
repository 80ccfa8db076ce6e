import copy
import re

import pytest

import harness
from harness.cli import main
from harness.testing import perfect_judge

EXPERIMENT = {
    "dataset": {"name": "portal"},
    "backends": {"b": {"api": "simulated"}},
    "systems": {"llm": {"kind": "llm"}},
}


@pytest.mark.parametrize(
    ("table_path", "key", "value", "expected_hint"),
    [
        ("systems.llm", "windw", 1, "Did you mean 'window'?"),
        ("backends.b", "url", 1, "Did you mean 'base_url'?"),
        ("cutoff", "recall", 1, "Did you mean 'min_recall'?"),
        ("dataset", "interaction", 1, "Did you mean 'interactions'?"),
        ("dataset", "user_query", 1, "The nearest is 'queries'."),
        ("dataset", "history", 1, "The nearest is"),
        ("systems.llm", "kind", "popup", "The nearest is"),
        ("systems.llm", "strategy", "zzz", "The nearest is"),
        ("backends.b", "api", "zzz", "The nearest is"),
        ("", "metrics", "zzz@10", "The nearest is"),
        ("", "baseline", "zzz", "Known: candidates, llm."),
        ("", "min_gain", 1, "It belongs under [decision]."),
        ("dataset", "metrics", 1, "It belongs at the top of the file"),
        ("systems.llm", "model", "m", "It belongs under [backends.NAME]"),
        ("backends.b", "window", 1, "It belongs under [systems.NAME] with kind 'llm'."),
    ],
)
def test_unknown_name_gets_one_hint_and_no_feed_name(table_path, key, value, expected_hint):
    table = experiment = copy.deepcopy(EXPERIMENT)
    for name in filter(None, table_path.split(".")):
        table = table.setdefault(name, {})
    table[key] = value
    with pytest.raises(harness.InputError, match=re.escape(expected_hint)) as error:
        harness.plan(experiment, limit=1)
    assert len(str(error.value)) < 200
    assert not re.search("history_|users|popularity|split_time", str(error.value))


def test_unknown_keyword_suggests_the_functions_own_keywords():
    with pytest.raises(harness.InputError, match="Did you mean 'tenant'"):
        harness.rerank("q", ["a"], perfect_judge(), tennant="x")
    with pytest.raises(harness.InputError, match="Did you mean 'shadow_log'"):
        harness.Reranker(perfect_judge(), shadow_logg="x")


def test_help_describes_neither_clicks_nor_exploration(capsys):
    with pytest.raises(SystemExit):
        main(["--help"])
    assert not re.search("click|feed|exploration", capsys.readouterr().out)
