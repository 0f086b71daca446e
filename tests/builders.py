"""Random and hand-made models, and small fits, for the tests to examine."""

import json
from types import SimpleNamespace

import numpy as np
from hypothesis import strategies as st

import lightnson as ln
from lightnson._estimators.ensemble import Ensemble
from lightnson._estimators.member import Member
from lightnson._estimators.recipe import Recipe
from lightnson._graphs.graph import GraphNode, separated
from lightnson._head.head import Head
from lightnson._head.settings import make_layout, with_views
from lightnson._outputs.maps import OutputMap
from lightnson._outputs.outputs import Outputs
from lightnson._outputs.real import RealOutput
from lightnson._tables.inputs import Input, Inputs
from lightnson._tables.numbers import Number
from lightnson.backends.curves import Spline
from lightnson.backends.domains import CLASSES, REAL_LINE
from lightnson.nn._features import plan_features

seeds = st.integers(0, 2**32 - 1)
N_INPUTS = 2


def quick(**settings):
    """An estimator that fits in a fraction of a second."""
    defaults = {"n_members": 1, "hidden": (32, 32), "max_epochs": 30, "random_state": 0}
    return ln.NSON(**defaults | settings)


def regression(n=400, seed=0):
    """Two inputs, and two dependent outputs."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(n, 2))
    first = np.sin(x[:, 0]) + 0.3 * rng.normal(size=n)
    return x, np.column_stack([first, first + x[:, 1] + 0.3 * rng.normal(size=n)])


def rewrite(path, change):
    """Let `change(header, arrays)` alter a model file."""
    with np.load(path) as file:
        arrays = dict(file)
    header = json.loads(arrays.pop("header").tobytes())
    change(header, arrays)
    with path.open("wb") as file:
        np.savez(file, header=np.frombuffer(json.dumps(header).encode(), np.uint8), **arrays)


def sinh_spline(centre, width, low, high, shift=0.0, scale=1.0, n_knots=48):
    """w = centre + width · sinh(shift + scale · z) from `low` to `high`, and straight beyond."""
    t = np.linspace(*np.arcsinh((np.array([low, high]) - centre) / width), n_knots)
    w, slopes = centre + width * np.sinh(t), width * scale * np.cosh(t)
    return Spline(((t - shift) / scale).tolist(), w.tolist(), slopes.tolist())


def random_spline(rng):
    """Uneven knots, whose slopes need not be near their secants'."""
    z, w = np.cumsum(rng.uniform(0.1, 2, (2, rng.integers(2, 9))), axis=1) - 3
    return Spline(z.tolist(), w.tolist(), np.exp(rng.normal(size=len(z))).tolist())


def random_structure(rng, n_outputs):
    """A random DAG whose nodes hold one output or two."""
    left, placed, structure = rng.permutation(n_outputs).tolist(), [], []
    while left:
        outputs = [left.pop() for _ in range(min(rng.integers(1, 3), len(left)))]
        structure.append(GraphNode(tuple(j for j in placed if rng.random() < 0.7), tuple(outputs)))
        placed += outputs
    return structure


def of_domains(domains):
    """Outputs of which nothing is known but their domains in the model's units."""
    return Outputs([SimpleNamespace(domain=domain) for domain in domains], None, False)


def blank_member(structure, frames=None, dtype="float64", rng=None, domains=None, **settings):
    """A member whose output layer and path are zero."""
    recipe = Recipe(**{"hidden": (5, 5)} | settings)
    domains = domains or [REAL_LINE] * sum(len(node.outputs) for node in structure)
    frames = frames or [np.eye(len(sum(with_views(node, domains), ()))) for node in structure]
    layout = make_layout(recipe, structure, frames, dtype, domains)
    features = plan_features(np.arange(3.0)[:, None] + np.zeros(N_INPUTS), [0] * N_INPUTS)
    encoder = recipe.encoder(features)
    weights = encoder.initial_weights(rng or np.random.default_rng(0))
    weights["head.weight"] = np.zeros((len(layout.predicted_rows), encoder.width))
    weights["head.bias"] = np.zeros(layout.n_parameters)
    member = Member(
        recipe,
        features,
        Head._of(recipe, layout, of_domains(domains), weights["head.bias"]),
        weights,
    )
    return member.with_weights(weights | {"path": np.zeros((len(member.path_dims), N_INPUTS))})


def random_member(
    seed, kernel, form, n_outputs=4, dtype="float64", structure=None, domains=None, **settings
):
    """A member with a random graph, frames, wiring and weights."""
    rng = np.random.default_rng(seed)
    structure = structure or random_structure(rng, n_outputs)
    domains = domains or [REAL_LINE] * sum(len(node.outputs) for node in structure)
    structure = separated(structure, [not domain.ordered for domain in domains])
    frames = []
    for parents, outputs in (with_views(node, domains) for node in structure):
        m = len(parents + outputs)
        frame = np.tril(0.4 * rng.normal(size=(m, m)), -1) * (form != "diagonal")
        frame[len(parents) :, : len(parents)] *= form == "full"
        frame[-1] *= domains[outputs[0]].kind != CLASSES
        frames.append(frame + np.diag(rng.uniform(0.7, 1.4, m)))
    wiring = {
        "n_kernels": int(rng.integers(1, 4)),
        "residual_parents": bool(rng.integers(2)),
        "tie_scales": bool(rng.integers(2)),
        "parent_gain": float(rng.choice([0, 0.25])),
        "slope_gain": float(rng.choice([0, 0.25])),
    }
    member = blank_member(
        structure,
        frames,
        dtype,
        rng,
        domains,
        kernel=kernel,
        bandwidth_form=form,
        **wiring | settings,
    )
    for name, size in ("head.weight", 0.1), ("head.bias", 0.4), ("path", 0.3):
        member.weights[name][:] = size * rng.normal(size=member.weights[name].shape)
    return member


def as_estimator(members, weights=None, maps=None, backend=None, columns=None):
    """A fitted estimator with these members. Its inputs pass unchanged between -4 and 4."""
    d = len(members[0].layout.node_of)
    inputs = Inputs([Input("numeric", [Number(0.0, 1.0, 8.0)], [])] * N_INPUTS, None)
    outputs = Outputs(
        columns or [RealOutput(m) for m in maps or [OutputMap(0.0, 1.0)] * d], None, False
    )
    weights = weights or [1 / len(members)] * len(members)
    estimator = ln.NSON(backend=backend)
    histories = [{"train": [], "validation": []}] * len(members)
    seen = [np.empty(0, np.uint32)] * len(members)
    estimator._adopt(Ensemble(inputs, outputs, members, weights, {}, histories, seen))
    return estimator


def coverage(model, x, y):
    """The share of a single output's values that lie inside their 90% intervals."""
    lower, upper = model.posterior(x, tol=0.05).interval(0.9)
    return np.mean((lower[:, 0] <= y) & (y <= upper[:, 0]))
