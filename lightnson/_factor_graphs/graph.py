"""`FactorGraph`, which checks the user's arguments and hands them to a `Dispatcher`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightnson._base import checks
from lightnson._base.checks import Seed
from lightnson._base.limits import refuse_large

from . import factors
from .arguments import (
    DAMPING,
    MEMORY,
    TOL,
    Names,
    Options,
    numbered,
    read_evidence,
    read_labels,
    read_names,
)
from .factors import Form, along_grid_edges, grid_edges
from .results import FactorMarginals, Labeling, Marginals

if TYPE_CHECKING:  # they import Numba
    from .compiled import Compiled
    from .dispatch import Dispatcher

_EXACT = ("auto", "exact", "tree", "junction_tree")
_SOFT = ("loopy", "mini_buckets")


class FactorGraph:
    """A distribution over discrete variables, p(y) ∝ exp(-Σ factors' energies).

    Lower energy is better, and inf forbids. Inference runs on the CPU. Its methods share these
    arguments:

    - `evidence`: ``{variable: state}``, or an array of labels with -1 for the unknown ones. On a
      grid a variable is a (row, column) or a flat index.
    - `method`: "auto" is exact where that is affordable, and else approximates. "exact" refuses
      to approximate. "tree" and "junction_tree" name one exact method.
    - `memory`: The bytes that the tables of exact inference or of mini-buckets may take.

    Args:
        n_states: The number of states of each variable.
        variable_names: Names that evidence may use in place of numbers.
        state_names: For each variable, those of its states.

    >>> import numpy as np
    >>> import lightnson as ln
    >>> g = ln.FactorGraph([2, 2])
    >>> g.add_factor((0, 1), [[np.inf, 0.0], [0.4, 0.4]])
    0
    >>> g.map().labels, g.decide()
    (array([0, 1]), array([1, 1]))
    """

    _names: Names | None = None

    def __init__(
        self,
        n_states: ArrayLike,
        *,
        variable_names: Sequence[str] | None = None,
        state_names: Sequence[Sequence[str]] | None = None,
    ) -> None:
        self._n_states = factors.read_n_states(n_states)
        self._names = read_names(variable_names, state_names, self._n_states)
        self._shape: tuple[int, ...] = self._n_states.shape
        self._blocks: list[factors.Block] = []
        self._n_factors = 0
        self._cache: Compiled | None = None

    @classmethod
    def grid(
        cls,
        unary: ArrayLike,
        pairwise: ArrayLike | Form | None = None,
        edge_weights: Sequence[ArrayLike] | None = None,
        diagonal: bool = False,
    ) -> Self:
        """Return an image or a volume, in which each cell is joined to its neighbours.

        The factors are the cells', and then the edges' by direction: horizontal, vertical, in
        depth, and then any diagonals. In an image those are down to the right, and to the left.
        In a volume their steps (z, y, x) follow ``itertools.product((0, 1, -1), repeat=3)``,
        of which those count that lead to a later cell.

        Args:
            unary: Each cell's energies, (H, W, K) or (Z, H, W, K).
            pairwise: A form, or a table (K, K) whose rows are for the cell that comes first.
                None gives no edges.
            edge_weights: Multipliers of `pairwise`, an array for each direction: in an image
                (H, W - 1), (H - 1, W), and (H - 1, W - 1) for each diagonal.
            diagonal: Whether a cell has 8 neighbours in place of 4, or in a volume 26 for 6.
        """
        tables = factors.reals("unary", unary)
        if tables.ndim not in (3, 4) or not tables.size:
            raise ValueError(
                f"unary must be (H, W, K) or (Z, H, W, K) and not empty, but is {tables.shape}"
            )
        diagonal = bool(checks.choice("diagonal", diagonal, (True, False)))
        shape = tables.shape[:-1]
        k = tables.shape[-1]
        weights = None
        if edge_weights is not None:
            if pairwise is None:
                raise ValueError("edge_weights need a pairwise energy to weigh")
            weights = along_grid_edges("edge_weights", edge_weights, shape, diagonal)
            weights = factors.read_weights("edge_weights", weights, weights.shape[:1])
        graph = cls(np.full(math.prod(shape), k))
        graph._shape = shape
        cells = np.arange(math.prod(shape))[:, None]
        graph._add(factors.Block(cells, (k,), tables.reshape(-1, k), None))
        if pairwise is not None:
            graph.add_factors(grid_edges(shape, diagonal), pairwise, weights=weights)
        return graph

    @property
    def variable_names(self) -> list[str] | None:
        """The variables' names, if they have any."""
        return None if self._names is None else list(self._names)

    @property
    def state_names(self) -> list[list[str]] | None:
        """For each variable, the names of its states."""
        return None if self._names is None else list(map(list, self._names.values()))

    @property
    def n_states(self) -> NDArray[np.int64]:
        """The number of states of each variable, (V,)."""
        return self._n_states.copy()

    @property
    def n_factors(self) -> int:
        """The number of factors. They are numbered in the order in which they were added."""
        return self._n_factors

    def __repr__(self) -> str:
        return f"<FactorGraph of {len(self._n_states)} variables and {self.n_factors} factors>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_blocks": [tuple(block) for block in self._blocks], "_cache": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._blocks = [factors.Block(*fields) for fields in state["_blocks"]]

    def add_factor(self, scope: ArrayLike, energies: ArrayLike | Form) -> int:
        """Add a factor over these variables, and return its number.

        `energies` is a table with an axis for each variable, or a pairwise form.
        """
        return self.add_factors(factors.one_scope(scope), energies)[0]

    def add_factors(
        self, scopes: ArrayLike, energies: ArrayLike | Form, *, weights: ArrayLike | None = None
    ) -> range:
        """Add m factors at once, and return their numbers.

        Args:
            scopes: Their variables, (m, k).
            energies: m tables; or one table or pairwise form, which they share.
            weights: (m,), to multiply each one's energies. 0 switches a factor off.
        """
        variables = factors.read_scopes(scopes)
        first = self._n_factors
        if len(variables):
            self._add(factors.read_block(variables, energies, weights, self._n_states))
        return range(first, self._n_factors)

    def factor(self, i: int) -> tuple[tuple[int, ...], NDArray[np.float64]]:
        """Return factor i's scope, and its energies as a table with an axis for each variable."""
        compiled = self._compiled()
        scope, _ = compiled.locate_checked(i)
        return tuple(scope.tolist()), compiled.table(i)

    def energy(self, labels: ArrayLike) -> float:
        """Return the energy of a state for each variable."""
        from .kernels.flat import energy

        states = read_labels("labels", labels, self._n_states, self._shape, low=0)
        return energy(self._compiled().flat, states) + self._compiled().constant

    def marginals(
        self,
        evidence: Any = None,
        *,
        method: str = "auto",
        memory: float = MEMORY,
        max_sweeps: int | None = None,
        damping: float = DAMPING,
        tol: float = TOL,
    ) -> Marginals:
        """Return the marginals and log Z. If "auto" has not converged, it warns.

        The approximate methods are "mini_buckets" and "loopy" belief propagation. That keeps the
        share `damping` of each old message, and stops when no marginal changes by `tol`, or after
        `max_sweeps`. None allows 10 to 1,000, by the graph's size.
        """
        damping = 0.0 if damping == 0 else checks.number("damping", damping, 0, 1)
        tol = 0.0 if tol == 0 else checks.number("tol", tol, 0)
        found = self._marginals(
            self._ask(evidence, method, _SOFT, memory, max_sweeps, damping, tol)
        )
        if method == "auto" and not found.converged:
            low, high = found.log_z_bounds
            checks.warn(
                "this graph is too wide for exact marginals, and the approximation has not "
                f"converged, so it may be far off; log Z lies between {low:.6g} and {high:.6g}. "
                f"More memory may help, and method={found.method!r} accepts it"
            )
        return found

    def _marginals(self, dispatcher: "Dispatcher") -> Marginals:
        graph = self._compiled()
        found = dispatcher.marginals()
        sizes = graph.n_states
        if (sizes == sizes[:1]).all():
            variables = found.probabilities.reshape(*self._shape, sizes.max(initial=0))
        else:
            variables = np.split(found.probabilities, graph.flat.first_state[1:-1])
        return Marginals(
            variables,
            found.log_z,
            found.exact,
            found.converged,
            found.method,
            FactorMarginals(graph, found.probabilities, found.sources),
            found.bounds,
            self._names,
        )

    def map(
        self,
        evidence: Any = None,
        *,
        method: str = "auto",
        memory: float = MEMORY,
        max_sweeps: int | None = None,
    ) -> Labeling:
        """Return the most probable labeling.

        "graph_cut" is exact for binary variables that attract each other. The approximate methods
        give a lower bound. "trws" takes at most `max_sweeps`, as in `marginals`. From its labels
        "expansion" goes on by graph cuts, for metric energies, and "mini_buckets" by search.
        """
        methods = "graph_cut", "trws", "expansion", "mini_buckets"
        found = self._ask(evidence, method, methods, memory, max_sweeps).map()
        return replace(found, labels=found.labels.reshape(self._shape), _names=self._names)

    def decide(
        self,
        loss: str | ArrayLike = "hamming",
        evidence: Any = None,
        *,
        method: str = "auto",
        memory: float = MEMORY,
    ) -> NDArray[np.int64]:
        """Return the labels with the least expected loss. Together they may be infeasible.

        `loss` is "hamming", or each variable's costs ``loss[true state, decision]``. If "auto"
        has to approximate the marginals, it warns.
        """
        if isinstance(loss, str):
            checks.choice("loss, unless it is a matrix,", loss, ("hamming",))
        elif isinstance(loss, Mapping):
            raise ValueError(
                "decide takes a loss first, but got what looks like evidence; write "
                "decide(evidence=...)"
            )
        else:
            costs = factors.reals("loss", loss)
            if costs.ndim != 2 or not costs.size or (self._n_states != len(costs)).any():
                raise ValueError(
                    f"loss must be a matrix with a row for each state of every variable, not "
                    f"{costs.shape}"
                )
            if np.isinf(costs).any():
                raise ValueError("loss must be finite")
        found = self._marginals(self._ask(evidence, method, _SOFT, memory))
        if method == "auto" and not found.exact:
            checks.warn(
                "this graph is too wide for exact marginals, so the decision is approximate"
                f"{'' if found.converged else ', and has not converged'}. "
                f"method={found.method!r} accepts that"
            )
        if isinstance(found.variables, list) or not len(self._n_states):
            return np.array([p.argmax() for p in found.variables], np.int64)
        if isinstance(loss, str):
            return found.variables.argmax(axis=-1)
        return (found.variables @ costs).argmin(axis=-1)

    def sample(
        self,
        n: int,
        evidence: Any = None,
        *,
        random_state: Seed = None,
        method: str = "auto",
        memory: float = MEMORY,
    ) -> NDArray[np.int64]:
        """Return n labelings, (n, V), or with a grid's axes in place of V.

        They are independent and exact, except with "mini_buckets" and "gibbs". If "auto" comes to
        those, it warns.
        """
        n = checks.integer("n", n, 0)
        rng = checks.generator(random_state)
        refuse_large(f"{n} samples", n * max(len(self._n_states), 1))
        samples = self._ask(evidence, method, ("gibbs", "mini_buckets"), memory).sample(n, rng)
        return samples.reshape(n, *self._shape)

    def _add(self, block: factors.Block) -> None:
        self._blocks.append(block)
        self._n_factors += len(block.scopes)
        self._cache = None

    def _compiled(self) -> "Compiled":
        from .compiled import Compiled

        if self._cache is None:
            self._cache = Compiled(self._n_states, self._blocks)
        return self._cache

    def _ask(
        self,
        evidence: Any,
        method: str,
        other_methods: tuple[str, ...],
        memory: float,
        max_sweeps: int | None = None,
        damping: float = DAMPING,
        tol: float = TOL,
    ) -> "Dispatcher":
        """Check the arguments that all questions share. Each allows the methods of `_EXACT`."""
        from .dispatch import Dispatcher

        sweeps = None if max_sweeps is None else checks.integer("max_sweeps", max_sweeps, 1)
        method = checks.choice("method", method, _EXACT + other_methods)
        options = Options(method, checks.number("memory", memory, 0), sweeps, damping, tol)
        given = read_evidence(numbered(evidence, self._names), self._n_states, self._shape)
        return Dispatcher(self._compiled(), given, options)
