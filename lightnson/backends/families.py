"""The one-dimensional kernels κ: log density, score, CDF, quantile and tails, in NumPy."""

import math
from abc import ABC, abstractmethod

import numpy as np

from .arrays import Array

# Compiled code branches on these: Numba never caches a kernel that is handed a function.
GAUSSIAN, STUDENT_T, LAPLACE, LOGISTIC = range(4)

# Where the log tail changes by less than this over a range, a difference of tails would lose its
# digits, and the density at the middle gives the mass.
NARROW_SINGLE = 1e-2
NARROW_DOUBLE = 1e-5


class Family(ABC):
    """A density on the real line that is symmetric about zero."""

    code: int
    variance: float

    @abstractmethod
    def log_density(self, u: Array) -> Array:
        """Return log κ(u)."""

    @abstractmethod
    def score(self, u: Array) -> Array:
        """Return d log κ(u) / du."""

    @abstractmethod
    def cdf(self, u: Array) -> Array:
        """Return the mass below u."""

    @abstractmethod
    def quantile(self, p: Array) -> Array:
        """Return the u with mass p below it, for 0 < p < 1."""

    @abstractmethod
    def draw(self, rng: "np.random.Generator", shape: tuple[int, ...]) -> Array:
        """Return independent draws."""

    @abstractmethod
    def log_tail(self, u: Array) -> Array:
        """Return the log of the mass above u >= 0, with all its digits however far out."""

    @abstractmethod
    def from_log_tail(self, log_tail: Array) -> Array:
        """Undo `log_tail`."""

    def log_above(self, u: Array) -> Array:
        """Return the log of the mass above any finite u."""
        tail = self.log_tail(np.abs(u))
        return np.where(u < 0, np.log1p(-np.exp(tail)), tail)

    def log_mass(self, low: Array, high: Array, width: Array) -> Array:
        """Return the log of the mass between finite ends, whose distance is `width`."""
        upper = low + high > 0  # the difference is taken in the nearer tail
        near = self.log_above(np.where(upper, low, -high))
        gap = near - self.log_above(np.where(upper, high, -low))
        by_tails = near + np.log(-np.expm1(-np.maximum(gap, NARROW_DOUBLE)))
        by_middle = self.log_density((low + high) / 2) + np.log(np.maximum(width, 1e-300))
        return np.where(gap < NARROW_DOUBLE, by_middle, by_tails)

    def confine(self, draws: Array, low: Array, high: Array) -> Array:
        """Turn draws from κ into draws from κ between finite ends, at the same levels."""
        mass = self.log_mass(low, high, high - low)
        above = np.logaddexp(self.log_above(high), self.log_above(draws) + mass)
        below = np.logaddexp(self.log_above(-low), self.log_above(-draws) + mass)
        size = self.from_log_tail(np.minimum(np.minimum(above, below), -math.log(2)))
        return np.clip(np.where(above < below, size, -size), low, high)


class _Gaussian(Family):
    code = GAUSSIAN
    variance = 1.0

    def log_density(self, u: Array) -> Array:
        return -0.5 * u * u - 0.5 * math.log(2 * math.pi)

    def score(self, u: Array) -> Array:
        return -u

    def cdf(self, u: Array) -> Array:
        from scipy.special import ndtr

        return ndtr(u)

    def quantile(self, p: Array) -> Array:
        from scipy.special import ndtri

        return ndtri(p)

    def draw(self, rng: "np.random.Generator", shape: tuple[int, ...]) -> Array:
        return rng.standard_normal(shape)

    def log_tail(self, u: Array) -> Array:
        from scipy.special import log_ndtr

        return log_ndtr(-u)

    def from_log_tail(self, log_tail: Array) -> Array:
        from scipy.special import ndtri_exp

        return -ndtri_exp(log_tail)


class _StudentT(Family):
    """Four degrees of freedom: a finite variance, and closed forms for CDF and quantile."""

    code = STUDENT_T
    variance = 2.0

    def log_density(self, u: Array) -> Array:
        return math.log(3 / 8) - 2.5 * np.log1p(0.25 * u * u)

    def score(self, u: Array) -> Array:
        return -5 * u / (4 + u * u)

    def cdf(self, u: Array) -> Array:
        sine = np.sin(np.arctan(0.5 * u))
        return 0.5 + 0.25 * sine * (3 - sine * sine)

    def quantile(self, p: Array) -> Array:
        # The root of the CDF's cubic, with 1 - sine² written so that the tails keep their digits.
        angle = 2 / 3 * np.arcsin(np.sqrt(np.minimum(p, 1 - p)))
        gap = 4 * np.sin(0.5 * angle) * np.cos(math.pi / 6 - 0.5 * angle)  # 1 - |sine|
        return np.copysign(2 * (1 - gap) / np.sqrt(gap * (2 - gap)), p - 0.5)

    def draw(self, rng: "np.random.Generator", shape: tuple[int, ...]) -> Array:
        half_chi_square = rng.standard_exponential(shape) + rng.standard_exponential(shape)
        return rng.standard_normal(shape) * np.sqrt(2 / half_chi_square)

    def log_tail(self, u: Array) -> Array:
        root = np.hypot(u, 2)
        gap = 4 / (root * (root + u))  # 1 - sine
        return 2 * np.log(gap) + np.log((3 - gap) / 4)

    def from_log_tail(self, log_tail: Array) -> Array:
        return -self.quantile(np.exp(log_tail))


class _Laplace(Family):
    code = LAPLACE
    variance = 2.0

    def log_density(self, u: Array) -> Array:
        return -np.abs(u) - math.log(2)

    def score(self, u: Array) -> Array:
        return -np.sign(u)

    def cdf(self, u: Array) -> Array:
        tail = 0.5 * np.exp(-np.abs(u))
        return np.where(u < 0, tail, 1 - tail)

    def quantile(self, p: Array) -> Array:
        return np.copysign(np.log(2 * np.minimum(p, 1 - p)), p - 0.5)

    def draw(self, rng: "np.random.Generator", shape: tuple[int, ...]) -> Array:
        return rng.laplace(size=shape)

    def log_tail(self, u: Array) -> Array:
        return -u - math.log(2)

    def from_log_tail(self, log_tail: Array) -> Array:
        return -log_tail - math.log(2)


class _Logistic(Family):
    code = LOGISTIC
    variance = math.pi**2 / 3

    def log_density(self, u: Array) -> Array:
        return -np.abs(u) - 2 * np.log1p(np.exp(-np.abs(u)))

    def score(self, u: Array) -> Array:
        return -np.tanh(0.5 * u)

    def cdf(self, u: Array) -> Array:
        return 0.5 + 0.5 * np.tanh(0.5 * u)

    def quantile(self, p: Array) -> Array:
        return np.log(p) - np.log1p(-p)

    def draw(self, rng: "np.random.Generator", shape: tuple[int, ...]) -> Array:
        return rng.logistic(size=shape)

    def log_tail(self, u: Array) -> Array:
        return -u - np.log1p(np.exp(-u))

    def from_log_tail(self, log_tail: Array) -> Array:
        return np.log1p(-np.exp(log_tail)) - log_tail


FAMILIES: dict[str, Family] = {
    "gaussian": _Gaussian(),
    "student_t": _StudentT(),
    "laplace": _Laplace(),
    "logistic": _Logistic(),
}
