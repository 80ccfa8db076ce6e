"""Team-draft interleaving of two rankings. Standard library only, because a service imports it."""

import random
from collections import deque
from collections.abc import Hashable, Iterable
from typing import Literal, NamedTuple

from harness._utils.hashing import create_rng

type Team = Literal["first", "second"]
TEAMS: tuple[Team, Team] = ("first", "second")


class InterleavedDocument[T](NamedTuple):
    document_id: T
    team: Team | None  # None if a click on it is credited to neither ranking


def interleave[T: Hashable](
    first: Iterable[T], second: Iterable[T], seed: object = None
) -> list[InterleavedDocument[T]]:
    """Merges two rankings. In each round both add their best remaining document, in random order.

    The common prefix has no team. Nor has what remains when one ranking runs out, because random
    clicks would otherwise favour the longer one.

    Args:
        first: Document IDs, best first.
        second: Those of the other ranking.
        seed: A value that differs between requests, such as the request ID. Default: random.
    """
    rng = random.Random() if seed is None else create_rng(seed)
    queues = {
        team: deque(dict.fromkeys(ranking))
        for team, ranking in zip(TEAMS, (first, second), strict=True)
    }
    teams: dict[T, Team | None] = {}
    for first_id, second_id in zip(*queues.values(), strict=False):
        if first_id != second_id:
            break
        teams[first_id] = None

    def find_next(team: Team) -> list[T]:
        """Returns the team's best remaining document, in a list that is empty if it has none."""
        queue = queues[team]
        while queue and queue[0] in teams:
            queue.popleft()
        return [queue[0]] if queue else []

    def has_alternative(team: Team) -> bool:
        """Whether the team can pick after the other has taken its best remaining document."""
        best_id = queues[team].popleft()
        next_ids = find_next(team)
        queues[team].appendleft(best_id)
        return bool(next_ids)

    while (first_ids := find_next("first")) and (second_ids := find_next("second")):
        if first_ids == second_ids and not all(map(has_alternative, TEAMS)):
            break
        for team in rng.sample(TEAMS, 2):
            teams[find_next(team)[0]] = team
    for queue in queues.values():
        for document_id in queue:
            teams.setdefault(document_id, None)
    return [InterleavedDocument(*item) for item in teams.items()]
