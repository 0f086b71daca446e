"""Open the pickles of 0.1.0, which name the private modules of that release.

Later pickles name only `lightnson`'s public classes, and hold plain data with a version.
"""

import importlib
import sys
import types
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


# For each old module, its names and what they are now: a stand-in, or the module that has them.
# A name that has changed follows its module after a colon.
_OLD_PATHS: dict[str, dict[str, str | type]] = {
    "_columns": {},
    "_columns.inputs": {"Input": OldObject, "Inputs": OldObject, "Number": OldObject},
    "_columns.output_map": {"OutputMap": OldObject, "Skew": OldTuple, "Wall": OldTuple},
    "_columns.outputs": {"Outputs": OldObject},
    "_discrete.inference": {
        "Solution": "lightnson._discrete.results",
        "_factor_marginal": "lightnson._discrete.loopy:factor_marginal",
    },
    "_discrete.junction": {"JunctionTree": "lightnson._discrete.junction_tree", "_Table": OldTuple},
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
}

# As version 1 has them.
_FEATURES = "plain", "flagged", "ramped", "ramp_edges", "matched", "matched_code"
_OWN_GROUPS = "shift", "log_scale", "centre", "log_bandwidth"
_GROUPS = "logit", "slope", *_OWN_GROUPS, *(f"parent_{name}" for name in _OWN_GROUPS)


def _look_up(path: str, name: str) -> Any:
    """Return what an old name is now. Some need Numba, so this waits until a pickle asks."""
    now = _OLD_PATHS[path].get(name)
    if now is None:
        raise AttributeError(f"module 'lightnson.{path}' has no attribute {name!r}")
    if not isinstance(now, str):
        return now
    module, _, new_name = now.partition(":")
    return getattr(importlib.import_module(module), new_name or name)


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
