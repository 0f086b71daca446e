"""What the estimators share: a fitted model that is saved, pickled and loaded in one way."""

import datetime
import json
import numbers
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from lightnson._base import checks
from lightnson._base.conventions import Routed, not_fitted
from lightnson._graphs.graph import Graph
from lightnson._tables.grid import Grid
from lightnson.backends import get_backend
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from . import archive
from .archive import FilePath
from .upgrade import stamp, upgrade


class Saved(Routed):
    """An estimator whose `_model` can be packed as JSON and arrays."""

    _KIND: ClassVar[str]
    _model: Any
    n_threads: int | None
    verbose: bool | None

    def save(self, path: FilePath) -> None:
        """Write the fitted model to one file of plain arrays and JSON, for `load`."""
        self._fitted()
        header, arrays = self._pack()
        params = {name: pack_setting(value) for name, value in self.get_params().items()}
        params.pop("backend", None)  # it belongs to the machine, not to the model
        archive.write(path, stamp(self._KIND) | {"params": params} | header, arrays)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: value for name, value in vars(self).items() if not name.endswith("_")}
        if self.__sklearn_is_fitted__():
            header, arrays = self._pack()
            state["_model"] = as_in_a_file(self._KIND, header), arrays
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(self._defaults() | state)
        if "_model" in state:
            header, arrays = state["_model"]
            unstamped = {"kind": self._KIND, "version": 1}  # as 0.1.0 pickled it
            self._unpack(*upgrade(unstamped | header, arrays))

    def __str__(self) -> str:
        return "\n".join([repr(self), *(self._described() if self.__sklearn_is_fitted__() else [])])

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))  # a notebook shows this; a pipeline shows the `repr`

    def _described(self) -> list[str]:
        """Return the lines that say what a fit has found."""
        return []

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_model")

    def _fitted(self) -> Any:
        if not self.__sklearn_is_fitted__():
            raise not_fitted(f"this {self._KIND} is not fitted yet; call fit first")
        return self._model

    def _backend(self) -> Backend:
        """Check the settings that take effect without a refit, and return what computes."""
        if not checks.is_integer(self.verbose):
            checks.choice("verbose", self.verbose, (None, True, False))
        every_core = self.n_threads is None or self.n_threads == -1
        n_threads = None if every_core else checks.integer("n_threads", self.n_threads, 1)
        return get_backend(getattr(self, "backend", "cpu"), n_threads)  # a CRF has no choice

    def _pack(self) -> tuple[dict[str, Any], dict[str, Array]]:
        raise NotImplementedError

    def _unpack(self, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        raise NotImplementedError


def as_in_a_file(kind: str, header: dict[str, Any]) -> dict[str, Any]:
    """Return a header with its version, and with no types but JSON's, for a pickle."""
    return json.loads(json.dumps(stamp(kind) | header))


def pack_setting(value: Any) -> Any:
    """Return a constructor argument as JSON, tagged with its type where JSON lacks it."""
    if isinstance(value, Graph):
        return {"graph": {"edges": value.edges, "nodes": value.nodes}}
    if isinstance(value, Grid):
        return {"grid": vars(value)}
    if isinstance(value, Mapping):
        return {"dict": [[pack_setting(k), pack_setting(v)] for k, v in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [pack_setting(item) for item in value]}
    if isinstance(value, np.random.Generator | np.random.RandomState):
        return None  # its state has moved on, so it would not repeat the fit
    if isinstance(value, np.datetime64):
        return {"datetime64": str(value)}
    if isinstance(value, datetime.datetime):
        return {"datetime": value.isoformat()}
    if isinstance(value, datetime.date):
        return {"date": value.isoformat()}
    if isinstance(value, datetime.time):
        return {"time": value.isoformat()}
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, str | int | float | None):
        return value
    if isinstance(value, numbers.Real):
        return float(value)
    if isinstance(value, np.dtype | type):
        return np.dtype(value).name
    return [pack_setting(item) for item in value]


def unpack_setting(value: Any) -> Any:
    """Undo `pack_setting`."""
    match value:
        case {"graph": graph}:
            return Graph(graph["edges"], nodes=graph["nodes"])
        case {"grid": grid}:
            return Grid(**grid)
        case {"dict": items}:
            return {key: unpack_setting(item) for key, item in items}
        case {"tuple": items}:
            return tuple(unpack_setting(item) for item in items)
        case {"datetime64": str(text)}:
            return np.datetime64(text)
        case {"datetime": str(text)}:
            return datetime.datetime.fromisoformat(text)
        case {"date": str(text)}:
            return datetime.date.fromisoformat(text)
        case {"time": str(text)}:
            return datetime.time.fromisoformat(text)
        case list():
            return [unpack_setting(item) for item in value]
    return value
