"""Check a CRF's settings and its training data, and turn them into what training takes."""

import itertools
from collections.abc import Collection, Sequence, Set
from typing import TYPE_CHECKING, Any

import numpy as np

from lightnson._base import checks
from lightnson._base.limits import refuse_large
from lightnson._graphs.chow_liu import tree_of_labels
from lightnson._tables.frames import row_index, warn_of_other_order
from lightnson._tables.reading import read_weights, warn_of_order
from lightnson.backends.arrays import Array

from . import crf_labels
from .crf_energies import States
from .crf_examples import Example, Scheme, is_table, items, read_edges, read_examples
from .crf_training import CrfSettings, Labelled
from .objective import Goal

if TYPE_CHECKING:
    from .crf import CRF

# With more pairs of a feature and a class, sparse features get weights only for those that occur.
_MOST_SPARSE_PAIRS = 1 << 21


def read_settings(crf: "CRF") -> CrfSettings:
    """Check the arguments that concern training. `with_pairs` decides what "auto" means."""
    piecewise = checks.choice("piecewise", crf.piecewise, ("auto", True, False))
    checks.choice("all_pairs", crf.all_pairs, ("auto", True, False))
    checks.choice("share_weights", crf.share_weights, (True, False))
    checks.integer("n_latent", crf.n_latent, 1)
    return CrfSettings(
        goal=Goal.of(crf),
        hidden=checks.widths(crf.hidden),
        piecewise=None if piecewise == "auto" else bool(piecewise),
        intercept=bool(checks.choice("fit_intercept", crf.fit_intercept, (True, False))),
        all_pairs=bool(crf.all_pairs),
    )


def with_pairs(crf: "CRF", settings: CrfSettings, scheme: Scheme, data: Labelled) -> CrfSettings:
    """Return the settings with `all_pairs` decided."""
    if crf.all_pairs != "auto":
        return settings
    sparse = any(hasattr(example.features, "tocsr") for example in data.examples)
    groups = 1 if data.states.shared else data.examples[0].size
    many = groups * (scheme.n_features or 0) * data.states.size > _MOST_SPARSE_PAIRS
    return settings._replace(all_pairs=scheme.vocabulary is None and not (sparse and many))


def first_scheme(crf: "CRF", edges: Any) -> Scheme:
    """Return what the arguments ask of the examples. Edges that need the data come later."""
    if edges is not None:
        if not (checks.is_text(crf.graph, "chain") and crf.share_weights):
            raise ValueError("edges for each example need the default graph, and share_weights")
        return Scheme("given")
    if not isinstance(crf.graph, str):
        return Scheme("fixed", read_edges("graph", crf.graph))
    names = "chain", "grid", "tree", "complete"
    graph = checks.choice("graph, unless it lists edges,", crf.graph, names)
    return Scheme(graph) if graph in names[:2] else Scheme("fixed", np.empty((0, 2), np.int64))


def _read_forbidden(pairs: Any, classes: Array) -> Array:
    """Return the pairs (n, 2) as codes."""
    # An iterator is refused, since the first fit would use it up.
    listed: list[Any] = list(pairs) if isinstance(pairs, Collection) else [None]
    if not all(isinstance(pair, tuple | list | np.ndarray) and len(pair) == 2 for pair in listed):
        raise ValueError(f"forbidden must list pairs of labels, as [('O', 'I')]; got {pairs!r}")
    # A side may be a set of labels, which a file holds as a list.
    sides = ([side if isinstance(side, Set | list) else [side] for side in pair] for pair in listed)
    listed = [pair for both in sides for pair in itertools.product(*both)]
    codes = {label: code for code, label in enumerate(classes.tolist())}
    if absent := [label for pair in listed for label in pair if label not in codes]:
        checks.warn(
            f"forbidden names {checks.listed(list(dict.fromkeys(absent)))}, which y does not "
            "have, so those pairs are left out"
        )
    found = {(codes[a], codes[b]) for a, b in listed if a in codes and b in codes}
    return np.array(sorted(found), np.int64).reshape(-1, 2)


