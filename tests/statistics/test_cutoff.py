"""The cut-off's fit against exhaustive search, and its recall and interval by simulation."""

import math
from fractions import Fraction

import numpy as np
import pytest

from benchmarks.cutoff import load_rankings, simulate_samples
from harness.statistics.cutoff import (
    FOLD_COUNT,
    Rankings,
    Rule,
    assign_folds,
    count_required_queries,
    cross_validate,
)


def create_rankings(generator, query_count, depth=6, digits=1):
    """Rankings with tied scores, documents without a score, and different lengths."""
    shape = query_count, depth
    is_relevant = generator.random(shape) < 0.25
    scores = (is_relevant + generator.normal(0, 0.5, shape)).round(digits)
    scores += generator.integers(0, 2) * generator.integers(0, 5, (query_count, 1))
    order = np.argsort(-scores, axis=1)
    scores, is_relevant = (np.take_along_axis(a, order, 1) for a in (scores, is_relevant))
    lengths = generator.integers(depth // 2, depth + 1, query_count)
    is_padding = np.arange(depth) >= lengths[:, None]
    scores[is_padding | (generator.random(shape) < 0.05)] = -np.inf
    is_relevant &= ~is_padding
    return Rankings(scores, is_relevant / is_relevant.sum(1, keepdims=True).clip(1), lengths)


def count_by_definition(kind, value, scores):
    if kind == "top_k":
        return min(int(value), len(scores))
    threshold = value if kind == "score" else max(scores) - value
    ranks = [rank for rank, s in enumerate(scores, 1) if s > -math.inf and s >= threshold]
    return max(ranks, default=0)


@pytest.mark.parametrize("seed", range(25))
def test_fitted_rule_keeps_as_few_as_exhaustive_search(seed):
    rankings = create_rankings(np.random.default_rng(seed), 30)
    rows = [row[:n].tolist() for row, n in zip(rankings.scores, rankings.lengths, strict=True)]

    def count_total(kind, value):
        """Returns infinity for a rule that misses the conformal bound."""
        counts = [count_by_definition(kind, value, row) for row in rows]
        recalls = [
            Fraction(int(np.count_nonzero(gains[:count])), int(np.count_nonzero(gains)))
            for gains, count in zip(rankings.gains, counts, strict=True)
            if gains.any()
        ]
        return sum(counts) if sum(recalls) >= Fraction(4, 5) * (len(recalls) + 1) else math.inf

    rules = {("top_k", k) for k in range(7)} | {("score", s) for row in rows for s in row}
    rules |= {("gap", round(max(row) - s, 6) + 1e-9) for row in rows for s in row if s > -math.inf}

    rule = rankings.fit_rule(np.ones(30, bool), 0.8, np.full(30, -1))

    assert count_total(*rule) == min(count_total(*other) for other in rules)
    assert rankings.count_kept(rule).tolist() == [count_by_definition(*rule, row) for row in rows]


def test_top_k_wins_when_scores_tie():
    rankings = Rankings(np.ones((20, 5)), np.eye(5)[[1] * 20], np.full(20, 5))
    assert cross_validate(rankings, np.arange(20) % FOLD_COUNT, 0.9)[0] == Rule("top_k", 2)


def test_held_out_query_does_not_influence_its_rule():
    rankings = Rankings(np.ones((12, 5)), np.eye(5)[[4] + [0] * 11], np.full(12, 5))
    *_, kept_counts = cross_validate(rankings, np.arange(12) % FOLD_COUNT, 0.9)
    assert kept_counts[:2].tolist() == [1, 5]


@pytest.mark.parametrize(("min_recall", "count"), [(0.5, 2), (0.8, 5), (0.9, 12), (0.99, 124)])
def test_required_count_is_the_least_at_which_every_fold_reaches_the_target(min_recall, count):
    def can_reach(size):
        texts = [f"query {index}" for index in range(size + 7)]
        folds = assign_folds(texts, 0, "cutoff", texts[:size])[:size]
        training_count = size - int(np.bincount(folds).max())
        return Fraction(training_count, training_count + 1) >= Fraction(str(min_recall))

    assert count_required_queries(min_recall) == count
    assert (can_reach(count), can_reach(count - 1)) == (True, False)


def test_simulated_samples_reach_the_recall_and_cover_it():
    generator = np.random.default_rng(0)
    population = create_rankings(generator, 2000, depth=12, digits=3)
    recall, coverage = simulate_samples(population, 60, 200, generator)
    assert 0.89 < recall < 0.93
    assert coverage >= 0.93


def test_recorded_reranker_keeps_a_third_of_what_bm25_needs(public_data):
    systems = load_rankings(public_data / "recorded-rerankers/fiqa")
    kept = {}
    for name in ("bm25", "jev-score-batch", "cohere-pro"):
        rankings = systems[name]
        *_, counts = cross_validate(rankings, np.arange(len(rankings.lengths)) % FOLD_COUNT, 0.9)
        assert rankings.compute_recalls(counts)[rankings.has_relevant].mean() >= 0.88
        kept[name] = counts.mean()
    assert max(kept["jev-score-batch"], kept["cohere-pro"]) < kept["bm25"] / 3
