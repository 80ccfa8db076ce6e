"""The delays between retries. Standard library only, since the testing kit imports it."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass


@dataclass(frozen=True, eq=False)
class RetryPolicy:
    initial_delay_s: float = 0.25  # doubles with each attempt
    max_delay_s: float = 8
    outage_timeout_s: float = 100  # how long a backend may go without any response


_policies = [RetryPolicy()]


def get_retry_policy() -> RetryPolicy:
    return _policies[-1]


@contextmanager
def use_retry_policy(policy: RetryPolicy) -> Iterator[None]:
    """Applies `policy` to every session of this process, until the block ends."""
    _policies.append(policy)
    try:
        yield
    finally:
        _policies.remove(policy)
