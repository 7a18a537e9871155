"""The report's statistics, against reference implementations and simulated equal agents."""

import itertools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rliable import library, metrics
from statsmodels.stats.multitest import multipletests
from statsmodels.stats.weightstats import CompareMeans, DescrStatsW, ttest_ind

from pocketdqn.report.statistics import (
    SIGNIFICANCE_LEVEL,
    apply_holm_correction,
    compute_bootstrap_interval,
    compute_difference_interval,
    compute_holm_levels,
    compute_iqm,
    compute_mean,
    compute_median,
    compute_p_value,
    compute_profile,
    compute_t_interval,
)

TRIAL_COUNT = 3_000
SAMPLING_MARGIN = 2.5 * np.sqrt(SIGNIFICANCE_LEVEL / TRIAL_COUNT)  # about 2.5 standard errors of the simulated rate
SCORE_DISTRIBUTIONS = {
    "normal": lambda rng, size: rng.normal(size=size),
    "lognormal": lambda rng, size: rng.lognormal(size=size),
    "bimodal": lambda rng, size: rng.choice([-21, 19], size) + rng.normal(size=size),
    "skewed bimodal": lambda rng, size: rng.choice([-21, 19], size, p=[0.2, 0.8]) + rng.normal(size=size),
    "discrete": lambda rng, size: rng.choice([20.0, 21.0], size),
}


@given(st.integers(0, 999), st.integers(2, 8))
def test_t_interval_matches_statsmodels(seed, seed_count):
    values = np.random.default_rng(seed).normal(size=seed_count)
    assert compute_t_interval(values) == pytest.approx(DescrStatsW(values).tconfint_mean())


@given(st.integers(0, 999), st.integers(3, 8), st.integers(3, 8))
def test_p_value_is_maximum_of_welch_and_student(seed, first_count, second_count):
    rng = np.random.default_rng(seed)
    first = rng.normal(size=first_count)
    second = rng.normal(1, 2, second_count)
    expected = max(ttest_ind(first, second, usevar=variance)[1] for variance in ("pooled", "unequal"))
    assert compute_p_value(first, second) == pytest.approx(expected)


@given(st.integers(0, 999), st.integers(3, 8), st.integers(3, 8))
def test_difference_interval_is_wider_of_welch_and_student(seed, first_count, second_count):
    rng = np.random.default_rng(seed)
    first = rng.normal(size=first_count)
    second = rng.normal(1, 2, second_count)
    comparison = CompareMeans.from_data(first, second)
    expected = min(comparison.tconfint_diff(usevar=variance) for variance in ("pooled", "unequal"))
    assert compute_difference_interval(first, second, SIGNIFICANCE_LEVEL) == pytest.approx(expected)


@given(st.integers(0, 999))
def test_difference_interval_excludes_zero_exactly_if_significant_after_holm(seed):
    rng = np.random.default_rng(seed)
    agents = [rng.normal(mean, size=rng.integers(3, 7)) for mean in (6, 3, 2, 0)]
    pairs = list(itertools.combinations(agents, 2))
    p_values = np.array([compute_p_value(*pair) for pair in pairs])
    levels = compute_holm_levels(p_values)
    intervals = [compute_difference_interval(*pair, level) for pair, level in zip(pairs, levels, strict=True)]
    expected = apply_holm_correction(p_values) < SIGNIFICANCE_LEVEL
    assert [low * high > 0 for low, high in intervals] == expected.tolist()


def test_holm_correction_matches_statsmodels():
    p_values = np.random.default_rng(0).random(9) ** 3
    assert apply_holm_correction(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])


@pytest.mark.parametrize("shape", [(3, 6), (10, 4), (1, 26)])
@pytest.mark.parametrize(
    ("statistic", "reference"),
    [
        (compute_iqm, metrics.aggregate_iqm),
        (compute_median, metrics.aggregate_median),
        (compute_mean, metrics.aggregate_mean),
    ],
)
def test_aggregate_and_interval_match_rliable(shape, statistic, reference):
    scores = np.random.default_rng(1).lognormal(size=shape)
    np.random.seed(0)
    estimates, intervals = library.get_interval_estimates(
        {"agent": scores}, lambda sample: np.array([reference(sample)]), task_bootstrap=shape[0] == 1, reps=3000
    )
    low, high = intervals["agent"][:, 0]
    assert statistic(scores) == pytest.approx(estimates["agent"][0])
    assert compute_bootstrap_interval(scores, statistic) == pytest.approx((low, high), abs=0.06 * (high - low))


def test_profile_matches_rliable():
    scores = np.random.default_rng(1).lognormal(size=(3, 6))
    thresholds = np.linspace(0, 3, 7)
    assert compute_profile(scores, thresholds).mean(axis=0) == pytest.approx(
        library.score_distributions(scores, thresholds)
    )


@pytest.mark.parametrize("distribution", SCORE_DISTRIBUTIONS)
@pytest.mark.parametrize("seed_counts", [(3, 3), (4, 4), (5, 5), (3, 10), (10, 10)], ids=str)
def test_p_value_controls_false_positive_rate(distribution, seed_counts):
    rng = np.random.default_rng(0)
    first, second = (SCORE_DISTRIBUTIONS[distribution](rng, (TRIAL_COUNT, count)) for count in seed_counts)
    assert np.mean(compute_p_value(first, second) < SIGNIFICANCE_LEVEL) <= SIGNIFICANCE_LEVEL + SAMPLING_MARGIN


def test_holm_correction_controls_family_wise_error_rate():
    agents = np.random.default_rng(0).normal(size=(TRIAL_COUNT, 4, 3)).swapaxes(0, 1)
    p_values = np.column_stack([compute_p_value(*pair) for pair in itertools.combinations(agents, 2)])
    assert (
        np.mean([apply_holm_correction(trial).min() < SIGNIFICANCE_LEVEL for trial in p_values]) <= SIGNIFICANCE_LEVEL
    )


def test_p_value_detects_large_effect():
    first, second = np.random.default_rng(0).normal(size=(2, 300, 5))
    assert np.mean(compute_p_value(first + 3, second) < SIGNIFICANCE_LEVEL) > 0.9


@pytest.mark.parametrize("seed_count", [1, 2])
def test_p_value_is_one_below_min_seeds(seed_count):
    assert compute_p_value(np.full(seed_count, 1e6), np.arange(5.0)) == 1


def test_p_value_is_one_for_equal_constant_scores():
    assert compute_p_value(np.full(3, 21.0), np.full(3, 21.0)) == 1


def test_p_value_is_small_for_different_constant_scores():
    assert compute_p_value(np.full(3, 21.0), np.full(3, -21.0)) < 0.001


def test_intervals_are_none_for_one_seed():
    assert compute_t_interval(np.ones(1)) is None
    assert compute_bootstrap_interval(np.ones((1, 4)), compute_iqm) is None
