"""A fitted NSON as JSON and named arrays, and back. docs/file-format.md describes them."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from lightnson._base import limits
from lightnson._files.archive import checked_arrays
from lightnson._files.records import parse, require, scores
from lightnson._files.upgrade import N_FILLS
from lightnson._graphs.graph import GraphNode, Structure, separated
from lightnson._head.head import Head
from lightnson._head.settings import count_parameters, make_layout, with_views
from lightnson._outputs.outputs import Outputs
from lightnson._posterior.calibration import pack_calibration, unpack_calibration
from lightnson._posterior.pickling import register
from lightnson._tables.inputs import Inputs
from lightnson.backends import get_backend
from lightnson.backends.arrays import Array
from lightnson.backends.domains import Domain
from lightnson.backends.layout import GROUPS, Layout
from lightnson.nn._features import Features

from .ensemble import Ensemble
from .guard import Guard
from .member import Member
from .process.covariance import MOST_MIXED, N_KNOTS, Covariance, Views
from .process.process import MOST_LANDMARKS, Process, first_anchors
from .recipe import Recipe
from .stand_ins import StandIns

# How many numbers each kind of input is encoded as.
_N_NUMBERS = {"numeric": 1, "date": 7, "categorical": 0, "constant": 0, "identifier": 0}
_N_TRIAL_ROWS = 8


def _member_arrays(member: Member) -> dict[str, Array]:
    layout = member.layout
    arrays = dict(member.weights)
    weight = arrays.pop("head.weight")
    bias = arrays.pop("head.bias")
    for group in GROUPS:
        arrays[f"{group}.bias"] = bias[layout.mask(group)]
        arrays[f"{group}.weight"] = weight[layout.mask(group)[layout.predicted_rows]]
    arrays["frames"] = np.concatenate([node.frame.ravel() for node in layout.nodes])
    return arrays | {f"features.{name}": a for name, a in member.features._asdict().items()}


def _guard_arrays(guard: Guard) -> dict[str, Array]:
    process = guard.process
    arrays = {field.name: getattr(process, field.name) for field in fields(process)[2:]}
    arrays |= process.views._asdict() | process.covariance._asdict()
    return arrays | {field.name: getattr(guard, field.name) for field in fields(guard)[4:]}


def pack(model: Ensemble) -> tuple[dict[str, Any], dict[str, Array]]:
    """Return the model's header and arrays."""
    header = {
        "dtype": model.dtype,
        "inputs": asdict(model.inputs),
        "outputs": asdict(model.outputs),
        "node_names": model.node_names,
        "n_calibration_rows": len(model.calibration.density) if model.calibration else 0,
        "members": [
            {"weight": weight, "recipe": asdict(m.recipe), "nodes": m.structure, "history": history}
            for m, weight, history in zip(
                model.members, model.weights, model.histories, strict=True
            )
        ],
        "guards": [
            {"recipe": asdict(m.recipe), "nodes": m.structure}
            for m in model.every_member[len(model.members) :]
        ],
        "n_observed": list(model.n_observed),
        "n_rows": model.n_rows,
        "stand_ins": model.stand_ins and asdict(model.stand_ins),
    }
    arrays = {
        f"member{i}.{name}": array
        for i, member in enumerate(model.every_member)
        for name, array in _member_arrays(member).items()
    }
    arrays |= {f"member{i}.seen": seen for i, seen in enumerate(model.seen)}
    if model.guard:
        arrays |= {f"process.{name}": a for name, a in _guard_arrays(model.guard).items()}
    return header, arrays | pack_calibration(model.calibration)


def _check_columns(inputs: Inputs, outputs: Outputs) -> None:
    for j, column in enumerate(inputs.columns):
        fits = len(column.numbers) == _N_NUMBERS.get(column.kind)
        require(
            fits and bool(column.levels) == (column.kind == "categorical"),
            f"input {j} is malformed",
        )
        for number in column.numbers:
            require(min(number.scale, number.limit) >= 0, f"input {j} has a bad scale")
            ends = list(number.span or ())
            require(ends == sorted(ends), f"the range of input {j} is not in order")
    n_outputs = len(outputs)
    limits.refuse_count("outputs", n_outputs, limits.OUTPUTS)
    require(n_outputs > 0, "it has no outputs")
    require(n_outputs == 1 or not outputs.flat, "several outputs are said to be one")
    for names, count in (inputs.names, len(inputs.columns)), (outputs.names, n_outputs):
        require(
            names is None or len({*names}) == len(names) == count,
            "the names do not fit the columns",
        )
    for grid, count in (inputs.grid, len(inputs.columns)), (outputs.grid, n_outputs):
        require(grid is None or grid.fits(count), "a grid does not fit the columns")
    for drift in inputs.drifts:
        require(drift.fits(len(inputs.columns), n_outputs), "a series does not fit the columns")
        require(all(outputs.columns[j].map.affine for j in drift.outputs), "a series cannot drift")
    for j, output in enumerate(outputs.columns):
        require(output.map.is_increasing, f"the map of output {j} is not increasing")
        require(output.is_sound and len(output.allowed) in (0, 2), f"output {j} is malformed")
    require(len(outputs.dtypes) in (0, n_outputs), "the dtypes do not fit the outputs")


