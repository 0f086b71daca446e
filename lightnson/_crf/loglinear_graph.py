"""`FeatureGraph`: one example's factors with features, its known states, and its weights' roles.

F weights are kept as (1, F, 1), and a spring as its offsets above its stiffnesses, (2, axes).
"""

import hashlib
import math
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightnson._base import checks
from lightnson._base.limits import ENERGY, refuse_large
from lightnson._factor_graphs import factors
from lightnson._factor_graphs.arguments import find_variable, is_unknown, read_labels
from lightnson._factor_graphs.factors import Spring
from lightnson._tables import frames
from lightnson.backends.arrays import Array

# Equal features are kept once, such as an image's for all parts, or a table for all examples.
_KEPT: "weakref.WeakValueDictionary[Any, Array]" = weakref.WeakValueDictionary()


class Factors(NamedTuple):
    """m factors that were added together, and the name of their weights."""

    name: str
    scopes: Array  # (m, k)
    shape: tuple[int, ...]  # the numbers of states of a scope's variables
    features: Any  # (m or 1, cells, F), or a `Spring` that gives the grid


def _read_features(features: Any, m: int, shape: tuple[int, ...]) -> Array:
    """Return a checked copy as (m or 1, cells, F). Single precision stays so."""
    refuse_large("features", getattr(features, "size", 0))
    try:
        array = np.asarray(features.toarray() if hasattr(features, "toarray") else features)
        dtype = np.float32 if np.can_cast(array.dtype, np.float32) else np.float64
        array = array.astype(dtype, order="C", casting="same_kind")
    except (TypeError, ValueError):
        raise ValueError("features must be an array of real numbers, with equal rows") from None
    if array.shape[:-1] not in (shape, (m, *shape)) or not array.size:
        states = ", ".join(map(str, shape))
        raise ValueError(
            f"features must have the shape ({m}, {states}, F), or ({states}, F) for all the "
            f"factors alike; not {array.shape}"
        )
    if not -ENERGY <= float(array.min()) <= float(array.max()) <= ENERGY:
        place = tuple(np.argwhere(~(np.abs(array, dtype=float) <= ENERGY))[0].tolist())
        raise ValueError(f"features has {array[place]} at {place}; they must be finite")
    array = array.reshape(-1, math.prod(shape), array.shape[-1])
    return _KEPT.setdefault((array.shape, dtype, hashlib.sha256(array.data).digest()), array)


class FeatureGraph:
    """One example for `LogLinear`: a factor graph whose energies are features @ weights.

    Factors that name the same weights share them, within a graph and among graphs.

    Args:
        n_states: The number of states of each variable.

    >>> import numpy as np
    >>> import lightnson as ln
    >>> g = ln.FeatureGraph([2, 2, 3])
    >>> g.add_factors([[0], [1]], np.ones((2, 2, 5)), weights="look")
    range(0, 2)
    >>> g.add_factor((0, 1, 2), np.ones((2, 2, 3, 1)), weights="trio")
    2
    """

    def __init__(self, n_states: ArrayLike) -> None:
        self._n_states = factors.read_n_states(n_states)
        self._blocks: list[Factors] = []
        self._n_factors = 0

    @property
    def n_states(self) -> NDArray[np.int64]:
        """The number of states of each variable, (V,)."""
        return self._n_states.copy()

    @property
    def n_factors(self) -> int:
        """The number of factors. They are numbered in the order in which they were added."""
        return self._n_factors

    def __repr__(self) -> str:
        return f"<FeatureGraph of {len(self._n_states)} variables and {self.n_factors} factors>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_blocks": [tuple(block) for block in self._blocks]}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _blocks=[Factors(*fields) for fields in state["_blocks"]])

    def add_factor(self, scope: ArrayLike, features: ArrayLike, weights: str) -> int:
        """Add one factor with features (*states, F), and return its number."""
        return self.add_factors(factors.one_scope(scope), features, weights)[0]

    def add_factors(self, scopes: ArrayLike, features: ArrayLike, weights: str) -> range:
        """Add m factors of any order, and return their numbers.

        Args:
            scopes: Their variables, (m, k).
            features: (m, *states, F), or (*states, F) for all of them alike.
            weights: The name of the F weights by which the features are multiplied.
        """
        variables = factors.read_scopes(scopes)
        if not len(variables):
            return range(self._n_factors, self._n_factors)
        if not variables.shape[1]:
            raise ValueError("a factor with no variable changes no probability; leave it out")
        shape = factors.check_scopes(variables, self._n_states)
        return self._add(weights, variables, shape, _read_features(features, len(variables), shape))

    def add_spring(
        self, scope: ArrayLike, shape: Sequence[int], weights: str, cyclic: Sequence[int] | int = ()
    ) -> int:
        """Add a `Spring` whose offset and stiffness are learned, and return its number.

        Args:
            scope: Two variables, whose states are the positions on a grid.
            shape: The size of that grid along each axis.
            weights: The name under which the offset and the stiffness are shared and kept.
            cyclic: The axes that wrap round.
        """
        spring = Spring(shape, cyclic=cyclic)
        block = factors.read_block(factors.one_scope(scope), spring, None, self._n_states)
        return self._add(weights, block.scopes, block.shape, spring)[0]

    def _add(self, name: Any, scopes: Array, shape: tuple[int, ...], features: Any) -> range:
        if not isinstance(name, str) or not name:
            raise ValueError(f"weights must be a name, such as 'appearance'; got {name!r}")
        self._blocks.append(Factors(name, scopes, shape, features))
        self._n_factors += len(scopes)
        return range(self._n_factors - len(scopes), self._n_factors)


