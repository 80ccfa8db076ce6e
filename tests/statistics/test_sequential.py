"""Sequential bounds against oracles, and their error rates in simulation."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.decision import DISTRIBUTIONS, MIN_GAIN, simulate_ship_rate
from harness.statistics.looks import get_alpha_share, plan_looks
from harness.statistics.rates import compute_rate_interval
from harness.statistics.sequential import MeanEstimate, estimate_required_count


@pytest.mark.parametrize("side", [-1, 1])
def test_guarded_bound_is_students_bound_with_one_worst_observation(side):
    values = np.random.default_rng(0).uniform(-0.2, 0.4, 25)
    interval = stats.ttest_1samp([*values, side], 0).confidence_interval(0.99)
    bound = MeanEstimate.from_values(values).compute_guarded_bound(side, 0.01)
    assert bound == pytest.approx(interval[side > 0])


@pytest.mark.parametrize("successes", [0, 3, 40])
def test_rate_interval_is_exact(successes):
    expected = stats.binomtest(successes, 40).proportion_ci(0.95, "exact")
    assert compute_rate_interval(successes, 40, 0.05) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("total", [1, 30, 45, 1667, 100_000])
@pytest.mark.parametrize("multiple", [1, 16, 64])
def test_looks_spend_the_error_rate_once_and_the_last_keeps_half(total, multiple):
    looks = plan_looks(total, multiple)
    shares = [get_alpha_share(looks, count) for count in looks]
    assert (looks[-1], looks) == (total, sorted(set(looks)))
    assert sum(shares) == pytest.approx(1)
    assert shares[-1] >= 0.5
    assert looks[0] <= 60


@pytest.mark.parametrize("name", DISTRIBUTIONS)
def test_simulated_gain_of_min_gain_ships_in_at_most_five_percent(name):
    sampler = DISTRIBUTIONS[name]
    assert sampler(np.random.default_rng(0), 10**6).mean() == pytest.approx(MIN_GAIN, abs=1e-3)
    assert simulate_ship_rate(sampler, 500, 300) <= 0.05


def test_simulated_required_count_settles_four_times_in_five():
    count = estimate_required_count(MeanEstimate(0.04, 0.2**2, 50), MIN_GAIN, 0.05)
    samples = np.random.default_rng(0).normal(0.04, 0.2, (1000, count))
    bounds = [MeanEstimate.from_values(row).compute_guarded_bound(-1, 0.05) for row in samples]
    assert np.mean(np.array(bounds) > MIN_GAIN) == pytest.approx(0.8, abs=0.05)
