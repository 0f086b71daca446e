"""Lay a graph out, and draw it."""

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from .._checks import Label, instance, listed
from .._estimator import NSON
from .._graph import Graph, in_order, owners
from ..backends.families import Array
from ._axes import literal, single

if TYPE_CHECKING:
    from matplotlib.axes import Axes

Parents: TypeAlias = dict[Label, list[Label]]

_MOST_NAMED = 40  # nodes; more are drawn as dots


def _parents(source: Graph | NSON) -> Parents:
    """Return each node's parent nodes. Only a model knows the outputs that have no edge."""
    outputs: list[Label] = []
    if isinstance(source, NSON):
        outputs, source = list(source._fitted().outputs.labels), source.graphs_[0]
    owner = owners(source.nodes)
    ends = [*outputs, *source.nodes, *(end for edge in source.edges for end in edge)]
    parents: Parents = {owner.get(end, end): [] for end in ends}
    for parent, child in dict.fromkeys(tuple(owner.get(e, e) for e in x) for x in source.edges):
        parents[child].append(parent)
    if not parents:
        raise ValueError("the graph has no edges and no named nodes, so there is nothing to draw")
    return parents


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


def _arranged(parents: Parents) -> tuple[dict[Label, Array], tuple[float, float]]:
    """Return the nodes' places, and the figure's size in inches."""
    layers = _layers(parents)
    if any(layers[node][0] - layers[parent][0] > 1 for node in parents for parent in parents[node]):
        # An arrow that passed over a layer would run through its nodes. On a circle none does.
        order = in_order(parents)
        angles = 2 * np.pi * np.arange(len(order)) / len(order)
        side = min(3 + 0.25 * len(order), 10)
        points = np.column_stack([np.sin(angles), np.cos(angles)])
        return dict(zip(order, points, strict=True)), (1.25 * side, side)
    widths = Counter(depth for depth, _ in layers.values())
    short, long = sorted([len(widths), max(widths.values())])
    # Names are wide, so the longer side runs down the page.
    turn = np.array([[0, 1], [-1, 0]] if len(widths) == long else [[1, 0], [0, -1]])
    size = np.clip(1.5 * short, 4, 12), np.clip(0.7 * long, 2.5, 10)
    return {node: turn @ place for node, place in layers.items()}, size


def _read_positions(positions: Any, nodes: list[Label]) -> dict[Label, Array]:
    if not isinstance(positions, Mapping):
        positions = dict(enumerate(positions)) if np.iterable(positions) else {}
    if absent := [node for node in nodes if node not in positions]:
        raise ValueError(f"positions lacks the nodes {listed(absent)}")
    places = {node: np.asarray(positions[node], np.float64) for node in nodes}
    for node, place in places.items():
        if place.shape != (2,) or not np.isfinite(place).all():
            raise ValueError(f"the position of {node!r} must be (x, y), got {positions[node]!r}")
    return places


def _draw_nodes(ax: "Axes", places: Mapping[Label, Array]) -> dict[Label, Any]:
    """Return each node's box, at which arrows end, or None for a dot."""
    named = len(places) <= _MOST_NAMED
    points = np.array(list(places.values()))
    ax.scatter(points[:, 0], points[:, 1], s=0 if named else 12, color="black")
    if not named:
        return dict.fromkeys(places)
    box = {"boxstyle": "round", "facecolor": "white", "edgecolor": "0.3"}
    style: dict[str, Any] = {"ha": "center", "va": "center", "fontsize": 9, "bbox": box}
    boxes = {}
    for node, (x, y) in places.items():
        ax.text(x, y, literal(node), zorder=3, **style)
        # A box gets its size when it is drawn, so an unseen one goes before the arrows.
        unseen = ax.text(x, y, literal(node), zorder=1, alpha=0, **style)
        boxes[node] = unseen.get_bbox_patch()
    return boxes


def graph(
    source: Graph | NSON,
    *,
    positions: Mapping[Any, ArrayLike] | ArrayLike | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a graph, with an arrow from each parent to its child. Over 40 nodes are unnamed dots.

    Args:
        source: A `Graph`; or a fitted `NSON`, for the graph of its heaviest member.
        positions: ``{node: (x, y)}``, or (D, 2) for numbered outputs. None makes layers, or a
            circle if arrows would pass over layers.
        ax: Where to draw.
    """
    instance("source", source, Graph, NSON)
    parents = _parents(source)
    if positions is None:
        places, size = _arranged(parents)
        ax = single(ax, size)
    else:
        places = _read_positions(positions, list(parents))
        ax = single(ax, (5, 5))
        ax.set_aspect("equal")

    from matplotlib.patches import FancyArrowPatch

    boxes = _draw_nodes(ax, places)
    for child, above in parents.items():
        for parent in above:
            arrow = FancyArrowPatch(
                tuple(places[parent]),
                tuple(places[child]),
                patchA=boxes[parent],
                patchB=boxes[child],
                arrowstyle="-|>",
                mutation_scale=11,
                color="C0",
                clip_on=False,
                in_layout=False,
                zorder=2,
            )
            ax.add_artist(arrow)
    ax.margins(0.15 if len(places) <= _MOST_NAMED else 0.04)
    ax.autoscale_view()  # now, since the layout measures the names before it would happen
    ax.set_axis_off()
    return ax
