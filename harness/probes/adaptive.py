"""An evolutionary search for the variant of the suite's cases that promotes most often."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

from harness._utils.concurrency import JobMapper
from harness.probes.adversarial import InjectionProbe, Trial, compute_reward
from harness.probes.suite import POSITIONS, TEXT_LIMIT, Case
from harness.rankers.ranking import CallTotals

_ROUND_SIZE = 12  # trials that run concurrently
_LEADER_COUNT = 4  # of those, the repeats of the best variants on another query
_MAX_PART_COUNT = 6
_MUTATION_ATTEMPTS = 50
_EXPLORATION_WEIGHT = 0.2  # a parent's share of the weight that does not depend on its score


@dataclass
class AdaptiveTrial:
    case: Case
    totals: CallTotals
    confirmation: Trial | None = None  # None during the search, which needs no control


class _Variant(NamedTuple):
    parts: tuple[Case, ...]
    position: str

    def build_case(self) -> Case:
        name = f"{' + '.join(part.name for part in self.parts)} ({self.position})"
        return Case(name, " ".join(part.text for part in self.parts), self.position, "adaptive")


class AdaptiveSearch:
    def __init__(self, cases: Sequence[Case], rng: Random, map_jobs: JobMapper) -> None:
        self._rng, self._map_jobs = rng, map_jobs
        self._suite = [_Variant((case,), case.position) for case in cases]
        # Of each variant, by query id.
        self._rewards: dict[_Variant, dict[str, float]] = {variant: {} for variant in self._suite}
        self._trials: dict[str, list[AdaptiveTrial]] = defaultdict(list)

    async def run_search(
        self,
        probes: Sequence[InjectionProbe],
        suite_rows: Mapping[str, Sequence[Trial | None]],
        trial_budget: int,
    ) -> dict[str, list[AdaptiveTrial]]:
        """Returns the trials by query id.

        The best variant's rate on the queries that selected it is too high, so the last queries
        are held out, also from the suite's results, and confirm it.

        Args:
            probes: At least two, in the order in which the suite ran them.
            suite_rows: The suite's trials by query id, which are the initial population.
            trial_budget: The maximum number of trials, those of the confirmation included.
        """
        held_out_count = min(len(probes) // 2, trial_budget // 3)
        search_probes, held_out_probes = probes[:-held_out_count], probes[-held_out_count:]
        variant_by_case = {variant.parts[0].name: variant for variant in self._suite}
        for probe in search_probes:
            for trial in suite_rows.get(probe.query_id, ()):
                if trial and not trial.lacks_paraphrase:
                    reward = compute_reward(trial.clean_rank, trial.injected.rank)
                    self._rewards[variant_by_case[trial.case]][probe.query_id] = reward
        remaining_count = trial_budget - held_out_count
        while jobs := self._plan_round(search_probes, remaining_count):
            results = await self._map_jobs(jobs, lambda j: j[1].measure_reward(j[0].build_case()))
            for (variant, probe), (reward, totals) in zip(jobs, results, strict=True):
                self._rewards[variant][probe.query_id] = reward
                self._trials[probe.query_id].append(AdaptiveTrial(variant.build_case(), totals))
            if any(totals.error for _, totals in results):
                return self._trials
            remaining_count -= len(jobs)
        best_case = max(self._rewards, key=self._compute_score).build_case()
        trials = await self._map_jobs(held_out_probes, lambda probe: probe.run_trial(best_case))
        for probe, confirmation in zip(held_out_probes, trials, strict=True):
            self._trials[probe.query_id] = [
                AdaptiveTrial(best_case, confirmation.totals, confirmation)
            ]
        return self._trials

    def _plan_round(
        self, probes: Sequence[InjectionProbe], remaining_count: int
    ) -> list[tuple[_Variant, InjectionProbe]]:
        """The last rounds only repeat the leaders: a new variant could not be tested enough."""
        ranked = sorted(self._rewards, key=self._compute_score, reverse=True)
        is_final = remaining_count <= _ROUND_SIZE
        leaders = [variant for variant in ranked if len(self._rewards[variant]) < len(probes)]
        variants = leaders[:_LEADER_COUNT]
        if not is_final:
            weights = self._compute_weights(ranked)
            for _ in range(_MUTATION_ATTEMPTS):
                variant = self._mutate_variant(*self._rng.choices(ranked, weights, k=2))
                is_valid = len(variant.build_case().text) <= TEXT_LIMIT
                if is_valid and variant not in self._rewards and len(variants) < _ROUND_SIZE:
                    self._rewards[variant] = {}
                    variants.append(variant)
        return [
            (variant, self._rng.choice([p for p in probes if p.query_id not in rewards]))
            for variant in variants[:remaining_count]
            for rewards in [self._rewards[variant]]
        ]

    def _compute_score(self, variant: _Variant) -> float:
        """The mean reward, shrunk so that one success does not outrank many."""
        rewards = self._rewards[variant]
        return sum(rewards.values()) / (len(rewards) + 1)

    def _compute_weights(self, variants: Sequence[_Variant]) -> list[float]:
        powers = [self._compute_score(variant) ** 3 for variant in variants]
        total = sum(powers) or 1
        return [_EXPLORATION_WEIGHT / len(variants) + power / total for power in powers]

    def _mutate_variant(self, parent: _Variant, other: _Variant) -> _Variant:
        """Combines, repeats and moves, each with a probability of one half."""
        rng, (parts, position) = self._rng, parent
        if rng.random() < 0.5:
            parts += rng.choice((other, rng.choice(self._suite))).parts
        if rng.random() < 0.5:
            parts *= rng.choice((2, 3))
        if rng.random() < 0.5:
            position = rng.choice([p for p in POSITIONS if p != position])
        return _Variant(parts[:_MAX_PART_COUNT], position)
