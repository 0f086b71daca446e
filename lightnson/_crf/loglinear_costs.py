"""What a wrong state costs: for the margin, and for the decision of least expected cost."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._factor_graphs import factors
from lightnson.backends.arrays import Array

_CELLS_AT_ONCE = 1 << 20  # for which a function is called
_NEGLIGIBLE = 1e-9  # the probability of all the states that a decision leaves out


def _is_one_cost(loss: Any) -> bool:
    """Return whether this is a name, a function or a table, and no list of those."""
    if isinstance(loss, str) or callable(loss) or not np.iterable(loss):
        return True
    first = next(iter(loss), None)
    return (
        np.iterable(first) and not isinstance(first, str) and not np.iterable(next(iter(first), 0))
    )


def _read_one(name: str, cost: Any) -> Any:
    if isinstance(cost, str):
        return checks.choice(f"{name}, unless it is a table or a function,", cost, ("hamming",))
    if callable(cost):
        return cost
    table = factors.reals(name, cost)
    if table.ndim != 2 or len(table) != table.shape[1] or np.isinf(table).any():
        raise ValueError(f"{name} must be a square table of finite costs [true state, decision]")
    return table


class Costs:
    """The argument `loss`, checked: one cost for all variables, or one for each."""

    def __init__(self, loss: Any) -> None:
        self._for_all = _is_one_cost(loss)
        named = (
            [("loss", loss)] if self._for_all else [(f"loss[{v}]", c) for v, c in enumerate(loss)]
        )
        self._each = [_read_one(*pair) for pair in named]
        self.has_function = any(map(callable, self._each))

    def check(self, i: int, n_states: Array) -> None:
        """Raise unless they fit example i."""
        if not self._for_all and len(self._each) != len(n_states):
            raise ValueError(
                f"loss has {len(self._each)} costs, but X[{i}] {len(n_states)} variables"
            )
        for v, size in enumerate(n_states.tolist()):
            cost = self._of(v)
            if isinstance(cost, np.ndarray) and len(cost) != size:
                raise ValueError(
                    f"loss is for {len(cost)} states, but variable {v} of X[{i}] has {size}; give "
                    "a list with a cost for each variable"
                )

    def _of(self, v: int) -> Any:
        return self._each[0 if self._for_all else v]

    def _rows(self, v: int, true: Array, size: int) -> Array:
        """Return each decision's cost for some true states, (states, size)."""
        cost = self._of(v)
        if isinstance(cost, np.ndarray):
            return cost[true]
        pairs = np.broadcast_arrays(true[:, None], np.arange(size))
        if isinstance(cost, str):
            return np.not_equal(*pairs)
        try:
            rows = np.asarray(cost(*pairs), np.float64)
        except (TypeError, ValueError) as error:
            raise ValueError(
                f"loss is called with two arrays of states, the true and the decided ones, and "
                f"failed: {error}. np.vectorize makes such a function of one for single states"
            ) from error
        if rows.shape != pairs[0].shape or not np.isfinite(rows).all():
            raise ValueError(f"loss must return a finite cost for each of {pairs[0].shape} pairs")
        return rows

    def against(self, labels: Array, n_states: Array) -> Array:
        """Return the cost of each state of each variable, in a row. Latent ones cost nothing."""
        rows = [
            self._rows(v, labels[v : v + 1], size)[0] if labels[v] >= 0 else np.zeros(size)
            for v, size in enumerate(n_states.tolist())
        ]
        return np.concatenate([np.empty(0), *rows])

    def _decide(self, v: int, marginal: Array) -> int:
        if isinstance(self._of(v), str):
            return int(marginal.argmax())
        size = len(marginal)
        likely = np.flatnonzero(marginal > _NEGLIGIBLE / size)
        parts = np.array_split(likely, 1 + len(likely) * size // _CELLS_AT_ONCE)
        return int(np.argmin(sum(marginal[part] @ self._rows(v, part, size) for part in parts)))

    def decide(self, marginals: Sequence[Array]) -> Array:
        """Return each variable's state of least expected cost."""
        return np.array([self._decide(v, p) for v, p in enumerate(marginals)], np.int64)
