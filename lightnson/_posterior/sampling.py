"""Independent draws."""

from collections.abc import Sequence

import numpy as np

from lightnson._inference.components import (
    BATCH,
    Component,
    at_row,
    depends_on_hidden,
    fill,
    random_noise,
)
from lightnson._inference.particles import ParticleEngine
from lightnson._inference.points import PointSet
from lightnson._tables.between import outside
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .queries import Chunk, Query, power_of_two

_CELLS = 1 << 19  # numbers that are drawn in one call
_LEAST_DRAWS_PER_CALL = 32
_PARTICLES_PER_DRAW = 4  # so that resampling repeats few of them
_MOST_PARTICLES = 1 << 18


def _ancestral(
    backend: Backend,
    components: Sequence[Component],
    given: Array,
    n: int,
    rng: "np.random.Generator",
) -> Array:
    """Return n draws for each row (D, rows, n): of a component, then of its nodes in order.

    That is exact only where nothing that is given (D, rows) depends on what is not.
    """
    blank = given[..., None]
    log_shares = np.log([[c.weight] for c in components])
    if not np.isnan(given).all() or components[0].limits is not None:
        given_terms = [
            fill(backend, c, blank.copy(), random_noise(c.layout, blank.shape, rng))
            for c in components
        ]
        log_shares = log_shares + np.sum(given_terms, axis=1, dtype=float)[..., 0]
    cumulative = np.cumsum(np.exp(log_shares - log_shares.max(axis=0)), axis=0)[..., None]
    owners = (cumulative <= rng.random((given.shape[1], n)) * cumulative[-1]).sum(axis=0)
    result = np.empty((*given.shape, n), given.dtype)
    for index, component in enumerate(components):
        owned = owners == index
        rows = np.flatnonzero(owned.any(axis=1))
        layout, theta, _, limits = component if len(rows) == len(owned) else component.take(rows)
        counts = owned[rows].sum(axis=1, keepdims=True)
        z = np.repeat(blank.take(rows, axis=1), counts.max(initial=1), axis=2)
        noise = random_noise(layout, z.shape, rng)
        backend.sample(layout, theta, z, noise, range(len(layout.nodes)), None, limits)
        if owned.all():
            return z
        result[:, owned] = z[:, np.arange(z.shape[2]) < counts]
    return result


def sample(query: Query, columns: Sequence[int], n: int, rng: "np.random.Generator") -> Array:
    """Return n draws for each row, (n, rows, columns), in the user's units."""
    entropy = int(rng.integers(2**63))
    result = np.empty((n, len(query.x), len(columns)))
    known = query.given_mask
    upstream = np.zeros(len(query.x), bool)  # rows with evidence that runs against the arrows
    if query.informed.any():
        for layout in query.model.layouts:
            upstream |= depends_on_hidden(layout, known, query.informed)

    def forward(chunk: Chunk) -> None:
        step = max(_CELLS // chunk.given.size, _LEAST_DRAWS_PER_CALL)

        def draw(start: int) -> None:
            own_rng = np.random.default_rng([entropy, chunk.rows[0], start])
            count = min(step, n - start)
            z = _ancestral(query.backend, chunk.components, chunk.given, count, own_rng)
            y = query.to_user(z, columns, chunk.rows)
            result[start : start + step, chunk.rows] = np.moveaxis(y, 2, 0)

        query.backend.map(draw, range(0, n, step))

    def resampled(chunk: Chunk) -> None:
        size = max(query.engine.size, min(power_of_two(_PARTICLES_PER_DRAW * n), _MOST_PARTICLES))
        for i, row in enumerate(chunk.rows):
            threads.checkpoint()
            own_rng = np.random.default_rng([entropy, row])
            points = PointSet(len(known), int(own_rng.integers(2**32)))
            engine = ParticleEngine(query.backend, points, size)
            ((_, cloud),) = engine.clouds(at_row(chunk.components, i), chunk.given[:, [i]])
            report(cloud.effective_size)
            chosen = own_rng.choice(cloud.values.shape[1], n, p=cloud.weights)
            result[:, row] = query.to_user(cloud.values[:, None, chosen], columns, [row])[0].T

    with query.watching_weights() as report:
        chunk_size = BATCH if n >= 16 else 8 * BATCH  # few draws would leave a call little to do
        query.each_chunk(forward, np.flatnonzero(~upstream), chunk_size)
        query.each_chunk(resampled, np.flatnonzero(upstream))
    for i, j in enumerate(columns):
        draws = result[..., i]
        rounded = query.model.outputs.columns[j].rounded(draws)
        if rounded is not draws:
            kept = known[j]
            if query.ranges is not None:  # rounding must not take a draw out of its range
                kept = kept | outside(query.ranges[:, j], rounded)
            np.copyto(draws, rounded, where=~kept)
    return result
