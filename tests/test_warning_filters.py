"""The `filterwarnings` setting in pyproject.toml."""

import warnings

import pytest


@pytest.mark.parametrize("category", [DeprecationWarning, PendingDeprecationWarning, FutureWarning])
@pytest.mark.parametrize("module", ["harness.core", "benchmarks.calls", __name__])
def test_deprecation_warning_in_project_module_is_an_error(module, category):
    with pytest.raises(category):
        warnings.warn_explicit("deprecated", category, "example.py", 1, module)


def test_deprecation_warning_in_library_module_is_only_reported():
    with warnings.catch_warnings(record=True) as recorded_warnings:
        warnings.warn_explicit("deprecated", DeprecationWarning, "example.py", 1, "library.core")
    assert len(recorded_warnings) == 1
