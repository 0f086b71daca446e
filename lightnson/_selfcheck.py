"""Check a backend against the reference, on the machine where it is to run."""

import time
from collections.abc import Iterator, Sequence

import numpy as np

from ._estimators.member import Member
from ._estimators.nson import NSON
from ._estimators.recipe import Recipe
from ._estimators.training.jobs import start_member
from ._estimators.training.rows import Sample
from ._estimators.training.steps import Steps
from ._graphs.graph import GraphNode
from ._head.head import Head
from ._inference.components import random_noise
from ._outputs.outputs import Outputs
from .backends import get_backend
from .backends.arrays import Array
from .backends.curves import Curve, Curves, Spline
from .backends.domains import Domain
from .backends.families import FAMILIES
from .backends.protocol import Backend, Batch
from .nn._features import NO_CELLS, plan_features
from .nn._optimizer import FlatAdamW

TOLERANCE = {"float32": 1e-3, "float64": 1e-9}  # as a share of a result's largest entry
SCORE_TOLERANCE = 0.1  # nats between two fits that differ in their rounding

_STRUCTURE = [GraphNode((), (2,)), GraphNode((2,), (0, 3)), GraphNode((0, 2), (1,))]
_SPLINE = Spline([-1.0, 0.0, 0.5, 2.0], [-0.5, 0.0, 0.6, 5.0], [0.3, 0.8, 1.5, 4.0])
_CURVES = Curves([Curve(2.0, 3.0), Curve(support=(-1, 1)), Curve(spline=_SPLINE), Curve()])


def _table(n: int) -> tuple[Array, Array]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(n, 4))
    y = np.cumsum(np.sin(x) + 0.3 * rng.normal(size=x.shape), axis=1)
    x[:, 3] = np.exp(2 * x[:, 3]) / 100  # so that it gets a logarithmic view
    return x, y


def _in_domains(y: Array, domains: Sequence[Domain]) -> Array:
    """Return values (D, ...) that outputs of these domains can take."""
    return np.array([domain.snap(part) for domain, part in zip(domains, y, strict=True)], y.dtype)


def _outputs(y: Array, mixed: bool) -> Outputs:
    """Return four real outputs; or a count, an angle, a category and one between bounds."""
    if not mixed:
        return Head(y, output_kinds="real", backend="numpy")._outputs
    table = np.column_stack([y[:, 0].round(), y[:, 1] % 6, y[:, 2].round() % 3, y[:, 3]])
    kinds = dict(enumerate(["discrete", "angle", "category", "real"]))
    bounds = {1: (0, 6), 3: (y.min() - 0.1, y.max() + 0.1)}
    return Head(table, output_kinds=kinds, bounds=bounds, backend="numpy")._outputs


def _random_member(kernel: str, dtype: str, on_grid: bool, mixed: bool) -> Member:
    x, y = _table(200)
    outputs = _outputs(y, mixed)
    y = _in_domains(y.T, outputs.domains).T
    rng = np.random.default_rng(1)
    recipe = Recipe(
        kernel=kernel,
        hidden=(24, 24),
        periodic=2.0,
        parent_gain=0.25,
        residual_parents=False,
        dropout=0.1,
        channels=4 * on_grid,
        dilations=(1,),
    )
    cells = np.array([[[0, 1]]]) if on_grid else NO_CELLS
    features = plan_features(x, [0] * 4, cells, output_cells=cells)
    sample = Sample(x, y, np.ones(len(x)))
    member = start_member(recipe, _STRUCTURE, features, sample, outputs, dtype, rng)
    for weights in member.weights.values():
        if not weights.any():  # the output layers
            weights[:] = rng.normal(0, 0.05, weights.shape)
    return member


def _results(backend: Backend, member: Member) -> dict[str, list[Array]]:
    """Run every operation once."""
    layout = member.layout
    dtype = member.layout.dtype
    rng = np.random.default_rng(2)
    x, y = _table(150)
    y = _in_domains(y.T.astype(dtype), layout.domains)
    weights = rng.random(len(x)).astype(dtype)
    theta = member.theta(backend, x)
    points = _in_domains(np.stack([y, y + 0.5, y - 1], axis=-1), layout.domains)
    drawn = np.where(rng.random(points.shape) < 0.5, np.nan, points)
    terms = np.zeros_like(points)
    noise = random_noise(layout, points.shape, rng)
    backend.sample(layout, theta, drawn, noise, range(3), terms)
    fresh, innovations = np.full((2, *points.shape), np.nan, dtype)
    backend.sample(layout, theta, fresh, noise, range(3), innovations=innovations)
    lines = [j for j, domain in enumerate(layout.domains) if domain.ordered]
    rows, landmarks = rng.normal(size=(2, 5, 3)), rng.normal(size=(2, 3, 40))
    value, gradient = backend.log_prob_grad(layout, theta, y, weights)

    optimizer = FlatAdamW(
        backend, member.weights, dict.fromkeys(member.weights, (1.0, 0.1)), 1.0, 10
    )
    block = Batch(*map(backend.to_device, (member.features.expand(x, dtype), y, weights)))
    steps = Steps(backend, member.on(backend, optimizer.weights), optimizer, block, 16, rng)
    # At a rate of 0 the weights stay, since Adam would magnify the sign of a gradient near 0.
    (log,) = backend.to_host([steps.take(rng.permutation(len(x)), np.zeros(steps.count(len(x))))])
    gradients = [array.copy() for array in backend.to_host(list(optimizer.gradients.values()))]
    optimizer.restart(optimizer.average)
    optimizer.gradients["head.weight"][...] = 1
    for _ in range(2):
        optimizer.step(0.1)
    return {
        "network": list(theta),
        "density": [backend.log_prob(layout, theta, points)],
        "density with gradient": [value, *gradient],
        "conditioning": list(backend.condition(layout, theta, points, 3)),
        "CDFs": [backend.cdf(layout, theta, points, points[..., :2] + 0.1)[lines]],
        "sampling": [drawn, terms, innovations],
        "similarity": [backend.similarity(rows, landmarks, np.array([0.5, 2.0]))],
        "maps back": backend.to_host(
            [backend.unmap(_CURVES, backend.to_device(y[:, None].copy()))]
        ),
        "training gradient": gradients,
        "update": backend.to_host([optimizer.named(optimizer.average)["head.weight"]]),
        "repeated steps": list(log.T),
    }


def errors(backend: Backend, dtype: str) -> dict[str, float]:
    """Return each operation's largest error, over all the kernel families, encoders and domains."""
    found: dict[str, list[float]] = {}
    for i, kernel in enumerate(FAMILIES):
        member = _random_member(kernel, dtype, on_grid=i % 2 == 1, mixed=i % 3 == 0)
        ours = _results(backend, member)
        truth = _results(get_backend("numpy"), member)
        for name, arrays in ours.items():
            pairs = zip(arrays, truth[name], strict=True)
            found.setdefault(name, []).extend(abs(a - b).max() / abs(b).max() for a, b in pairs)
    return {name: float(np.max(values)) for name, values in found.items()}


def fits(names: list[str]) -> Iterator[tuple[str, float, float]]:
    """Fit a small model on each backend. Yield its name, held-out log density and seconds."""
    x, y = _table(5000)
    for name in names:
        model = NSON(n_members=1, max_epochs=1, backend=name, random_state=0, verbose=False)
        model.fit(x[:100], y[:100])  # compiles
        start = time.perf_counter()
        model.set_params(max_epochs=10).fit(x[1000:], y[1000:])
        seconds = time.perf_counter() - start
        yield name, model.score(x[:1000], y[:1000]), seconds
