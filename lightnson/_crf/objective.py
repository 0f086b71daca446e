"""l1 · ‖w‖₁ + l2 / 2 · ‖w‖² + Σ loss, over batches of examples that each make one graph.

With m the least energy, or for the likelihood -log Z, the loss is

    m(labelings that agree with what is known) - m(all labelings)

For a maximum margin, each label's cost lowers the energy in the second term.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

import numpy as np

from lightnson._base import checks
from lightnson._factor_graphs.dispatch import Solver
from lightnson._factor_graphs.kernels import counts
from lightnson._factor_graphs.kernels.flat import Flat, restricted
from lightnson.backends.arrays import Array
from lightnson.backends.cpu.jit import kernel
from lightnson.backends.protocol import Backend
from lightnson.nn._layers import Masks

from .preconditioning import Preconditioner

_BATCHES_PER_THREAD = 4  # evaluated at a time, so that not all their gradients exist at once

Weights: TypeAlias = Mapping[str, Array]


class Truth(NamedTuple):
    """What is known of a batch's variables."""

    allowed: Array  # like `Flat.unary`: the states that agree with it
    labels: Array | None  # (V,) where each variable has just one
    importance: Array  # (V,) the weight of each one's example
    costs: Array | None  # like `Flat.unary`, for a margin


class Minimum(NamedTuple):
    """m and its derivatives, in which each example counts by its importance."""

    terms: Array  # (V,) their sum over one example is that example's m
    states: Array  # ∂m / ∂unary: the variables' marginals
    values: Array  # ∂m / ∂values, as `counts.py` describes it


def at_labels(flat: Flat, labels: Array, importance: Array) -> Minimum:
    """Return one labeling's energy, whose derivatives count its states and cells."""
    chosen = flat.first_state[:-1] + labels
    found = Minimum(flat.unary[chosen], np.zeros(len(flat.unary)), np.zeros(len(flat.values)))
    found.states[chosen] = importance
    counts.at_labels(flat, labels, importance, found.terms, found.values)
    return found


class Joined:
    """Some examples side by side, as one graph.

    Attributes:
        indices: The examples' places in the user's list. None of them is empty.
        first: Each example's first variable, followed by V.
        flat: The graph, whose `unary` and `values` are yet to be filled in.
        solver: Its inference.
    """

    def __init__(self, indices: Sequence[int], first: Array, flat: Flat) -> None:
        self.indices = indices
        self.first = first
        self.flat = flat
        self.solver = Solver(flat, np.diff(first))

    @property
    def n_variables(self) -> int:
        """V, the number of variables of all the examples."""
        return int(self.first[-1])

    def join(self, parts: Sequence[Array]) -> Array:
        """Join this batch's parts, out of those of all the user's examples."""
        return np.concatenate([parts[i] for i in self.indices])

    def allowed(self, known: Sequence[Array]) -> Array:
        """Return the allowed states, like `Flat.unary`, given what is known of every example."""
        raise NotImplementedError

    def split(self, values: Array) -> list[Array]:
        """Split values (V, ...) by example."""
        return np.split(values, self.first[1:-1])

    def split_states(self, probabilities: Array) -> list[Any]:
        """Split marginals like `Flat.unary` by example, into the form that users get."""
        raise NotImplementedError

    def by_example(self, terms: Array) -> Array:
        """Add up each example's terms (V,)."""
        return np.add.reduceat(terms, self.first[:-1])

    def impossible(self, flat: Flat) -> list[int]:
        """Return the `indices` of the examples that are found to have no feasible labeling."""
        least = self.by_example(self.solver.summed(flat).terms)
        return np.compress(~(least < np.inf), self.indices).tolist()

    def truth(self, allowed: Array, weights: Array, costs: Array | None) -> Truth:
        """Return what is known, given the weights of all the user's examples."""
        places = np.flatnonzero(allowed)
        labels = places - self.flat.first_state[:-1] if len(places) == self.n_variables else None
        return Truth(allowed, labels, np.repeat(weights[self.indices], np.diff(self.first)), costs)

    def _minimum(self, flat: Flat, soft: bool, importance: Array) -> Minimum:
        if not soft:
            return at_labels(flat, self.solver.best_labels(flat), importance)
        found = self.solver.summed(flat, importance)
        states = found.probabilities()
        if (importance != 1).any():
            states *= np.repeat(importance, np.diff(flat.first_state))
        return Minimum(found.terms, states, found.derivative(importance))

    def loss(self, flat: Flat, truth: Truth) -> Minimum:
        """Return the loss and its derivatives: the margin's if there are costs."""
        soft = truth.costs is None
        if truth.labels is not None:
            known = at_labels(flat, truth.labels, truth.importance)
        else:
            known = self._minimum(restricted(flat, truth.allowed), soft, truth.importance)
        if truth.costs is not None:
            flat = flat._replace(unary=flat.unary - truth.costs)
        free = self._minimum(flat, soft, truth.importance)
        for part, subtracted in zip(known, free, strict=True):
            part -= subtracted
        return known


B = TypeVar("B", bound=Joined)


def cut_into_batches(indices: Sequence[int], shares: Sequence[float]) -> list[list[int]]:
    """Group some examples. Each group ends where the sum of the shares passes a whole number."""
    n_filled = np.cumsum(shares).astype(int)
    ends = np.flatnonzero(np.diff(n_filled[:-1], prepend=0)) + 1
    return [part.tolist() for part in np.split(np.array(indices), ends) if len(part)]


