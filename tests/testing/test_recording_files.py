"""Recordings as editors save them, and of rerank endpoints."""

import pytest

import harness
from harness.testing import perfect_judge, replay_recording

SNIPPETS = {"a": "Opening hours", "b": "Reset your password"}


def test_recording_with_bom_and_no_final_newline_can_be_extended(tmp_path):
    path = tmp_path / "replies.jsonl"
    harness.rerank("password", SNIPPETS, replay_recording(path, perfect_judge()))
    path.write_text(path.read_text().strip(), encoding="utf-8-sig")
    harness.rerank("hours", SNIPPETS, replay_recording(path, perfect_judge()))
    rankings = [harness.rerank(q, SNIPPETS, replay_recording(path)) for q in ("password", "hours")]
    assert [ranking.order for ranking in rankings] == [["b", "a"], ["a", "b"]]


@pytest.mark.parametrize("line", ["<<<<<<< HEAD", "{}", "[]"])
def test_invalid_line_is_named(tmp_path, line):
    path = tmp_path / "replies.jsonl"
    path.write_text(f"\n{line}\n")
    with pytest.raises(ValueError, match="line 2: not a recorded reply"):
        replay_recording(path)


def test_rerank_endpoint_is_recorded(tmp_path, mock_llm):
    path, backend = tmp_path / "replies.jsonl", mock_llm.scores([0.1, 0.9]).backend("cohere")
    harness.rerank("password", SNIPPETS, replay_recording(path, backend))
    ranking = harness.rerank("password", SNIPPETS, replay_recording(path))
    assert (ranking.order, len(mock_llm.calls)) == (["b", "a"], 1)
