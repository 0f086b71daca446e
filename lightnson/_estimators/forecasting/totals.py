"""Give the forecasts of a target that reaches zero the data's share of zeros, and its total.

A window of zeros says nothing of how large the next value will be. In its frame that value is an
outlier, and from few windows the model learns too few of those, and too small. The remedy does
not shift the answers for a series that has left zero.
"""

from dataclasses import replace

import numpy as np

from lightnson._estimators.ensemble import Ensemble
from lightnson._posterior.posterior import Posterior
from lightnson._posterior.queries import Query
from lightnson._tables.panel import Panel
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .choosing import Origins
from .framing import FIRST_EDGE, Framing

_MOST_VALUES = 20_000
_N_DRAWS = 1 << 18  # of single steps, in all
_EDGES = FIRST_EDGE + np.linspace(-1, 1, 101)
_STRETCHES = np.geomspace(1, 3, 16)
_PRIOR_DEVIATION = 0.5  # of the edge, and of the stretch's logarithm
_MOST_LOSS = 0.02  # as a share of the CRPS, in the windows' own spreads


def _first_edge(line: Array, y: Array) -> float:
    """Return the likeliest edge below which draws count as 0, for the share of zeros in y."""
    counts, _ = np.histogram(line, [-np.inf, *_EDGES])
    below = (np.cumsum(counts) + 0.5) / (line.size + 1)
    log_likelihood = np.sum(y == 0) * np.log(below) + np.sum(y > 0) * np.log1p(-below)
    log_prior = -0.5 * ((_EDGES - FIRST_EDGE) / _PRIOR_DEVIATION) ** 2
    return float(_EDGES[np.argmax(log_likelihood + log_prior)])


def with_totals(
    backend: Backend,
    model: Ensemble,
    framing: Framing,
    panel: Panel,
    origins: Origins,
    rng: "np.random.Generator",
) -> Framing:
    """Return the framing with its edge and its stretch, unless they make the forecasts worse."""
    if framing.values.is_signed or not (panel.values == 0).any():
        return framing
    horizon, are_counts = framing.horizon, framing.values.are_counts
    places = rng.permutation(np.append(origins.train, origins.held))
    places = places[(places - places[0]) % horizon == 0]  # so that no two windows share a value
    places = places[: max(_MOST_VALUES // horizon, 1)]
    past = framing.past(panel, places)
    frames = framing.frames(past)
    x = model.read(framing.inputs(panel, places, frames), backend)
    framed = Posterior(Query.of(model, backend, x, None, 0, False), range(horizon))
    future = framing.future(panel, places)
    known = ~np.isnan(future)
    y, windows = future[known], np.nonzero(known)[0]
    u = framed.sample(_N_DRAWS // future.size + 2, random_state=rng)[:, known]

    def on_line(own: Framing) -> Array:
        stretched = own.stretched(frames, past)
        return stretched.levels[known] + stretched.spreads[windows] * u

    def candidate(stretch: float) -> Framing:
        own = replace(framing, stretch=stretch)
        return replace(own, first_edge=_first_edge(on_line(own), y)) if are_counts else own

    def draws(own: Framing) -> Array:
        line = on_line(own)
        if are_counts:
            return np.where(line < own.first_edge, 0, np.maximum(line.round(), 1))
        return np.maximum(line, 0)

    variance = np.var(y - draws(framing).mean(axis=0)) / len(y) + 1e-300  # of the values' mean

    def misfit(own: Framing) -> float:
        error = draws(own).mean() - y.mean()
        return float(error**2 / variance + (np.log(own.stretch) / _PRIOR_DEVIATION) ** 2)

    def crps(own: Framing) -> float:
        values = draws(own)
        errors = np.abs(values - y).mean(axis=0) - np.abs(np.diff(values, axis=0)).mean(axis=0) / 2
        return float(np.mean(errors / frames.spreads[windows]))

    best = min(map(candidate, _STRETCHES.tolist()), key=misfit)
    return best if crps(best) <= crps(framing) * (1 + _MOST_LOSS) else framing
