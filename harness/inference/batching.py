"""Runs a model on many inputs, in batches of similar length."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from harness._utils.imports import import_optional
from harness.core import InputError
from harness.inference.devices import Placement

# With padding. A CPU is fastest while a batch fits its cache.
_CPU_BATCH_TOKENS, _ACCELERATOR_BATCH_TOKENS = 2_048, 65_536
# Tokens of padding in one batch. More would take longer than another forward pass.
_CPU_MAX_PADDING, _ACCELERATOR_MAX_PADDING = 48, 8_192


def run_in_batches[T: Hashable](
    run_batch: Callable[[list[T]], Any],
    inputs: Sequence[T],
    lengths: Sequence[int],
    placement: Placement,
    batch_size: int | None = None,
) -> Any:
    """Returns a float32 array with a row for each input. Equal inputs get equal rows.

    Args:
        run_batch: Returns a tensor with a row for each input. It stays on the device, so that
            the next batch is tokenized while this one is computed.
        inputs: In any order.
        lengths: The token count of each input.
        placement: Of the model.
        batch_size: Inputs in a batch. By default a batch has a fixed number of tokens.
    """
    if not inputs:
        return np.empty(0, np.float32)
    torch = import_optional("torch", "local")
    length_by_input = dict(zip(inputs, lengths, strict=True))
    # Longest first, so that a lack of memory shows at once.
    sorted_inputs = sorted(length_by_input, key=length_by_input.__getitem__, reverse=True)
    sorted_lengths = [length_by_input[item] for item in sorted_inputs]
    max_tokens = _ACCELERATOR_BATCH_TOKENS if placement.is_accelerated else _CPU_BATCH_TOKENS
    max_padding = _ACCELERATOR_MAX_PADDING if placement.is_accelerated else _CPU_MAX_PADDING
    outputs, start = [], 0
    while start < len(sorted_inputs):
        size = batch_size or _select_batch_size(sorted_lengths, start, max_tokens, max_padding)
        batch = sorted_inputs[start : start + size]
        try:
            outputs.append(run_batch(batch))
            start += len(batch)
        except torch.OutOfMemoryError:
            if batch_size or len(batch) == 1:
                raise InputError(
                    f"{placement.device_type} is out of memory for a batch of {len(batch)}. "
                    "Lower batch_size or snippet_words, or set another device or dtype"
                ) from None
            max_tokens = len(batch) * sorted_lengths[start] // 2
    row_by_input = {item: row for row, item in enumerate(sorted_inputs)}
    return torch.cat(outputs).float().cpu().numpy()[[row_by_input[item] for item in inputs]]


def _select_batch_size(
    sorted_lengths: Sequence[int], start: int, max_tokens: int, max_padding: int
) -> int:
    longest = max(sorted_lengths[start], 1)
    padding = np.cumsum(longest - np.array(sorted_lengths[start : start + max_tokens // longest]))
    return max(1, int((padding <= max_padding).sum()))


def check_finite(outputs: Any, name: str, placement: Placement) -> None:
    if not np.isfinite(outputs).all():
        hint = "" if placement.dtype == "float32" else '. Set dtype = "float32"'
        raise InputError(f"model '{name}' returned NaN or infinity in {placement.dtype}{hint}")
