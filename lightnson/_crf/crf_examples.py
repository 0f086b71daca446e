"""Read a CRF's features and graphs, which come as lists with one item for each example."""

import math
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from lightnson._base.checks import listed
from lightnson._base.limits import ENERGY
from lightnson._factor_graphs.factors import along_grid_edges, grid_edges, integers
from lightnson._tables import frames
from lightnson._tables.reading import read
from lightnson.backends.arrays import Array

from .crf_text import is_text, read_text


class Example(NamedTuple):
    """One checked example, with V variables and E edges."""

    features: Array  # (V, F), dense or CSR; or (1, F) for a table's row, which all variables read
    shape: tuple[int, ...]  # of its labels
    edges: Array  # (E, 2)
    edge_features: Array  # (E, G)
    row_index: Any = None  # pandas' labels of the variables

    @property
    def size(self) -> int:
        """V, the number of variables."""
        return math.prod(self.shape)


class Scheme(NamedTuple):
    """What every example must be like. None leaves a size open."""

    graph: str  # "chain", "grid", "fixed" to `edges`, or "given" with each example
    edges: Array = None  # (E, 2) of a "fixed" graph
    shape: tuple[int, ...] | None = None  # of the labels
    n_features: int | None = None
    n_edge_features: int | None = None
    names: list[str] | None = None  # of the features, where they came in frames or by name
    edge_names: list[str] | None = None  # and of the edge features
    table: bool = False  # whether an example is one row of X, with several labels
    label_names: list[str] | None = None  # of those, where they came in a frame
    vocabulary: dict[str, int] | None = None  # each feature's column, where they come by name


def items(name: str, value: Any, count: int | None = None) -> list[Any]:
    """Return an argument's item for each example."""
    sparse_or_frame = hasattr(value, "toarray") or hasattr(value, "columns")
    if sparse_or_frame or isinstance(value, str | Mapping) or not np.iterable(value):
        kind = type(value).__name__
        raise ValueError(f"{name} must be a list with one item for each example, not a {kind}")
    value = frames.wrap(value, name)
    result = value.to_list() if frames.is_series(value) else list(value)
    if count is not None and len(result) != count:
        raise ValueError(f"X has {count} examples, but {name} has {len(result)}")
    return result


def read_edges(name: str, edges: Any, n_variables: float = math.inf) -> Array:
    """Return checked edges (E, 2), each of which joins two different variables."""
    pairs = integers(name, edges)
    if pairs.size and pairs.shape[1:] != (2,):
        raise ValueError(f"{name} must list pairs of variables, but its shape is {pairs.shape}")
    pairs = pairs.reshape(-1, 2)
    bad = ((pairs < 0) | (pairs >= n_variables)).any(axis=1) | (pairs[:, 0] == pairs[:, 1])
    if bad.any():
        pair = pairs[bad][0].tolist()
        among = f" of the {n_variables}" if n_variables < math.inf else ""
        raise ValueError(f"{name} has {tuple(pair)}; an edge joins two different variables{among}")
    return pairs


def _numbers(name: str, value: Any) -> Array:
    """Return a dense or CSR array of real numbers, none so large that energies would overflow."""
    try:
        array = value.tocsr() if hasattr(value, "tocsr") else np.asarray(value)
        if array.dtype.kind not in "biuf":
            array = array.astype(float, casting="unsafe" if array.dtype == object else "same_kind")
    except (TypeError, ValueError):
        raise ValueError(
            f"{name} must be an array of real numbers, with equal rows. Except on a grid, every "
            "example may instead list a dict or a list of strings for each variable"
        ) from None
    values = array if isinstance(array, np.ndarray) else array.data
    if not -ENERGY <= float(values.min(initial=0)) <= float(values.max(initial=0)) <= ENERGY:
        raise ValueError(f"{name} must be finite and within ±{ENERGY:g}, with no NaN")
    return array


def _names(frame: Any) -> list[str]:
    return [str(column) for column in frame.columns]


