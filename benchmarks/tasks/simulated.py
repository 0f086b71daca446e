"""Simulated tasks, each of a kind on which density models are known to go wrong."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

Pair = tuple[NDArray[np.float64], NDArray[np.float64]]


def skewed(n: int, rng: np.random.Generator) -> Pair:
    """A log-normal price, an overdispersed count of sales, and a cost that follows both."""
    x = rng.normal(size=(n, 6))
    x[:, 5] = np.exp(x[:, 5])
    spread = 0.3 + 0.3 * (x[:, 2] > 0)
    log_price = 0.8 * x[:, 0] + 0.4 * np.sin(2 * x[:, 1]) + spread * rng.normal(size=n)
    demand = np.exp(1.5 - 0.6 * log_price + 0.5 * x[:, 3]) * rng.gamma(3, 1 / 3, n)
    sales = rng.poisson(demand) + rng.random(n)
    cost = np.sqrt(sales * (1 + x[:, 5])) * rng.gamma(4, 25, n)
    return x, np.column_stack([1000 * np.exp(log_price), sales, cost])


def moons(n: int, rng: np.random.Generator) -> Pair:
    """The two-moons problem of simulation-based inference: two thin crescents."""
    theta = rng.uniform(-1, 1, (n, 2))
    angle, radius = rng.uniform(-np.pi / 2, np.pi / 2, n), rng.normal(0.1, 0.01, n)
    along, across = theta.sum(axis=1) / np.sqrt(2), np.diff(theta)[:, 0] / np.sqrt(2)
    x = [radius * np.cos(angle) + 0.25 - np.abs(along), radius * np.sin(angle) + across]
    return np.column_stack(x), theta


def jumps(n: int, rng: np.random.Generator) -> Pair:
    """Four chained outputs with noise of 0.01, each of which jumps in 2% of the rows."""
    x = rng.uniform(-2, 2, (n, 4))
    smooth = np.sin(x) + 0.3 * x * np.roll(x, 1, axis=1)
    jump = (rng.random((n, 4)) < 0.02) * rng.normal(0, 2, (n, 4))
    return x, np.cumsum(smooth + 0.01 * rng.normal(size=(n, 4)) + jump, axis=1)


def onehot(n: int, rng: np.random.Generator) -> Pair:
    """Ten factors of twenty levels as 200 indicator columns; four of the factors matter."""
    levels = rng.integers(20, size=(n, 10))
    effect = rng.normal(size=(4, 20))[np.arange(4), levels[:, :4]]
    first = effect[:, 0] + effect[:, 1] + 0.5 * rng.normal(size=n)
    second = 0.7 * first + np.exp(0.5 * effect[:, 2] - 1) * rng.normal(size=n)
    third = rng.choice([-1, 1], n) * (1 + np.abs(effect[:, 3])) + 0.4 * rng.normal(size=n)
    return np.eye(20)[levels].reshape(n, -1), np.column_stack([first, second, third])


def curved(n: int, rng: np.random.Generator) -> Pair:
    """Four outputs: uneven noise, a parabola, two branches and a heavy tail."""
    x = rng.normal(size=(n, 8))
    first = np.tanh(x[:, 0] + x[:, 1]) + (0.3 + 0.2 * np.abs(x[:, 2])) * rng.normal(size=n)
    second = first**2 + 0.5 * x[:, 3] + 0.3 * rng.normal(size=n)
    branch = np.where(rng.random(n) < 1 / (1 + np.exp(-2 * x[:, 4])), 1, -1)
    third = branch + 0.3 * x[:, 5] * x[:, 0] + 0.25 * rng.normal(size=n)
    fourth = np.sin(second) - 0.5 * third + 0.2 * rng.standard_t(3, n)
    return x, np.column_stack([first, second, third, fourth])


# name: (simulator, training rows)
SIMULATED: dict[str, tuple[Callable[[int, np.random.Generator], Pair], int]] = {
    "skewed": (skewed, 5_000),
    "moons": (moons, 10_000),
    "jumps": (jumps, 5_000),
    "onehot": (onehot, 3_000),
    "rows200": (curved, 200),
    "rows200k": (curved, 200_000),
}
