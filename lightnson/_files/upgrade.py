"""The version of saved models, and the one upgrade through which files and pickles go."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import numpy as np

from lightnson._version import __version__
from lightnson.backends.arrays import Array
from lightnson.backends.curves import Spline

Header: TypeAlias = dict[str, Any]
Arrays: TypeAlias = dict[str, Array]

FORMAT_VERSION = 3
_N_KNOTS = 513  # of a spline that stands for an asinh, or for a taper, of version 2
N_FILLS = 32  # the stand-ins of an input, in versions 1 and 2
# The shapes and types of a member's arrays that stay empty.
_NOT_IN_VERSION_1 = {
    "features.logged": ((0,), "int64"),
    "features.log_maps": ((0, 4), "float64"),
    "features.graded": ((0,), "int64"),
    "features.cells": ((0, 0, 0), "int64"),
    "features.output_cells": ((0, 0, 0), "int64"),
    "seen": ((0,), "uint32"),
}


def stamp(kind: str) -> Header:
    """Return the entries that say what a header describes, and in which version."""
    return {"kind": kind, "version": FORMAT_VERSION, "written_by": __version__}


def _shuffled(fills: list[float], rng: "np.random.Generator") -> list[float]:
    """Return stand-ins in the order that 0.1.0 drew for them, as it did for every column."""
    order = rng.permutation(len(fills) or N_FILLS)
    return [fills[i] for i in order] if fills else fills


def _input_from_version_1(column: Header, rng: "np.random.Generator") -> Header:
    """Keep its answers: it knew no ranges, and doubted only a gap that it had never seen."""
    never_missing = any(number["fills"] for number in column["numbers"])
    if column["levels"]:
        _shuffled([], rng)
    numbers = [
        number | {"fills": _shuffled(number["fills"], rng), "span": None, "markers": []}
        for number in column["numbers"]
    ]
    return column | {
        "numbers": numbers,
        "complete": never_missing,
        "zoned": None,
        "timed": None,
        "rare": [],
        "fills": [],
        "doubts": [0.0] * len(column["levels"]) + [float(never_missing)],
    }


def _from_version_1(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """Turn an NSON's parallel lists about its outputs into records, and extend the others."""
    if header["kind"] != "NSON":
        soft = header.get("params", {}).get("objective") != "max_margin"
        inputs = {"edge_names": None, "table": False, "label_names": None, "vocabulary": False}
        return header | inputs | {"n_latent": 1, "forbidden": [], "soft": soft}, arrays
    old = header["outputs"]
    columns = []
    for old_map, step, width in zip(old["maps"], old["steps"], old["spreads"], strict=True):
        new_map = {"bounds" if key == "walls" else key: value for key, value in old_map.items()}
        columns.append(
            {"kind": "real", "map": new_map | {"taper": None}, "step": step, "spread_width": width}
            | {"low": None, "high": None, "overhangs": [0.0, 0.0]}
        )
    outputs = {"columns": columns, "names": old["names"], "flat": old["flat"], "grid": None}
    outputs |= {"library": "", "dtypes": []}
    rng = np.random.default_rng(0)
    input_columns = [_input_from_version_1(column, rng) for column in header["inputs"]["columns"]]
    inputs = header["inputs"] | {"columns": input_columns, "grid": None, "drifts": []}
    plain_mlp = {"periodic": 0.0, "channels": 0, "dilations": []}
    members = [entry | {"recipe": entry["recipe"] | plain_mlp} for entry in header["members"]]
    added = {
        f"member{i}.{name}": np.empty(shape, dtype)
        for i in range(len(members))
        for name, (shape, dtype) in _NOT_IN_VERSION_1.items()
    }
    changes = {"inputs": inputs, "outputs": outputs, "members": members, "n_calibration_rows": 0}
    return header | changes, arrays | added