def _by_name(name: str, frame: Any, names: list[str] | None) -> Array:
    """Return a frame's columns in the order of `names`."""
    own = _names(frame)
    if names is not None and own != names:
        if absent := [column for column in names if column not in own]:
            raise ValueError(f"{name} lacks the columns {listed(absent)}")
        frame = frame[:, [own.index(column) for column in names]]
    if frame.implementation.is_pandas():
        # Its columns are slow to take one by one, and there may be thousands of examples.
        array = frame.to_native().to_numpy()
        if array.dtype.kind in "biuf":
            return array
    table = read(frame, name)
    for j, column in enumerate(table.columns):
        if column.dtype.kind == "M":
            raise ValueError(f"{table.column_label(j)} holds dates; features must be real numbers")
    return np.column_stack(table.columns) if table.columns else np.empty((table.n_rows, 0))


def _unframed(
    name: str, item: Any, names: list[str] | None, fitting: bool
) -> tuple[Any, list[str] | None]:
    """Return an item with a frame's columns in order, and the names, which fit's first one sets."""
    item = frames.wrap(item, name, names)
    if not frames.is_frame(item):
        return item, names
    if fitting and not names:
        names = _names(item)
    return _by_name(name, item, names), names


def _read_features(name: str, x: Any, scheme: Scheme) -> tuple[Array, tuple[int, ...]]:
    """Return one example's features as (V, F), and the shape of its labels."""
    features = _numbers(name, x)
    grid = scheme.graph == "grid"
    if features.shape == (0,) and not grid:
        return features.reshape(0, scheme.n_features or 0), (0,)
    if grid and features.ndim == 4:
        raise ValueError(
            f"{name} has the shape {features.shape}, but graph='grid' takes images (H, W, F). For "
            "a volume, pass its features as (voxels, F), and the pairs of neighbours as the graph"
        )
    if features.ndim != (3 if grid else 2) or (grid and 0 in features.shape[:2]):
        raise ValueError(
            f"{name} must be one example's features, {'(H, W, F)' if grid else '(variables, F)'}, "
            f"but its shape is {features.shape}. For a single example, pass a list of one"
        )
    *shape, n_features = features.shape
    if scheme.n_features not in (None, n_features):
        raise ValueError(f"{name} has {n_features} features, but should have {scheme.n_features}")
    return features.reshape(math.prod(shape), n_features), tuple(shape)


def _read_edge_features(name: str, value: Any, example: Example, scheme: Scheme) -> Array:
    """Return one example's edge features as (E, G)."""
    n_edges = len(example.edges)
    grid = scheme.graph == "grid"
    if value is None:
        if scheme.n_edge_features and n_edges:
            raise ValueError(f"{name} is missing, but this model has edge features")
        return np.empty((n_edges, scheme.n_edge_features or 0))
    if grid and isinstance(value, tuple | list) and len(value) == 2 and np.ndim(value[0]) > 1:
        value = along_grid_edges(name, value, example.shape)
    values = _numbers(name, value.toarray() if hasattr(value, "toarray") else value)
    if not n_edges and not values.size:
        return np.empty((0, scheme.n_edge_features or 0))
    values = values[:, None] if values.ndim == 1 else values
    if values.ndim != 2 or len(values) != n_edges:
        raise ValueError(f"{name} must have a row for each of the {n_edges} edges: {values.shape}")
    if scheme.n_edge_features not in (None, values.shape[1]):
        raise ValueError(
            f"{name} has {values.shape[1]} features, but should have {scheme.n_edge_features}"
        )
    return values


def _edges(i: int, given: Any, shape: tuple[int, ...], scheme: Scheme) -> Array:
    """Return the edges (E, 2) of example i."""
    if scheme.graph == "given":
        return read_edges(f"edges[{i}]", given, shape[0])
    if scheme.graph == "fixed":
        return read_edges(f"the graph of X[{i}]", scheme.edges, shape[0])
    if scheme.graph == "grid":
        return grid_edges(shape)
    chain = np.arange(shape[0])
    return np.column_stack([chain[:-1], chain[1:]])


