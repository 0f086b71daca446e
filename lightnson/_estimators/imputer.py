"""`NSONImputer`: a step of a pipeline that fills a table's gaps."""

import sys
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple, Self

import numpy as np

from lightnson._base import checks
from lightnson._base.checks import Seed
from lightnson._files.records import parse, require
from lightnson._outputs import writing
from lightnson._tables import frames
from lightnson._tables.labels import find_labels, holds_quantities
from lightnson._tables.reading import as_array, by_name, column_labels, read_inputs
from lightnson._tables.table import Table
from lightnson.backends.arrays import Array

from .describing import described
from .nson import NSON, Auto
from .shell import Shell
from .training.examples import Examples, weighted

_CONTAINERS = "default", "pandas", "polars"


class Modelled(NamedTuple):
    """The columns of the table in `fit`, and which of them the model has."""

    names: list[str] | None
    modelled: list[bool]

    @property
    def labels(self) -> list[str]:
        """The names, made up as scikit-learn does where there are none."""
        return self.names or [f"x{j}" for j in range(len(self.modelled))]

    @property
    def places(self) -> list[int]:
        """Those of the columns that are the model's outputs."""
        return np.flatnonzero(self.modelled).tolist()

    def outputs_in(self, table: Table) -> Table:
        """Return those columns of a table that has all of them."""
        return replace(table, names=self.labels).pick(self.places)


def _can_model(table: Table, j: int) -> bool:
    """Return whether a column can be an output, and else warn with the cause."""
    values = table.columns[j]
    try:
        if holds_quantities(values) and (values != values).all():
            raise ValueError(f"{table.column_label(j)} has no values")
        find_labels(table, j, declared=False)
    except ValueError as cause:
        checks.warn(f"a column is neither used nor filled, since {cause}")
        return False
    return True


def _is_constant(values: Array) -> bool:
    return values.dtype.kind == "f" and len(np.unique(values[values == values])) == 1


def _plain(table: Any) -> Any:
    """Return an array in place of a list of rows, or of another thing that NumPy can read."""
    is_labelled = column_labels(by_name(table, "X")) is not None or frames.is_tabular(table)
    return table if is_labelled or isinstance(table, np.ndarray) else as_array(table, "X")


