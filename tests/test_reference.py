"""The generated reference."""

import pytest

from docs.generator import REFERENCE_DIRECTORY, format_pages
from harness._utils.settings import Settings


def test_reference_is_current():
    expected = format_pages()
    assert "| `min_gain` | number | `0.01` | The smallest" in "".join(expected.values())
    actual = {path: path.read_text("utf-8") for path in REFERENCE_DIRECTORY.glob("*.md")}
    assert actual == expected, "run: python -m docs.generator"


def test_key_without_docstring_is_an_error(monkeypatch):
    class UndocumentedSettings(Settings):
        size: int = 1

    monkeypatch.setattr("harness.rankers.bm25.Bm25Settings", UndocumentedSettings)
    with pytest.raises(ValueError, match=r"UndocumentedSettings\.size has no docstring"):
        format_pages()
