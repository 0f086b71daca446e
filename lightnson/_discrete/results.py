"""What inference returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightnson.backends.arrays import Array

from .names import Names, required


class Solution(NamedTuple):
    """Marginals, as the methods give them."""

    probabilities: Array  # like `Flat.unary`
    log_z: float
    converged: bool
    method: str
    factor: Callable[[int], Array]  # for a factor of `Flat`
    bounds: tuple[float, float] | None = None  # on log Z, unless that is exact

    @property
    def exact(self) -> bool:
        """Whether the marginals and log Z are exact."""
        return self.method not in ("loopy", "mini_buckets")


@dataclass(frozen=True, eq=False)
class Marginals:
    """The result of `FactorGraph.marginals`.

    Attributes:
        variables: ``variables[v][state]`` is p(y_v = state | evidence). It is an array (V, K), with
            a grid's axes in place of V; or a list, where the variables differ in their states.
        log_z: The log of Σ exp(-energy) over the labelings that agree with the evidence.
        exact: False if all this is approximate.
        converged: Whether loopy marginals had stopped changing, or the particles' runs agree.
        method: The method that was used: "tree", "junction_tree", "conditioning", "mini_buckets"
            or "loopy".
    """

    variables: Any = field(repr=False)
    log_z: float
    exact: bool
    converged: bool
    method: str
    _factor: Callable[[int], NDArray[np.float64]] = field(repr=False)
    _bounds: tuple[float, float] | None = field(default=None, repr=False)
    _names: Names | None = field(default=None, repr=False)

    @property
    def log_z_bounds(self) -> tuple[float, float]:
        """The true log Z lies between these. They are equal where it is exact, and may be infinite.

        A lower bound that comes from particles is wrong with a chance below one in a billion.
        """
        return self._bounds or ((self.log_z, self.log_z) if self.exact else (-np.inf, np.inf))

    def by_name(self) -> dict[str, dict[str, float]]:
        """Return the marginals of a graph with names, as ``{variable: {state: probability}}``."""
        pairs = zip(required(self._names).items(), self.variables, strict=True)
        return {name: dict(zip(states, p.tolist(), strict=True)) for (name, states), p in pairs}

    def factor(self, i: int) -> NDArray[np.float64]:
        """Compute the joint marginal of factor i's variables, with an axis for each."""
        return self._factor(i)


@dataclass(frozen=True, eq=False)
class Labeling:
    """The result of `FactorGraph.map`.

    Attributes:
        labels: A state for each variable: (V,), or with a grid's shape.
        energy: The energy of these labels.
        lower_bound: No labeling that agrees with the evidence has less energy.
        exact: Whether the labels are proved to be optimal.
        method: The method that was used: "tree", "graph_cut", "junction_tree", "conditioning",
            "trws", "expansion" or "mini_buckets".
    """

    labels: NDArray[np.int64] = field(repr=False)
    energy: float
    lower_bound: float
    exact: bool
    method: str
    _names: Names | None = field(default=None, repr=False)

    def by_name(self) -> dict[str, str]:
        """Return the labels of a graph with names, as ``{variable: state}``."""
        pairs = zip(required(self._names).items(), self.labels, strict=True)
        return {name: states[label] for (name, states), label in pairs}
