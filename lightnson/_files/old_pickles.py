"""Open the pickles of 0.1.0, and the `Marginals` of 0.2.0, which name private modules.

Later pickles name only `lightnson`'s public classes, and hold plain data.
"""

import importlib
import sys
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .upgrade import Arrays, Header


class OldObject:
    """Stands in for a class that has gone or changed, and keeps what the pickle has of it."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments  # only where the pickle calls the class


class OldTuple(tuple[Any, ...]):
    """Stands in for a named tuple."""

    def __new__(cls, *fields: Any) -> "OldTuple":
        """Take the fields one by one, as a named tuple does."""
        return super().__new__(cls, fields)


# An old `Marginals` holds a nest of partial functions, which lack only a factor's number. Their
# stand-ins take none. Called, the nest returns what `FactorMarginals.plain` would.


def _old_marginals(graph: Any, solution: OldTuple) -> tuple[Any, ...]:
    return graph.n_states, graph.blocks, solution[0], _sources(solution, 1.0)


def _sources(solution: OldTuple, share: float) -> list[Any]:
    return [(share * own, *rest) for own, *rest in solution[4]()]


def _old_messages(state: OldTuple) -> list[Any]:
    _, (energies, messages, _), _ = state
    return [(1.0, "messages", energies, messages)]


class OldJunctionTree:
    """Stands in for a junction tree, whose method `factor` was pickled."""

    def factor(self, share: float = 1.0) -> list[Any]:
        """Return the tree as the one source of the factors' marginals."""
        old = vars(self)
        order = np.array(old["_order"], np.int64)
        return [(share, "junction_tree", old["_flat"][1], order, old["_fixed"])]


def _old_cutset(trees: list[OldJunctionTree], shares: Any) -> list[Any]:
    return [tree.factor(share)[0] for tree, share in zip(trees, shares.tolist(), strict=True)]


def _old_particles(_: OldTuple, labels: Any, weights: Any, loopy: Any, share: float) -> list[Any]:
    return [(1 - share, "particles", labels, weights), *(_sources(loopy, share) if loopy else ())]


# For each old module, its names and what they are now: a stand-in, or the module that has them.
_OLD_PATHS: dict[str, dict[str, str | Callable[..., Any]]] = {
    "_columns": {},
    "_columns.inputs": {"Input": OldObject, "Inputs": OldObject, "Number": OldObject},
    "_columns.output_map": {"OutputMap": OldObject, "Skew": OldTuple, "Wall": OldTuple},
    "_columns.outputs": {"Outputs": OldObject},
    "_crf.estimator": {"CRF": "lightnson"},
    "_discrete": {},
    "_discrete.compiled": {"Compiled": OldObject},
    "_discrete.cutset": {"_mixed": _old_cutset},
    "_discrete.factors": {"Block": OldTuple},
    "_discrete.forms": dict.fromkeys(
        ("Potts", "Spring", "TruncatedLinear", "TruncatedQuadratic"), "lightnson"
    ),
    "_discrete.graph": {"FactorGraph": "lightnson", "_factor_marginal": _old_marginals},
    "_discrete.inference": {"Solution": OldTuple, "_factor_marginal": _old_messages},
    "_discrete.junction": {"JunctionTree": OldJunctionTree, "_Table": OldTuple},
    "_discrete.junction_tree": {"JunctionTree": OldJunctionTree},
    "_discrete.loopy": {"factor_marginal": _old_messages},
    "_discrete.results": {"Labeling": "lightnson", "Marginals": "lightnson", "Solution": OldTuple},
    "_discrete.uai": dict.fromkeys(("read_uai", "read_uai_evidence", "write_uai"), "lightnson"),
    "_discrete.wide": {"_factor_marginal": _old_particles},
    "_estimator": {"NSON": "lightnson"},
    "_features": {"Features": OldTuple},
    "_graph": {"Graph": "lightnson"},
    "_member": {"Member": OldObject},
    "_mixture": {"KernelMixture": "lightnson", "MixtureGradient": "lightnson"},
    "_model": {"Model": OldObject},
    "_posterior.particles": {"ParticleEngine": OldTuple},
    "_posterior.points": {"PointSet": OldObject},
    "_posterior.query": {"Query": OldObject},
    "_recipe": {"Recipe": OldObject},
    "_sklearn": {"not_fitted": "lightnson._base.conventions"},
    "_structure": {"learn_graph": "lightnson"},
    "backends.discrete": {},
    "backends.discrete.beliefs": dict.fromkeys(("Beliefs", "Forest", "State"), OldTuple),
    "backends.discrete.flat": {"Flat": OldTuple, "Links": OldTuple},
    "backends.discrete.messages": {"Work": OldTuple},
}

# As version 1 has them.
_FEATURES = "plain", "flagged", "ramped", "ramp_edges", "matched", "matched_code"
_OWN_GROUPS = "shift", "log_scale", "centre", "log_bandwidth"
_GROUPS = "logit", "slope", *_OWN_GROUPS, *(f"parent_{name}" for name in _OWN_GROUPS)


def _look_up(path: str, name: str) -> Any:
    """Return what an old name is now."""
    now = _OLD_PATHS[path].get(name)
    if now is None:
        raise AttributeError(f"module 'lightnson.{path}' has no attribute {name!r}")
    if not isinstance(now, str):
        return now
    return getattr(importlib.import_module(now), name)


def register_old_paths() -> None:
    """Make the old names importable. An old path that is still in use must have been imported."""
    for path in _OLD_PATHS:
        name = f"lightnson.{path}"
        module = sys.modules.setdefault(name, types.ModuleType(name))
        vars(module)["__getattr__"] = partial(_look_up, path)


def _fields(record: Any, *names: str) -> dict[str, Any]:
    return {name: vars(record)[name] for name in names}


def _member_arrays(member: Any) -> Arrays:
    layout = member.layout
    arrays = dict(member.weights)
    weight = arrays.pop("head.weight")
    bias = arrays.pop("head.bias")
    for code, group in enumerate(_GROUPS):
        in_group = layout.group == code
        arrays[f"{group}.bias"] = bias[in_group]
        arrays[f"{group}.weight"] = weight[in_group[layout.predicted_rows]]
    arrays["frames"] = np.concatenate([node.frame.ravel() for node in layout.nodes])
    for name, array in zip(_FEATURES, member.features, strict=True):
        arrays[f"features.{name}"] = array
    return arrays


def as_version_1(model: Any) -> tuple[Header, Arrays]:
    """Return the model inside a pickled `Posterior` of 0.1.0, as that release would save it."""
    columns = [
        _fields(column, "kind", "levels") | {"numbers": [vars(n) for n in column.numbers]}
        for column in model.inputs.columns
    ]
    maps = [_fields(old, "centre", "scale", "walls", "skew") for old in vars(model.outputs)["maps"]]
    members = [
        {
            "weight": weight,
            "recipe": vars(member.recipe),
            "nodes": [(node.parents, node.outputs) for node in member.layout.nodes],
            "history": history,
        }
        for member, weight, history in zip(
            model.members, model.weights, model.histories, strict=True
        )
    ]
    header = {
        "version": 1,
        "dtype": model.members[0].layout.dtype.name,
        "inputs": {"columns": columns, "names": model.inputs.names},
        "outputs": _fields(model.outputs, "steps", "spreads", "names", "flat") | {"maps": maps},
        "node_names": model.node_names,
        "members": members,
    }
    arrays = {
        f"member{i}.{name}": array
        for i, member in enumerate(model.members)
        for name, array in _member_arrays(member).items()
    }
    return header, arrays
