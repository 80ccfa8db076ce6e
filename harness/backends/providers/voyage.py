"""Voyage's rerank API."""

from harness.backends.providers import rerank
from harness.backends.providers.wire import Provider

PROVIDER = Provider(
    {"score": rerank.ROUTE._replace(fixed_fields={"truncation": False})},
    url="https://api.voyageai.com",
    version="/v1",
    key_env="VOYAGE_API_KEY",
    host="api.voyageai.com",
)
