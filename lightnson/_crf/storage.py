"""A fitted CRF as JSON and named arrays, and back. docs/file-format.md describes them."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from lightnson._base import checks
from lightnson._files.archive import checked_arrays
from lightnson._files.records import parse, require, scores
from lightnson._networks.mlp import MLP
from lightnson.backends.arrays import Array

from .energies import Network
from .examples import Scheme, read_edges
from .labels import find_classes
from .model import CrfModel
from .training import Fit


def pack(model: CrfModel) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the model's header and arrays."""
    scheme, classes, shared, (network, objective, history, approximation) = model
    header = scheme._asdict() | {
        "edges": None if scheme.edges is None else scheme.edges.tolist(),
        "classes": classes.tolist(),
        "shared": shared,
        "approximation": approximation,
        "objective": objective,
        "history": history,
    }
    return header, {**network.weights, "scaling": network.scaling}


def unpack(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> CrfModel:
    """Undo `pack`, and check all that the kernels rely on."""
    graph = checks.choice("graph", header["graph"], ("chain", "grid", "fixed", "given"))
    edges = read_edges("edges", header["edges"]) if graph == "fixed" else None
    shape = None if header["shape"] is None else parse(tuple[int, ...], header, "shape")
    require(not shape or (min(shape) > 0 and len(shape) == 1 + (graph == "grid")), "a bad shape")
    sizes = (checks.integer(name, header[name], 0) for name in ("n_features", "n_edge_features"))
    width, n_edge_features = sizes
    classes = find_classes([header["classes"]])
    scheme = Scheme(graph, edges, shape or None, width, n_edge_features)
    k = len(classes)
    require(classes.tolist() == header["classes"], "its classes are not distinct and sorted")
    if header["names"] is not None:
        scheme = scheme._replace(names=parse(list[str], header, "names"))
        require(len(header["names"]) == width, "the names do not fit the features")
    groups = 1, 1
    if not (shared := checks.choice("shared", header["shared"], (True, False))):
        require(shape := shape or (), "weights that are not shared need a shape")
        n = math.prod(shape)
        n_edges = {"chain": n - 1, "grid": 2 * n - sum(shape), "fixed": len(header["edges"] or ())}
        groups = n, max(n_edges[graph], 1)
    encoder = MLP.from_weights(width, arrays)
    shapes = encoder.shapes | {"scaling": (2, width if encoder.layer_widths else 0)}
    width = encoder.width
    shapes["unary"] = groups[0], width + (arrays["unary"].shape[1] > width), k
    shapes["pairwise"] = groups[1], 1 + n_edge_features, k * k
    weights = checked_arrays(arrays, shapes, np.float64)
    require((weights["scaling"][1] > 0).all(), "its scales are not positive")
    scaling = weights.pop("scaling")
    history = scores(header["history"])
    approximation = header["approximation"] and str(header["approximation"])
    fit = Fit(Network(weights, scaling), float(header["objective"]), history, approximation)
    return CrfModel(scheme, classes, shared, fit)
