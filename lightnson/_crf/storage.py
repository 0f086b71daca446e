"""A fitted CRF as JSON and named arrays, and back. docs/file-format.md describes them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._base.limits import ENERGY
from lightnson._files.archive import checked_arrays
from lightnson._files.records import parse, require, scores
from lightnson.backends.arrays import Array
from lightnson.nn._layers import DenseLayers

from .batch import States
from .energies import Network
from .examples import Scheme, read_edges
from .labels import find_classes
from .model import CrfModel
from .training import Fit


def pack(model: CrfModel) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the model's header and arrays."""
    scheme, classes, states, fit = model
    header = scheme._asdict() | {
        "edges": None if scheme.edges is None else scheme.edges.tolist(),
        "classes": classes.tolist(),
        "vocabulary": scheme.vocabulary is not None,
        "shared": states.shared,
        "n_latent": states.n_latent,
        "forbidden": states.forbidden.tolist(),
        "soft": fit.soft,
        "approximation": fit.approximation,
        "objective": fit.objective,
        "history": fit.history,
    }
    return header, {**fit.network.weights, "scaling": fit.network.scaling}


def _count_groups(scheme: Scheme) -> tuple[int, int]:
    """Return the numbers of groups of unary and of pairwise weights, where none are shared."""
    shape = scheme.shape or ()
    require(shape, "weights that are not shared need a shape")
    n_variables = math.prod(shape)
    n_edges = {
        "chain": n_variables - 1,
        "grid": 2 * n_variables - sum(shape),
        "fixed": 0 if scheme.edges is None else len(scheme.edges),
    }
    return n_variables, max(n_edges[scheme.graph], 1)


def _with_inputs(scheme: Scheme, header: Mapping[str, Any]) -> Scheme:
    """Return the scheme with what the header says of a vocabulary, and of a table's labels."""
    if parse(bool, header, "vocabulary"):
        vocabulary = {name: j for j, name in enumerate(parse(list[str], header, "names"))}
        require(len(vocabulary) == scheme.n_features, "the features' names are not distinct")
        scheme = scheme._replace(vocabulary=vocabulary)
    if parse(bool, header, "table"):
        require(scheme.graph in ("chain", "fixed"), "a table cannot have this graph")
        scheme = scheme._replace(table=True)
    if header["label_names"] is not None:
        names = parse(list[str], header, "label_names")
        require(scheme.table and (len(names),) == scheme.shape, "the names do not fit the labels")
        scheme = scheme._replace(label_names=names)
    return scheme


def _states(header: Mapping[str, Any], n_classes: int) -> States:
    pairs = parse(list[list[int]], header, "forbidden")
    fit = all(len(pair) == 2 and 0 <= min(pair) <= max(pair) < n_classes for pair in pairs)
    require(fit, "the forbidden pairs do not fit the classes")
    forbidden = np.array(pairs, np.int64).reshape(-1, 2)
    n_latent = checks.integer("n_latent", header["n_latent"], 1)
    return States(n_classes, n_latent, forbidden, parse(bool, header, "shared"))


def unpack(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> CrfModel:
    """Undo `pack`, and check all that the kernels rely on."""
    graph = checks.choice("graph", header["graph"], ("chain", "grid", "fixed", "given"))
    edges = read_edges("edges", header["edges"]) if graph == "fixed" else None
    shape = None if header["shape"] is None else parse(tuple[int, ...], header, "shape")
    n_axes = 2 if graph == "grid" else 1
    require(not shape or (min(shape) > 0 and len(shape) == n_axes), "a bad shape")
    n_features = checks.integer("n_features", header["n_features"], 0)
    n_edge_features = checks.integer("n_edge_features", header["n_edge_features"], 0)
    classes = find_classes([header["classes"]])
    scheme = Scheme(graph, edges, shape or None, n_features, n_edge_features)
    require(classes.tolist() == header["classes"], "its classes are not distinct and sorted")
    if header["names"] is not None:
        scheme = scheme._replace(names=parse(list[str], header, "names"))
        require(len(header["names"]) == n_features, "the names do not fit the features")
    if header["edge_names"] is not None:
        scheme = scheme._replace(edge_names=parse(list[str], header, "edge_names"))
        require(len(header["edge_names"]) == n_edge_features, "the names do not fit the edges")
    scheme = _with_inputs(scheme, header)
    states = _states(header, len(classes))
    require(not (scheme.table and states.shared), "a table's labels cannot share their weights")
    k = states.size
    unary_groups, pairwise_groups = (1, 1) if states.shared else _count_groups(scheme)
    encoder = DenseLayers.from_weights(n_features, arrays)
    shapes = encoder.shapes | {"scaling": (2, n_features if encoder.layer_widths else 0)}
    has_intercept = arrays["unary"].shape[1] > encoder.width
    shapes["unary"] = unary_groups, encoder.width + 1 if has_intercept else encoder.width, k
    shapes["pairwise"] = pairwise_groups, 1 + n_edge_features, k * k
    weights = checked_arrays(arrays, shapes, np.float64)
    require((weights["scaling"][1] > 0).all(), "its scales are not positive")
    scaling = weights.pop("scaling")
    sound = all(np.abs(array).max(initial=0) <= ENERGY for array in weights.values())
    require(sound, "its weights are too large to give finite answers")
    history = scores(header["history"])
    approximation = header["approximation"] and str(header["approximation"])
    soft = parse(bool, header, "soft")
    fit = Fit(Network(weights, scaling), float(header["objective"]), history, approximation, soft)
    return CrfModel(scheme, classes, states, fit)