class Goal(NamedTuple):
    """The arguments of both estimators that say what to minimise, and for how long."""

    l1: float
    l2: float
    soft: bool  # True for the likelihood, and False for the margin
    max_iter: int | None
    tol: float

    @classmethod
    def of(cls, estimator: Any) -> "Goal":
        """Check an estimator's arguments, and return them."""
        l1, l2 = (
            0.0 if value == 0 else checks.number(f"{name}, unless it is 0,", value, 0)
            for name, value in [("l1", estimator.l1), ("l2", estimator.l2)]
        )
        objective = checks.choice("objective", estimator.objective, ("likelihood", "max_margin"))
        max_iter = None
        if not checks.is_text(estimator.max_iter, "auto"):
            max_iter = checks.integer("max_iter", estimator.max_iter, 1)
        tol = checks.number("tol", estimator.tol, 0, 1)
        return cls(l1, l2, objective == "likelihood", max_iter, tol)


class SomeRows(NamedTuple):
    """A gradient (groups, width, outputs) that is 0 in all other rows."""

    rows: Array
    values: Array  # (groups, rows, outputs)


Gradients: TypeAlias = Mapping[str, Array | SomeRows]
# Given the weights, a batch's number and any dropout, it returns the loss and its gradients.
BatchLoss: TypeAlias = Callable[[Weights, int, Masks | None], tuple[float, Gradients]]


@kernel
def _add_rows(values: Array, rows: Array, out: Array) -> None:
    """Add values (groups, rows, K) to these rows of `out`; NumPy takes ten times as long."""
    for group in range(len(out)):
        for i in range(len(rows)):
            target, source = out[group, rows[i]], values[group, i]
            for k in range(len(source)):
                target[k] += source[k]


def add_gradient(gradient: Array | SomeRows, total: Array) -> None:
    """Add a gradient to an array of the weights' shape."""
    if isinstance(gradient, SomeRows):
        _add_rows(gradient.values, gradient.rows, total)
    else:
        total += gradient


class Objective:
    """The objective, as a function of one vector of coordinates.

    Args:
        backend: Runs the batches in parallel.
        loss: That of a batch.
        sizes: Each batch's number of variables, which count by their examples' weights.
        preconditioners: That of each array of weights that is searched.
        goal: The penalties.

    Attributes:
        start: The point from which the search begins.
        l1: What each coordinate costs for its size. That is left to the optimizers.
    """

    def __init__(
        self,
        backend: Backend,
        loss: BatchLoss,
        sizes: Sequence[float],
        preconditioners: Mapping[str, Preconditioner],
        goal: Goal,
    ) -> None:
        self.backend = backend
        self.sizes = np.array(sizes)
        self.goal = goal
        self._loss = loss
        self._maps = preconditioners
        each = preconditioners.values()
        self._ends = np.cumsum([part.start.size for part in each])
        self.start = np.concatenate([np.empty(0), *(part.start.ravel() for part in each)])
        self.l1 = np.zeros(len(self.start))
        for name, part in self._named(self.l1).items() if goal.l1 else ():
            part[...] = goal.l1 * preconditioners[name].steps

    def _named(self, point: Array) -> dict[str, Array]:
        parts = zip(self._maps.items(), np.split(point, self._ends[:-1]), strict=True)
        return {name: part.reshape(own.start.shape) for (name, own), part in parts}

    def jittered(self, rng: "np.random.Generator") -> Array:
        """Return a start at which states differ. Latent ones that begin alike stay so."""
        point = self.start.copy()
        for name, part in self._named(point).items():
            part += self._maps[name].jitter * rng.normal(size=part.shape)
        return point

    def weights(self, point: Array) -> dict[str, Array]:
        """Return the weights that a point stands for."""
        named = self._named(point)
        return {name: own.weights(named[name]) for name, own in self._maps.items()}

    def share(self, chosen: Sequence[int]) -> float:
        """Return the share of the penalties that falls to some batches."""
        return float(self.sizes[list(chosen)].sum() / self.sizes.sum())

    def evaluate(
        self, point: Array, chosen: Sequence[int] | None = None, dropout: Masks | None = None
    ) -> tuple[float, Array]:
        """Return some batches' loss, or all, with their share of the l2 term; and its gradient."""
        chosen = range(len(self.sizes)) if chosen is None else chosen
        weights = self.weights(point)
        l2 = self.goal.l2 * self.share(chosen)
        total = {name: l2 * own.penalised * weights[name] for name, own in self._maps.items()}
        value = sum(float(np.vdot(total[name], weights[name])) for name in total) / 2
        step = _BATCHES_PER_THREAD * self.backend.n_threads
        for first in range(0, len(chosen), step):
            part = chosen[first : first + step]
            for loss, gradients in self.backend.map(
                lambda i: self._loss(weights, i, dropout), part
            ):
                value += loss
                for name in total.keys() & gradients.keys():
                    add_gradient(gradients[name], total[name])
        gradient = np.empty(len(point))
        named = self._named(point)
        for name, out in self._named(gradient).items():
            out[...] = self._maps[name].pull_back(named[name], total[name])
        return value, gradient
