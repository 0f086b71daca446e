"""`CRF`, the estimator. Its methods import Numba and SciPy when they are first called."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray

from lightnson._base import checks
from lightnson._base.checks import Seed
from lightnson._factor_graphs.graph import FactorGraph
from lightnson._tables.frames import row_index, warn_of_other_order
from lightnson._tables.reading import mean_one, read_weights, warn_of_order
from lightnson.backends.arrays import Array

from . import crf_labels
from .crf_examples import Example, is_table, read_examples
from .estimator import DiscreteEstimator, count_known

if TYPE_CHECKING:
    from .crf_model import CrfModel
    from .model import Asked


class CRF(DiscreteEstimator):
    """A conditional random field: learns a factor graph's energies from labelled examples.

    X and y are lists with one item for each example. Or X is a table (n, F), and y has several
    labels for each row, (n, L), each with weights of its own. A variable's features are numbers,
    or a dict or a list of strings, as python-crfsuite takes them. Its energies are linear in
    them, or come from an MLP. An edge has a table, plus one for each edge feature.

    Labels are integers or strings. A set allows any of its members. None means unknown, and is
    summed out. So does -1, with a warning where it could be a class. It runs on the CPU.

    Args:
        graph: "chain", for features (T, F) and labels (T,); "grid", for (H, W, F) and (H, W); or
            for (V, F) and (V,), a list of edges, "complete" for all pairs, or "tree", which is
            learned from the labels.
        l1: The objective is l1 · ‖w‖₁ + l2 / 2 · ‖w‖² over all weights, plus the examples' summed
            loss. CRFsuite's c1 is l1.
        l2: CRFsuite's c2 is l2 / 2.
        n_latent: The number of hidden sub-states of each class.
        forbidden: Pairs of labels that no edge may have, such as ``[("O", "I-PER")]``. Either
            side may be a set of labels.
        all_pairs: Whether a feature has a weight for every class, or as in CRFsuite only for those
            with which it occurs. "auto" is False for features by name, and for sparse ones that
            would have over two million weights.
        hidden: The widths of the MLP's layers; () for a log-linear model.
        objective: "likelihood", or "max_margin" for the hinge loss with a Hamming margin.
        piecewise: Whether to fit the variables' weights alone first, and then the edges'. "auto"
            does so for the likelihood of graphs with loops and more than 64 variables.
        share_weights: False gives each variable and each edge of a fixed graph its own weights.
        fit_intercept: Whether to add a constant feature, which is penalised like the others.
        max_iter: The most iterations of L-BFGS, or the epochs of Adam, which is used for hidden
            layers, for the margin, and for graphs too wide for exact inference.
        tol: L-BFGS stops when an iteration gains less than this share of the objective; and after
            100 iterations, when the last ten have gained less than 10⁴ · tol for each label.
        n_threads: None for all cores, or for as many as ``OMP_NUM_THREADS`` allows. The results
            do not depend on it.
        random_state: A seed or a NumPy generator. Only Adam and latent states need one.
        verbose: Whether to show progress; None does on a terminal and in a notebook.

    Attributes:
        classes_: The labels, in the order of the states.
        edges_: The edges (E, 2) of a listed, complete or learned graph; else None.
        objective_: The objective's final value.
        history_: Its value by iteration or epoch.
        approximation_: None if that objective is exact; else it says what stood in for it.
        n_features_in_: F.
        feature_names_in_: The features' names, if they came by name or in frames.
        unary_energies_: What each feature adds to each of the S = K · n_latent states, (F, S); or
            None with hidden layers. Lower is likelier. Without shared weights, this and the next
            three have a first axis for the variables or the edges.
        intercept_energies_: What is added to every variable, (S,).
        pairwise_energies_: An edge's table (S, S), with the first variable's states as its rows.
        edge_energies_: What each edge feature adds to that, (G, S, S).

    >>> import lightnson as ln
    >>> X = [[[1.0], [0.1], [-1.0]], [[-0.8], [0.9]]]
    >>> crf = ln.CRF(l2=0.1).fit(X, [["up", "up", "down"], ["down", "up"]])
    >>> crf.predict([[[2.0], [-2.0]]])
    [array(['up', 'down'], dtype='<U4')]
    """

    _KIND = "CRF"
    # A program may request the weights for `score` and set no request for `fit`. scikit-learn
    # would then raise, unless `fit` declines them by default.
    _UNASKED_BY_FIT = ("sample_weight",)
    _model: "CrfModel"

    def __init__(
        self,
        *,
        graph: str | Sequence[tuple[int, int]] = "chain",
        l1: float = 0.0,
        l2: float = 2.0,
        n_latent: int = 1,
        forbidden: Sequence[tuple[Any, Any]] = (),
        all_pairs: bool | Literal["auto"] = "auto",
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
        self.l1 = l1
        self.l2 = l2
        self.n_latent = n_latent
        self.forbidden = forbidden
        self.all_pairs = all_pairs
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

    def fit(
        self,
        X: Any,
        y: Any,
        edges: Any = None,
        edge_features: Any = None,
        sample_weight: Any = None,
    ) -> Self:
        """Learn the energies. If this fails or is interrupted, the model stays as it was.

        Args:
            X: Each example's features: dense, SciPy-sparse, in a frame, or by name.
            y: Each example's labels.
            edges: Each example's own edges (E, 2), in place of the chain. They may form loops.
            edge_features: Each example's (E, G). A grid also takes a pair: (H, W - 1, G) for
                the horizontal edges, and (H - 1, W, G) for the vertical ones.
            sample_weight: Each example's weight. One of 2 counts as two copies. scikit-learn's
                routing passes it only after ``set_fit_request(sample_weight=True)``.
        """
        from . import crf_preparing
        from .crf_model import CrfModel
        from .crf_training import refuse_oversized, train

        settings = crf_preparing.read_settings(self)
        backend = self._backend()
        rng = checks.generator(self.random_state)
        scheme, classes, data = crf_preparing.prepare(
            self, X, y, edges, edge_features, sample_weight
        )
        settings = crf_preparing.with_pairs(self, settings, scheme, data)
        refuse_oversized(scheme, data.states, settings)
        with self._training() as advance:
            network, report = train(backend, data, settings, rng, advance)
        self._adopt(CrfModel(report, network, scheme, classes, data.states))
        return self

    def predict(
        self, X: Any, evidence: Any = None, *, edges: Any = None, edge_features: Any = None
    ) -> Any:
        """Return each example's most probable labels. It warns if any are not proved to be.

        That is a list of arrays, or for a table one array (n, L). `evidence` has an item for each
        example: labels with -1 or None for the unknown ones, ``{variable: label}``, or None.
        """
        asked = self._ask(X, evidence, edges, edge_features)
        found = [self._model.classes[row] for row in self._model.predict(asked)]
        return self._stacked(found, self._model.classes[0, ...])

    def predict_best(
        self, X: Any, n: int, evidence: Any = None, *, edges: Any = None, edge_features: Any = None
    ) -> list[list[tuple[NDArray[Any], float]]]:
        """Return each example's n most probable labelings, as (labels, log probability) in order.

        There are fewer where fewer are feasible. It warns if any are approximate.
        """
        n = checks.integer("n", n, 1)
        asked = self._ask(X, evidence, edges, edge_features)
        classes = self._model.classes
        return [[(classes[y], p) for y, p in pairs] for pairs in self._model.ranked(asked, n)]

    def predict_marginals(
        self, X: Any, evidence: Any = None, *, edges: Any = None, edge_features: Any = None
    ) -> Any:
        """Return each example's marginals, with `classes_` on the last axis.

        It warns if any are approximate. After a fit for the margin, they are not calibrated.
        """
        asked = self._ask(X, evidence, edges, edge_features)
        k = len(self._model.classes)
        return self._stacked(self._model.marginals(asked, np.empty((0, k))), np.zeros(k))

    def log_prob(
        self, X: Any, y: Any, *, edges: Any = None, edge_features: Any = None
    ) -> NDArray[np.float64]:
        """Return each example's log p(known labels | x). It warns if any are approximate."""
        asked = self._ask(X, None, edges, edge_features)
        allowed = crf_labels.encode(self._labels("y", y, X, asked.examples), self._model.classes)
        return self._model.log_prob(asked, allowed)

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
        asked = self._ask(X, None, edges, edge_features)
        given = self._labels("y", y, X, asked.examples)
        allowed = crf_labels.encode(given, self._model.classes)
        weights = mean_one(read_weights(sample_weight, len(given)))
        warn_of_order("sample_weight", sample_weight, row_index(X), row_index(y))
        known = list(map(crf_labels.are_known, given))
        n_known = count_known(known, weights)
        crf_labels.warn_of_minus_one(given, self._model.classes)
        each = zip(self._model.predict(asked), allowed, known, strict=True)
        n_right = weights @ [
            classes[mask, found.ravel()[mask]].sum() for found, classes, mask in each
        ]
        return float(n_right / n_known)

    def set_predict_request(self, **requests: bool | str | None) -> Self:
        """Do as `set_fit_request` does, for `predict`."""
        return self._request("predict", requests)

    def factor_graph(self, x: Any, *, edges: Any = None, edge_features: Any = None) -> FactorGraph:
        """Return one example's graph: a factor for each variable, and then for each edge.

        State s belongs to the class s // n_latent.
        """
        edges = None if edges is None else [edges]
        edge_features = None if edge_features is None else [edge_features]
        is_one_row = self._fitted().scheme.table and is_table(x)
        example, *others = self._ask(x if is_one_row else [x], None, edges, edge_features).examples
        if others:
            raise ValueError(f"factor_graph takes one row of a table, but got {1 + len(others)}")
        return self._model.factor_graph(self._backend(), example)

    def _labels(self, name: str, y: Any, X: Any, examples: Sequence[Example]) -> list[list[Any]]:
        warn_of_other_order(name, row_index(y), "X", row_index(X))
        if self._model.scheme.table:
            y, _ = crf_labels.label_rows(name, y, self._model.scheme.label_names)
        return crf_labels.read_labels(name, y, examples)

    def _ask(self, X: Any, evidence: Any, edges: Any, edge_features: Any) -> "Asked":
        examples, _ = read_examples(X, edges, edge_features, self._fitted().scheme)
        allowed = None
        if evidence is not None:
            given = self._labels("evidence", evidence, X, examples)
            allowed = crf_labels.encode(given, self._model.classes)
            crf_labels.refuse_unseen("evidence", given, self._model.classes)
        return self._asked(examples, allowed)

    def _stacked(self, answers: list[Array], like: Array) -> Any:
        """Return a table's answers as one array, in which each variable's is `like` this."""
        scheme = self._model.scheme
        if not scheme.table:
            return answers
        shape = len(answers), *(scheme.shape or ()), *like.shape
        return np.array(answers, like.dtype).reshape(shape)

    def _unpack(self, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> None:
        from .crf_model import unpack

        self._adopt(unpack(header, arrays))

    def _adopt(self, model: "CrfModel") -> None:
        scheme = model.scheme
        self.classes_ = model.classes.copy()
        self.n_features_in_ = scheme.n_features
        self.edges_ = None if scheme.edges is None else scheme.edges.copy()
        vars(self).pop("feature_names_in_", None)
        if scheme.names:
            self.feature_names_in_ = np.array(scheme.names, object)
        (
            self.unary_energies_,
            self.intercept_energies_,
            self.pairwise_energies_,
            self.edge_energies_,
        ) = model.readable_weights()
        super()._adopt(model)
