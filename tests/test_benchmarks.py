"""The benchmarks' scores of draws, against the closed forms for normal distributions."""

import numpy as np
import pytest
from scipy import stats

from benchmarks.comparison.scoring import DRAWS, score_draws


@pytest.mark.parametrize("truth", [0.5, -2.0])
def test_crps_and_error_are_unbiased_with_only_four_draws(truth):
    draws = np.random.default_rng(0).normal(size=(4, 100_000, 2))
    scores = score_draws(draws, np.full(draws.shape[1:], truth))
    mean_distance = truth * (2 * stats.norm.cdf(truth) - 1) + 2 * stats.norm.pdf(truth)
    assert scores["crps"] == pytest.approx(mean_distance - 1 / np.sqrt(np.pi), abs=0.005)
    assert scores["error"] == pytest.approx(abs(truth), abs=0.005)


def test_draws_of_the_true_distribution_cover_nine_in_ten():
    values = np.random.default_rng(0).normal(size=(1 + DRAWS, 20_000, 2))
    scores = score_draws(values[1:], values[0])
    assert scores["coverage"] == pytest.approx(0.9, abs=0.005)
