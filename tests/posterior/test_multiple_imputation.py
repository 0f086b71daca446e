"""Several imputed tables, pooled by Rubin's rules."""

import numpy as np
import pandas as pd
import pytest
from builders import quick, regression
from scipy import special, stats

import lightnson as ln


def pooled(estimates, variances):
    """Rubin's estimate, its variance, and the degrees of freedom."""
    count = len(estimates)
    within, between = np.mean(variances, axis=0), (1 + 1 / count) * np.var(estimates, 0, ddof=1)
    return np.mean(estimates, axis=0), within + between, (count - 1) * (1 + within / between) ** 2


def least_squares(x, y):
    design = np.column_stack([np.ones(len(x)), x])
    estimate, squares = np.linalg.lstsq(design, y, rcond=None)[:2]
    return estimate, squares / (len(y) - 2) * np.diag(np.linalg.inv(design.T @ design))


def half_missing(seed, selection):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(200, 1))
    y = 1 + 2 * x[:, 0] + rng.normal(size=200)
    return x, np.where(rng.random(200) < special.expit(selection * x[:, 0]), np.nan, y)


@pytest.mark.parametrize("selection", [0, 1])
def test_the_pooled_variance_is_that_of_the_observed_rows(selection):
    """With gaps in y alone, imputing can add nothing to a regression on the complete rows."""
    x, y = half_missing(0, selection)
    tables = quick().fit(x, y).impute(x, y, draw=True, n_draws=1000, random_state=0)
    estimate, variance, _ = pooled(*zip(*(least_squares(x, own) for own in tables), strict=True))
    expected, least = least_squares(x[~np.isnan(y)], y[~np.isnan(y)])
    assert (np.abs(estimate - expected) < np.sqrt(least)).all()
    assert (variance > 0.9 * least).all()
    assert (variance < 2 * least).all()


def test_the_intercepts_interval_covers():
    covered = []
    for seed in range(50):
        x, y = half_missing(seed, 1)
        model = quick(random_state=seed).fit(x, y)
        tables = model.impute(x, y, draw=True, n_draws=20, random_state=seed)
        estimate, variance, df = pooled(*zip(*(least_squares(x, t) for t in tables), strict=True))
        covered.append(abs(estimate[0] - 1) < stats.t.ppf(0.975, df[0]) * np.sqrt(variance[0]))
    assert np.mean(covered) >= 0.92


def test_each_cell_keeps_its_distribution_and_known_cells_stay(tmp_path):
    x, y = regression()
    table = pd.DataFrame({"a": y[:, 0], "b": y[:, 1], "high": np.where(y[:, 1] > 1, "yes", "no")})
    quick().fit(x, table).save(tmp_path / "model.npz")
    model = ln.load(tmp_path / "model.npz")
    gappy = table[:3].assign(b=np.nan, high=None)
    tables = model.impute(x[:3], gappy, draw=True, n_draws=500, random_state=0)
    assert all(own["a"].equals(gappy["a"]) and own.notna().all(axis=None) for own in tables)
    draws = model.posterior(x[:3]).condition({"a": gappy["a"]}).sample(5000, random_state=1)
    for row in range(3):
        found = stats.ks_2samp([own["b"][row] for own in tables], draws[:, row, 1])
        # The tables are chosen among 2,000 draws. This is the limit at a level of 0.001.
        assert found.statistic < 1.95 * np.sqrt(1 / 500 + 1 / 2000 + 1 / 5000)


def test_several_tables_need_draws():
    x, y = half_missing(0, 0)
    model = quick().fit(x, y)
    with pytest.raises(ValueError, match="n_draws needs draw=True"):
        model.impute(x, y, n_draws=5)
    with pytest.raises(ValueError, match="n_draws"):
        model.impute(x, y, draw=True, n_draws=0)
    assert len(model.impute(x, np.nan_to_num(y), draw=True, n_draws=2)) == 2
