"""Build a head that begins as a good linear model.

Each node's frame measures its outputs in units of their own linear residual, and whitens its
parents. So a network whose output starts at zero only has to learn what is left.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightnson._graphs.chow_liu import Dependence
from lightnson._graphs.graph import GraphNode, Structure
from lightnson._outputs.category import class_scores
from lightnson._tables.scaling import quantile
from lightnson.backends.arrays import Array
from lightnson.backends.domains import CIRCLE, CLASSES, Domain
from lightnson.backends.families import FAMILIES
from lightnson.backends.layout import Layout, NodeRows

from .linear import LinearFit, Regression, deviation, impute, robust_ridge, whitening
from .settings import HeadSettings, first_links, make_layout, with_views

_SEAMS = np.arange(4) * math.pi / 2  # the places at which a circle may be cut open
_SEAM_ROWS = 1_000
_DEPENDENCE_ROWS = 10_000

# In a frame's units, where the linear residuals have a deviation of 1.
_FARTHEST_CENTRE = 3
_FARTHEST_PARENT = 5  # of a class; a rare class of another category lies far out
_NARROWEST_KERNEL = 0.2
_WIDEST_KERNEL = 1.3
_PRIOR_ROWS = 0.5  # that each class is given, so that none starts with no weight


class Regressors(NamedTuple):
    """The features on which the outputs are regressed. There may be none."""

    x: Array  # (n, F)
    groups: Array  # (F,) from 1; each has a ridge penalty of its own
    weights: Array  # (n,) what each row is worth, where an independent one is worth 1
    shifts: Array | None = None  # (n, D) known parts of the outputs, which are taken off first


class Start(NamedTuple):
    """A graph whose parameters make it a linear model."""

    layout: Layout
    bias: Array  # (R,) the parameters' constant parts
    path: Array  # (V, F) the slopes of the nodes' offsets
    sizes: Array  # (V,) the root mean square of each dimension in its frame, with all its tails


def completed(z: Array, domains: Sequence[Domain], x: Array, rng: "np.random.Generator") -> Array:
    """Return outputs (n, D) with their gaps drawn from a linear model on the features x."""
    if not np.isnan(z).any():
        return z
    loose = np.array([domain.loosen(part, rng) for domain, part in zip(domains, z.T, strict=True)])
    filled = impute(x, loose.T, rng).T
    snapped = [domain.snap(part) for domain, part in zip(domains, filled, strict=True)]
    return np.where(np.isnan(z.T), snapped, z.T).T


def _unwrapped(z: Array, design: Array) -> Array:
    """Return angles with their circle cut where a linear function of the inputs fits best."""
    options = [(z - seam + math.pi) % (2 * math.pi) + seam - math.pi for seam in _SEAMS]
    design = design[:_SEAM_ROWS]
    regressions = [Regression.plain(option[:_SEAM_ROWS]) for option in options]
    fits = robust_ridge(design, np.ones(design.shape[1], int), np.ones(len(design)), regressions)
    return options[int(np.argmin([np.mean(np.abs(fit.residuals) ** 0.5) for fit in fits]))]


def latent(z: Array, domains: Sequence[Domain], design: Array, rng: "np.random.Generator") -> Array:
    """Return outputs (n, D) with cells spread out, circles cut open, and classes put in order.

    The order is that in which the classes differ most in the other outputs.
    """
    result = z.copy(order="K")
    categories = [j for j, domain in enumerate(domains) if domain.kind == CLASSES]
    for j, domain in enumerate(domains):
        if domain.kind == CIRCLE:
            result[:, j] = _unwrapped(z[:, j], design)
        elif domain.kind == CLASSES:
            ranks = class_scores(z, j, domain.n_classes, categories)[0].argsort().argsort()
            result[:, j] = ranks[z[:, j].astype(int)] + rng.random(len(z))
        else:
            result[:, j] = domain.loosen(z[:, j], rng)
    return result


def _less_shifts(
    z: Array, domains: Sequence[Domain], design: Regressors, rng: "np.random.Generator"
) -> tuple[Array, Array]:
    """Return outputs (n, D) and their `latent` stand-ins, without the design's shifts."""
    loose = latent(z, domains, design.x, rng)
    if design.shifts is None:
        return z, loose
    on_lines = design.shifts * [domain.ordered for domain in domains]
    turns = (z - design.shifts + math.pi) % (2 * math.pi) - math.pi
    return z - on_lines, np.where([d.kind == CIRCLE for d in domains], turns, loose - on_lines)


def residual_dependence(
    design: Regressors,
    z: Array,
    domains: Sequence[Domain],
    censored: Sequence[int],
    rng: "np.random.Generator",
    n_threads: int = 1,
) -> Dependence:
    """Return how outputs (n, D) depend on each other, beyond what their linear model explains."""
    _, loose = _less_shifts(z, domains, design, rng)
    regressions = [Regression.plain(column) for column in loose.T]
    fits = robust_ridge(*design[:3], regressions, n_threads)
    residuals = np.column_stack([fit.residuals[:_DEPENDENCE_ROWS] for fit in fits])
    # With no children, the probability of a range needs no draws.
    return Dependence(residuals, censored, [domain.n_classes for domain in domains])


