"""Build a member that begins as a good linear model.

Each node's frame measures its outputs in units of their own linear residual, and whitens its
parents. The output layer starts at zero, so the network only has to learn what is left.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lightnson._graphs.graph import GraphNode, Structure
from lightnson._networks.features import Features
from lightnson._nson.model.member import Member
from lightnson._nson.model.recipe import Recipe, first_links, make_layout
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.families import FAMILIES
from lightnson.backends.layout import NodeRows

from .linear import LinearFit, deviation, feature_groups, robust_ridge, whitening
from .sample import Sample


def fit_each_output(sample: Sample, features: Features) -> list[LinearFit]:
    """Regress each output on the inputs alone."""
    design = features.expand(sample.x, np.float64)
    groups = feature_groups(features)
    return [robust_ridge(design, target, groups, sample.weights) for target in sample.z.T]


class _Frame(NamedTuple):
    """v = matrix @ y - path @ features - shift, and its values (n, m) on the sample."""

    matrix: Array
    path: Array
    shift: Array
    values: Array


def _fit_frame(
    recipe: Recipe,
    factor: GraphNode,
    sample: Sample,
    design: Array,
    groups: Array,
    alone: Sequence[LinearFit],
) -> _Frame:
    p = len(factor.parents)
    y = sample.z[:, factor.parents + factor.outputs]
    m = y.shape[1]
    n_features = design.shape[1]
    matrix = np.zeros((m, m))
    path = np.zeros((m, n_features))
    shift = np.zeros(m)
    if p:
        if recipe.residual_parents:
            path[:p] = [alone[parent].slopes for parent in factor.parents]
        centred = y[:, :p] - design @ path[:p].T
        shift[:p] = np.median(centred, axis=0)
        centred -= shift[:p]
        diagonal = recipe.bandwidth_form == "diagonal"
        white = np.diag(1 / deviation(centred)) if diagonal else whitening(centred)
        matrix[:p, :p] = white
        path[:p] = white @ path[:p]
        shift[:p] = white @ shift[:p]
    for j, first in list(enumerate(first_links(factor, recipe.bandwidth_form)))[p:]:
        linked = np.concatenate([groups, np.zeros(j - first, int)])
        fit = robust_ridge(np.hstack([design, y[:, first:j]]), y[:, j], linked, sample.weights)
        matrix[j, first : j + 1] = np.append(-fit.slopes[n_features:], 1) / fit.scale
        path[j] = fit.slopes[:n_features] / fit.scale
        shift[j] = fit.intercept / fit.scale
    return _Frame(matrix, path, shift, y @ matrix.T - design @ path.T - shift)


def _place_kernels(
    recipe: Recipe, rows: NodeRows, p: int, values: Array, bias: Array, rng: "np.random.Generator"
) -> None:
    """Put the kernels on rows that span the first output's range, with bandwidths of all sizes."""
    n = recipe.n_kernels
    family_width = -0.5 * np.log(FAMILIES[recipe.kernel].variance)
    bias[rows.log_scale[p:]] = family_width
    if n == 1:
        return
    ranks = ((np.arange(n) + rng.uniform(0.25, 0.75, n)) / n * len(values)).astype(int)
    chosen = values[np.argsort(values[:, p], kind="stable")[ranks]]
    bias[rows.centre] = recipe.spread * np.clip(chosen.T, -3, 3)
    bias[rows.centre[p:]] *= np.exp(-family_width)
    if recipe.learn_bandwidths:
        widths = rng.permutation(np.linspace(np.log(0.2), np.log(1.3), n))
        bias[rows.log_bandwidth[p:]] = widths
        bias[rows.log_bandwidth[:p]] = widths / 2
    else:
        bias[rows.log_bandwidth] = -0.5 * np.log(n)


def start_member(
    recipe: Recipe,
    structure: Structure,
    features: Features,
    sample: Sample,
    dtype: str,
    rng: "np.random.Generator",
) -> Member:
    """Return an untrained member."""
    sample = sample.first(features.size + max(len(f.parents + f.outputs) for f in structure))
    design = features.expand(sample.x, np.float64)
    groups = feature_groups(features)
    alone = fit_each_output(sample, features) if recipe.residual_parents else []
    frames = []
    for factor in structure:
        threads.checkpoint()
        frames.append(_fit_frame(recipe, factor, sample, design, groups, alone))
    layout = make_layout(recipe, structure, [frame.matrix for frame in frames], dtype)

    bias = np.zeros(layout.n_parameters)
    for factor, frame, rows in zip(structure, frames, layout.rows, strict=True):
        bias[rows.shift] = frame.shift
        _place_kernels(recipe, rows, len(factor.parents), frame.values, bias, rng)
    encoder = recipe.encoder(features.size)
    weights = encoder.initial_weights(rng)
    weights["head.weight"] = np.zeros((len(layout.predicted_rows), encoder.width))
    weights["head.bias"] = bias
    member = Member(recipe, features, layout, weights)
    path = np.concatenate([frame.path for frame in frames])[member.path_dims]
    return member.with_weights(weights | {"path": path})
