"""Fakes, a mock of the providers' APIs, and assertions, for testing code that reranks."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from harness.backends.simulated import MALFORMED
    from harness.testing.assertions import (
        assert_backend,
        assert_cutoff,
        assert_order_stable,
        assert_permutation,
    )
    from harness.testing.fakes import (
        FAULTS,
        Fake,
        derailed_judge,
        faulty,
        from_function,
        gullible_judge,
        invalid,
        perfect_judge,
        position_biased_judge,
        replay_recording,
        scripted,
    )
    from harness.testing.mock import MockLLM
    from harness.testing.resistance import assert_resists
    from harness.testing.wire.bodies import create_tool_call
    from harness.testing.wire.requests import Call
else:
    _MODULE_NAMES = "fakes mock assertions resistance wire.bodies"

    def __getattr__(name):
        """Imports lazily, because pytest loads this package in every project that installs it."""
        for module_name in _MODULE_NAMES.split() if name in __all__ else ():
            if hasattr(module := import_module(f"{__name__}.{module_name}"), name):
                return getattr(module, name)
        raise AttributeError(f"module '{__name__}' has no attribute '{name}'")


__all__ = [
    "FAULTS",
    "MALFORMED",
    "Call",
    "Fake",
    "MockLLM",
    "assert_backend",
    "assert_cutoff",
    "assert_order_stable",
    "assert_permutation",
    "assert_resists",
    "create_tool_call",
    "derailed_judge",
    "faulty",
    "from_function",
    "gullible_judge",
    "invalid",
    "perfect_judge",
    "position_biased_judge",
    "replay_recording",
    "scripted",
]