def _spline_from_version_2(skew: list[float], taper: list[float] | None) -> Spline:
    """Return an asinh and its taper as a spline, which is exact to the digits of float32."""
    centre, width, low, high, shift, scale = skew
    ends = np.arcsinh((np.array([low, high]) - centre) / width)
    u = (np.linspace(ends[0], ends[1], _N_KNOTS) - shift) / scale
    start, end, growth = taper or (u[0], u[1], 0.0)
    u = np.append(u, np.linspace(start, 2 * end - start, _N_KNOTS) if taper else [])
    u = u[np.unique(u.round(6), return_index=True)[1]]
    bent = u * scale + shift
    inside = np.clip(bent, *ends)
    w = centre + width * (np.sinh(inside) + np.cosh(inside) * (bent - inside))
    risen = np.clip((u - start) / (end - start), 0, 1)
    to_fall = np.clip(2 - (u - start) / (end - start), 0, 1)
    z = u + (end - start) * growth * (risen**2 + 1 - to_fall**2) / 2
    slopes = width * np.cosh(inside) * scale / (1 + growth * (risen + to_fall - 1))
    return Spline(z.tolist(), w.tolist(), slopes.tolist())


def _heights_from_version_2(column: Header, spline: Spline | None) -> list[float]:
    """Return z at a discrete output's knots, whose distances were the map's times its factors."""
    origin, step = column["lattice"]["origin"], column["lattice"]["step"]
    knots = np.array(column["knots"])
    smooth = (origin + step * knots - column["map"]["centre"]) / column["map"]["scale"]
    smooth = spline.forward(smooth)[0] if spline else smooth
    widths = np.minimum(np.diff(smooth) * column.pop("factors"), 1.5 * np.diff(knots))
    heights = np.cumsum([0, *widths])
    return (heights - np.interp(0, smooth, heights)).tolist()


def _output_from_version_2(column: Header) -> Header:
    """Keep its answers: it refused all that it could not take, and a real one was not rounded."""
    added: dict[str, Header] = {
        "real": {"allowed": [], "follow_up": None, "lattice": None},
        "point_mass": {"allowed": [], "follow_up": None},
        "discrete": {"allowed": [], "follow_up": None},
    }
    column = column | added.get(column["kind"], {})
    if old := column.get("map"):
        skew, taper = old["skew"], old.pop("taper")
        spline = skew and _spline_from_version_2(skew, taper)
        if column["kind"] == "discrete":
            column["heights"] = _heights_from_version_2(column, spline)
            spline = None
        old |= {"spline": spline and list(spline), "skew": skew and "asinh"}
    if labels := column.get("labels"):
        column["labels"] = labels | {"spellings": labels["names"]}
    return column


def _from_version_2(header: Header, arrays: Arrays) -> tuple[Header, Arrays]:
    """Extend the records of an NSON's outputs and members, and gather its stand-ins."""
    if header["kind"] != "NSON":
        return header, arrays
    header = copy.deepcopy(header)
    outputs = header["outputs"]
    outputs["columns"] = [_output_from_version_2(column) for column in outputs["columns"]]
    stand_ins: dict[str, list[Any]] = {"fills": [], "doubts": []}
    for column in header["inputs"]["columns"]:
        codes, doubts = column.pop("fills"), column.pop("doubts")
        fills = [codes] if column["levels"] else [part.pop("fills") for part in column["numbers"]]
        stand_ins["fills"] += fills
        stand_ins["doubts"] += [doubts] * len(fills)
    for entry in header["members"]:
        del entry["recipe"]["bins"], entry["recipe"]["input_noise"]  # no answer needs them
        entry["recipe"] |= {"start": "linear", "least_relevance": 0.0}
    return header | {"stand_ins": stand_ins, "guards": [], "n_observed": [], "n_rows": 0}, arrays


# Each turns its version into the next.
_STEPS: dict[int, Callable[[Header, Arrays], tuple[Header, Arrays]]] = {
    1: _from_version_1,
    2: _from_version_2,
}


def upgrade(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> tuple[Header, Arrays]:
    """Return a header and its arrays as this version would have written them."""
    version = header.get("version")
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"its format is version {version}, from lightnson {header.get('written_by')}, and "
            f"this one reads up to {FORMAT_VERSION}; upgrade lightnson"
        )
    current = dict(header), dict(arrays)
    for older in range(version, FORMAT_VERSION):
        current = _STEPS[older](*current)
    return current