def read_graphs(graphs: Any) -> list[FeatureGraph]:
    """Check that an argument lists graphs."""
    if isinstance(graphs, FeatureGraph) or not np.iterable(graphs):
        raise ValueError("X must be a list of FeatureGraphs; for a single one, pass a list of one")
    graphs = list(graphs)
    for i, graph in enumerate(graphs):
        checks.instance(f"X[{i}]", graph, FeatureGraph)
    return graphs


def _state(label: Any) -> Any:
    """Return -1 for an unknown label, and a whole number as an integer."""
    if is_unknown(label):
        return -1
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _of_graph(name: str, labels: Any, n_states: Array) -> Array:
    if labels is None or isinstance(labels, Mapping):
        listed = [-1] * len(n_states)
        for key, label in (labels or {}).items():
            listed[find_variable(name, key, n_states.shape)[0]] = label
    elif np.iterable(labels):
        listed = labels.tolist() if isinstance(labels, np.ndarray) else list(labels)
    else:
        raise ValueError(f"{name} must list a state for each of its graph's variables")
    return read_labels(name, list(map(_state, listed)), n_states, n_states.shape, low=-1)


def read_states(name: str, y: Any, graphs: Sequence[FeatureGraph]) -> list[Array]:
    """Return each graph's states (V,), with -1 for the unknown ones."""
    found = frames.wrap(y, name)
    if isinstance(found, Mapping) or not (frames.is_frame(found) or np.iterable(found)):
        raise ValueError(f"{name} must be a list with one item for each graph")
    rows = found.rows() if frames.is_frame(found) else list(y)
    if len(rows) != len(graphs):
        raise ValueError(f"X has {len(graphs)} graphs, but {name} has {len(rows)}")
    return [_of_graph(f"{name}[{i}]", row, graphs[i]._n_states) for i, row in enumerate(rows)]


class Role(NamedTuple):
    """How a name is used."""

    size: int  # the number of features, or of a spring's axes
    is_spring: bool
    cyclic: tuple[int, ...]  # of those axes

    @classmethod
    def of(cls, block: Factors) -> "Role":
        """Return how these factors use their name."""
        if isinstance(block.features, Spring):
            axes = tuple(sorted(set(np.ravel(block.features.cyclic).tolist())))
            return cls(len(block.features.shape), True, axes)
        return cls(block.features.shape[2], False, ())

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of its array of weights."""
        return (2, self.size) if self.is_spring else (1, self.size, 1)

    def __str__(self) -> str:
        if self.is_spring:
            return f"a spring of {self.size} axes, of which {list(self.cyclic)} are cyclic"
        return f"{self.size} features"


def find_roles(graphs: Sequence[FeatureGraph], known: Mapping[str, Role] | None) -> dict[str, Role]:
    """Return each name's role, and check that it has just one: the `known` one, if any are."""
    roles = dict(known or {})
    for i, graph in enumerate(graphs):
        for block in graph._blocks:
            if known is not None and block.name not in known:
                raise ValueError(
                    f"X[{i}] uses the weights {block.name!r}, but fit saw only "
                    f"{checks.listed(list(known))}"
                )
            role = Role.of(block)
            if role != roles.setdefault(block.name, role):
                raise ValueError(
                    f"X[{i}] uses the weights {block.name!r} for {role}, but they are for "
                    f"{roles[block.name]}"
                )
    return roles


def energies(block: Factors, weights: Array) -> Any:
    """Return some factors' tables (m or 1, cells), or their `Spring`."""
    if isinstance(block.features, Spring):
        return replace(block.features, offset=weights[0], stiffness=weights[1])
    # In double precision, or a line search would see the rounding.
    rows = block.features.reshape(-1, weights.size)
    return (rows @ weights.ravel()).reshape(block.features.shape[:2])


def shown(role: Role, weights: Array) -> Any:
    """Return a name's weights as users read them."""
    if role.is_spring:
        return {"offset": weights[0].copy(), "stiffness": weights[1].copy()}
    return weights.ravel().copy()
