"""The robust regressions from which training starts."""

import numpy as np
import pytest

from lightnson._head.linear import Regression, robust_ridge
from lightnson._tables.scaling import quantile


@pytest.mark.parametrize("n", [1, 2, 7, 100])
def test_the_quick_quantile_is_numpys(n):
    values = np.random.default_rng(n).normal(size=(3, n))
    levels = np.array([0, 0.1, 0.5, 0.9, 1])
    np.testing.assert_allclose(quantile(values, levels), np.quantile(values, levels, axis=1).T)
    np.testing.assert_allclose(quantile(values[0], 0.5), np.median(values[0]))


@pytest.mark.parametrize("n_features", [5, 700])
def test_each_regression_finds_its_own_slopes_among_outliers(n_features):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(2000, n_features))
    regressions, truths = [], []
    for width in 2, 0, 2, 1:
        own = rng.normal(size=(2000, width))
        slopes = np.zeros(n_features + width)
        slopes[[0, 3, *range(n_features, len(slopes))]] = rng.uniform(1, 2, 2 + width)
        target = np.hstack([design, own]) @ slopes + width + 0.1 * rng.normal(size=2000)
        target[::50] = 1e6
        regressions.append(Regression(target, own))
        truths.append(slopes)
    fits = robust_ridge(design, np.ones(n_features, int), np.ones(2000), regressions, 2)
    for fit, slopes in zip(fits, truths, strict=True):
        np.testing.assert_allclose(fit.slopes, slopes, atol=0.015)
        assert fit.intercept == pytest.approx(len(slopes) - n_features, abs=0.015)
        assert fit.scale == pytest.approx(0.1, rel=0.15)
