"""Exact tests and intervals of rates."""


def compute_threshold_p_value(rate: float, trial_count: int, threshold: float) -> float:
    """The binomial test that the true rate exceeds `threshold`.

    Args:
        rate: The observed rate.
        trial_count: The number of independent trials.
        threshold: The rate under the null hypothesis.
    """
    if rate <= threshold:
        return 1.0
    from scipy.special import betainc

    success_count = rate * trial_count
    return float(betainc(success_count, trial_count - success_count + 1, threshold))


def compute_control_p_value(success_count: int, control_count: int, trial_count: int) -> float:
    """Fisher's test that a treatment succeeds more often than its control.

    Args:
        success_count: The treatment's successes.
        control_count: The control's successes.
        trial_count: The number of trials of each.
    """
    if success_count <= control_count:
        return 1.0
    from scipy.stats import hypergeom

    total_count = success_count + control_count
    return float(hypergeom.sf(success_count - 1, 2 * trial_count, total_count, trial_count))


def compute_rate_interval(successes: float, count: float, alpha: float) -> tuple[float, float]:
    """The Clopper-Pearson interval, which is exact also when no success was observed."""
    from scipy.special import betaincinv

    failures = count - successes
    lower = betaincinv(successes, failures + 1, alpha / 2) if successes else 0
    upper = betaincinv(successes + 1, failures, 1 - alpha / 2) if failures else 1
    return float(lower), float(upper)
