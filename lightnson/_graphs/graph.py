"""Which outputs depend on which."""

import heapq
from collections.abc import Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Any, NamedTuple, TypeAlias, TypeVar

from lightnson._base.checks import Label, is_integer, position
from lightnson.backends.layout import Layout

T = TypeVar("T")


class GraphNode(NamedTuple):
    """One node of a resolved graph: p(outputs | parents), by output index."""

    parents: tuple[int, ...]
    outputs: tuple[int, ...]


Structure: TypeAlias = list[GraphNode]  # parents before children


def _label(value: Any) -> Label:
    if not is_integer(value) and not isinstance(value, str):
        raise ValueError(f"a graph names outputs and nodes by index or by name, got {value!r}")
    return str(value) if isinstance(value, str) else int(value)


def in_order(parents: Mapping[T, Iterable[T]]) -> list[T]:
    """Return the keys, parents first and otherwise as they stand."""
    sorter = TopologicalSorter(parents)
    keys = list(parents)
    try:
        sorter.prepare()
    except CycleError as error:
        cycle = " -> ".join(map(repr, error.args[1]))
        raise ValueError(f"the graph has a cycle: {cycle}; remove one of these edges") from None
    rank = {key: i for i, key in enumerate(keys)}
    order: list[T] = []
    ready: list[int] = []
    while sorter.is_active():
        for key in sorter.get_ready():
            heapq.heappush(ready, rank[key])
        order.append(keys[heapq.heappop(ready)])
        sorter.done(order[-1])
    return order


def owners(nodes: Mapping[str, Sequence[T]]) -> dict[T, str]:
    """Return the node that holds each output."""
    found: dict[T, str] = {}
    for name, outputs in nodes.items():
        for output in outputs:
            if output in found:
                raise ValueError(
                    f"output {output!r} is in node {found[output]!r} and again in {name!r}; "
                    "each output belongs to one node"
                )
            found[output] = name
    return found


class Graph:
    """A directed acyclic graph over the outputs: p(y | x) = Π p(node | its parents, x).

    An output that the graph leaves out is an independent node.

    Args:
        edges: (parent, child) pairs. Each end is a node's name, or an output's index or name.
        nodes: Names for nodes that hold several outputs, such as a joint's two coordinates.

    >>> import lightnson as ln
    >>> ln.Graph(edges=[(0, 1), (1, 2)]).edges
    [(0, 1), (1, 2)]
    >>> ln.Graph(nodes={"neck": [0, 1], "head": [2, 3]}, edges=[("neck", "head")]).nodes["head"]
    [2, 3]
    """

    def __init__(
        self,
        edges: Iterable[tuple[Label, Label]] = (),
        *,
        nodes: Mapping[str, Iterable[Label]] | None = None,
    ) -> None:
        if nodes is not None and not isinstance(nodes, Mapping):
            raise ValueError(f"nodes must map each node's name to its outputs, got {nodes!r}")
        self._nodes: dict[str, list[Label]] = {}
        for name, outputs in (nodes or {}).items():
            if not isinstance(name, str):
                raise ValueError(f"a node's name must be a string, got {name!r}")
            if isinstance(outputs, str) or not isinstance(outputs, Iterable):
                raise ValueError(f"node {name!r} needs a list of outputs, got {outputs!r}")
            self._nodes[name] = [_label(output) for output in outputs]
            if not self._nodes[name]:
                raise ValueError(f"node {name!r} has no outputs")
        owners(self._nodes)

        pairs = []
        for edge in edges:
            ends = list(edge) if isinstance(edge, Iterable) and not isinstance(edge, str) else []
            if len(ends) != 2:
                raise ValueError(f"an edge must be a (parent, child) pair, got {edge!r}")
            pairs.append((_label(ends[0]), _label(ends[1])))
        self._edges = list(dict.fromkeys(pairs))
        parents: dict[Label, list[Label]] = {end: [] for edge in pairs for end in edge}
        for parent, child in pairs:
            parents[child].append(parent)
        in_order(parents)

    @property
    def edges(self) -> list[tuple[Label, Label]]:
        """The (parent, child) pairs."""
        return list(self._edges)

    @property
    def nodes(self) -> dict[str, list[Label]]:
        """The named nodes, with their outputs."""
        return {name: list(outputs) for name, outputs in self._nodes.items()}

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Graph):
            return NotImplemented
        return self._nodes == other._nodes and set(self._edges) == set(other._edges)

    def __hash__(self) -> int:
        return hash(frozenset(self._edges))

    def __repr__(self) -> str:
        edges = repr(self._edges) if len(self._edges) <= 12 else f"<{len(self._edges)} edges>"
        return f"Graph(edges={edges}" + (f", nodes={self._nodes})" if self._nodes else ")")