def _refuse_broken_rules(data: Labelled, classes: Array) -> None:
    """Raise if an edge has known labels that are forbidden."""
    permitted = np.ones((len(classes), len(classes)), bool)
    permitted[tuple(data.states.forbidden.T)] = False
    for i in np.flatnonzero(data.weights).tolist() if len(data.states.forbidden) else ():
        edges = data.examples[i].edges
        first, second = data.allowed[i][edges.T]
        for edge in edges[~((first @ permitted) & second).any(axis=1)]:
            a, b = classes[data.allowed[i][edge].argmax(axis=1)].tolist()
            raise ValueError(
                f"y[{i}] has {a!r} at {edge[0]} and {b!r} at {edge[1]}, but that pair is forbidden"
            )


def _warn_of_equal_features(examples: Sequence[Example]) -> None:
    """Warn where shared weights could not tell the variables of a fixed graph apart."""
    for example in examples:
        rows = example.features
        if example.size < 2 or not rows.size or (rows[1:] != rows[:-1]).sum():
            return
    checks.warn(
        "all the variables of an example have the same features, and they share their weights, so "
        "they get the same energies. For several labels a row, pass X as a table (n, F), or set "
        "share_weights=False"
    )


def _with_shape(
    crf: "CRF", scheme: Scheme, examples: Sequence[Example], allowed: Any, weights: Array
) -> Scheme:
    """Return the scheme for examples that must all be alike, with any edges that follow."""
    shape = examples[0].shape
    if other := [i for i, example in enumerate(examples) if example.shape != shape]:
        raise ValueError(
            "graph='tree', graph='complete' and share_weights=False need examples of one shape, "
            f"but X[0] has {shape} variables and X[{other[0]}] {examples[other[0]].shape}"
        )
    edges = scheme.edges
    if checks.is_text(crf.graph, "tree"):
        edges = tree_of_labels(np.array(allowed), weights)
    elif checks.is_text(crf.graph, "complete"):
        edges = np.array(list(itertools.combinations(range(shape[0]), 2)), np.int64).reshape(-1, 2)
    return scheme._replace(shape=shape, edges=edges)


def prepare(
    crf: "CRF", x: Any, y: Any, edges: Any, edge_features: Any, sample_weight: Any
) -> tuple[Scheme, Array, Labelled]:
    """Return what the examples are like, their classes, and the examples themselves."""
    warn_of_other_order("y", row_index(y), "X", row_index(x))
    warn_of_order("sample_weight", sample_weight, row_index(x), row_index(y))
    scheme = first_scheme(crf, edges)
    shared = bool(crf.share_weights)
    if scheme.graph in ("chain", "fixed") and is_table(x):
        y, names = crf_labels.label_rows("y", y, None)
        scheme = scheme._replace(shape=(crf_labels.count_labels(y),), table=True, label_names=names)
        shared = False
    else:
        x = items("X", x)
    later_edges = isinstance(crf.graph, str) and scheme.graph == "fixed"
    if edge_features is not None and checks.is_text(crf.graph, "tree"):
        raise ValueError("edge_features need known edges, so not graph='tree'")
    examples, found = read_examples(x, edges, None if later_edges else edge_features, scheme)
    given = crf_labels.read_labels("y", y, examples)
    weights = np.array(read_weights(sample_weight, len(examples)))
    classes = crf_labels.find_classes(list(itertools.compress(given, weights)))
    crf_labels.warn_of_minus_one(given, classes)
    crf_labels.warn_of_minus_one_as_text(classes)
    states = States(len(classes), crf.n_latent, _read_forbidden(crf.forbidden, classes), shared)
    n_variables = sum(example.size for example in examples)
    refuse_large(
        f"training with {len(classes)} classes", states.size * max(states.size, n_variables / 8)
    )
    allowed = crf_labels.encode(given, classes)
    if later_edges or not shared:
        scheme = _with_shape(crf, scheme, examples, allowed, weights)
        examples, found = read_examples(x, edges, edge_features, scheme)
    if shared and scheme.graph == "fixed":
        _warn_of_equal_features(examples)
    data = Labelled(examples, allowed, weights, states)
    _refuse_broken_rules(data, classes)
    return found, classes, data
