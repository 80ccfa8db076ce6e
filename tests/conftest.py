import os
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# The modules that the `dev` extra omits on Python 3.15, each with its dependency that has no wheel.
MODULES_WITHOUT_WHEEL = {"usearch": "numkong", "ir_datasets": "lz4"}


def pytest_runtest_setup(item):
    """Enforces the `requires` marker. A module that `dev` installs is never a reason to skip."""
    modules = [module for marker in item.iter_markers("requires") for module in marker.args]
    for module in modules:
        if find_spec(module):
            continue
        if sys.version_info >= (3, 15) and (dependency := MODULES_WITHOUT_WHEEL.get(module)):
            pytest.skip(f"{module} needs {dependency}, which has no wheel for this Python version")
        pytest.fail(f'{module} is not installed: install ".[dev]", or pass -m "not requires"')


@pytest.fixture(autouse=True)
def isolated(tmp_path, monkeypatch):
    """Removes API keys from the environment, and changes to a temporary working directory."""
    for name in list(os.environ):
        if name.endswith("_API_KEY") or name == "AWS_BEARER_TOKEN_BEDROCK":
            monkeypatch.delenv(name)
    monkeypatch.setenv("COLUMNS", "100")  # the output is then the same in any terminal
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="session")
def public_data():
    data_directory = os.environ.get("HARNESS_TEST_DATA")
    if not data_directory or not Path(data_directory).is_dir():
        abort_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        abort_test(f"HARNESS_TEST_DATA must be the public data directory, got {data_directory!r}")
    return Path(data_directory).resolve()