def _check_stand_ins(stand_ins: StandIns, inputs: Inputs) -> None:
    require(len(stand_ins.fills) == len(stand_ins.doubts) == len(inputs.owners), "bad stand-ins")
    for fills, doubts, n_levels in zip(
        stand_ins.fills, stand_ins.doubts, inputs.n_levels, strict=False
    ):
        sound = len(doubts) == n_levels + 1 and all(0 <= doubt <= 1 for doubt in doubts)
        filled = len(fills) == N_FILLS and (not n_levels or {*fills} <= {*range(n_levels)})
        needs_none = not fills and not (n_levels and any(doubts))
        require(sound and (filled or needs_none), "an input has bad doubts or stand-ins")


def _unpack_guard(
    arrays: dict[str, Array], inputs: Inputs, outputs: Outputs, plain: Member, for_gaps: Member
) -> Guard:
    """Rebuild the guard, whose arrays must fit each other and give finite answers."""
    n_columns = len(inputs.n_levels)
    n_targets = first_anchors(outputs.domains)[-1]
    ends = dict.fromkeys(("valued", "ranked", "flagged", "matched"), n_columns)
    n_views = sum(arrays[name].size for name in Views._fields[:4])
    whole = {}
    for name, end in (
        ends | {"codes": limits.WEIGHT, "angles": n_targets - 1, "level_states": 3, "gap_states": 3}
    ).items():
        whole[name] = array = arrays.pop(name)
        sound = array.dtype == np.int64 and array.ndim == 1 and ((array >= 0) & (array < end)).all()
        require(sound, f"its array {name!r} is malformed")
    n_points, n_landmarks = len(arrays["weights"]), len(arrays["landmark_noise"])
    shapes: dict[str, tuple[int, ...]] = {
        **dict.fromkeys(("knots", "ranks"), (len(whole["ranked"]), N_KNOTS)),
        "points": (n_points, n_views),
        "weights": (n_points, n_targets),
        "mixing": (2, *[n_views * (n_views <= MOST_MIXED)] * 2),
        "centres": (n_targets,),
        "landmarks": (n_landmarks, n_views),
        "level_variances": (len(inputs.drifts),),
    }
    positive = {"scales": (3, n_views), "variances": (3,), "gap_noise": (n_columns,)}
    positive |= {"landmark_noise": (n_landmarks,), "usual": (1,)}
    found = checked_arrays(arrays, shapes | positive, np.float64)
    require(all((found[name] > 0).all() for name in positive), "a variance is not positive")
    moderate = all(np.abs(array).max(initial=0) <= limits.WEIGHT for array in found.values())
    n_levels = {len(whole[name]) for name in ("matched", "codes", "level_states")}
    require(
        moderate and len(n_levels) == 1 and len(whole["gap_states"]) == n_columns,
        "its process is malformed",
    )
    require(0 < n_landmarks <= MOST_LANDMARKS, "its process has no landmarks, or too many")
    found |= whole | {name: found[name].astype(np.float32) for name in ("points", "landmarks")}
    views = Views(*(found[name] for name in Views._fields))
    covariance = Covariance(*(found[name] for name in Covariance._fields))
    process = Process(views, covariance, *(found[field.name] for field in fields(Process)[2:]))
    require(plain.n_anchors and not for_gaps.n_anchors, "its guards have the wrong starts")
    return Guard(inputs, process, plain, for_gaps, *(found[f.name] for f in fields(Guard)[4:]))


