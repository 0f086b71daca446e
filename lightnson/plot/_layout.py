"""Where a graph's nodes go, and how its arrows bend."""

from collections import Counter
from typing import TypeAlias

import numpy as np

from lightnson._base.checks import Label
from lightnson._graphs.graph import in_order
from lightnson.backends.arrays import Array

Parents: TypeAlias = dict[Label, dict[Label, bool]]  # and whether each is a parent as a whole


def _layers(parents: Parents) -> dict[Label, tuple[int, float]]:
    """Return each node's depth, and its place across that layer, near its parents'."""
    from scipy.optimize import isotonic_regression

    depth: dict[Label, int] = {}
    for node in in_order(parents):
        depth[node] = 1 + max((depth[parent] for parent in parents[node]), default=-1)
    across: dict[Label, float] = {}
    for level in range(max(depth.values()) + 1):
        layer = [node for node in depth if depth[node] == level]
        wish = {node: np.mean([across[parent] for parent in parents[node]] or 0) for node in layer}
        layer.sort(key=wish.__getitem__)
        # The places nearest to those wishes that keep the order, and a distance of 1.
        steps = np.arange(len(layer))
        places = isotonic_regression([wish[node] for node in layer] - steps).x + steps
        across.update(zip(layer, places, strict=True))
    return {node: (depth[node], across[node]) for node in parents}


def arrange(parents: Parents) -> tuple[dict[Label, Array], tuple[float, float], str]:
    """Return the nodes' places, the figure's size in inches, and how to align the names."""
    layers = _layers(parents)
    if any(layers[node][0] - layers[parent][0] > 1 for node in parents for parent in parents[node]):
        # An arrow that passed over a layer would run through its nodes. A circle has room.
        order = in_order(parents)
        angles = 2 * np.pi * np.arange(len(order)) / len(order)
        side = min(3 + 0.25 * len(order), 10)
        points = np.column_stack([np.sin(angles), np.cos(angles)])
        return dict(zip(order, points, strict=True)), (1.25 * side, side), "center"
    widths = Counter(depth for depth, _ in layers.values())
    short, long = sorted([len(widths), max(widths.values())])
    # Names are wide, so the longer side runs down the page.
    downwards = len(widths) == long
    turn = np.array([[0, 1], [-1, 0]] if downwards else [[1, 0], [0, -1]])
    each = 0.7 + 0.09 * max(len(str(node)) for node in parents)
    size = np.clip(each * short, 4, 16), np.clip(0.7 * long, 2.5, 10)
    places = {node: turn @ place for node, place in layers.items()}
    return places, size, "center" if downwards else "left"


def curvature(start: Array, end: Array, points: Array) -> float:
    """Return the curvature with which an arrow avoids a node that lies in its way, or 0."""
    step = end - start
    offsets = points - start
    along, aside = (offsets @ v / max(step @ step, 1e-300) for v in (step, [-step[1], step[0]]))
    blocking = aside[(along > 0.05) & (along < 0.95) & (np.abs(aside) < 0.07)]
    return 0.0 if not len(blocking) else 0.3 if blocking[0] >= 0 else -0.3
