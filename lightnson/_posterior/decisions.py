"""Point answers that take a search: the joint mode, and the least expected loss."""

from collections.abc import Callable, Sequence

import numpy as np

from lightnson._base.cloud import Cloud
from lightnson._inference import modes
from lightnson._inference.components import at_row
from lightnson._inference.weights import gather
from lightnson._outputs.outputs import Kinds
from lightnson.backends import threads
from lightnson.backends.arrays import Array

from .queries import Chunk, Query

# A row's search starts from the densest few of some points of its cloud, and of all its beams.
_CLOUD_POINTS = 512
_MORE_CLOUD_POINTS = 2_048  # where there are no beams, which know nothing of walls and cells
_CLOUD_STARTS = 8
_BEAM_STARTS = 24
# For each step, how many of a row's searches take it.
_SURVIVORS = [64] * 6 + [12] * 8 + [5] * 16 + [3] * 270
_MARGINAL_SURVIVORS = [64] * 3 + [3] * 30  # where each value is an integral

_CANDIDATES = 64
# The search's steps, in standard deviations. They are halved whenever no move helps.
_FIRST_STEP = 0.5
_FINEST_STEP = 2e-3
_MOST_PASSES = 60


def _densest(query: Query, chunk: Chunk, points: Array, count: int) -> Array:
    """Return the densest few of each row's points (D, n, M)."""
    density = modes.user_density(query.backend, chunk.components, query.model.outputs, points)
    return gather(points, np.argsort(-density, axis=1, kind="stable")[:, :count])


def _starts(
    query: Query, chunk: Chunk, absent: Array, report: Callable[[Array], object]
) -> tuple[list[Array], Array]:
    """Return each row's starts (D, S), and the outputs' deviations (D, n)."""
    outputs = query.model.outputs
    components = chunk.components
    has_beams = components[0].layout.plain and components[0].limits is None
    size = _CLOUD_POINTS if has_beams else _MORE_CLOUD_POINTS
    engine = query.engine
    if not query.informed[:, chunk.rows].any():  # then no point is wasted
        engine = engine._replace(size=size)
    clouds = {}
    patterns = {}
    for i, cloud in engine.clouds(components, chunk.given):
        report(cloud.effective_size)
        if absent[:, i].any():
            asked = np.isnan(chunk.given[:, i]) & ~absent[:, i]
            patterns[i] = modes.commonest(outputs, cloud, asked)
        whole = cloud.weights is None and cloud.values.shape[1] == size
        clouds[i] = cloud if whole else cloud._replace(values=cloud.thinned(size), weights=None)
    points = np.stack([clouds[i].values for i in range(len(clouds))], axis=1)

    found = [_densest(query, chunk, points, _CLOUD_STARTS if has_beams else _BEAM_STARTS)]
    for component in components if has_beams else ():
        threads.checkpoint()
        paths = modes.beams(query.backend, component, chunk.given)
        found.append(_densest(query, chunk, paths, max(2, _BEAM_STARTS // len(components))))
    starts = list(np.concatenate(found, axis=2, dtype=np.float64).swapaxes(0, 1))
    for i in range(len(starts)) if any(domain.has_cells for domain in outputs.domains) else ():
        threads.checkpoint()
        if i in patterns:
            starts[i] = np.hstack([starts[i], patterns[i]])
        else:
            row = at_row(components, i)
            free = np.isnan(chunk.given[:, i])
            starts[i] = modes.improved(query.backend, row, outputs, clouds[i], starts[i], free)
    return starts, points.std(axis=2, dtype=np.float64)


def mode(query: Query, columns: Sequence[int]) -> Array:
    """Return the densest point (n, columns)."""
    absent = ~query.given_mask  # the outputs that are neither asked about nor given
    absent[list(columns)] = False
    result = np.empty((len(query.x), len(columns)))

    def run(chunk: Chunk) -> None:
        left_out = absent[:, chunk.rows]
        starts, deviations = _starts(query, chunk, left_out, report)
        rows = np.repeat(np.arange(len(starts)), [part.shape[1] for part in starts])
        units = np.where(np.isnan(chunk.given) & ~left_out, deviations + 1e-9, 0)[:, rows]
        objective = modes.joint_objective(query.backend, chunk.components)
        survivors = _SURVIVORS
        if left_out.any():
            objective = modes.marginal_objective(query.engine, chunk.components, left_out)
            survivors = _MARGINAL_SURVIVORS
        limits = chunk.components[0].limits
        z = np.hstack(starts)
        z = modes.climb(objective, query.model.outputs, z, rows, units, limits, survivors)
        result[chunk.rows] = query.to_user(z[..., None], columns, chunk.rows)[..., 0]

    # Rows with no evidence, with values alone and with ranges begin differently, so each kind has
    # chunks of its own.
    has_ranges = (query.informed != query.given_mask).any(axis=0)
    kinds = query.informed.any(axis=0).astype(int) + has_ranges
    with query.watching_weights() as report:
        for kind in np.unique(kinds):
            query.each_chunk(run, np.flatnonzero(kinds == kind))
    return result


def least_risk(cloud: Cloud, loss: Callable[[Array, Array], Array], kinds: Kinds) -> Array:
    """Return the best of many candidates, refined by a pattern search among possible values.

    An output that does not vary in the cloud stays as it is.
    """
    y = np.ascontiguousarray(kinds.to_labels(cloud.values.T))
    y.flags.writeable = False
    is_fixed = np.ptp(cloud.values, axis=1) == 0

    def risk(candidate: Array) -> float:
        losses = np.asarray(
            loss(y, np.broadcast_to(kinds.to_labels(candidate), y.shape)), np.float64
        )
        if losses.shape != y.shape[:1] or np.isnan(losses).any():
            raise ValueError(
                f"loss(y, candidate) must reduce the last axis and give no NaN: for shape "
                f"{y.shape} it gave shape {losses.shape}, with {np.isnan(losses).sum()} NaN"
            )
        return float(cloud.average(losses))

    def possible(point: Array) -> Array:
        nearest = [o.nearest(np.array(v)) for o, v in zip(kinds.outputs, point, strict=True)]
        return np.where(is_fixed, cloud.values[:, 0], nearest)

    centred = cloud.centred()
    median = cloud.quantile(np.array([0.5]))[0]
    points = cloud.thinned(_CANDIDATES).T
    best = min([possible(cloud.mean()), possible(median), *points], key=risk)
    lowest = risk(best)
    deviations = np.sqrt(cloud.average(centred**2))
    along_axes = np.diag(deviations)[deviations > 0]
    along_cloud = (points[:4] - points[-4:]) / 2  # for losses that couple the outputs
    directions = [*along_axes, *along_cloud]

    def keep_if_better(trial: Array) -> None:
        nonlocal best, lowest
        value = risk(trial)
        if value < lowest:
            best = trial
            lowest = value

    step = _FIRST_STEP
    for _ in range(_MOST_PASSES):
        before = lowest
        for move in (sign * step * direction for direction in directions for sign in (1, -1)):
            keep_if_better(possible(best + move))
        for j in np.flatnonzero(deviations).tolist():
            classes = kinds.outputs[j].classes
            for value in () if classes is None else classes:
                keep_if_better(np.where(np.arange(len(best)) == j, value, best))
        if lowest == before:
            step /= 2
        if step < _FINEST_STEP:
            break
    return best
