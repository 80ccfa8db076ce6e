"""Locates optional libraries, users' code and bundled files."""

import atexit
import gc
import importlib
import shlex
import sys
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from harness.core import InputError


def get_bundled_path(name: str) -> Path:
    """Locates `prompts` or `datasets`: inside the package in a wheel, beside it in a clone."""
    package = Path(__file__).parents[1]
    return package / name if (package / name).is_dir() else package.parent / name


def resolve_model_path(name: str, directory: Path) -> str:
    """Returns `directory / name` if it is a directory, and otherwise `name` as a model hub ID."""
    return str(directory / name) if (directory / name).is_dir() else name


def _import_foreign_module(module: str) -> ModuleType:
    # The command line skips the collections at exit, but other code can depend on them: a user's
    # unclosed file is flushed by them, and without them PyTorch's bindings report leaks.
    atexit.unregister(gc.freeze)
    return importlib.import_module(module)


def import_optional(module: str, extra: str) -> ModuleType:
    try:
        return _import_foreign_module(module)
    except ModuleNotFoundError as error:
        raise _create_missing_module_error(str(error.name), extra) from None


def check_installed(module: str, extra: str) -> None:
    """Raises InputError if `module` is not installed, without the cost of importing it."""
    if not (sys.modules.get(module) or find_spec(module)):
        raise _create_missing_module_error(module, extra)


def _create_missing_module_error(module: str, extra: str) -> InputError:
    return InputError(f"this needs {module}. Run: {format_install_command(extra)}")


def format_install_command(extra: str) -> str:
    """The pip command that adds `extra` from the path or git URL that the package came from.

    The package is on no index, so its bare name could resolve to an unrelated package.
    """
    from importlib.metadata import distributions

    distribution = next(iter(distributions(name="rerank-harness")), None)
    origin = distribution.origin if distribution else None  # direct_url.json
    if origin and hasattr(origin, "vcs_info"):
        url = urlsplit(origin.url)
        # The user information and the query can hold a token. SSH's conventional user is no secret.
        host = url.netloc.rpartition("@")[2]
        user = "git@" if url.netloc == f"git@{host}" else ""
        source = f"{origin.vcs_info.vcs}+{url.scheme}://{user}{host}{url.path}"
        requirement = f"rerank-harness[{extra}] @ {source}@{origin.vcs_info.commit_id}"
        return shlex.join(["pip", "install", requirement])
    if origin and origin.url.startswith("file:") and (path := Path.from_uri(origin.url)).exists():
        is_editable = getattr(getattr(origin, "dir_info", None), "editable", False)
        options = ["--editable"] if is_editable else []
        return shlex.join(["pip", "install", *options, f"{path}[{extra}]"])
    return f'pip install ".[{extra}]" in a clone of the repository'


def load_object(path: str, directory: Path) -> Any:
    """Imports `package.module:name`, with `directory` on the module search path."""
    module, _, name = path.partition(":")
    if str(directory) not in sys.path:
        sys.path.insert(0, str(directory))
    try:
        return getattr(_import_foreign_module(module), name)
    except Exception as error:
        raise InputError(f"cannot load '{path}': {type(error).__name__}: {error}") from error
