"""A head's settings, and the layout of parameters that they give a graph."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lightnson._base import checks, limits
from lightnson._graphs.graph import (
    Graph,
    GraphNode,
    Structure,
    fixed_structure,
    resolve,
)
from lightnson.backends.arrays import Array
from lightnson.backends.domains import CLASSES, Domain
from lightnson.backends.families import FAMILIES
from lightnson.backends.layout import GROUPS, OWN_GROUPS, Layout, Node

_GRAPHS = ("auto", "tree", "chain", "complete", "independent", "joint")


@dataclass(frozen=True)
class HeadSettings:
    """What a head's nodes are, and which of their parameters depend on x."""

    n_kernels: int = 4
    kernel: str = "student_t"
    bandwidth_form: str = "full"
    learn_weights: bool = True
    learn_bandwidths: bool = True
    residual_parents: bool = True  # whether a node sees its parents less their prediction from x
    shared_scale: bool = True  # whether a predicted scale stretches all of a node's kernels
    tie_scales: bool = True  # whether the node measures its parents by that scale too
    # Factors on what the network adds to each kernel's parameters; at 0 they are constants.
    weight_gain: float = 0.25
    own_gain: float = 0.25
    parent_gain: float = 0.0
    slope_gain: float = 0.1
    spread: float = 0.3  # 0 starts every kernel at the centre, 1 on a row of the data

    @property
    def fixed_groups(self) -> tuple[str, ...]:
        """The groups of parameters that keep their starting values."""
        groups = [] if self.learn_weights else ["logit"]
        if not (self.learn_bandwidths and self.shared_scale):
            groups += ["log_scale", "parent_log_scale"]
        if not self.learn_bandwidths:
            groups += ["log_bandwidth", "parent_log_bandwidth", "slope"]
        return tuple(groups)

    @property
    def gains(self) -> dict[str, float]:
        """The groups of parameters that depend on x, each with its factor."""
        gains = {"shift": 1.0, "log_scale": 1.0, "parent_shift": float(self.residual_parents)}
        if self.n_kernels > 1:  # a lone kernel would only repeat the shift and the scale
            gains["logit"] = self.weight_gain
            gains["centre"] = gains["log_bandwidth"] = self.own_gain
            gains["parent_centre"] = gains["parent_log_bandwidth"] = self.parent_gain
        gains["parent_log_scale"] = float(self.tie_scales)
        gains["slope"] = self.slope_gain
        return {group: gain for group, gain in gains.items() if group not in self.fixed_groups}


def with_views(node: GraphNode, domains: Sequence[Domain]) -> GraphNode:
    """Return a node with each parent as often as it has views."""
    parents = (parent for parent in node.parents for _ in range(domains[parent].n_views))
    return node._replace(parents=tuple(parents))


def first_links(node: GraphNode, bandwidth_form: str, domains: Sequence[Domain]) -> tuple[int, ...]:
    """Return, for each dimension of a node `with_views`, the first one that its centre follows.

    The parents come first. Dimension j follows those from this one up to j - 1, so j means none.
    """
    n_parents = len(node.parents)
    own = range(n_parents, n_parents + len(node.outputs))
    by_form = {"full": [0] * len(own), "block": [n_parents] * len(own), "diagonal": own}
    has_centres = domains[node.outputs[0]].kind != CLASSES
    return (*range(n_parents), *(by_form[bandwidth_form] if has_centres else own))


def count_parameters(
    settings: HeadSettings, structure: Structure, domains: Sequence[Domain]
) -> tuple[int, int, int]:
    """Return the entries of the frames, of θ, and at most of its predicted part, without them."""
    frames = class_logits = 0
    counts = dict.fromkeys(GROUPS, 0)
    for node in (with_views(node, domains) for node in structure):
        domain = domains[node.outputs[0]]
        n_kernels = domain.n_kernels(settings.n_kernels)
        links = first_links(node, settings.bandwidth_form, domains)
        frames += len(links) ** 2
        class_logits += n_kernels * (domain.kind == CLASSES)
        counts["logit"] += n_kernels
        counts["slope"] += n_kernels * sum(j - first for j, first in enumerate(links))
        for prefix, dims in ("parent_", node.parents), ("", node.outputs):
            for group, per_dimension in zip(OWN_GROUPS, (1, 1, n_kernels, n_kernels), strict=True):
                counts[prefix + group] += per_dimension * len(dims)
    predicted = {group for group, gain in settings.gains.items() if gain} - {"parent_log_scale"}
    return frames, sum(counts.values()), class_logits + sum(counts[group] for group in predicted)


def make_layout(
    settings: HeadSettings,
    structure: Structure,
    frames: Sequence[Array],
    dtype: str,
    domains: Sequence[Domain],
) -> Layout:
    """Compile a graph for outputs of these domains."""
    nodes = [
        Node(*node, frame, first_links(node, settings.bandwidth_form, domains))
        for node, frame in zip((with_views(n, domains) for n in structure), frames, strict=True)
    ]
    return Layout(nodes, settings.n_kernels, settings.kernel, settings.gains, dtype, domains)


def read_head_settings(
    n_kernels: Any, kernel: Any, bandwidth_form: Any, learn_weights: Any, learn_bandwidths: Any
) -> dict[str, Any]:
    """Check the arguments that `Head` and `NSON` share, and return them by name."""
    limits.refuse_count("kernels", checks.integer("n_kernels", n_kernels, 1), limits.KERNELS)
    forms = "full", "block", "diagonal"
    return {
        "n_kernels": int(n_kernels),
        "kernel": checks.choice("kernel", kernel, tuple(FAMILIES)),
        "bandwidth_form": checks.choice("bandwidth_form", bandwidth_form, forms),
        "learn_weights": bool(checks.choice("learn_weights", learn_weights, (True, False))),
        "learn_bandwidths": bool(
            checks.choice("learn_bandwidths", learn_bandwidths, (True, False))
        ),
    }


def read_graph(graph: Any, output_names: Sequence[str]) -> tuple[Structure | None, dict[str, Any]]:
    """Return the structure unless it is to be learned, and its name and most parents."""
    if isinstance(graph, Graph):
        name = "given"
        structure = resolve(graph, output_names)
    else:
        name = checks.choice("graph, unless it is a Graph,", graph, _GRAPHS)
        if name == "auto":
            return None, {}
        if name == "tree":
            return None, {"graph": "tree", "max_parents": 1}
        if name == "complete":
            frame_entries = len(output_names) ** 3 / 3  # the sum of j² over the nodes
            what = f"a complete graph of {len(output_names)} outputs"
            limits.refuse_bytes(what, 8 * frame_entries, 8 * limits.PARAMETERS)
        structure = fixed_structure(name, len(output_names))
    return structure, {"graph": name, "max_parents": max(len(node.parents) for node in structure)}