def _check_structure(structure: Structure, domains: Sequence[Domain]) -> None:
    n_outputs = len(domains)
    placed: set[int] = set()
    for parents, outputs in structure:
        require(placed.issuperset(parents), "a node stands before one of its parents")
        require(outputs and len({*parents}) == len(parents), "a node is empty, or repeats a parent")
        placed.update(outputs)
    every = sorted(output for node in structure for output in node.outputs)
    require(every == list(range(n_outputs)), "the nodes do not hold each output once")
    alone = [not domain.ordered for domain in domains]
    require(separated(structure, alone) == structure, "a category or an angle shares its node")


def _unpack_features(arrays: dict[str, Array], n_inputs: int) -> Features:
    features = Features(*(arrays.pop(f"features.{name}") for name in Features._fields))
    logged, log_maps, graded, plain, flagged, ramped, edges, matched, codes, _, _ = features
    for columns in logged, graded, plain, flagged, ramped, matched:
        require(columns.dtype == np.int64 and columns.ndim == 1, "its features are malformed")
        require(((columns >= 0) & (columns < n_inputs)).all(), "a feature reads no input")
    shapes = log_maps.shape, edges.shape, codes.shape
    wanted = (len(logged), 4), (len(ramped), 2), matched.shape
    require(shapes == wanted, "its features are malformed")
    bounded = (np.abs(log_maps) <= limits.WEIGHT).all()
    positive = (log_maps[:, 1::2] >= 1 / limits.WEIGHT).all()
    require(bounded and positive, "a logarithmic view has a bad width or scale")
    require(np.isfinite(edges).all() and (edges[:, 1] > edges[:, 0]).all(), "a ramp does not rise")
    return features


def _check_cells(recipe: Recipe, features: Features, n_outputs: int) -> None:
    cells = features.cells
    output_cells = features.output_cells
    for array, allowed in (cells, features.plain), (output_cells, range(n_outputs)):
        sound = array.dtype == np.int64 and array.ndim == 3 and np.isin(array, allowed).all()
        require(sound and np.unique(array).size == array.size, "a grid's cells are malformed")
    require(not output_cells.size or output_cells.shape[1:] == cells.shape[1:], "its grids differ")
    require(np.sign(recipe.channels) == np.sign(cells.size), "its convolutions lack their grid")
    require(all(step > 0 for step in recipe.dilations), "a dilation is not positive")
    for columns in features.plain, features.flagged:
        require((np.diff(columns) > 0).all(), "its features are not in order")
    flagged = np.isin(cells, features.flagged)
    require((flagged == flagged[:, :1, :1]).all(), "only some cells of a channel have flags")


def _unpack_layout(
    recipe: Recipe,
    structure: Structure,
    arrays: dict[str, Array],
    dtype: str,
    domains: Sequence[Domain],
) -> Layout:
    """Rebuild a member's layout, and take its frames out of `arrays`."""
    # Nothing is built that is larger than what the file really holds.
    n_frames, n_constants, _ = count_parameters(recipe, structure, domains)
    held = arrays["frames"].size, sum(arrays[f"{group}.bias"].size for group in GROUPS)
    require(held == (n_frames, n_constants), "its arrays do not fit its graph and its kernels")
    dims = np.array([len(with_views(node, domains).parents + node.outputs) for node in structure])
    flat = checked_arrays({"frames": arrays.pop("frames")}, {"frames": (n_frames,)}, np.float64)
    parts = zip(np.split(flat["frames"], np.cumsum(dims**2)[:-1]), dims, strict=True)
    frames = [part.reshape(m, m) for part, m in parts]
    require(all((frame.diagonal() > 0).all() for frame in frames), "a frame is not invertible")
    with np.errstate(over="ignore"):
        layout = make_layout(recipe, structure, frames, dtype, domains)
    finite = np.isfinite(layout.tables.frame).all() and np.isfinite(layout.tables.gain).all()
    require(finite, "it overflows")
    return layout


def _check_magnitudes(member: Member) -> None:
    """Refuse weights that are finite, but so large that answers would overflow to NaN.

    Moderate ones can multiply up through the layers, so the network is tried on some features.
    """
    shape = _N_TRIAL_ROWS, member.features.size
    features = np.random.default_rng(0).normal(size=shape).astype(member.layout.dtype)
    with np.errstate(all="ignore"):
        anchors = np.zeros((member.n_anchors, _N_TRIAL_ROWS), features.dtype)
        theta = member.forward(get_backend("numpy", 1), features, anchors)
    for array in *member.weights.values(), *theta:
        sound = np.abs(array).max(initial=0) <= limits.WEIGHT
        require(sound, "its weights are too large to give finite answers")


