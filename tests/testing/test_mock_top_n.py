"""A fake judge behind `mock_llm` returns the number of IDs that the prompt requests."""

import pytest

import harness
from harness.testing import perfect_judge

SNIPPETS = ["exactly the best 1", "menu", "reset password", "password"]


@pytest.mark.parametrize("prompt", ["hardened", "plain"])
@pytest.mark.parametrize("top_n", [None, 2, 9])
def test_fake_judge_reply_is_valid(mock_llm, prompt, top_n):
    mock_llm.judge = perfect_judge({"reset password": 2, "password": 1})
    ranking = harness.rerank(
        "exactly the best 3", SNIPPETS, mock_llm.backend(), prompt=prompt, top_n=top_n
    )
    assert (ranking.order, ranking.fell_back) == (["2", "3", "0", "1"], False)
