"""Should this LLM reranker ship, instead of the cheap ranker we have?"""

import pkgutil
from typing import TYPE_CHECKING, Any

from harness import adapters as adapters
from harness.api import compare, export, judgments, load, plan, rerank, rerank_async, run, score
from harness.core import (
    Backend,
    HarnessError,
    InputError,
    Message,
    Outage,
    Rejected,
    Reply,
    Request,
    Snippet,
    StorageError,
    Usage,
    __version__,
)

if TYPE_CHECKING:
    from harness.online.ab_test import analyze_ab_test, plan_ab_test
    from harness.online.assignment import assign_arm
    from harness.online.exploration_fit import fit_explorer
    from harness.online.explorer import Explorer
    from harness.online.interleaving import interleave
    from harness.online.off_policy import estimate_off_policy
    from harness.online.preference import analyze_interleaving
    from harness.serving.reranker import Reranker

# Each is imported from its module on first use.
_LAZY_EXPORTS = {
    "Explorer": "harness.online.explorer",
    "analyze_ab_test": "harness.online.ab_test",
    "analyze_interleaving": "harness.online.preference",
    "assign_arm": "harness.online.assignment",
    "estimate_off_policy": "harness.online.off_policy",
    "fit_explorer": "harness.online.exploration_fit",
    "interleave": "harness.online.interleaving",
    "plan_ab_test": "harness.online.ab_test",
    "Reranker": "harness.serving.reranker",
}

__all__ = [
    "Backend",
    "Explorer",
    "HarnessError",
    "InputError",
    "Message",
    "Outage",
    "Rejected",
    "Reply",
    "Request",
    "Reranker",
    "Snippet",
    "StorageError",
    "Usage",
    "__version__",
    "analyze_ab_test",
    "analyze_interleaving",
    "assign_arm",
    "compare",
    "estimate_off_policy",
    "export",
    "fit_explorer",
    "interleave",
    "judgments",
    "load",
    "plan",
    "plan_ab_test",
    "rerank",
    "rerank_async",
    "run",
    "score",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module 'harness' has no attribute '{name}'")
    return pkgutil.resolve_name(f"{_LAZY_EXPORTS[name]}:{name}")
