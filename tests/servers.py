"""Locates the conda prefix that holds the real servers: OpenSearch and Ollama."""

import atexit
import os
from contextlib import ExitStack
from functools import cache
from pathlib import Path

import pytest

from benchmarks.opensearch_server import start_opensearch


def get_server_prefix():
    """Returns the prefix that HARNESS_TEST_SERVERS names. Without one, skips the test or fails CI.

    A test that calls this must have the marks `slow` and `requires()`, so that the run without
    extras (`-m "not requires"`) deselects it.
    """
    prefix = os.environ.get("HARNESS_TEST_SERVERS")
    if not prefix or not Path(prefix).is_dir():
        abort_test = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        abort_test(f"HARNESS_TEST_SERVERS must name the prefix with the servers, got {prefix!r}")
    return Path(prefix).resolve()


@cache
def get_opensearch_url():
    """Returns the URL of a real OpenSearch, which starts once in each test process.

    Tests share it, so each creates its own index with `opensearch_server.index_documents`.
    """
    stack = ExitStack()
    atexit.register(stack.close)
    return stack.enter_context(start_opensearch(get_server_prefix()))
