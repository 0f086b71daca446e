"""`NSONClassifier`: labels, by scikit-learn's conventions for a classifier."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from typing import Any, Self

import numpy as np

from lightnson._base.checks import Label, Seed, listed
from lightnson._files.records import require
from lightnson._graphs.graph import Graph
from lightnson._posterior.posterior import Floats, Posterior
from lightnson._tables.categories import distinct_keys, hardly_repeat
from lightnson._tables.frames import row_index
from lightnson._tables.grid import Grid
from lightnson._tables.reading import read_weights, warn_of_order
from lightnson._tables.table import Dtype, Table, are_whole
from lightnson.backends.arrays import Array

from .describing import described
from .nson import NSON, Auto
from .shell import Shell
from .training.examples import read_examples, weighted

_SHOWN = "n_features_in_", "feature_names_in_", "input_kinds_"


def _as_classes(y: Table) -> Table:
    """Return y without a dtype's unused levels, if it holds labels and no quantities."""
    if y.ranges:
        raise ValueError("y has ranges, but a classifier takes one label in each cell")
    for j, values in enumerate(y.columns):
        fractional = values.dtype.kind == "f" and not are_whole(values)
        kinds = {*map(type, values)} - {type(None)} if values.dtype.kind == "O" else set()
        is_plain = all(issubclass(kind, str) for kind in kinds) or kinds == {int}
        if values.dtype.kind == "M" or not is_plain:  # they would come back as text
            raise ValueError(
                f"Unknown label type: the labels in {y.column_label(j)} must be all text, all "
                "numbers or all booleans. Convert them, as with astype(str)"
            )
        if fractional and j not in y.categorical:
            raise ValueError(
                f"Unknown label type: {y.column_label(j)} is continuous. Use NSON for a quantity, "
                "or give these labels a categorical dtype"
            )
        count = len(distinct_keys(values)[0])
        if hardly_repeat(count, y.n_rows) and j not in y.categorical:
            raise ValueError(
                f"{y.column_label(j)} has {count} different labels in {y.n_rows} rows. Use NSON "
                "for a quantity, or give these labels a categorical dtype"
            )
    dtypes = {j: Dtype(dtype.name, dtype.boolean) for j, dtype in y.dtypes.items()}
    return replace(y, dtypes=dtypes)


