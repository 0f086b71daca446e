"""A fitted model as JSON and named arrays, and back. docs/file-format.md describes them."""

from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

import numpy as np

from ._columns.inputs import N_FILLS, Input, Inputs, Number
from ._columns.output_map import OutputMap, Skew, Wall
from ._columns.outputs import Outputs
from ._features import Features
from ._graph import Factor, Graph, Structure
from ._member import Member, Recipe, make_layout
from ._model import Model
from .backends.families import Array
from .backends.layout import GROUPS


def pack_setting(value: Any) -> Any:
    """Return a constructor argument as JSON, tagged with its type where JSON lacks it."""
    if isinstance(value, Graph):
        return {"graph": {"edges": value.edges, "nodes": value.nodes}}
    if isinstance(value, Mapping):
        return {"dict": [[pack_setting(k), pack_setting(v)] for k, v in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [pack_setting(item) for item in value]}
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None  # its state has moved on, so it would not repeat the fit
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return [pack_setting(item) for item in value]


def unpack_setting(value: Any) -> Any:
    """Undo `pack_setting`."""
    match value:
        case {"graph": graph}:
            return Graph(graph["edges"], nodes=graph["nodes"])
        case {"dict": items}:
            return {key: unpack_setting(item) for key, item in items}
        case {"tuple": items}:
            return tuple(unpack_setting(item) for item in items)
        case list():
            return [unpack_setting(item) for item in value]
    return value


def _member_arrays(member: Member) -> dict[str, Array]:
    layout, arrays = member.layout, dict(member.weights)
    weight, bias = arrays.pop("head.weight"), arrays.pop("head.bias")
    for group in GROUPS:
        arrays[f"{group}.bias"] = bias[layout.mask(group)]
        arrays[f"{group}.weight"] = weight[layout.mask(group)[layout.predicted_rows]]
    arrays["frames"] = np.concatenate([node.frame.ravel() for node in layout.nodes])
    return arrays | {f"features.{name}": a for name, a in member.features._asdict().items()}


def pack(model: Model) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the model's header and arrays."""
    header = {
        "dtype": model.dtype,
        "inputs": asdict(model.inputs),
        "outputs": asdict(model.outputs),
        "node_names": model.node_names,
        "members": [
            {"weight": weight, "recipe": asdict(m.recipe), "nodes": m.structure, "history": history}
            for m, weight, history in zip(
                model.members, model.weights, model.histories, strict=True
            )
        ],
    }
    arrays = {
        f"member{i}.{name}": array
        for i, member in enumerate(model.members)
        for name, array in _member_arrays(member).items()
    }
    return header, arrays


def _require(condition: Any, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def _check_structure(structure: Structure, n_outputs: int) -> None:
    placed: set[int] = set()
    for parents, outputs in structure:
        _require(placed.issuperset(parents), "a node stands before one of its parents")
        placed.update(outputs)
    every = sorted(output for factor in structure for output in factor.outputs)
    _require(every == list(range(n_outputs)), "the nodes do not hold each output once")


def _unpack_member(
    entry: Mapping[str, Any], arrays: Mapping[str, Array], sizes: tuple[int, int], dtype: str
) -> Member:
    """Rebuild a member, checking all that compiled code relies on."""

    def take(name: str, *shape: int) -> Array:
        array = arrays[name]
        _require(array.shape == shape, f"{name} has shape {array.shape} instead of {shape}")
        _require(np.isfinite(array).all(), f"{name} is not finite")
        return array

    n_inputs, n_outputs = sizes
    recipe = Recipe(**{**entry["recipe"], "hidden": tuple(entry["recipe"]["hidden"])})
    structure = [Factor(tuple(parents), tuple(outputs)) for parents, outputs in entry["nodes"]]
    _check_structure(structure, n_outputs)
    take("logit.bias", len(structure) * recipe.n_kernels)  # before anything of that size is built
    dims = [len(parents + outputs) for parents, outputs in structure]
    flat = np.split(take("frames", sum(m * m for m in dims)), np.cumsum(np.square(dims))[:-1])
    frames = [part.reshape(m, m) for part, m in zip(flat, dims, strict=True)]
    layout = make_layout(recipe, structure, frames, dtype)

    features = Features(*(arrays[f"features.{name}"] for name in Features._fields))
    for columns in features.plain, features.flagged, features.ramped, features.matched:
        _require(((columns >= 0) & (columns < n_inputs)).all(), "a feature reads no input")
    weights, width = {}, features.size
    for i, size in enumerate(recipe.hidden):
        weights[f"layer{i}.weight"] = take(f"layer{i}.weight", size, width)
        weights[f"layer{i}.bias"], width = take(f"layer{i}.bias", size), size
    weight, bias = np.empty((len(layout.predicted_rows), width)), np.empty(layout.n_parameters)
    for group in GROUPS:
        rows, predicted = layout.mask(group), layout.mask(group)[layout.predicted_rows]
        bias[rows] = take(f"{group}.bias", int(rows.sum()))
        weight[predicted] = take(f"{group}.weight", int(predicted.sum()), width)
    member = Member(recipe, features, layout, weights | {"head.weight": weight, "head.bias": bias})
    path = take("path", len(member.path_dims), features.size)
    return member.with_weights(member.weights | {"path": path})


def unpack(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Model:
    """Undo `pack`."""
    columns = [
        Input(column["kind"], [Number(**number) for number in column["numbers"]], column["levels"])
        for column in header["inputs"]["columns"]
    ]
    fills = (len(number.fills) for column in columns for number in column.numbers)
    _require(set(fills) <= {0, N_FILLS}, "an input has the wrong number of quantiles")
    inputs = Inputs(columns, header["inputs"]["names"])
    maps = [
        OutputMap(
            m["centre"],
            m["scale"],
            tuple(Wall(*w) for w in m["walls"]),
            m["skew"] and Skew(*m["skew"]),
        )
        for m in header["outputs"]["maps"]
    ]
    outputs = Outputs(**{**header["outputs"], "maps": maps})
    entries, dtype = header["members"], header["dtype"]
    _require(entries and dtype in ("float32", "float64"), "it has no members, or an unknown dtype")
    members = []
    for i, entry in enumerate(entries):
        prefix = f"member{i}."
        own = {
            name.removeprefix(prefix): a for name, a in arrays.items() if name.startswith(prefix)
        }
        members.append(_unpack_member(entry, own, (len(inputs.n_levels), len(maps)), dtype))
    weights = [float(entry["weight"]) for entry in entries]
    _require(min(weights) > 0 and abs(sum(weights) - 1) < 1e-6, "the weights do not sum to 1")
    node_names = {name: tuple(held) for name, held in header["node_names"].items()}
    return Model(
        inputs, outputs, members, weights, node_names, [entry["history"] for entry in entries]
    )