class _Frame(NamedTuple):
    """v = matrix @ y - path @ features - shift, and its values (n, dimensions) on the sample."""

    matrix: Array
    path: Array
    shift: Array
    values: Array


class _Columns(NamedTuple):
    """A node's values (n, dimensions) on the sample. The node is one `with_views`."""

    node: GraphNode
    y: Array  # as its frame reads them
    targets: Array  # the same with no ties

    @classmethod
    def of(
        cls,
        node: GraphNode,
        domains: Sequence[Domain],
        z: Array,
        loose: Array,
        rng: "np.random.Generator",
    ) -> "_Columns":
        """Take them from the outputs, and from their `latent` stand-ins."""
        y = z[:, node.parents + node.outputs]
        targets = loose[:, node.parents + node.outputs]
        for i, parent in enumerate(node.parents):
            if not domains[parent].ordered:
                y[:, i] = domains[parent].view(y[:, i], i - node.parents.index(parent))
                targets[:, i] = y[:, i] + rng.uniform(-0.5, 0.5, len(y))
        return cls(node, y, targets)

    def regressions(self, settings: HeadSettings, domains: Sequence[Domain]) -> list[Regression]:
        """Return one for each output but the categories, on the dimensions that it follows."""
        links = first_links(self.node, settings.bandwidth_form, domains)
        return [
            Regression(self.targets[:, j], self.y[:, links[j] : j])
            for j, output in enumerate(self.node.outputs, len(self.node.parents))
            if domains[output].kind != CLASSES
        ]


def _frame(
    settings: HeadSettings,
    columns: _Columns,
    domains: Sequence[Domain],
    design: Array,
    parent_fits: Mapping[int, LinearFit],
    own_fits: Iterator[LinearFit],
) -> _Frame:
    """Whiten a node's parents, and take the next fits for its `regressions`."""
    node, y, targets = columns
    n_parents = len(node.parents)
    n_dims = y.shape[1]
    n_features = design.shape[1]
    matrix = np.zeros((n_dims, n_dims))
    path = np.zeros((n_dims, n_features))
    shift = np.zeros(n_dims)
    if n_parents:
        for i, parent in enumerate(node.parents):
            if parent in parent_fits:
                path[i] = parent_fits[parent].slopes
        centred = targets[:, :n_parents] - design @ path[:n_parents].T
        shift[:n_parents] = quantile(centred.T, 0.5)
        centred -= shift[:n_parents]
        diagonal = settings.bandwidth_form == "diagonal"
        white = np.diag(1 / deviation(centred)) if diagonal else whitening(centred)
        matrix[:n_parents, :n_parents] = white
        path[:n_parents] = white @ path[:n_parents]
        shift[:n_parents] = white @ shift[:n_parents]
    for j, output in enumerate(node.outputs, n_parents):
        if domains[output].kind == CLASSES:
            matrix[j, j] = 1
            continue
        fit = next(own_fits)
        row = np.append(-fit.slopes[n_features:], 1)
        matrix[j, j + 1 - len(row) : j + 1] = row / fit.scale
        path[j] = fit.slopes[:n_features] / fit.scale
        shift[j] = fit.intercept / fit.scale
    if domains[node.outputs[-1]].kind != CLASSES:
        y = np.column_stack([y[:, :-1], targets[:, -1]])
    return _Frame(matrix, path, shift, y @ matrix.T - design @ path.T - shift)


def _fit_frames(
    settings: HeadSettings,
    nodes: Structure,
    domains: Sequence[Domain],
    design: Regressors,
    z: Array,
    rng: "np.random.Generator",
    n_threads: int,
) -> list[_Frame]:
    """Regress each output on x and the dimensions before it, and each parent on x alone."""
    z, loose = _less_shifts(z, domains, design, rng)
    parents = []
    if settings.residual_parents:
        parents = sorted({j for node in nodes for j in node.parents if domains[j].ordered})
    columns = [_Columns.of(node, domains, z, loose, rng) for node in nodes]
    regressions = [Regression.plain(loose[:, j]) for j in parents]
    regressions += [one for each in columns for one in each.regressions(settings, domains)]
    fits = robust_ridge(*design[:3], regressions, n_threads)
    parent_fits = dict(zip(parents, fits, strict=False))
    own_fits = iter(fits[len(parents) :])
    return [_frame(settings, each, domains, design.x, parent_fits, own_fits) for each in columns]


