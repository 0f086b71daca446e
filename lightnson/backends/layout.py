"""The canonical node, and a graph of such nodes compiled to flat index arrays.

A node has m dimensions: its parents, then its own outputs. With y their values, kernel k is

    v    = (frame @ y - offset - shift) * exp(-log_scale)         shared by the kernels
    d_k  = v - centre_k
    u_kj = (d_kj - Σ_i slope_kji d_ki) * exp(-log_bandwidth_kj)   over the links i < j

with u ~ κ and weight ∝ exp(logit_k). This is u = B⁻¹(y - μ) with B⁻¹ stored in place of B,
so no system is solved. Graphs and bandwidth forms differ only in their frames and links.
`domains.py` says what changes for an output that is not just any real number.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from .arrays import Array
from .domains import CLASSES, PLAIN, REAL_LINE, Domain, Domains, compile_domains
from .families import FAMILIES

LOG_LIMIT = 8.0  # log scales and log bandwidths are clamped to ± this: the bandwidth's floor
FARTHEST = 1e17  # |u| is clamped to this, so that its square fits float32

OWN_GROUPS = ("shift", "log_scale", "centre", "log_bandwidth")
GROUPS = ("logit", "slope", *OWN_GROUPS, *(f"parent_{name}" for name in OWN_GROUPS))

# Columns of `Tables.nodes`: where a node's dimensions, own dimensions and rows begin, and its N.
FIRST_DIM, FIRST_OWN, FIRST_ROW, N_KERNELS = range(4)
# Columns of `Tables.dims`. From ROW on stand a dimension's shift, its log scale, N centres,
# N log bandwidths and N slopes for each link. VIEW is an index for `Domain.view`.
OUTPUT, FIRST_LINK, FRAME, ROW, VIEW = range(5)


class Node(NamedTuple):
    """One node's structure."""

    parents: tuple[int, ...]  # each as often in a row as it has views
    outputs: tuple[int, ...]
    frame: Array  # (m, m); an own output's row has nothing right of the diagonal
    first_link: tuple[int, ...]  # dimension j has links from first_link[j] <= i < j; a parent none

    @property
    def views(self) -> list[int]:
        """Which view of its output each dimension is."""
        parents = self.parents
        return [i - parents.index(j) for i, j in enumerate(parents)] + [0] * len(self.outputs)


class NodeRows(NamedTuple):
    """Where one node's parameters stand in θ."""

    logit: Array  # (N,)
    shift: Array  # (m,)
    log_scale: Array  # (m,)
    centre: Array  # (m, N)
    log_bandwidth: Array  # (m, N)
    slope: list[Array]  # for each dimension, (links, N)
    dims: slice  # its rows of the offsets


class Tables(NamedTuple):
    """A layout as compiled code reads it."""

    nodes: Array  # (nodes + 1, 4)
    dims: Array  # (V, 5)
    frame: Array  # every frame, flattened
    source: Array  # (R,) the row of `Theta.predicted` that feeds a parameter, or -1
    gain: Array  # (R,)
    family: int
    most_kernels: int  # of any one node
    most_dims: int
    most_rows: int
    # None where all are plain, for which less code is compiled. Pickles of 0.1.0 lack this field.
    domains: Domains | None = None


class Theta(NamedTuple):
    """Parameters for n rows, batch last: θ[r] = bias[r] + gain[r] * predicted[source[r]].

    A gradient has the same form, with the bias's summed over the rows.
    """

    bias: Array  # (R,)
    predicted: Array  # (S, n)
    offset: Array  # (V, n)

    def take(self, rows: Array | slice) -> "Theta":
        """Return the parameters of some of the rows."""
        if isinstance(rows, slice):
            return Theta(self.bias, self.predicted[:, rows].copy(), self.offset[:, rows].copy())
        rows = np.asarray(rows, like=self.offset)
        return Theta(self.bias, self.predicted.take(rows, axis=1), self.offset.take(rows, axis=1))


