"""Particles for evidence that the model finds very unlikely.

The methods of `evidence.py` start from the model's own draws. So they miss a mode in which a hidden
output lies far out in its tail, and their weights do not show it. Such a mode matters only if what
they did find is as unlikely, which `is_surprising` tests. Then `anneal` widens the kernels until
the evidence is ordinary, and follows the particles while the kernels narrow again.
"""

import math
from collections.abc import Sequence

import numpy as np

from lightnson._base.cloud import resample
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.layout import LOG_LIMIT, Layout

from .components import Component, depends_on_hidden, fill
from .evidence import Evidence
from .moves import Chains
from .weights import Particles, equally_weighted, gather, weigh

_PROBES = 32  # points of the prior, and of the posterior, that `_surprise` compares
_LOW_RANK = 3  # a tenth of the prior's probes have a lower density than the one of this rank
_SURPRISING = 5.0  # nats; a Student-t draw lies so far out once in a thousand times
_ORDINARY = 1.0  # nats; the model's own draws cover a posterior that lies no farther out
_LOG_WIDENING_STEP = 1.0  # between the widths that are tried; too wide a start only costs time
_LOG_NARROWING_STEP = 0.5  # over √d, it leaves a Gaussian more than half its effective particles


def _surprise(problem: Evidence, found: Particles) -> Array:
    """Return how far out in its tail each output lies in some of the particles, (D, n, probes).

    That is the nats by which its conditional density is below a low one among the model's draws.
    """
    backend = problem.backend
    component = problem.component
    points = problem.points
    prior = Evidence(
        backend, component._replace(limits=None), problem.given, points, _PROBES
    ).prior()
    z = np.concatenate([prior, found.resampled(_PROBES, 0.5)], axis=2)
    noise = points.noise(component.layout, 2 * _PROBES)
    terms = fill(backend, component, z, noise)
    low = np.sort(terms[..., :_PROBES], axis=2)[..., _LOW_RANK, None]
    # A rare class or cell hides no mode that wider kernels would find.
    smooth = np.array([not domain.has_cells for domain in component.layout.domains])
    return (low - terms[..., _PROBES:]) * problem.place(smooth[:, None, None])


def _worst(problem: Evidence, found: Particles, outputs: Array) -> Array:
    """Return the mean (n,) over the particles of the most surprise among some outputs (D, n)."""
    surprise = np.where(problem.place(outputs[..., None]), _surprise(problem, found), -np.inf)
    return problem.backend.to_host([surprise.max(axis=0).mean(axis=1)])[0]


def is_surprising(problem: Evidence, found: Particles) -> Array:
    """Return in which rows these particles explain the evidence only by some output's far tail."""
    upstream = depends_on_hidden(problem.component.layout, problem.known, problem.informed)
    return upstream & (_worst(problem, found, problem.needed) > _SURPRISING)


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
    change = np.zeros(layout.n_parameters, layout.dtype)
    for node in nodes:
        change[layout.rows[node].log_bandwidth] = log_factor
    bias = theta.bias + np.asarray(change, like=theta.bias)
    return component._replace(theta=theta._replace(bias=bias))


def anneal(problem: Evidence, found: Particles, move: bool) -> Particles:
    """Return particles for one row of surprising evidence, in place of those that were found.

    This is sequential Monte Carlo over the kernels' width, in the part of the graph that the
    surprise touches. Wide kernels join the modes, and keep their shares as they part again.
    """
    backend = problem.backend
    component = problem.component
    layout = component.layout
    size = problem.size
    needed = problem.needed[:, 0]
    known = problem.known[:, 0]
    (surprise,) = backend.to_host([_surprise(problem, found)[:, 0].mean(axis=1)])
    linked = needed & _linked(layout, (surprise > _ORDINARY) & needed, needed & ~known)
    if known[linked].all():
        return found
    nodes = [i for i, node in enumerate(layout.nodes) if linked[node.outputs[0]]]

    for log_factor in np.arange(_LOG_WIDENING_STEP, LOG_LIMIT, _LOG_WIDENING_STEP):
        wide = _widened(component, nodes, log_factor)
        easier = Evidence(backend, wide, problem.given, problem.points, size)
        start = easier.infer()
        easier.move_weak(start, np.ones(1, bool))
        if _worst(easier, start, linked[:, None]) < _ORDINARY:
            break
    else:
        # No width reaches the evidence, so the weights vouch for nothing.
        return found._replace(effective_size=np.ones(1))

    rng = np.random.default_rng(problem.points.seed)
    z = start.resampled(size, rng.random())
    chains = Chains(backend, wide, problem.known, linked[:, None])
    terms = chains.terms(z)
    log_evidence = start.log_evidence
    ancestors = problem.place(np.arange(size))
    n_steps = math.ceil(log_factor * math.sqrt(linked.sum()) / _LOG_NARROWING_STEP)
    for log_width in np.linspace(log_factor, 0, n_steps + 1)[1:].tolist():
        threads.checkpoint()
        chains.component = _widened(component, nodes, log_width)
        narrower = chains.terms(z)
        step = weigh(backend, z, (narrower - terms).sum(axis=0))
        log_evidence = log_evidence + step.log_evidence
        chosen = resample(step.weights, size, rng.random())
        z = gather(z, chosen)
        terms = gather(narrower, chosen)
        ancestors = ancestors[chosen[0]]
        chains.sweep(z, terms, rng, math.exp(log_width))
        chains.leap(z, terms, rng)
    # Particles with one ancestor count as one, since moves seldom take them to another mode.
    families = np.bincount(backend.to_host([ancestors])[0]) / size
    effective_size = np.minimum(start.effective_size, 1 / (families @ families))
    annealed = equally_weighted(z, log_evidence, effective_size)
    return problem.moved(annealed) if move else annealed
