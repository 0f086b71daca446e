"""Draws that keep a user's rule, by rejecting those that do not."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from lightnson._outputs import writing
from lightnson.backends.arrays import Array

from . import sampling
from .queries import Query

Rule: TypeAlias = Callable[[dict[str, Any]], Any]

_CELLS = 1 << 21  # numbers that are drawn in one round
_SPARE = 1.2  # times the draws that a row should need, so that it seldom needs another round
_FEWEST_DRAWS = 8
# A row is given up if, after so many draws, less than this share has kept the rule.
_ENOUGH_DRAWS = 100_000
_LEAST_SHARE = 1e-4


def _obeying(rule: Rule, query: Query, columns: Sequence[int], draws: Array) -> Array:
    """Return which draws (size, rows, columns) keep the rule, (size, rows)."""
    outputs = query.model.outputs
    names = outputs.output_names
    flat = draws.reshape(-1, len(columns))
    table = {names[j]: writing.to_array(outputs, j, flat[:, i]) for i, j in enumerate(columns)}
    verdict = np.asarray(rule(table))
    if verdict.dtype != bool:
        raise TypeError(
            f"where must return booleans, as a comparison does, but gave {verdict.dtype} values"
        )
    if verdict.shape != (len(flat),):
        raise ValueError(
            f"where must return one boolean for each draw, here shape ({len(flat)},), but gave "
            f"shape {verdict.shape}; join comparisons with & and |"
        )
    return verdict.reshape(draws.shape[:2])


def _refuse_rare(n_kept: Array, n_drawn: Array, short: Array) -> None:
    """Raise if a row that is still short has shown that almost none of its draws keep the rule."""
    rare = short & (n_drawn >= _ENOUGH_DRAWS) & (n_kept < _LEAST_SHARE * n_drawn)
    if rare.any():
        row = rare.argmax()
        raise ValueError(
            f"almost no draws keep the rule in row {row}: {n_kept[row]:,} of {n_drawn[row]:,}, a "
            f"share of {n_kept[row] / n_drawn[row]:.2g}. Loosen `where`, or give exact values "
            "and ranges to condition, which needs no luck"
        )


def sample(
    query: Query, columns: Sequence[int], n: int, rule: Rule, rng: "np.random.Generator"
) -> Array:
    """Return for each row its first n draws that keep the rule, (n, rows, columns)."""
    if not callable(rule):
        raise TypeError(f"where must be a function, such as lambda t: t['a'] > 0; got {rule!r}")
    n_rows = len(query.x)
    result = np.empty((n, n_rows, len(columns)))
    n_kept = np.zeros(n_rows, int)
    n_drawn = np.zeros(n_rows, int)
    most_draws = max(_CELLS // len(query.model.outputs), _FEWEST_DRAWS)
    while (short := n_kept < n).any():
        _refuse_rare(n_kept, n_drawn, short)
        # The rows that need most go first, so that a hopeless one is soon found.
        shares = (n_kept + 1) / (n_drawn + 1)
        needs = _SPARE * (n - n_kept) / shares
        size = int(np.clip(needs.max(), _FEWEST_DRAWS, most_draws))
        rows = np.flatnonzero(needs >= needs.max() / 2)[: most_draws // size]

        draws = sampling.sample(query.take(rows), columns, size, rng)
        kept = _obeying(rule, query, columns, draws)
        places = n_kept[rows] + np.cumsum(kept, axis=0) - 1
        draw, row = np.nonzero(kept & (places < n))
        result[places[draw, row], rows[row]] = draws[draw, row]
        n_kept[rows] += kept.sum(axis=0)
        n_drawn[rows] += size
    return result
