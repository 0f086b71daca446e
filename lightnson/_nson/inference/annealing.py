"""Particles for evidence that the model finds very unlikely.

The methods of `evidence.py` start from the model's own draws. So they miss a mode in which a hidden
output lies far out in its tail, and their weights do not show it. Such a mode matters only if what
they did find is as unlikely, which `is_surprising` tests. Then `anneal` widens the kernels until
the evidence is ordinary, and follows the particles while the kernels narrow again.
"""

import math
from collections.abc import Sequence

import numpy as np

from lightnson.backends.arrays import Array
from lightnson.backends.layout import LOG_LIMIT, Layout
from lightnson.backends.protocol import Backend

from . import moves
from .components import Component, ancestry, depends_on_hidden, fill
from .evidence import Evidence, Particles, infer, resample, weigh
from .points import PointSet

_PROBES = 32  # points of the prior, and of the posterior, that `_surprise` compares
_LOW_RANK = 3  # a tenth of the prior's probes have a lower density than the one of this rank
_SURPRISING = 5.0  # nats; a Student-t draw lies so far out once in a thousand times
_ORDINARY = 1.0  # nats; the model's own draws cover a posterior that lies no farther out
_LOG_WIDENING_STEP = 1.0  # between the widths that are tried; too wide a start only costs time
_LOG_NARROWING_STEP = 0.5  # over √d, it leaves a Gaussian more than half its effective particles


def _surprise(
    backend: Backend, component: Component, given: Array, points: PointSet, found: Particles
) -> Array:
    """Return how far out in its tail each output lies in some of the particles, (D, probes).

    That is the nats by which its conditional density is below a low one among the model's draws.
    """
    layout = component.layout
    prior = np.full((len(given), 1, _PROBES), np.nan, given.dtype)
    noise = points.noise(layout, _PROBES)
    backend.sample(layout, component.theta, prior, noise, range(len(layout.nodes)))
    posterior = found.z.take(resample(found.weights, _PROBES, 0.5), axis=2)
    z = np.concatenate([prior, posterior], axis=2)
    terms = fill(backend, component, z, points.noise(layout, 2 * _PROBES))[:, 0]
    low = np.sort(terms[:, :_PROBES], axis=1)[:, _LOW_RANK, None]
    # A rare class or cell hides no mode that wider kernels would find.
    smooth = np.array([not domain.has_cells for domain in layout.domains])
    return (low - terms[:, _PROBES:]) * smooth[:, None]


def is_surprising(
    backend: Backend, component: Component, given: Array, points: PointSet, found: Particles
) -> bool:
    """Return whether these particles explain the evidence only by some output's far tail."""
    known = ~np.isnan(given)
    informed = known | component.ranged[:, 0]
    if not depends_on_hidden(component.layout, known, informed):
        return False
    needed = ancestry(component.layout, informed)
    surprise = _surprise(backend, component, given, points, found)
    return surprise[needed].max(axis=0).mean() > _SURPRISING


def _linked(layout: Layout, outputs: Array, hidden: Array) -> Array:
    """Return these outputs (D,), and all that share a node with them by way of hidden ones."""
    linked = outputs.copy()
    while True:
        before = linked.sum()
        for node in layout.nodes:
            hidden_parents = [j for j in node.parents if hidden[j]]
            family = [*hidden_parents, *node.outputs]
            linked[family] |= linked[family].any()
        if linked.sum() == before:
            return linked


def _widened(component: Component, nodes: Sequence[int], log_factor: float) -> Component:
    """Return the component with wider kernels in these nodes."""
    layout, theta, *_ = component
    bias = theta.bias.copy()
    for node in nodes:
        bias[layout.rows[node].log_bandwidth] += log_factor
    return component._replace(theta=theta._replace(bias=bias))


def anneal(
    backend: Backend,
    component: Component,
    given: Array,
    points: PointSet,
    size: int,
    found: Particles,
    move: bool,
) -> Particles:
    """Return particles for surprising evidence, in place of those that `infer` has found.

    This is sequential Monte Carlo over the kernels' width, in the part of the graph that the
    surprise touches. Wide kernels join the modes, and keep their shares as they part again.
    """
    layout = component.layout
    problem = Evidence(backend, component, given, points, size)
    needed = ancestry(layout, problem.informed)
    strained = _surprise(backend, component, given, points, found).mean(axis=1) > _ORDINARY
    linked = needed & _linked(layout, strained & needed, needed & ~problem.known)
    if problem.known[linked].all():
        return found
    nodes, hidden = problem.movable(linked)

    for log_factor in np.arange(_LOG_WIDENING_STEP, LOG_LIMIT, _LOG_WIDENING_STEP):
        wide = _widened(component, nodes, log_factor)
        start = infer(backend, wide, given, points, size)
        if _surprise(backend, wide, given, points, start)[linked].max(axis=0).mean() < _ORDINARY:
            break
    else:
        # No width reaches the evidence, so the weights vouch for nothing.
        return found._replace(effective_size=1.0)

    rng = np.random.default_rng(points.seed)
    z = start.z.take(resample(start.weights, size, rng.random()), axis=2)
    log_evidence = start.log_evidence
    ancestors = np.arange(size)
    n_steps = math.ceil(log_factor * math.sqrt(linked.sum()) / _LOG_NARROWING_STEP)
    for log_width in np.linspace(log_factor, 0, n_steps + 1)[1:]:
        before = backend.log_prob(layout, wide.theta, z, nodes)
        wide = _widened(component, nodes, log_width)
        after = backend.log_prob(layout, wide.theta, z, nodes)
        step = weigh(z, (after - before).sum(axis=0, dtype=float)[0])
        log_evidence += step.log_evidence
        chosen = resample(step.weights, size, rng.random())
        z = z.take(chosen, axis=2)
        ancestors = ancestors[chosen]
        moves.sweep(backend, wide, z, hidden[:, None, None], nodes, rng, math.exp(log_width))
        moves.leap(backend, wide, z, hidden, nodes, rng)
    # Particles with one ancestor count as one, since moves seldom take them to another mode.
    families = np.bincount(ancestors) / size
    effective_size = min(start.effective_size, 1 / float(families @ families))
    annealed = Particles(z, np.full(size, 1 / size), log_evidence, effective_size)
    return problem.moved(annealed, needed, rng) if move else annealed
