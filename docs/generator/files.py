"""Stored files.

Files from an earlier release open unchanged, and a file in a newer format is refused.
"""

from collections.abc import Iterator

from docs.generator.common import read_own_docstring
from harness.backends import store
from harness.backends.batches import journal
from harness.clicks import storage
from harness.inference import model_store
from harness.results import output_directory

_MODULES = {
    "Result directory": output_directory,
    "Call store": store,
    "Outputs of local models": model_store,
    "Batch jobs": journal,
    "Click-label directory": storage,
}


def iter_blocks() -> Iterator[str]:
    for title, module in _MODULES.items():
        yield f"## {title}"
        # The first paragraph describes the module, and the others describe its files.
        yield read_own_docstring(module).partition("\n\n")[2]
