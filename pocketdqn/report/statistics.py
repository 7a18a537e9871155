"""Statistics over seeds. The sampling unit is a run, because its episodes are not independent trials of a method."""

from collections.abc import Callable

import numpy as np
from scipy import stats

SIGNIFICANCE_LEVEL = 0.05
MIN_SEEDS = 3  # with 2, equal agents with bimodal scores have a false positive rate of 1/8
MIN_STD = 1e-6  # keeps the t statistic finite when all seeds have the same score
RESAMPLE_COUNT = 5_000
MIN_RESAMPLED_GAMES = 8


def compute_t_interval(values: np.ndarray) -> tuple[float, float] | None:
    """Return Student's 95% confidence interval for the mean, or None for fewer than 2 values."""
    if len(values) < 2:
        return None
    margin = stats.t.isf(SIGNIFICANCE_LEVEL / 2, len(values) - 1) * stats.sem(values)
    return values.mean() - margin, values.mean() + margin


def compute_p_value(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Return the larger two-sided p-value of Welch's and Student's t-tests over the last axis.

    Welch's test is too liberal if a small sample underestimates its variance, and Student's if the variances differ.
    """
    if min(first.shape[-1], second.shape[-1]) < MIN_SEEDS:
        return np.ones(first.shape[:-1])
    summaries = [(x.mean(-1), x.std(-1, ddof=1).clip(min=MIN_STD), x.shape[-1]) for x in (first, second)]
    welch = stats.ttest_ind_from_stats(*summaries[0], *summaries[1], equal_var=False)
    student = stats.ttest_ind_from_stats(*summaries[0], *summaries[1], equal_var=True)
    return np.maximum(welch.pvalue, student.pvalue)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return adjusted p-values that control the family-wise error rate (Holm 1979)."""
    order = np.argsort(p_values)
    adjusted = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted[np.argsort(order)].clip(max=1)


def compute_holm_levels(p_values: np.ndarray) -> np.ndarray:
    """Return a significance level per test, such that p < level exactly if Holm's procedure rejects it.

    The tests that it does not reject all get the level of the step at which it stopped.
    """
    ranks = np.argsort(np.argsort(p_values))
    rejected_count = np.sum(apply_holm_correction(p_values) < SIGNIFICANCE_LEVEL)
    return SIGNIFICANCE_LEVEL / (len(p_values) - np.minimum(ranks, rejected_count))


def compute_difference_interval(first: np.ndarray, second: np.ndarray, level: float) -> tuple[float, float] | None:
    """Return the wider of Welch's and Student's intervals for mean(first) - mean(second), or None below MIN_SEEDS.

    It excludes 0 exactly if `compute_p_value` is below the significance `level`.
    """
    counts = np.array([len(first), len(second)])
    if counts.min() < MIN_SEEDS:
        return None
    variances = np.array([first.std(ddof=1), second.std(ddof=1)]).clip(min=MIN_STD) ** 2
    squared_errors = variances / counts
    welch_degrees = squared_errors.sum() ** 2 / np.sum(squared_errors**2 / (counts - 1))
    welch_margin = stats.t.isf(level / 2, welch_degrees) * np.sqrt(squared_errors.sum())
    pooled_variance = np.average(variances, weights=counts - 1)
    student_margin = stats.t.isf(level / 2, counts.sum() - 2) * np.sqrt(np.sum(pooled_variance / counts))
    margin = max(welch_margin, student_margin)
    difference = first.mean() - second.mean()
    return difference - margin, difference + margin


def compute_iqm(scores: np.ndarray) -> np.ndarray:
    """Return the interquartile mean of (..., seeds, games) scores over the last two axes."""
    return stats.trim_mean(scores.reshape(*scores.shape[:-2], -1), 0.25, axis=-1)


def compute_mean(scores: np.ndarray) -> np.ndarray:
    return scores.mean(axis=(-2, -1))


def compute_median(scores: np.ndarray) -> np.ndarray:
    """Return the median over games of each game's mean over seeds."""
    return np.median(scores.mean(axis=-2), axis=-1)


def compute_profile(scores: np.ndarray, thresholds: np.ndarray) -> np.ndarray:
    """Return, per seed and threshold, the fraction of games with a score above the threshold."""
    return (scores[:, :, None] > thresholds).mean(axis=1)


def compute_bootstrap_interval(
    scores: np.ndarray, statistic: Callable[[np.ndarray], np.ndarray]
) -> tuple[float, float] | None:
    """Return the 95% interval of `statistic` on (seeds, games) scores, as in Agarwal et al. 2021.

    The bootstrap resamples each game's seeds. With one seed it resamples the games, if there are MIN_RESAMPLED_GAMES.
    """
    seed_count, game_count = scores.shape
    if seed_count == 1 and game_count < MIN_RESAMPLED_GAMES:
        return None
    rng = np.random.default_rng(0)
    shape = (RESAMPLE_COUNT, seed_count, game_count)
    seed_indices = rng.integers(seed_count, size=shape)
    game_indices = rng.integers(game_count, size=shape) if seed_count == 1 else np.arange(game_count)
    quantiles = [SIGNIFICANCE_LEVEL / 2, 1 - SIGNIFICANCE_LEVEL / 2]
    return tuple(np.quantile(statistic(scores[seed_indices, game_indices]), quantiles))
