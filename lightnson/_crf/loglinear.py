"""`LogLinear`, the estimator. Its methods import Numba and SciPy when they are first called."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from lightnson._base import checks
from lightnson._base.checks import Seed
from lightnson._factor_graphs.factors import integers
from lightnson._factor_graphs.graph import FactorGraph
from lightnson._files.archive import FilePath
from lightnson._tables.reading import mean_one, read_weights
from lightnson.backends.arrays import Array

from .estimator import DiscreteEstimator, count_known
from .loglinear_costs import Costs
from .loglinear_graph import FeatureGraph, energies, find_roles, read_graphs, read_states, shown

if TYPE_CHECKING:
    from .loglinear_model import LinearModel
    from .model import Asked


class LogLinear(DiscreteEstimator):
    """Learns the weights of `FeatureGraph`s: p(y | x) ∝ exp(-Σ features @ weights - springs).

    X is a list of graphs, which may all differ. y has a state for each variable of each, counted
    from 0. A variable with -1 or None is latent. It runs on the CPU.

    Args:
        l1: The objective is l1 · ‖w‖₁ + l2 / 2 · ‖w‖² plus the examples' summed loss.
        l2: Of a spring it holds only for the stiffnesses, and l1 for nothing.
        objective: "likelihood", or "max_margin" for the hinge loss with `loss` as the margin.
        loss: What a wrong state costs: "hamming"; a table ``loss[true, decided]``; a function of
            two arrays of states, the true and the decided; or a list with one of those for each
            variable. The margin uses it, and after the likelihood `predict` does.
        max_iter: As for `CRF`.
        tol: As for `CRF`.
        n_threads: As for `CRF`. The results do not depend on it.
        random_state: A seed or a NumPy generator. Only Adam and latent variables need one.
        verbose: Whether to show progress; None does on a terminal and in a notebook.

    Attributes:
        weights_: By name: an array (F,), or for a spring a dict of its "offset" and "stiffness".
        objective_: The objective's final value.
        history_: Its value by iteration or epoch.
        approximation_: None if that objective is exact; else it says what stood in for it.

    >>> import numpy as np
    >>> import lightnson as ln
    >>> def graph(values):  # which of three values is the largest?
    ...     g = ln.FeatureGraph([3])
    ...     g.add_factor([0], np.reshape(values, (3, 1)), weights="value")
    ...     return g
    >>> model = ln.LogLinear().fit([graph([1, 5, 2]), graph([4, 0, 3])], [[1], [0]])
    >>> model.predict([graph([0, 1, 9])])
    [array([2])]
    """

    _KIND = "LogLinear"
    _model: "LinearModel"

    def __init__(
        self,
        *,
        l1: float = 0.0,
        l2: float = 1.0,
        objective: str = "likelihood",
        loss: Any = "hamming",
        max_iter: int | Literal["auto"] = "auto",
        tol: float = 1e-8,
        n_threads: int | None = None,
        random_state: Seed = None,
        verbose: bool | None = None,
    ) -> None:
        self.l1 = l1
        self.l2 = l2
        self.objective = objective
        self.loss = loss
        self.max_iter = max_iter
        self.tol = tol
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Learn the weights. An example with a `sample_weight` of 2 counts as two copies."""
        from .loglinear_training import train
        from .objective import Goal

        goal = Goal.of(self)
        backend = self._backend()
        rng = checks.generator(self.random_state)
        graphs = read_graphs(X)
        costs = self._costs(graphs)
        find_roles(graphs, None)
        labels = read_states("y", y, graphs)
        weights = np.array(read_weights(sample_weight, len(graphs)))
        if not any((row >= 0).any() for row, w in zip(labels, weights, strict=True) if w):
            raise ValueError("y has no known label")
        if not any(graph.n_factors for graph, w in zip(graphs, weights, strict=True) if w):
            raise ValueError("the graphs have no factors, so there is nothing to learn")
        with self._training() as advance:
            model = train(backend, graphs, labels, weights, goal, costs, rng, advance)
        self._adopt(model)
        return self

    def predict(self, X: Any, evidence: Any = None) -> list[NDArray[np.int64]]:
        """Return each graph's states of least expected `loss`; after the margin, of least energy.

        `evidence` has an item for each graph: states with -1 for the unknown ones,
        ``{variable: state}``, or None. `predict_best` gives the most probable labeling.
        """
        asked = self._ask(X, evidence)
        if not self._model.report.soft:
            return self._model.best_states(asked)
        decisions = map(self._costs(asked.examples).decide, self._model.marginals(asked, []))
        given = asked.known or [-1] * len(asked.examples)
        return [np.where(a >= 0, a, b) for a, b in zip(given, decisions, strict=True)]

    def predict_best(
        self, X: Any, n: int, evidence: Any = None, *, latent: Sequence[int] = ()
    ) -> list[list[tuple[NDArray[np.int64], float]]]:
        """Return each graph's n most probable labelings, as (states, log probability) in order.

        The `latent` variables are summed out, and have -1. It warns if any are approximate.
        """
        n = checks.integer("n", n, 1)
        asked = self._ask(X, evidence)
        if np.asarray(latent).dtype == bool:
            raise ValueError(
                "latent must list variables by number; np.flatnonzero does so for a mask"
            )
        hidden = integers("latent", latent).ravel()
        for i, graph in enumerate(asked.examples):
            if ((hidden < 0) | (hidden >= len(graph._n_states))).any():
                raise ValueError(f"latent names a variable that X[{i}] does not have")
        return self._model.ranked(asked, n, hidden)

    def predict_marginals(self, X: Any, evidence: Any = None) -> list[list[NDArray[np.float64]]]:
        """Return p(state) for each variable of each graph. It warns if any are approximate."""
        asked = self._ask(X, evidence)
        return self._model.marginals(asked, [])

    def log_prob(self, X: Any, y: Any) -> NDArray[np.float64]:
        """Return each graph's log p(known states | x). It warns if any are approximate."""
        asked = self._ask(X, None)
        return self._model.log_prob(asked, read_states("y", y, asked.examples))

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the share of the known states that `predict` gets right."""
        graphs = self._read(X)
        labels = read_states("y", y, graphs)
        weights = mean_one(read_weights(sample_weight, len(graphs)))
        n_known = count_known([row >= 0 for row in labels], weights)
        pairs = zip(self.predict(graphs), labels, strict=True)
        return float(weights @ [(found == truth).sum() for found, truth in pairs] / n_known)

    def factor_graph(self, graph: FeatureGraph) -> FactorGraph:
        """Return a graph with its learned energies. The factors keep their numbers."""
        (graph,) = self._read([graph])
        result = FactorGraph(graph._n_states)
        for block in graph._blocks:
            found = energies(block, self._model.weights[block.name])
            if isinstance(found, np.ndarray):
                found = found.reshape(block.shape if len(found) == 1 else (-1, *block.shape))
            result.add_factors(block.scopes, found)
        return result

    def save(self, path: FilePath) -> None:
        """Write the fitted model to one file of plain arrays and JSON, for `load`."""
        if Costs(self.loss).has_function:
            raise ValueError(
                "a file holds no code, and loss is a function. Save after "
                "set_params(loss='hamming'), and set it again after loading"
            )
        super().save(path)

    def _costs(self, graphs: Sequence[FeatureGraph]) -> Costs:
        costs = Costs(self.loss)
        for i, graph in enumerate(graphs):
            costs.check(i, graph._n_states)
        return costs

    def _read(self, X: Any) -> list[FeatureGraph]:
        roles = self._fitted().roles
        graphs = read_graphs(X)
        find_roles(graphs, roles)
        return graphs

    def _ask(self, X: Any, evidence: Any) -> "Asked":
        graphs = self._read(X)
        known = None if evidence is None else read_states("evidence", evidence, graphs)
        return self._asked(graphs, known)

    def _unpack(self, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        from .loglinear_model import LinearModel

        self._adopt(LinearModel.unpack(header, arrays))

    def _adopt(self, model: "LinearModel") -> None:
        weights = model.weights
        self.weights_ = {name: shown(role, weights[name]) for name, role in model.roles.items()}
        super()._adopt(model)