class Layout:
    """Nodes in topological order, with a place in θ for each of their parameters.

    Args:
        nodes: The graph, parents before children.
        n_kernels: N, for every node but those of classes.
        kernel: The family's name.
        gains: For each group that depends on x, the factor on its predicted part.
            The other groups are constants. "parent_log_scale" has no predicted part of its
            own: it takes that of the node's first output.
        dtype: The float type of the tables.
        domains: Each output's; by default the whole line.
    """

    def __init__(
        self,
        nodes: Sequence[Node],
        n_kernels: int,
        kernel: str,
        gains: Mapping[str, float],
        dtype: str = "float32",
        domains: Sequence[Domain] = (),
    ) -> None:
        self.node_of = {output: i for i, node in enumerate(nodes) for output in node.outputs}
        self.domains = tuple(domains) or (REAL_LINE,) * len(self.node_of)
        self.plain = all(domain.kind == PLAIN for domain in self.domains)
        self.nodes = tuple(nodes)
        self.n_kernels = n_kernels
        self.family = FAMILIES[kernel]
        self.dtype = np.dtype(dtype)
        self.rows: list[NodeRows] = []
        starts = []
        dims: list[tuple[int, ...]] = []
        row = frame = 0
        for node in nodes:
            size = len(node.first_link)
            first_dim = len(dims)
            count = self.domains[node.outputs[0]].n_kernels(n_kernels)
            starts.append((first_dim, first_dim + len(node.parents), row, count))
            self.rows.append(self._place(node, count, row, first_dim))
            for j, (output, view) in enumerate(
                zip(node.parents + node.outputs, node.views, strict=True)
            ):
                link = first_dim + node.first_link[j]
                dims.append((output, link, frame + j * size, self.rows[-1].shift[j], view))
            row = self.rows[-1].log_bandwidth[-1, -1] + 1 + self.rows[-1].slope[-1].size
            frame += size * size
        starts.append((len(dims), len(dims), row, 0))
        self.n_dims = len(dims)
        self.n_parameters = int(row)

        self.group = self._label_groups()  # (R,) indices into GROUPS
        gain = np.array([gains.get(name, 0.0) for name in GROUPS], dtype)[self.group]
        self.class_logits = np.zeros(self.n_parameters, bool)  # these always depend on x
        for node, rows in zip(nodes, self.rows, strict=True):
            if self.domains[node.outputs[0]].kind == CLASSES:
                self.class_logits[rows.logit] = True
                gain[rows.logit] = 1
                gain[rows.centre[-1]] = gain[rows.log_bandwidth[-1]] = 0  # they are never read
        tied = self.mask("parent_log_scale") & (gain != 0)
        # (S,) the parameter that each predicted row is for
        self.predicted_rows = np.flatnonzero((gain != 0) & ~tied)
        source = np.full(self.n_parameters, -1)
        source[self.predicted_rows] = np.arange(len(self.predicted_rows))
        if tied.any():
            for node, rows in zip(nodes, self.rows, strict=True):
                parents, own = np.split(rows.log_scale, [len(node.parents)])
                source[parents] = source[own[0]]
        frames = np.concatenate([node.frame.ravel() for node in nodes]).astype(dtype)
        most_dims, _, most_rows, _ = np.diff(starts, axis=0).max(axis=0).tolist()
        most_kernels = max(len(rows.logit) for rows in self.rows)
        self.domain_tables = compile_domains(self.domains, self.dtype)
        compiled = None if self.plain else self.domain_tables
        sizes = self.family.code, most_kernels, most_dims, most_rows, compiled
        self.tables = Tables(np.array(starts), np.array(dims), frames, source, gain, *sizes)
        # Node i is fed by rows first_predicted[i] up to first_predicted[i + 1].
        self.first_predicted = np.searchsorted(self.predicted_rows, self.tables.nodes[:, FIRST_ROW])

    def tables_within(self, limits: Array | None) -> Tables:
        """Return the tables, with these limits (D, 2, n) on the outputs that are NaN."""
        if limits is None:
            return self.tables
        return self.tables._replace(domains=self.domain_tables._replace(limits=limits))

    def _place(self, node: Node, n_kernels: int, row: int, first_dim: int) -> NodeRows:
        kernels = np.arange(n_kernels)
        n_links = np.arange(len(node.first_link)) - node.first_link
        sizes = 2 + (2 + n_links) * n_kernels
        shift = row + n_kernels + np.cumsum(sizes) - sizes
        centre = shift[:, None] + 2 + kernels
        slope = [
            centre[j] + (2 + np.arange(links)[:, None]) * n_kernels
            for j, links in enumerate(n_links)
        ]
        dims = slice(first_dim, first_dim + len(shift))
        return NodeRows(row + kernels, shift, shift + 1, centre, centre + n_kernels, slope, dims)

    def _label_groups(self) -> Array:
        group = np.full(self.n_parameters, GROUPS.index("slope"))
        for node, rows in zip(self.nodes, self.rows, strict=True):
            group[rows.logit] = GROUPS.index("logit")
            for name in OWN_GROUPS:
                parents, own = np.split(getattr(rows, name), [len(node.parents)])
                group[parents] = GROUPS.index(f"parent_{name}")
                group[own] = GROUPS.index(name)
        return group

    def locate(self, output: int) -> tuple[int, int]:
        """Return an output's node, and which of the node's dimensions it is."""
        node = self.nodes[index := self.node_of[output]]
        return index, len(node.parents) + node.outputs.index(output)

    def mask(self, *groups: str) -> Array:
        """Return which of the R parameters belong to these groups."""
        return np.isin(self.group, [GROUPS.index(name) for name in groups])

    def values(self, theta: Theta, rows: Array) -> Array:
        """Return these rows of θ, with the batch as a further axis."""
        source = self.tables.source[rows]
        value = np.repeat(theta.bias[rows][..., None], theta.offset.shape[1], axis=-1)
        fed = source >= 0
        value[fed] += self.tables.gain[rows][fed][:, None] * theta.predicted[source[fed]]
        return value
