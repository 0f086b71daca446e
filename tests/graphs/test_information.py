"""The estimate of mutual information, against distributions for which it is known."""

import numpy as np
import pytest
from scipy import stats

import lightnson as ln
from lightnson._graphs.chow_liu import Dependence

N = 8000


def information(a, b):
    matrix = Dependence(np.column_stack([a, b])).information
    assert matrix[0, 1] == pytest.approx(matrix[1, 0])
    return matrix[0, 1]


@pytest.mark.parametrize("correlation", [0.0, 0.3, -0.6, 0.9, 0.999])
def test_a_gaussian_pair(correlation):
    a, noise = np.random.default_rng(0).normal(size=(2, N))
    b = correlation * a + np.sqrt(1 - correlation**2) * noise
    truth = -0.5 * np.log(1 - correlation**2)
    # Without the correction for few counts, an independent pair would get 0.014.
    assert information(a, b) == pytest.approx(truth, rel=0.05, abs=0.005)
    assert information(np.exp(a), -(b**3)) == pytest.approx(information(a, b), abs=1e-3)


def test_four_squares_with_no_correlation():
    """The pair is uniform on one square in each row and column of a 4 × 4 board."""
    rng = np.random.default_rng(0)
    column = np.arange(N) % 4
    a = column + rng.random(N)
    b = np.array([1, 3, 0, 2])[column] + rng.random(N)
    assert abs(stats.spearmanr(a, b).statistic) < 0.02
    assert information(a, b) == pytest.approx(np.log(4), abs=0.01)


def test_tied_values():
    """b tells whether a is at an end of its range, which is one bit."""
    a = np.arange(N) % 4
    assert information(a, np.isin(a, [0, 3])) == pytest.approx(np.log(2), abs=1e-3)


def test_a_noisy_parabola_is_bounded_from_below():
    """I = H(b) - H(noise), and the density of b is an average over the quantiles of a."""
    a, noise = np.random.default_rng(0).normal(size=(2, N))
    grid, step = np.linspace(-6, 22, 561, retstep=True)
    squares = stats.norm.ppf((np.arange(4000) + 0.5) / 4000) ** 2
    density = stats.norm.pdf(grid[:, None] - squares).mean(axis=1)
    truth = -step * density @ np.log(density) - stats.norm.entropy()
    assert 0.7 * truth < information(a, a**2 + noise) < truth


def test_an_empty_column_beside_a_category_gives_no_warning():
    y = {"kind": ["a", "b"] * 10, "empty": np.full(20, np.nan), "size": np.arange(20.0)}
    assert len(ln.learn_graph(y).edges) == 2
