"""The keys of a local model, and how it is loaded on a device."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

from pydantic import Field, PositiveInt, field_validator

from harness._utils.formatting import collapse_whitespace
from harness._utils.imports import import_optional, resolve_model_path
from harness._utils.settings import Settings
from harness.core import InputError

_OMIT_DEFAULT = Field(exclude_if=lambda value: value is None)  # from dumps, and so from hashes


class ModelSpec(NamedTuple):
    """A local model as configured. The process that runs it chooses the values that are None."""

    name: str
    device: str | None = None
    dtype: str | None = None
    batch_size: int | None = None
    revision: str | None = None  # the libraries ignore it for a directory, but reload if it changes


class Placement(NamedTuple):
    """Where a loaded model runs."""

    device_type: str = "cpu"
    dtype: str = "float32"

    @property
    def is_accelerated(self) -> bool:
        return self.device_type != "cpu"

    def format_model_name(self, name: str) -> str:
        """The name includes the device and the dtype, which decide latency and rounding."""
        return name if self == Placement() else f"{name} ({self.device_type}, {self.dtype})"


class ModelProperties(NamedTuple):
    """What only loading a model reveals. All but `placement` are a two-tower model's."""

    placement: Placement = Placement()
    query_prompt: str = ""
    document_prompt: str = ""
    declares_prompts: bool = False
    is_converted: bool = False  # it runs in another dtype than that of its checkpoint
    similarity: str = "cosine"


def get_placement(model: Any) -> Placement:
    return Placement(model.device.type, str(model.dtype).removeprefix("torch."))


def select_device(device: str | None) -> str:
    """Returns `device` if this machine has it. By default the accelerator, or else the CPU."""
    if device == "cpu":
        return device
    torch = import_optional("torch", "local")
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if device is None:
        return str(accelerator or "cpu")
    count = torch.accelerator.device_count() if accelerator else 0
    available = [f"{accelerator.type}:{index}" for index in range(count)]
    if (device if ":" in device else f"{device}:0") not in available:
        raise InputError(f"device is '{device}', but torch finds {', '.join(['cpu', *available])}")
    return device


def select_dtype(device: str | None, dtype: str | None) -> str | None:
    """Returns `dtype`, or by default bfloat16 on an NVIDIA GPU that supports it, or else None.

    float16 is never a default: T5, Gemma and other models overflow its range.
    """
    if dtype or not may_use_cuda(device):
        return dtype
    device, cuda = select_device(device), import_optional("torch", "local").cuda
    has_bfloat16 = device.startswith("cuda") and cuda.get_device_capability(device) >= (8, 0)
    return "bfloat16" if has_bfloat16 else None


def may_use_cuda(device: str | None) -> bool:
    """Does not import torch, which takes seconds that a replay of stored calls should not."""
    return (device or "cuda").startswith("cuda") and _has_cuda_driver() and bool(find_spec("torch"))


def describe_hardware() -> list[object]:
    """Returns what decides the default device, without importing torch."""
    cuda_devices = os.getenv("CUDA_VISIBLE_DEVICES", "all") if may_use_cuda(None) else None
    return [platform.system(), platform.machine(), cuda_devices]


@cache
def _has_cuda_driver() -> bool:
    for library in ("libcuda.so.1", "nvcuda.dll"):
        with suppress(OSError):
            return bool(ctypes.CDLL(library))
    return False


def upcast_output_layer(layer: Any) -> None:
    """Makes a linear layer compute in float32, since 16-bit logits tie many snippets."""
    torch = import_optional("torch", "local")
    if type(layer) is torch.nn.Linear and layer.weight.dtype != torch.float32:
        # Copies, because the weight may be shared with the input embeddings.
        weight, bias = (p if p is None else p.detach().float() for p in (layer.weight, layer.bias))
        layer.forward = lambda states: torch.nn.functional.linear(states.float(), weight, bias)


@contextmanager
def guard_model_loading(name: str) -> Iterator[None]:
    """Surrounds each read of a model's files, and reports a failure as an `InputError`."""
    # httpcore2 2.19.1 overflows when it connects with a timeout of over 24 days.
    hub: Any = import_optional("huggingface_hub.constants", "local")
    hub.HF_HUB_ETAG_TIMEOUT = min(hub.HF_HUB_ETAG_TIMEOUT, 86_400)
    try:
        yield
    except (OSError, ValueError, import_optional("torch", "local").OutOfMemoryError) as error:
        raise InputError(
            f"cannot load the model '{name}': {collapse_whitespace(str(error))[:300]}"
        ) from None


def load_local_model(class_name: str, spec: ModelSpec) -> Any:
    """Returns a sentence-transformers model, which is loaded once in each process."""
    device, dtype = select_device(spec.device), select_dtype(spec.device, spec.dtype)
    return _load_on_device(class_name, ModelSpec(spec.name, device, dtype, revision=spec.revision))


@cache
def _load_on_device(class_name: str, spec: ModelSpec) -> Any:
    model_class = getattr(import_optional("sentence_transformers", "local"), class_name)
    import_optional("transformers", "local").logging.disable_progress_bar()
    options = {"model_kwargs": {"dtype": spec.dtype} if spec.dtype else None}
    with guard_model_loading(spec.name):
        model = model_class(spec.name, device=spec.device, revision=spec.revision, **options)
    if getattr(model.tokenizer, "pad_token", "") is None:  # as in many decoders; padding is masked
        model.tokenizer.pad_token = model.tokenizer.eos_token
    return model


def find_model_file(spec: ModelSpec, filename: str) -> str | None:
    """The path of `filename` of a model's directory or hub repository, if it has that file."""
    library = import_optional("sentence_transformers.util", "local")
    with guard_model_loading(spec.name):
        path: str | None = library.load_file_path(spec.name, filename, revision=spec.revision)
    return path


class LocalModelOptions(Settings):
    device: Annotated[str | None, _OMIT_DEFAULT] = None
    """A local model's torch device, such as `cuda:1` or `mps`. The default is the accelerator if
    there is one, and otherwise `cpu`."""
    dtype: Annotated[Literal["float32", "bfloat16", "float16"] | None, _OMIT_DEFAULT] = None
    """A local model's precision; some overflow in `float16`. The default is `bfloat16` on NVIDIA
    GPUs from Ampere on, and elsewhere the checkpoint's own, or `float32` for `embedded`."""
    batch_size: Annotated[PositiveInt | None, _OMIT_DEFAULT] = None
    """The inputs in one forward pass of a local model. By default, as many as fit 2,048 tokens on a
    CPU or 65,536 on an accelerator, halved if memory runs out."""

    @field_validator("device")
    @classmethod
    def _validate_device(cls, device: str | None) -> str | None:
        if device is not None and not re.fullmatch(r"cpu|(cuda|mps|xpu|hpu|npu)(:\d+)?", device):
            raise ValueError("expected a torch device, such as cpu, cuda, cuda:1 or mps")
        return device

    def create_model_spec(self, model: str, base_directory: Path) -> ModelSpec:
        name = resolve_model_path(model, base_directory)
        return ModelSpec(name, self.device, self.dtype, self.batch_size)