class NSONClassifier(Shell):
    """An `NSON` whose outputs are all categories, with the methods that scikit-learn expects.

    With several labels a row it learns how they depend on each other, which `posterior` tells.
    The arguments are `NSON`'s.

    Attributes:
        classes_: The labels, sorted. With several labels a row, a list with an array for each.
        n_features_in_: The number of input columns.
        feature_names_in_: Their names, after a fit on a frame.
        input_kinds_: As `NSON` has them.

    >>> import numpy as np
    >>> import lightnson as ln
    >>> X = np.random.default_rng(0).normal(size=(200, 2))
    >>> y = np.where(X[:, 0] > 0, "east", "west")
    >>> model = ln.NSONClassifier(n_members=1, random_state=0).fit(X, y)
    >>> model.predict([[1, 0], [-1, 0]]).tolist()
    ['east', 'west']
    """

    _KIND = "NSONClassifier"
    classes_: Any

    def __init__(
        self,
        *,
        graph: str | Graph = "auto",
        hidden: Sequence[int] | Auto = "auto",
        start: str = "auto",
        n_members: int | Auto = "auto",
        categorical: Sequence[Label] | Auto = "auto",
        input_grid: Grid | None = None,
        batch_size: int | Auto = "auto",
        learning_rate: float | Auto = "auto",
        max_epochs: int | Auto = "auto",
        patience: int | Auto = "auto",
        validation_fraction: float | Auto = "auto",
        validation_split: str = "random",
        backend: str | None = None,
        dtype: str = "float32",
        n_threads: int | None = None,
        random_state: Seed = None,
        verbose: bool | None = None,
    ) -> None:
        self.graph = graph
        self.hidden = hidden
        self.start = start
        self.n_members = n_members
        self.categorical = categorical
        self.input_grid = input_grid
        self.batch_size = batch_size
        self.learning_rate = learning_rate
        self.max_epochs = max_epochs
        self.patience = patience
        self.validation_fraction = validation_fraction
        self.validation_split = validation_split
        self.backend = backend
        self.dtype = dtype
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: Any = None,
        *,
        counts: Any = None,
        groups: Any = None,
        validation_data: tuple[Any, Any] | None = None,
        executor: Executor | None = None,
    ) -> Self:
        """Learn from labels y, (n,) or (n, L), of which some may be missing. See `NSON.fit`."""
        examples = weighted(read_examples(X, y), sample_weight, counts, groups)
        labels = _as_classes(examples.y)
        kinds = dict.fromkeys(labels.names_or("y"), "category")
        model = NSON(**self._passed_on(), output_kinds=kinds)
        self._adopt(model._fit(examples._replace(y=labels), validation_data, executor))
        return self

    def posterior(self, X: Any, *, tol: float | None = None, random_state: Seed = 0) -> Posterior:
        """Return the joint distribution of each row's labels. See `NSON.posterior`."""
        return self.nson_.posterior(X, tol=tol, random_state=random_state)

    def predict_proba(self, X: Any) -> Floats | list[Floats]:
        """Return the probabilities (n, K) of `classes_`; for several labels, a list of those."""
        found = self._probabilities(X)
        return found if len(found) > 1 else found[0]

    def predict(self, X: Any) -> Array:
        """Return the likeliest label, (n,); or each label's own likeliest, (n, L)."""
        pairs = zip(self._probabilities(X), self._classes, strict=True)
        found = [classes[chances.argmax(axis=1)] for chances, classes in pairs]
        is_mixed = len({labels.dtype.kind for labels in found}) > 1
        return np.array(found, object if is_mixed else None).T if len(found) > 1 else found[0]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """Return the accuracy: the share of rows whose known labels are all predicted rightly."""
        model = self.nson_
        x, table, rows = model._read_rows(X, y)
        weights = read_weights(sample_weight, table.n_rows)[rows]
        warn_of_order("sample_weight", sample_weight, row_index(X), table.index)
        if not weights.any():
            raise ValueError("y has no rows with labels to score")
        query = model._query(x[np.zeros_like(rows) if X is None else rows])
        posterior = Posterior(query, range(len(table.columns)))
        found = [posterior.probabilities(name).argmax(axis=1) for name in posterior.output_names]
        wrong = np.abs(table.numbers(rows) - np.transpose(found)) > 0
        return float(np.average(~wrong.any(axis=1), weights=weights))

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import ClassifierTags, InputTags, Tags, TargetTags

        return Tags(
            estimator_type="classifier",
            target_tags=TargetTags(required=True, multi_output=True),
            classifier_tags=ClassifierTags(multi_label=True),
            input_tags=InputTags(allow_nan=True),
        )

    def _described(self) -> list[str]:
        return described(self._model._model, "")

    def _probabilities(self, X: Any) -> list[Floats]:
        posterior = self.posterior(X)
        pairs = zip(posterior.output_names, self._orders, strict=True)
        return [posterior.probabilities(name)[:, order] for name, order in pairs]

    def _unpack(self, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        model = self._unpacked(header, arrays)
        kinds = sorted({*model.output_kinds_.values()})
        require(kinds == ["category"], f"its outputs are of the kinds {listed(kinds)}")
        self._adopt(model)

    def _adopt(self, model: NSON) -> None:
        for name in _SHOWN:
            vars(self).pop(name, None)
        vars(self).update({name: vars(model)[name] for name in _SHOWN if name in vars(model)})
        self._model = model
        self.classes_ = self._classes if len(self._classes) > 1 else self._classes[0]

    @property
    def _orders(self) -> list[Array]:
        """For each output, what sorts its labels as scikit-learn's metrics do."""
        return [np.argsort(labels) for labels in self._model.output_classes_.values()]

    @property
    def _classes(self) -> list[Array]:
        return [np.sort(labels) for labels in self._model.output_classes_.values()]
