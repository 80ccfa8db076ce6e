"""The pytest plugin. It defines one fixture and no hooks."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from harness.testing.mock import MockLLM


@pytest.fixture
def mock_llm(monkeypatch: pytest.MonkeyPatch) -> Iterator[MockLLM]:
    """A model's API on loopback. Send to `.base_url`, queue with `.reply()`, read `.calls`."""
    __tracebackhide__ = True
    from harness.testing.mock import MockLLM

    # Through monkeypatch, so that these changes and the test's own are undone in the correct order.
    with MockLLM(setenv=monkeypatch.setenv) as mock:
        yield mock
