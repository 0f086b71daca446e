"""A member's settings, and the layout of parameters that they give a graph."""

from collections.abc import Sequence
from dataclasses import dataclass

from lightnson._graphs.graph import GraphNode, Structure
from lightnson.backends.arrays import Array
from lightnson.backends.domains import CLASSES, Domain
from lightnson.backends.layout import GROUPS, OWN_GROUPS, Layout, Node
from lightnson.nn._convolution import GridEncoder
from lightnson.nn._features import Features
from lightnson.nn._layers import MLP, Encoder
from lightnson.nn._periodic import Periodic


@dataclass(frozen=True)
class Recipe:
    """A member's settings, with nothing left as "auto"."""

    graph: str = "learned"  # or a named graph, or "given" by the user
    max_parents: int = 4
    n_kernels: int = 4
    kernel: str = "student_t"
    bandwidth_form: str = "full"
    learn_weights: bool = True
    learn_bandwidths: bool = True
    hidden: tuple[int, ...] = (128, 128, 128)
    bins: int = 0  # linear pieces for each numeric input
    periodic: float = 0.0  # the embeddings' fastest starting frequency; 0 for no embeddings
    channels: int = 0  # of the convolutions over the input grid; 0 for none
    dilations: tuple[int, ...] = ()  # one for each of their residual layers
    residual_parents: bool = True  # whether a node sees its parents less their prediction from x
    shared_scale: bool = True  # whether a predicted scale stretches all of a node's kernels
    tie_scales: bool = True  # whether the node measures its parents by that scale too
    # Factors on what the network adds to each kernel's parameters; at 0 they are constants.
    weight_gain: float = 0.25
    own_gain: float = 0.25
    parent_gain: float = 0.0
    slope_gain: float = 0.1
    spread: float = 0.3  # 0 starts every kernel at the centre, 1 on a row of the data
    dropout: float = 0.0
    input_noise: float = 0.0
    learning_rate: float = 0.012
    bias_rate: float = 4.0  # a factor on that rate, for the parameters' constant parts
    weight_decay: float = 0.1
    batch_size: int = 128
    max_epochs: int = 100
    patience: int = 10

    def _embedding(self, n_graded: int) -> Periodic | None:
        embeds = self.periodic and n_graded and self.hidden
        return Periodic(n_graded, self.periodic) if embeds else None

    def mlp(self, n_features: int, n_graded: int) -> MLP:
        """Return the MLP for so many features, whose first `n_graded` can be embedded."""
        return MLP(n_features, self.hidden, self._embedding(n_graded))

    def encoder(self, features: Features) -> Encoder:
        """Return the network for these features."""
        if not self.channels:
            return self.mlp(features.size, features.n_graded)
        cells, others = features.on_and_off_grid()
        embedding = self._embedding(features.n_graded)
        return GridEncoder(cells, others, self.channels, self.dilations, self.hidden, embedding)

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
    recipe: Recipe, structure: Structure, domains: Sequence[Domain]
) -> tuple[int, int, int]:
    """Return the entries of the frames, of θ, and at most of its predicted part, without them."""
    frames = class_logits = 0
    counts = dict.fromkeys(GROUPS, 0)
    for node in (with_views(node, domains) for node in structure):
        domain = domains[node.outputs[0]]
        n_kernels = domain.n_kernels(recipe.n_kernels)
        links = first_links(node, recipe.bandwidth_form, domains)
        frames += len(links) ** 2
        class_logits += n_kernels * (domain.kind == CLASSES)
        counts["logit"] += n_kernels
        counts["slope"] += n_kernels * sum(j - first for j, first in enumerate(links))
        for prefix, dims in ("parent_", node.parents), ("", node.outputs):
            for group, per_dimension in zip(OWN_GROUPS, (1, 1, n_kernels, n_kernels), strict=True):
                counts[prefix + group] += per_dimension * len(dims)
    predicted = {group for group, gain in recipe.gains.items() if gain} - {"parent_log_scale"}
    return frames, sum(counts.values()), class_logits + sum(counts[group] for group in predicted)


def make_layout(
    recipe: Recipe,
    structure: Structure,
    frames: Sequence[Array],
    dtype: str,
    domains: Sequence[Domain],
) -> Layout:
    """Compile a graph under a recipe, for outputs of these domains."""
    nodes = [
        Node(*node, frame, first_links(node, recipe.bandwidth_form, domains))
        for node, frame in zip((with_views(n, domains) for n in structure), frames, strict=True)
    ]
    return Layout(nodes, recipe.n_kernels, recipe.kernel, recipe.gains, dtype, domains)
