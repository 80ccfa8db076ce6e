"""Resolves a setting that holds or names a user's function."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from harness._utils.imports import load_object
from harness.core import InputError


def load_function(reference: str | Callable[..., Any], directory: Path) -> Callable[..., Any]:
    function: object = (
        load_object(reference, directory) if isinstance(reference, str) else reference
    )
    if not callable(function):
        raise InputError(f"'{reference}' is not a function")
    return function
