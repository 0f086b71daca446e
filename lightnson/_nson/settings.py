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
    transform: bool
    dtype: str


def _dtype(value: Any) -> str:
    name = np.dtype(value).name if isinstance(value, type | np.dtype) else value
    return checks.choice("dtype", name, ("float32", "float64"))


def read_settings(params: Mapping[str, Any], output_names: Sequence[str]) -> Settings:
    """Check the constructor's arguments."""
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
    fraction = chosen.get("validation_fraction")
    if "validation_fraction" in chosen and fraction != 0:
        fraction = checks.number("validation_fraction, unless it is 0 or 'auto',", fraction, 0, 1)

    graph = params["graph"]
    structure = None
    node_names = {}
    if isinstance(graph, Graph):
        structure = resolve(graph, output_names)
        node_names = named_nodes(graph, output_names)
        fixed["graph"] = "given"
    elif checks.choice("graph, unless it is a Graph,", graph, _GRAPHS) == "tree":
        fixed |= {"graph": "tree", "max_parents": 1}
    elif graph != "auto":
        if graph == "complete":
            what = f"a complete graph of {len(output_names)} outputs"
            limits.refuse_bytes(what, 8 * len(output_names) ** 3 / 3, 8 * limits.PARAMETERS)
        structure = fixed_structure(graph, len(output_names))
        fixed["graph"] = graph
    if structure is not None:
        fixed["max_parents"] = max(len(factor.parents) for factor in structure)

    transform = checks.choice("output_transform", params["output_transform"], ("auto", None))
    n_members = fixed.pop("n_members", None)
    return Settings(
        fixed, structure, node_names, n_members, fraction, bool(transform), _dtype(params["dtype"])
    )