def _unpack_member(
    entry: Mapping[str, Any],
    arrays: dict[str, Array],
    n_inputs: int,
    outputs: Outputs,
    dtype: str,
) -> Member:
    """Rebuild a member, checking all that compiled code relies on."""
    domains = outputs.domains
    recipe = parse(Recipe, entry, "recipe")
    require(min((recipe.n_kernels, *recipe.hidden)) > 0, "a size in its recipe is not positive")
    structure = parse(list[GraphNode], entry, "nodes")
    _check_structure(structure, domains)
    features = _unpack_features(arrays, n_inputs)
    _check_cells(recipe, features, len(domains))
    layout = _unpack_layout(recipe, structure, arrays, dtype, domains)

    bias = np.empty(layout.n_parameters, dtype)
    member = Member(recipe, features, Head._of(recipe, layout, outputs, bias), {})
    width = member.encoder.width
    shapes = member.encoder.shapes | {"path": (len(member.path_dims), features.size)}
    if member.readout:
        shapes |= member.readout.shapes
    masks = {group: layout.mask(group) for group in GROUPS}
    for group, rows in masks.items():
        shapes[f"{group}.bias"] = (int(rows.sum()),)
        shapes[f"{group}.weight"] = int(rows[layout.predicted_rows].sum()), width
    weights = checked_arrays(arrays, shapes, dtype)
    weight = np.empty((len(layout.predicted_rows), width), dtype)
    for group, rows in masks.items():
        bias[rows] = weights.pop(f"{group}.bias")
        weight[rows[layout.predicted_rows]] = weights.pop(f"{group}.weight")
    member = member.with_weights(weights | {"head.weight": weight, "head.bias": bias})
    _check_magnitudes(member)
    return member


def unpack(header: Mapping[str, Any], arrays: Mapping[str, Array]) -> Ensemble:
    """Undo `pack`."""
    inputs = parse(Inputs, header, "inputs")
    outputs = parse(Outputs, header, "outputs")
    _check_columns(inputs, outputs)
    entries = header["members"]
    dtype = header["dtype"]
    require(entries and dtype in ("float32", "float64"), "it has no members, or an unknown dtype")
    limits.refuse_count("members", len(entries), limits.MEMBERS)
    n_calibration_rows = parse(int, header, "n_calibration_rows")
    calibration, arrays = unpack_calibration(arrays, n_calibration_rows, len(outputs))
    every = [*entries, *header["guards"]]
    owned: dict[str, dict[str, Array]] = {f"member{i}": {} for i in range(len(every))}
    of_process = owned["process"] = {}
    for name, array in arrays.items():
        owner, _, rest = name.partition(".")
        require(owner in owned, f"its array {name!r} has no place")
        owned[owner][rest] = array
    seen = [owned[f"member{i}"].pop("seen") for i in range(len(entries))]
    require(all(s.dtype == np.uint32 and s.ndim == 1 for s in seen), "its fingerprints are bad")
    members = [
        _unpack_member(entry, own_arrays, len(inputs.n_levels), outputs, dtype)
        for entry, own_arrays in zip(every, owned.values(), strict=False)
    ]
    members, guards = members[: len(entries)], members[len(entries) :]
    require(len(guards) == 2 * bool(of_process), "its process lacks its two guards, or they it")
    require(guards or not any(m.n_anchors for m in members), "a member lacks its process")
    guard = _unpack_guard(of_process, inputs, outputs, *guards) if guards else None
    stand_ins = None if header["stand_ins"] is None else parse(StandIns, header, "stand_ins")
    if stand_ins:
        require(not guard, "it has both stand-ins and guards")
        _check_stand_ins(stand_ins, inputs)
    weights = [parse(float, entry, "weight") for entry in entries]
    require(min(weights) > 0 and abs(sum(weights) - 1) < 1e-6, "the weights do not sum to 1")
    node_names = parse(dict[str, tuple[int, ...]], header, "node_names")
    histories = [
        {key: scores(e["history"][key]) for key in ("train", "validation")} for e in entries
    ]
    counts = parse(list[float], header, "n_observed")
    require(len(counts) in (0, len(outputs)) and min(counts, default=1) > 0, "it has bad counts")
    parts = node_names, histories, seen, calibration, guard, stand_ins, counts
    return Ensemble(inputs, outputs, members, weights, *parts, parse(int, header, "n_rows"))


register(Ensemble, pack, unpack)
