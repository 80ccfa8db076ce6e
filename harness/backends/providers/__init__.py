"""The registry of HTTP providers. Each name is a value of `api`, and a module with a `PROVIDER`."""

from importlib import import_module

from harness.backends.providers.wire import Provider

_NAMES = (
    "openai",
    "openai-responses",
    "azure",
    "openrouter",
    "vllm",
    "llamacpp",
    "anthropic",
    "gemini",
    "bedrock",
    "vertex",
    "ollama",
    "cohere",
    "voyage",
    "jina",
    "tei",
)
PROVIDERS: dict[str, Provider] = {
    name: import_module(f"{__name__}.{name.replace('-', '_')}").PROVIDER for name in _NAMES
}