def named_nodes(graph: Graph, names: Sequence[str]) -> dict[str, tuple[int, ...]]:
    """Return the outputs of each named node, by index."""
    return {
        name: tuple(position("graph", label, names) for label in outputs)
        for name, outputs in graph.nodes.items()
    }


def resolve(graph: Graph, names: Sequence[str]) -> Structure:
    """Return the graph's nodes over outputs with these names."""
    named = named_nodes(graph, names)
    owner = owners(named)
    for name, outputs in named.items():
        if name in names and names.index(name) not in outputs:
            raise ValueError(f"node {name!r} has the name of an output that it does not hold")
    node_of: list[Label] = [owner.get(j, name) for j, name in enumerate(names)]
    parents: dict[Label, list[int]] = {node: [] for node in node_of}

    def outputs_of(label: Label) -> tuple[int, ...]:
        return named[str(label)] if label in named else (position("graph", label, names),)

    def in_node_order(outputs: list[int]) -> tuple[int, ...]:
        """Drop repeats. Where all of a node's outputs are there, they follow its own order."""
        ordered: list[int] = []
        for j in outputs:
            node = named.get(str(node_of[j]), (j,))
            ordered += node if {*node} <= {*outputs} else (j,)
        return tuple(dict.fromkeys(ordered))

    for parent, child in graph.edges:
        child_node = node_of[outputs_of(child)[0]]
        parents[child_node].extend(outputs_of(parent))
    order = in_order({node: [node_of[j] for j in above] for node, above in parents.items()})
    return [GraphNode(in_node_order(parents[node]), outputs_of(node)) for node in order]


def structure_of(layout: Layout) -> Structure:
    """Return the graph that a layout was compiled from."""
    return [GraphNode(tuple(dict.fromkeys(node.parents)), node.outputs) for node in layout.nodes]


def describe(
    structure: Structure, labels: Sequence[Label], node_names: Mapping[str, Sequence[int]]
) -> Graph:
    """Return a structure as a `Graph` over these labels, with the names that nodes were given."""
    names = {tuple(outputs): name for name, outputs in node_names.items()}
    nodes: dict[str, list[Label]] = {}
    edges = []
    for parents, outputs in structure:
        child = labels[outputs[0]]
        if len(outputs) > 1 or outputs in names:
            child = names.setdefault(outputs, "+".join(str(labels[j]) for j in outputs))
            nodes[child] = [labels[j] for j in outputs]
        above: list[Label] = []
        for parent in parents:  # a node that is a parent as a whole is named once
            whole = (
                name for held, name in names.items() if parent in held and {*held} <= {*parents}
            )
            above.append(next(whole, labels[parent]))
        edges += [(parent, child) for parent in above]
    return Graph(edges, nodes=nodes)


def fixed_structure(name: str, n_outputs: int) -> Structure:
    """Return one of the graphs that need no data."""
    outputs = tuple(range(n_outputs))
    if name == "joint":
        return [GraphNode((), outputs)]
    n_parents = {"independent": 0, "chain": 1, "complete": n_outputs}[name]
    return [GraphNode(outputs[max(j - n_parents, 0) : j], (j,)) for j in outputs]


def separated(structure: Structure, alone: Sequence[bool]) -> Structure:
    """Return the graph with a chain in place of each node that holds an output marked `alone`."""
    result = []
    for parents, outputs in structure:
        if any(alone[j] for j in outputs):
            result += [GraphNode(parents + outputs[:i], (j,)) for i, j in enumerate(outputs)]
        else:
            result.append(GraphNode(parents, outputs))
    return result
