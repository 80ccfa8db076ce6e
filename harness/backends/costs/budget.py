"""The spend cap, and the record of what a session has spent."""

import asyncio
import math
from bisect import bisect_right
from collections.abc import Sequence
from itertools import accumulate

DEFAULT_CAP_USD = 10.0
DEFAULT_UNPRICED_TOKENS = 10_000_000  # for remote backends whose price is unknown


class Budget:
    """Each call first reserves the most that it could cost, so that the limit holds with any number
    in flight. Near the limit calls wait for one another, so that nearly all of it can be used."""

    def __init__(self, limit: float, exhaustion_message: str) -> None:
        self.limit, self.exhaustion_message = limit, exhaustion_message
        self.spent = 0.0
        self.unconfirmed = 0.0  # what calls without a bill may have cost beyond their estimate
        self.is_exhausted = False
        self._reservations: list[float] = []
        self._job_reservations: list[float] = []  # of whole batch jobs
        self._max_observed_cost = 0.0
        self._reservation_settled = asyncio.Event()

    @property
    def remaining(self) -> float:
        """Without subtracting reservations."""
        return self.limit - self.spent - self.unconfirmed

    async def reserve_amount(self, max_cost: float) -> float | None:
        """Returns the reserved amount, or None if it exceeds what remains."""
        while not self.is_exhausted:
            # A server may bill more than `max_cost`, so use only a tenth until one bill is known.
            amount = max(max_cost, self._max_observed_cost)
            remaining = self.remaining - sum(self._job_reservations)
            if self._reservations and not self._max_observed_cost:
                remaining /= 10
            if sum(self._reservations) + amount <= remaining + 1e-12:
                self._reservations.append(amount)
                return amount
            if not await self._wait_for_settlement():
                self.is_exhausted = True
        return None

    def settle_reservation(self, reserved: float, cost: float, *, is_confirmed: bool) -> None:
        self._reservations.remove(reserved)
        self.spent += cost
        self.unconfirmed += 0 if is_confirmed else max(0, reserved - cost)
        self._max_observed_cost = max(self._max_observed_cost, cost)
        self._reservation_settled.set()

    async def count_affordable(self, amounts: Sequence[float]) -> int:
        """How many of the leading `amounts` fit together. Waits while reservations block all."""
        totals = list(accumulate(amounts))
        while True:
            available = self.remaining - sum(self._reservations) - sum(self._job_reservations)
            count = bisect_right(totals, available + 1e-12)
            if count or not await self._wait_for_settlement():
                return count

    def hold_amount(self, amount: float) -> None:
        """Reserves `amount` for a batch job, even beyond the limit: the job may already exist."""
        self._job_reservations.append(amount)

    def release_amount(self, amount: float, *, is_confirmed: bool) -> None:
        self._job_reservations.remove(amount)
        self.unconfirmed += 0 if is_confirmed else amount
        self._reservation_settled.set()

    async def _wait_for_settlement(self) -> bool:
        """False at once if nothing is reserved."""
        if not (self._reservations or self._job_reservations):
            return False
        self._reservation_settled.clear()
        return await self._reservation_settled.wait()


class Spending:
    def __init__(self, max_usd: float = math.inf, max_unpriced_tokens: float = math.inf) -> None:
        self.usd = Budget(max_usd, "max_usd was reached")
        self.tokens = Budget(
            max_unpriced_tokens,
            "max_unpriced_tokens was reached; raise it under [limits], or set a price",
        )
        self.unpriced_calls = 0
        self.declared_usd = 0.0  # what users' functions may have spent, by their declared cost

    def select_budget(self, is_token_limited: bool) -> Budget:
        return self.tokens if is_token_limited else self.usd

    def record_unreserved_cost(self, cost_usd: float | None) -> None:
        """For a call whose price was not known in advance. None: it is still unknown."""
        self.unpriced_calls += cost_usd is None
        self.usd.spent += cost_usd or 0

    def record_declared_cost(self, cost_usd: float | None) -> None:
        """For a call that a user's function may have paid for, outside the cap."""
        self.unpriced_calls += cost_usd is None
        self.declared_usd += cost_usd or 0