def is_table(data: Any) -> bool:
    """Return whether this is a matrix or a frame, and so no list of examples."""
    if hasattr(data, "toarray") or frames.is_frame(frames.wrap(data, "X")):
        return True
    if isinstance(data, np.ndarray) and data.dtype != object:
        return data.ndim == 2 and data.dtype.kind != "U"
    if not isinstance(data, list | tuple | np.ndarray):
        return False
    try:
        return not hasattr(data[0], "tocsr") and isinstance(data[0][0], numbers.Real)
    except (LookupError, TypeError):
        return False


def _table_rows(x: Any, scheme: Scheme) -> tuple[list[Array], Scheme]:
    """Return the rows (1, F) of a table, and the scheme with its names."""
    if not is_table(x):
        raise ValueError("this model was fitted on a table (n, F), so X must be one too")
    x, names = _unframed("X", x, scheme.names, fitting=scheme.n_features is None)
    try:
        matrix = x.tocsr() if hasattr(x, "tocsr") else np.asarray(x)
    except ValueError:  # each row's own check names the one that differs
        return [np.array([row], object) for row in x], scheme
    return [matrix[i : i + 1] for i in range(matrix.shape[0])], scheme._replace(names=names)


def _as_numbers(x: Any, scheme: Scheme) -> tuple[list[Any], Scheme]:
    """Return each example's features with no text in them, and the scheme with any new names."""
    if scheme.table:
        return _table_rows(x, scheme)
    x = items("X", x)
    if scheme.vocabulary is not None:
        return read_text(x, scheme.vocabulary, grow=False), scheme
    if scheme.graph == "grid" or not is_text(x):
        return x, scheme
    if scheme.n_features is not None:
        raise ValueError("this model was fitted on arrays of numbers, but X has features by name")
    vocabulary: dict[str, int] = {}
    x = read_text(x, vocabulary, grow=True)
    return x, scheme._replace(names=list(vocabulary), vocabulary=vocabulary)


def read_examples(
    x: Any, edges: Any, edge_features: Any, scheme: Scheme
) -> tuple[list[Example], Scheme]:
    """Check the examples. Also return the scheme with their numbers of features."""
    x, scheme = _as_numbers(x, scheme)
    if (edges is None) == (scheme.graph == "given"):
        how = "with" if edges is None else "without"
        raise ValueError(
            f"this model is fitted {how} edges for each example, so call it {how} them"
        )
    absent = [None] * len(x)
    edges = absent if edges is None else items("edges", edges, len(x))
    edge_features = (
        absent if edge_features is None else items("edge_features", edge_features, len(x))
    )
    examples = []
    fitting = scheme.n_features is None
    for i, item in enumerate(x):
        index = frames.row_index(item)
        item, names = _unframed(f"X[{i}]", item, scheme.names, fitting)
        scheme = scheme._replace(names=names)
        features, shape = _read_features(f"X[{i}]", item, scheme)
        shape = scheme.shape if scheme.table and scheme.shape else shape
        if scheme.shape not in (None, shape):
            raise ValueError(f"X[{i}] has {shape} variables, but this model needs {scheme.shape}")
        example = Example(features, shape, _edges(i, edges[i], shape, scheme), None, index)
        name = f"edge_features[{i}]"
        values = edge_features[i]
        if len(example.edges):  # an empty frame may have no columns
            values, edge_names = _unframed(name, values, scheme.edge_names, fitting)
            scheme = scheme._replace(edge_names=edge_names)
        values = _read_edge_features(name, values, example, scheme)
        examples.append(example._replace(edge_features=values))
        if features.shape[0]:
            scheme = scheme._replace(n_features=features.shape[1])
        if len(values):
            scheme = scheme._replace(n_edge_features=values.shape[1])
    # An example without edges may have been read before the number of edge features was known.
    n_edge_features = scheme.n_edge_features or 0
    no_rows = np.empty((0, n_edge_features))
    examples = [e if len(e.edges) else e._replace(edge_features=no_rows) for e in examples]
    return examples, scheme._replace(n_edge_features=n_edge_features)
