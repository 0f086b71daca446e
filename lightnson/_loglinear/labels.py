"""Read the states that are known of each graph's variables."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lightnson._factor_graphs.labels import find_variable, is_unknown, read_labels
from lightnson._tables import frames
from lightnson.backends.arrays import Array

from .graph import FeatureGraph


def _state(label: Any) -> Any:
    """Return -1 for an unknown label, and a whole number as an integer."""
    if is_unknown(label):
        return -1
    return int(label) if isinstance(label, float) and label.is_integer() else label


def _of_graph(name: str, labels: Any, n_states: Array) -> Array:
    if labels is None or isinstance(labels, Mapping):
        listed = [-1] * len(n_states)
        for key, label in (labels or {}).items():
            listed[find_variable(name, key, n_states.shape)[0]] = label
    elif np.iterable(labels):
        listed = labels.tolist() if isinstance(labels, np.ndarray) else list(labels)
    else:
        raise ValueError(f"{name} must list a state for each of its graph's variables")
    return read_labels(name, list(map(_state, listed)), n_states, n_states.shape, low=-1)


def read_states(name: str, y: Any, graphs: Sequence[FeatureGraph]) -> list[Array]:
    """Return each graph's states (V,), with -1 for the unknown ones."""
    found = frames.wrap(y, name)
    if isinstance(found, Mapping) or not (frames.is_frame(found) or np.iterable(found)):
        raise ValueError(f"{name} must be a list with one item for each graph")
    rows = found.rows() if frames.is_frame(found) else list(y)
    if len(rows) != len(graphs):
        raise ValueError(f"X has {len(graphs)} graphs, but {name} has {len(rows)}")
    return [_of_graph(f"{name}[{i}]", row, graphs[i]._n_states) for i, row in enumerate(rows)]
