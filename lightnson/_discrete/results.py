"""What inference returns."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class Marginals:
    """The result of `FactorGraph.marginals`.

    Attributes:
        variables: ``variables[v][state]`` is p(y_v = state | evidence). It is an array (V, K), or
            (H, W, K) for a grid; or a list, where the variables differ in their number of states.
        log_z: The log of Σ exp(-energy) over the labelings that agree with the evidence. Loopy
            propagation gives the Bethe approximation.
        exact: False if all this is approximate.
        converged: Whether the marginals had stopped changing.
        method: The method that was used: "tree", "junction_tree" or "loopy".
    """

    variables: Any = field(repr=False)
    log_z: float
    exact: bool
    converged: bool
    method: str
    _factor: Callable[[int], NDArray[np.float64]] = field(repr=False)

    def factor(self, i: int) -> NDArray[np.float64]:
        """Compute the joint marginal of factor i's variables, with an axis for each."""
        return self._factor(i)


@dataclass(frozen=True, eq=False)
class Labeling:
    """The result of `FactorGraph.map`.

    Attributes:
        labels: A state for each variable: (V,), or (H, W) for a grid.
        energy: The energy of these labels.
        lower_bound: No labeling that agrees with the evidence has less energy.
        exact: Whether the labels are proved to be optimal.
        method: The method that was used: "tree", "graph_cut", "junction_tree" or "trws".
    """

    labels: NDArray[np.int64] = field(repr=False)
    energy: float
    lower_bound: float
    exact: bool
    method: str
