"""Where a graph's nodes go, and how its arrows bend."""

from collections import Counter
from typing import TypeAlias

import numpy as np

from lightnson._base.checks import Label
from lightnson._graphs.graph import in_order
from lightnson.backends.arrays import Array

# Each node's parents, and for each of those whether all its outputs are parents or only some.
Parents: TypeAlias = dict[Label, dict[Label, bool]]

# A node is in an arrow's way if it is this near, and not at an end. Both are in arrow lengths.
_CLEARANCE = 0.07
_END_ZONE = 0.05
_BEND = 0.3  # matplotlib's `rad` for an arrow that has to avoid a node


def _layers(parents: Parents) -> dict[Label, tuple[int, float]]:
    """Return each node's depth, and its place across that layer, near its parents'."""
    from scipy.optimize import isotonic_regression

    depth: dict[Label, int] = {}
    for node in in_order(parents):
        depth[node] = 1 + max((depth[parent] for parent in parents[node]), default=-1)
    across: dict[Label, float] = {}
    for level in range(max(depth.values()) + 1):
        layer = [node for node in depth if depth[node] == level]
        target = {
            node: np.mean([across[parent] for parent in parents[node]]) if parents[node] else 0.0
            for node in layer
        }
        layer.sort(key=target.__getitem__)
        # These are the places nearest to the targets that keep their order, and a distance of 1.
        steps = np.arange(len(layer))
        targets = np.array([target[node] for node in layer])
        places = isotonic_regression(targets - steps).x + steps
        across.update(zip(layer, places, strict=True))
    return {node: (depth[node], across[node]) for node in parents}


def _circle(parents: Parents) -> tuple[dict[Label, Array], tuple[float, float]]:
    """Return places that run clockwise from parents to children, and the figure's inches."""
    order = in_order(parents)
    angles = 2 * np.pi * np.arange(len(order)) / len(order)
    points = np.column_stack([np.sin(angles), np.cos(angles)])
    height = min(3 + 0.25 * len(order), 10)
    return dict(zip(order, points, strict=True)), (1.25 * height, height)


def arrange(parents: Parents) -> tuple[dict[Label, Array], tuple[float, float], str]:
    """Return the nodes' places, the figure's size in inches, and how to align the names."""
    layers = _layers(parents)
    drops = (layers[node][0] - layers[parent][0] for node in parents for parent in parents[node])
    if any(drop > 1 for drop in drops):
        # An arrow that passed over a layer would run through its nodes. A circle has room.
        return *_circle(parents), "center"
    widths = Counter(depth for depth, _ in layers.values())
    short, long = sorted([len(widths), max(widths.values())])
    # Names are wide, so the longer side runs down the page.
    downwards = len(widths) == long
    rotation = np.array([[0, 1], [-1, 0]] if downwards else [[1, 0], [0, -1]])
    longest_name = max(len(str(node)) for node in parents)
    column_inches = 0.7 + 0.09 * longest_name
    size = np.clip(column_inches * short, 4, 16), np.clip(0.7 * long, 2.5, 10)
    places = {node: rotation @ place for node, place in layers.items()}
    return places, size, "center" if downwards else "left"


def curvature(start: Array, end: Array, points: Array) -> float:
    """Return the curvature with which an arrow avoids a node that lies in its way, or 0."""
    step = end - start
    normal = np.array([-step[1], step[0]])
    squared_length = max(step @ step, 1e-300)  # two nodes may have one position
    offsets = points - start
    along = offsets @ step / squared_length
    aside = offsets @ normal / squared_length
    between = (along > _END_ZONE) & (along < 1 - _END_ZONE)
    blocking = aside[between & (np.abs(aside) < _CLEARANCE)]
    if not len(blocking):
        return 0.0
    return _BEND if blocking[0] >= 0 else -_BEND
