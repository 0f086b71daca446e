"""Draw a graph."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike

from lightnson._base.checks import Label, instance, listed
from lightnson._estimators.nson import NSON
from lightnson._graphs.graph import Graph, owners
from lightnson.backends.arrays import Array

from ._axes import literal, single
from ._layout import Parents, arrange, curvature

if TYPE_CHECKING:
    from matplotlib.axes import Axes


_MOST_NAMED = 40  # nodes; more are drawn as dots


def _parents(graph: Graph, outputs: Sequence[Label]) -> Parents:
    """Return each node's parent nodes. `outputs` may add nodes that have no edge."""
    owner = owners(graph.nodes)
    ends = [*outputs, *graph.nodes, *(end for edge in graph.edges for end in edge)]
    # For each child and each of its parent nodes, the outputs or node names that edges start from.
    starts: dict[Label, dict[Label, set[Label]]] = {owner.get(end, end): {} for end in ends}
    if not starts:
        raise ValueError("the graph has no edges and no named nodes, so there is nothing to draw")
    for parent, child in graph.edges:
        by_parent = starts[owner.get(child, child)]
        by_parent.setdefault(owner.get(parent, parent), set()).add(parent)

    def is_whole(node: Label, used: set[Label]) -> bool:
        return node in used or used == set(graph.nodes[str(node)])

    return {
        child: {node: is_whole(node, used) for node, used in by_parent.items()}
        for child, by_parent in starts.items()
    }


def _read_positions(
    positions: Any, nodes: list[Label], outputs: Sequence[Label]
) -> dict[Label, Array]:
    """Return each node's (x, y), from a mapping or from rows in the order of the outputs."""
    if not isinstance(positions, Mapping):
        rows = np.atleast_1d(positions)
        positions = dict(zip(outputs or range(len(rows)), rows, strict=False))
    if absent := [node for node in nodes if node not in positions]:
        raise ValueError(f"positions lacks the nodes {listed(absent)}")
    places = {node: np.asarray(positions[node], np.float64) for node in nodes}
    for node, place in places.items():
        if place.shape != (2,) or not np.isfinite(place).all():
            raise ValueError(f"the position of {node!r} must be (x, y), got {positions[node]!r}")
    return places


def _draw_nodes(ax: "Axes", places: Mapping[Label, Array], align: str) -> dict[Label, Any]:
    """Draw the nodes. Return each one's box, at which arrows end, or None for a dot."""
    named = len(places) <= _MOST_NAMED
    points = np.array(list(places.values()))
    ax.scatter(points[:, 0], points[:, 1], s=0 if named else 12, color="black")
    if not named:
        return dict.fromkeys(places)
    box = {"boxstyle": "round", "facecolor": ("white", 0.6), "edgecolor": "0.3"}
    style: dict[str, Any] = {"ha": align, "va": "center", "fontsize": 9, "bbox": box}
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

    A dashed arrow starts from only some of its node's outputs.

    Args:
        source: A `Graph`; or a fitted `NSON`, for the graph of its heaviest member.
        positions: ``{node: (x, y)}``, with nodes as the graph names them, or (D, 2) in the
            outputs' order. None makes layers, or a circle if arrows would pass over layers.
        ax: Where to draw.
    """
    instance("source", source, Graph, NSON)
    outputs: Sequence[Label] = ()
    if isinstance(source, NSON):
        outputs = source._fitted().outputs.labels
        source = source.graphs_[0]
    parents = _parents(source, outputs)
    if positions is None:
        places, size, align = arrange(parents)
        ax = single(ax, size)
    else:
        places = _read_positions(positions, list(parents), outputs)
        align = "center"
        ax = single(ax, (5, 5))
        ax.set_aspect("equal")

    from matplotlib.patches import FancyArrowPatch

    boxes = _draw_nodes(ax, places, align)
    points = np.array(list(places.values()))
    for child, above in parents.items():
        for parent, whole in above.items():
            bend = curvature(places[parent], places[child], points)
            arrow = FancyArrowPatch(
                tuple(places[parent]),
                tuple(places[child]),
                patchA=boxes[parent],
                patchB=boxes[child],
                connectionstyle=f"arc3,rad={bend}",
                linestyle="-" if whole else "--",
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