def _place_kernels(
    settings: HeadSettings,
    rows: NodeRows,
    n_parents: int,
    values: Array,
    bias: Array,
    rng: "np.random.Generator",
) -> None:
    """Put the kernels on rows that span the first output's range, with bandwidths of all sizes."""
    n_kernels = settings.n_kernels
    # At this scale a kernel of the family has a variance of 1.
    log_unit_scale = -0.5 * np.log(FAMILIES[settings.kernel].variance)
    bias[rows.log_scale[n_parents:]] = log_unit_scale
    if n_kernels == 1:
        return
    # Each kernel takes a row from the middle half of its own share of the ranks.
    levels = (np.arange(n_kernels) + rng.uniform(0.25, 0.75, n_kernels)) / n_kernels
    ranks = (levels * len(values)).astype(int)
    chosen = values[np.argsort(values[:, n_parents], kind="stable")[ranks]]
    bias[rows.centre] = settings.spread * np.clip(chosen.T, -_FARTHEST_CENTRE, _FARTHEST_CENTRE)
    bias[rows.centre[n_parents:]] *= np.exp(-log_unit_scale)
    if settings.learn_bandwidths:
        evenly_spaced = np.linspace(np.log(_NARROWEST_KERNEL), np.log(_WIDEST_KERNEL), n_kernels)
        log_widths = rng.permutation(evenly_spaced)
        bias[rows.log_bandwidth[n_parents:]] = log_widths
        bias[rows.log_bandwidth[:n_parents]] = log_widths / 2
    else:
        bias[rows.log_bandwidth] = -0.5 * np.log(n_kernels)


def _place_classes(
    settings: HeadSettings,
    rows: NodeRows,
    n_classes: int,
    values: Array,
    bias: Array,
    rng: "np.random.Generator",
) -> None:
    """Give each class its share of the rows, and put its kernels where its rows' parents are.

    Where the classes fix a parent, as cities do their countries, the kernels begin narrow.
    """
    classes = values[:, -1].astype(int)
    parents = np.clip(values[:, :-1], -_FARTHEST_PARENT, _FARTHEST_PARENT)
    counts = np.bincount(classes, minlength=n_classes)
    each = len(rows.logit) // n_classes
    bias[rows.logit] = np.log((counts + _PRIOR_ROWS) / (counts.max() + _PRIOR_ROWS)).repeat(each)
    sums = np.zeros((n_classes, parents.shape[1]))
    np.add.at(sums, classes, parents)
    errors = parents - sums[classes] / counts[classes, None]
    spare_rows = len(classes) - np.count_nonzero(counts)
    # The share of each parent's variance that is left within the classes.
    left = (np.square(errors).sum(axis=0) + 1) / (spare_rows * parents.var(axis=0) + 1)
    left = np.clip(left, _NARROWEST_KERNEL**2, 1)
    means = sums / (counts[:, None] + left)
    if settings.learn_bandwidths:
        bias[rows.log_bandwidth[:-1]] = np.log(left)[:, None] / 2
    for own, kernels in enumerate(np.arange(len(rows.logit)).reshape(n_classes, each)):
        mean = means[own]
        chosen = (
            rng.choice(parents[classes == own], each) if each > 1 and counts[own] else mean[None]
        )
        bias[rows.centre[:-1, kernels]] = (mean + settings.spread * (chosen - mean)).T


def fit_start(
    settings: HeadSettings,
    structure: Structure,
    domains: Sequence[Domain],
    design: Regressors,
    z: Array,
    dtype: str,
    rng: "np.random.Generator",
    n_threads: int,
) -> Start:
    """Fit the frames to outputs (n, D) with no gaps, and place the kernels within them."""
    nodes = [with_views(node, domains) for node in structure]
    frames = _fit_frames(settings, nodes, domains, design, z, rng, n_threads)
    layout = make_layout(settings, structure, [frame.matrix for frame in frames], dtype, domains)
    bias = np.zeros(layout.n_parameters)
    for node, frame, rows in zip(nodes, frames, layout.rows, strict=True):
        bias[rows.shift] = frame.shift
        if n_classes := domains[node.outputs[0]].n_classes:
            _place_classes(settings, rows, n_classes, frame.values, bias, rng)
        else:
            _place_kernels(settings, rows, len(node.parents), frame.values, bias, rng)
    sizes = [np.sqrt(np.mean(frame.values**2, axis=0)) for frame in frames]
    return Start(layout, bias, np.concatenate([f.path for f in frames]), np.concatenate(sizes))


def cover_tails(start: Start) -> None:
    """Let each output's widest kernel be as wide as the data, where a pile has shrunk its frame."""
    for node, rows in zip(start.layout.nodes, start.layout.rows, strict=True):
        own = zip(rows.log_bandwidth, start.sizes[rows.dims], strict=True)
        for places, size in list(own)[len(node.parents) :]:
            widest = places[start.bias[places].argmax()]
            start.bias[widest] = max(start.bias[widest], math.log(max(size, 1)))