class NSONImputer(Shell):
    """Learns the joint distribution of a table's columns, and fills each gap from its row.

    A gap gets its median or its likeliest label, so it is a value that the column can take.
    Identifiers, free text and empty columns pass through, with a warning in `fit`. The arguments
    are `NSON`'s, with the table's columns as the outputs. `tol` is that of its `posterior`: the
    default adds under a hundredth to a filled cell's error, and it needs no refit.

    Attributes:
        n_features_in_: The number of columns.
        feature_names_in_: Their names, after a fit on a frame.

    >>> import numpy as np
    >>> import lightnson as ln
    >>> table = np.random.default_rng(0).normal(size=(300, 2)) @ [[1, 1], [0, 0.1]]
    >>> imputer = ln.NSONImputer(n_members=1, random_state=0).fit(table)
    >>> imputer.transform([[1.0, np.nan]]).round(1)
    array([[1., 1.]])
    """

    _KIND = "NSONImputer"
    _sklearn_output_config: dict[str, str]  # scikit-learn's own name, which its pipelines read

    def __init__(
        self,
        *,
        n_kernels: int | Auto = "auto",
        n_members: int | Auto = "auto",
        output_kinds: Mapping[Any, str] | str = "auto",
        bounds: Mapping[Any, tuple[float | None, float | None]] | None = None,
        max_epochs: int | Auto = "auto",
        tol: float | None = 0.125,
        backend: str | None = None,
        dtype: str = "float32",
        n_threads: int | None = None,
        random_state: Seed = None,
        verbose: bool | None = None,
    ) -> None:
        self.n_kernels = n_kernels
        self.n_members = n_members
        self.output_kinds = output_kinds
        self.bounds = bounds
        self.max_epochs = max_epochs
        self.tol = tol
        self.backend = backend
        self.dtype = dtype
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Learn from the table X, which may have gaps. A pipeline's y is not read."""
        table = read_inputs(X, 0)
        examples = weighted(Examples.of(None, table), sample_weight, None, None)
        names = table.names_or("x")
        params = self._passed_on()
        for argument in "output_kinds", "bounds":
            if isinstance(given := params[argument], Mapping):
                params[argument] = {
                    names[checks.position(argument, k, names)]: given[k] for k in given
                }
        declared = params["output_kinds"] if isinstance(self.output_kinds, Mapping) else ()
        modelled = [name in declared or _can_model(table, j) for j, name in enumerate(names)]
        if not any(modelled):
            raise ValueError("X has no column that can be filled")
        columns = Modelled(table.names, modelled)
        if isinstance(declared, Mapping) or self.output_kinds in ("auto", "infer"):
            # A density round a constant would fill its gaps with values that it never has.
            constants = [names[j] for j in columns.places if _is_constant(table.columns[j])]
            params["output_kinds"] = dict.fromkeys(constants, "category") | dict(declared)
        examples = examples._replace(y=columns.outputs_in(table))
        self._adopt(NSON(**params)._fit(examples, None, None), columns)
        return self

    def transform(self, X: Any) -> Any:
        """Return a copy of X with its gaps filled. Known cells, dtypes and the index are kept.

        A frame comes back with the columns that `fit` had, in their order.
        """
        model = self.nson_
        columns: Modelled = self._columns_
        X = _plain(X)
        count = len(columns.modelled)
        table = read_inputs(X, 0, columns.names, count).select(columns.names, count)
        query = model._query(np.empty((1, 0)), self.tol)
        # A new fold often has a finer or a farther value, which is kept and needs no warning.
        (cells,) = model._imputed(query, columns.outputs_in(table), warns=False)
        fills = {columns.places[j]: own for j, own in cells.items()}
        filled = writing.filled(X, table.names, fills, table.n_rows)
        return self._contained(frames.with_columns_named(filled, columns.names))

    def fit_transform(self, X: Any, y: Any = None, sample_weight: Any = None) -> Any:
        """Learn from the table X, and return it filled."""
        return self.fit(X, y, sample_weight).transform(X)

    def get_feature_names_out(self, input_features: Any = None) -> Array:
        """Return the names of the columns, which are those that went in."""
        self._fitted()
        columns = self._columns_
        names = columns.labels if input_features is None else list(input_features)
        if columns.names and names != columns.names:
            raise ValueError("input_features is not equal to feature_names_in_")
        if len(names) != len(columns.modelled):
            raise ValueError(
                "input_features should have length equal to number of features "
                f"({len(columns.modelled)}), got {len(names)}"
            )
        return np.array(names, object)

    def set_output(self, *, transform: str | None = None) -> Self:
        """Have `transform` return a frame of "pandas" or "polars". "default" keeps X's own type.

        Without this, scikit-learn's setting `transform_output` holds.
        """
        if transform is not None:
            self._sklearn_output_config = {
                "transform": checks.choice("transform", transform, _CONTAINERS)
            }
        return self

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags, TransformerTags

        return Tags(
            estimator_type=None,
            target_tags=TargetTags(required=False),
            transformer_tags=TransformerTags(preserves_dtype=["float64", "float32"]),
            input_tags=InputTags(allow_nan=True),
        )

    def _described(self) -> list[str]:
        return described(self._model._model, "output_kinds= or bounds=")

    def _contained(self, filled: Any) -> Any:
        """Return a filled table in the container that `set_output` asks for."""
        sklearn = sys.modules.get("sklearn")
        wanted = sklearn.get_config()["transform_output"] if sklearn else "default"
        wanted = getattr(self, "_sklearn_output_config", {}).get("transform", wanted)
        if wanted == "default":
            return filled
        return frames.converted(by_name(filled, "X"), self._columns_.labels, wanted)

    def _pack(self) -> tuple[dict[str, Any], dict[str, Array]]:
        header, arrays = super()._pack()
        return header | {"columns": self._columns_}, arrays

    def _unpack(self, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        model = self._unpacked(header, arrays)
        columns = parse(Modelled, header, "columns")
        require(len(columns.labels) == len(columns.modelled), "its columns are bad")
        names = [columns.labels[j] for j in columns.places]
        require(names == model.output_names_ and not model.n_features_in_, "its columns are bad")
        self._adopt(model, columns)

    def _adopt(self, model: NSON, columns: Modelled) -> None:
        self.n_features_in_ = len(columns.modelled)
        vars(self).pop("feature_names_in_", None)
        if columns.names:
            self.feature_names_in_ = np.array(columns.names, object)
        self._columns_ = columns
        self._model = model
