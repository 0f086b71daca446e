"""What inference returns."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from lightnson.backends.arrays import Array

from .arguments import Names, required
from .factors import Block

if TYPE_CHECKING:  # it imports Numba
    from .compiled import Compiled


class Source(Protocol):
    """What a method leaves behind, from which the factors' marginals are computed on demand."""

    def factor(self, f: int) -> Array:
        """Return the marginal of a factor of `Flat`, with an axis for each variable."""

    def plain(self) -> tuple[Any, ...]:
        """Return a name, and the arrays that `restored` takes. Pickles hold them for good."""


class Solution(NamedTuple):
    """Marginals, as the methods give them."""

    probabilities: Array  # like `Flat.unary`
    log_z: float
    converged: bool
    method: str
    sources: list[tuple[float, Source]]  # of the factors' marginals, each with its share
    bounds: tuple[float, float] | None = None  # on log Z, unless that is exact

    @property
    def exact(self) -> bool:
        """Whether the marginals and log Z are exact."""
        return self.method not in ("loopy", "mini_buckets")


class FactorMarginals(NamedTuple):
    """The marginals of the user's factors. The last two fields are those of a `Solution`."""

    graph: "Compiled"
    probabilities: Array
    sources: list[tuple[float, Source]]

    def of(self, i: int) -> Array:
        """Return the joint marginal of factor i, with an axis for each of its variables."""
        scope, f = self.graph.locate_checked(i)
        first = self.graph.flat.first_state
        if len(scope) == 1:
            return self.probabilities[first[scope[0]] : first[scope[0] + 1]].copy()
        if not len(scope):
            return np.ones(())
        return sum(share * source.factor(f) for share, source in self.sources)

    def plain(self) -> tuple[Any, ...]:
        """Return the arguments of `restored`, which name no private class."""
        blocks = [tuple(block) for block in self.graph.blocks]
        sources = [(share, *source.plain()) for share, source in self.sources]
        return self.graph.n_states, blocks, self.probabilities, sources

    @classmethod
    def restored(
        cls, n_states: Array, blocks: list[Any], probabilities: Array, sources: list[Any]
    ) -> "FactorMarginals":
        """Undo `plain`."""
        from .compiled import Compiled
        from .elimination import JunctionTree
        from .mini_buckets import Labelings
        from .propagation import Propagation

        kinds: dict[str, Any] = {
            "messages": Propagation,
            "junction_tree": JunctionTree,
            "particles": Labelings,
        }
        graph = Compiled(n_states, [Block(*fields) for fields in blocks])
        live = [(share, kinds[name].restored(graph.flat, *rest)) for share, name, *rest in sources]
        return cls(graph, probabilities, live)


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
    _factor: FactorMarginals = field(repr=False)
    _bounds: tuple[float, float] | None = field(default=None, repr=False)
    _names: Names | None = field(default=None, repr=False)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_factor": self._factor.plain()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        plain = state["_factor"]
        if callable(plain):  # up to 0.2.0; see `old_pickles.py`
            plain = plain()
        vars(self).update(state, _factor=FactorMarginals.restored(*plain))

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
        return self._factor.of(i)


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
