"""`CRF`, the estimator. Its methods import Numba and SciPy when they are first called."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from lightnson._base import checks
from lightnson._base.checks import Seed
from lightnson._base.limits import refuse_large
from lightnson._base.progress import progress
from lightnson._columns.frames import row_index, warn_of_other_order
from lightnson._discrete.graph import FactorGraph
from lightnson._files.saving import Saved
from lightnson._nson.training.examples import mean_one, read_weights, warn_of_order
from lightnson.backends import get_backend, threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from . import labels
from .examples import Example, Scheme, items, read_edges, read_examples

if TYPE_CHECKING:
    from .model import CrfModel
    from .objective import CrfSettings

# About how many copies of the weights training holds. L-BFGS keeps two for each remembered step.
_ADAM_COPIES = 8
_LBFGS_COPIES = 50


class CRF(Saved):
    """A conditional random field: learns a factor graph's energies from labelled examples.

    X and y are lists with one item for each example. A variable's energies are linear in its
    features, or come from an MLP. An edge has a table, plus one for each edge feature. Labels are
    integers or strings; None means unknown, and is summed out. So does -1, with a warning where
    it could be a class. It runs on the CPU.

    Args:
        graph: "chain", for features (T, F) and labels (T,); "grid", for (H, W, F) and (H, W); or
            for (V, F) and (V,), a list of edges or "tree", which is learned from the labels.
        l2: The objective is l2 / 2 · ‖w‖² over all weights, plus the examples' summed loss.
        hidden: The widths of the MLP's layers; () for a log-linear model.
        objective: "likelihood", or "max_margin" for the hinge loss with a Hamming margin.
        piecewise: Whether to fit the variables' weights alone first, and then the edges'. "auto"
            does so for the likelihood of graphs with loops and more than 64 variables.
        share_weights: False gives each variable and each edge of a fixed graph its own weights.
        fit_intercept: Whether to add a constant feature, which is penalised like the others.
        max_iter: The most iterations of L-BFGS, or the epochs of Adam, which is used for hidden
            layers, for the margin and for graphs with loops.
        tol: L-BFGS stops when an iteration gains less than this share of the objective.
        n_threads: None for all cores, or for as many as ``OMP_NUM_THREADS`` allows. The results
            do not depend on it.
        random_state: A seed or a NumPy generator. Only Adam needs one.
        verbose: Whether to show progress; None does on a terminal and in a notebook.

    Attributes:
        classes_: The labels, in the order of the states.
        edges_: The edges (E, 2) of a listed or learned graph; else None.
        objective_: The objective's final value.
        history_: Its value by iteration or epoch.
        approximation_: None if that objective is exact; else it says what stood in for it.
        n_features_in_: F.

    >>> import lightnson as ln
    >>> X = [[[1.0], [0.1], [-1.0]], [[-0.8], [0.9]]]
    >>> crf = ln.CRF(l2=0.1).fit(X, [["up", "up", "down"], ["down", "up"]])
    >>> crf.predict([[[2.0], [-2.0]]])
    [array(['up', 'down'], dtype='<U4')]
    """

    _KIND = "CRF"
    _model: "CrfModel"

    def __init__(
        self,
        *,
        graph: str | Sequence[tuple[int, int]] = "chain",
        l2: float = 2.0,
        hidden: Sequence[int] = (),
        objective: str = "likelihood",
        piecewise: bool | Literal["auto"] = "auto",
        share_weights: bool = True,
        fit_intercept: bool = True,
        max_iter: int | Literal["auto"] = "auto",
        tol: float = 1e-8,
        n_threads: int | None = None,
        random_state: Seed = None,
        verbose: bool | None = None,
    ) -> None:
        self.graph = graph
        self.l2 = l2
        self.hidden = hidden
        self.objective = objective
        self.piecewise = piecewise
        self.share_weights = share_weights
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.n_threads = n_threads
        self.random_state = random_state
        self.verbose = verbose

    def fit(self, X: Any, y: Any, edges: Any = None, edge_features: Any = None) -> Self:
        """Learn the energies. If this fails or is interrupted, the model stays as it was.

        Args:
            X: Each example's features, dense or SciPy-sparse.
            y: Each example's labels.
            edges: Each example's own edges (E, 2), in place of the chain. They may form loops.
            edge_features: Each example's (E, G). A grid also takes a pair: (H, W - 1, G) for
                the horizontal edges, and (H - 1, W, G) for the vertical ones.
        """
        from .model import CrfModel
        from .structure import learn_tree
        from .training import train

        settings = self._settings()
        backend = self._backend()
        rng = checks.generator(self.random_state)
        learns_tree = checks.is_text(self.graph, "tree")
        warn_of_other_order("y", row_index(y), "X", row_index(X))
        X = items("X", X)
        scheme = self._scheme(edges)
        examples, found = read_examples(X, edges, None if learns_tree else edge_features, scheme)
        given = labels.read_labels("y", y, examples)
        classes = labels.find_classes(given)
        labels.warn_of_minus_one(given, classes)
        labels.warn_of_minus_one_as_text(classes)
        codes = labels.encode(given, classes)
        if learns_tree or not settings.shared:
            scheme = scheme._replace(shape=examples[0].shape)
            if other := [i for i, e in enumerate(examples) if e.shape != scheme.shape]:
                raise ValueError(
                    "graph='tree' and share_weights=False need examples of one shape, but X[0] "
                    f"has {scheme.shape} variables and X[{other[0]}] {examples[other[0]].shape}"
                )
            if learns_tree:
                if edge_features is not None:
                    raise ValueError("edge_features need known edges, so not graph='tree'")
                scheme = scheme._replace(edges=learn_tree(np.array(codes), len(classes)))
            examples, found = read_examples(X, edges, edge_features, scheme)
        self._refuse_large(found, len(classes), settings)
        with threads.serial_blas(), progress(self.verbose, 100, "fit") as advance:
            fit = train(
                backend, examples, codes, len(classes), settings, rng, lambda s: advance(100 * s)
            )
            advance(100)
        self._adopt(CrfModel(found, classes, settings.shared, fit))
        return self

    def predict(
        self, X: Any, evidence: Any = None, *, edges: Any = None, edge_features: Any = None
    ) -> list[NDArray[Any]]:
        """Return each example's most probable labels. It warns if any are not proved to be.

        `evidence` has an item for each example: labels with -1 or None for the unknown ones,
        ``{variable: label}``, or None.
        """
        examples = self._read(X, edges, edge_features)
        codes = self._model.predict(
            self._backend(), examples, self._evidence(evidence, X, examples)
        )
        return [self._model.classes[row] for row in codes]

    def predict_marginals(
        self, X: Any, evidence: Any = None, *, edges: Any = None, edge_features: Any = None
    ) -> list[NDArray[np.float64]]:
        """Return each example's marginals, with `classes_` on the last axis.

        It warns if any are approximate. After a fit for the margin, they are not calibrated.
        """
        examples = self._read(X, edges, edge_features)
        return self._model.marginals(
            self._backend(), examples, self._evidence(evidence, X, examples)
        )

    def log_prob(
        self, X: Any, y: Any, *, edges: Any = None, edge_features: Any = None
    ) -> NDArray[np.float64]:
        """Return each example's log p(known labels | x). It warns if any are approximate."""
        examples = self._read(X, edges, edge_features)
        warn_of_other_order("y", row_index(y), "X", row_index(X))
        codes = labels.encode(labels.read_labels("y", y, examples), self._model.classes)
        return self._model.log_prob(self._backend(), examples, codes)

    def score(
        self,
        X: Any,
        y: Any,
        *,
        edges: Any = None,
        edge_features: Any = None,
        sample_weight: Any = None,
    ) -> float:
        """Return the share of the known labels that `predict` gets right.

        With `sample_weight`, each label counts by the weight of its example.
        """
        examples = self._read(X, edges, edge_features)
        warn_of_other_order("y", row_index(y), "X", row_index(X))
        given = labels.read_labels("y", y, examples)
        codes = labels.encode(given, self._model.classes)
        weights = mean_one(read_weights(sample_weight, len(examples)))
        warn_of_order("sample_weight", sample_weight, X, y)
        n_known = weights @ [(row != labels.UNKNOWN).sum() for row in codes]
        if not n_known:
            raise ValueError("y has no known label to score")
        labels.warn_of_minus_one(given, self._model.classes)
        pairs = zip(self._model.predict(self._backend(), examples, None), codes, strict=True)
        n_right = weights @ [(found.ravel() == truth).sum() for found, truth in pairs]
        return float(n_right / n_known)

    def set_predict_request(self, **requests: bool | str | None) -> Self:
        """Do as `set_fit_request` does, for `predict`."""
        return self._request("predict", requests)

    def factor_graph(self, x: Any, *, edges: Any = None, edge_features: Any = None) -> FactorGraph:
        """Return one example's graph: a factor for each variable, and then for each edge."""
        edges = None if edges is None else [edges]
        edge_features = None if edge_features is None else [edge_features]
        (example,) = self._read([x], edges, edge_features)
        return self._model.factor_graph(self._backend(), example)

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags

        return Tags(None, TargetTags(required=True), input_tags=InputTags(two_d_array=False))

    def _backend(self) -> Backend:
        return get_backend("cpu", self._n_threads())

    def _settings(self) -> "CrfSettings":
        from .objective import CrfSettings

        objective = checks.choice("objective", self.objective, ("likelihood", "max_margin"))
        piecewise = checks.choice("piecewise", self.piecewise, ("auto", True, False))
        automatic = checks.is_text(self.max_iter, "auto")
        return CrfSettings(
            l2=0.0 if self.l2 == 0 else checks.number("l2, unless it is 0,", self.l2, 0),
            hidden=checks.widths(self.hidden),
            soft=objective == "likelihood",
            piecewise=None if piecewise == "auto" else bool(piecewise),
            shared=bool(checks.choice("share_weights", self.share_weights, (True, False))),
            intercept=bool(checks.choice("fit_intercept", self.fit_intercept, (True, False))),
            max_iter=None if automatic else checks.integer("max_iter", self.max_iter, 1),
            tol=checks.number("tol", self.tol, 0, 1),
        )

    def _scheme(self, edges: Any) -> Scheme:
        """Return what the arguments ask of the examples. A tree's edges are filled in later."""
        if edges is not None:
            if not (checks.is_text(self.graph, "chain") and self.share_weights):
                raise ValueError("edges for each example need the default graph, and share_weights")
            return Scheme("given")
        if not isinstance(self.graph, str):
            return Scheme("fixed", read_edges("graph", self.graph))
        graph = checks.choice(
            "graph, unless it lists edges,", self.graph, ("chain", "grid", "tree")
        )
        return Scheme("fixed", np.empty((0, 2), np.int64)) if graph == "tree" else Scheme(graph)

    @staticmethod
    def _refuse_large(scheme: Scheme, k: int, settings: "CrfSettings") -> None:
        """Raise if the optimizer's copies of the weights for k classes would not fit in memory."""
        widths = np.array([scheme.n_features, *settings.hidden], float)
        encoder = widths[:-1] @ widths[1:]
        unary = widths[-1] * k
        edges_per_variable = 2.0  # as on a grid
        pairwise = edges_per_variable * (1 + (scheme.n_edge_features or 0)) * k * k
        groups = 1 if settings.shared else np.prod(scheme.shape or ())
        copies = _ADAM_COPIES if settings.hidden or not settings.soft else _LBFGS_COPIES
        what = f"training with {k} classes and {scheme.n_features} features"
        refuse_large(what, copies * (encoder + groups * (unary + pairwise)))

    def _read(self, X: Any, edges: Any, edge_features: Any) -> list[Example]:
        return read_examples(X, edges, edge_features, self._fitted().scheme)[0]

    def _evidence(self, evidence: Any, X: Any, examples: Sequence[Example]) -> list[Array] | None:
        if evidence is None:
            return None
        warn_of_other_order("evidence", row_index(evidence), "X", row_index(X))
        given = labels.read_labels("evidence", evidence, examples)
        codes = labels.encode(given, self._model.classes)
        for i, row in enumerate(codes):
            unseen = np.flatnonzero(row == labels.UNSEEN)
            if len(unseen):
                label = given[i][unseen[0]]
                raise ValueError(f"evidence[{i}] has the label {label!r}, which fit never saw")
        return codes

    def _pack(self) -> tuple[dict[str, Any], dict[str, Array]]:
        from .storage import pack

        return pack(self._model)

    def _unpack(self, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        from .storage import unpack

        self._adopt(unpack(header, arrays))

    def _adopt(self, model: "CrfModel") -> None:
        scheme = model.scheme
        self.classes_ = model.classes.copy()
        self.n_features_in_ = scheme.n_features
        self.edges_ = None if scheme.edges is None else scheme.edges.copy()
        self.objective_ = model.fit.objective
        self.history_ = list(model.fit.history)
        self.approximation_ = model.fit.approximation
        self._model = model
