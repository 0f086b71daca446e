"""The estimator's arguments that concern training, checked before any work."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from lightnson._base import checks, limits
from lightnson._graphs.graph import Graph, Structure, fixed_structure, named_nodes, resolve
from lightnson.backends.families import FAMILIES

_GRAPHS = ("auto", "tree", "chain", "complete", "independent", "joint")


@dataclass(frozen=True)
class Settings:
    """What the user has decided."""

    fixed: dict[str, Any]  # the fields of `Recipe` that every member must have
    structure: Structure | None  # None where it is to be learned
    node_names: dict[str, tuple[int, ...]]
    n_members: int | None
    validation_fraction: float | None
    in_time: bool  # whether the last rows are held out, and not random ones
    transform: bool
    dtype: str

    def clustered(self, groups: object) -> bool:
        """Return whether rows come in groups or periods, within which they are alike."""
        return self.in_time or groups is not None


def _dtype(value: Any) -> str:
    name = np.dtype(value).name if isinstance(value, type | np.dtype) else value
    return checks.choice("dtype", name, ("float32", "float64"))


def _read_fixed(params: Mapping[str, Any]) -> dict[str, Any]:
    """Return the members' settings, and their number, where those are not left as "auto"."""
    forms = ("full", "block", "diagonal")
    fixed = {"bandwidth_form": checks.choice("bandwidth_form", params["bandwidth_form"], forms)}
    for name in "learn_weights", "learn_bandwidths":
        fixed[name] = bool(checks.choice(name, params[name], (True, False)))
    chosen = {name: value for name, value in params.items() if not checks.is_text(value, "auto")}
    for name in "n_kernels", "batch_size", "max_epochs", "patience", "n_members":
        if name in chosen:
            fixed[name] = checks.integer(f"{name}, unless it is 'auto',", chosen[name], 1)
    limits.refuse_count("kernels", fixed.get("n_kernels", 0), limits.KERNELS)
    limits.refuse_count("members", fixed.get("n_members", 0), limits.MEMBERS)
    if "learning_rate" in chosen:
        fixed["learning_rate"] = checks.number("learning_rate", chosen["learning_rate"], 0)
    if "kernel" in chosen:
        fixed["kernel"] = checks.choice("kernel", chosen["kernel"], ("auto", *FAMILIES))
    if "hidden" in chosen:
        fixed["hidden"] = checks.widths(chosen["hidden"])
    return fixed


def _read_fraction(fraction: Any) -> float | None:
    if checks.is_text(fraction, "auto"):
        return None
    if fraction != 0:
        return checks.number("validation_fraction, unless it is 0 or 'auto',", fraction, 0, 1)
    return fraction


def _read_graph(graph: Any, output_names: Sequence[str]) -> tuple[Structure | None, dict[str, Any]]:
    """Return the structure unless it is to be learned, and the fields of `Recipe` that it fixes."""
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


def read_settings(params: Mapping[str, Any], output_names: Sequence[str]) -> Settings:
    """Check the constructor's arguments."""
    fixed = _read_fixed(params)
    n_members = fixed.pop("n_members", None)
    fraction = _read_fraction(params["validation_fraction"])
    split = checks.choice("validation_split", params["validation_split"], ("random", "last"))
    graph = params["graph"]
    structure, fixed_by_graph = _read_graph(graph, output_names)
    transform = checks.choice("output_transform", params["output_transform"], ("auto", None))
    return Settings(
        fixed=fixed | fixed_by_graph,
        structure=structure,
        node_names=named_nodes(graph, output_names) if isinstance(graph, Graph) else {},
        n_members=n_members,
        validation_fraction=fraction,
        in_time=split == "last",
        transform=bool(transform),
        dtype=_dtype(params["dtype"]),
    )
