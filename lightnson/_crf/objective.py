"""l2 / 2 · ‖w‖² + Σ loss and its gradient, in the coordinates that the optimizers search."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightnson._networks.noise import Masks
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .batch import GraphBatch
from .energies import Network
from .whitening import UNEXPLAINED_VARIANCE, Whitener, fit_whitener

_BATCHES_PER_THREAD = 16  # evaluated at a time, so that not all their gradients exist at once


class CrfSettings(NamedTuple):
    """The estimator's arguments that concern training, checked."""

    l2: float
    hidden: tuple[int, ...]
    soft: bool  # True for the likelihood, and False for the margin
    piecewise: bool | None  # None lets the graphs decide
    shared: bool
    intercept: bool
    max_iter: int | None
    tol: float


class Objective:
    """The objective, as a function of weights in whitened coordinates.

    Args:
        backend: Runs the batches in parallel.
        batches: All the training examples.
        codes: Each example's labels, as indices of classes.
        settings: The estimator's arguments.
        start: The network from which the search begins.
        only_pairs: Whether to search the pairwise weights alone, and keep the others of `start`.

    Attributes:
        labels: The labels of each batch's variables.
        n_variables: The number of variables in all the batches.
        free: The starting values of the weights that the search may change.
    """

    def __init__(
        self,
        backend: Backend,
        batches: Sequence[GraphBatch],
        codes: Sequence[Array],
        settings: CrfSettings,
        start: Network,
        only_pairs: bool,
    ) -> None:
        self.backend = backend
        self.batches = batches
        self.settings = settings
        self.start = start
        self.labels = [batch.join(codes) for batch in batches]
        self.n_variables = sum(map(len, self.labels))
        self.free = {"pairwise": start.weights["pairwise"]} if only_pairs else start.weights
        edge_features = [batch.edge_features for batch in batches]
        self._whiteners = {"pairwise": self._whiten("pairwise", edge_features, self._known_pairs())}
        # After an MLP, the unary weights multiply features that change as it learns.
        if not settings.hidden and not only_pairs:
            features = [batch.features for batch in batches]
            self._whiteners["unary"] = self._whiten("unary", features, self._known_labels())

    def _known_labels(self) -> Array:
        labels = np.concatenate(self.labels)
        return labels[labels >= 0]

    def _known_pairs(self) -> Array:
        """Return a · K + b for each edge whose labels a and b are both known."""
        labelled = zip(self.batches, self.labels, strict=True)
        pairs = np.concatenate([labels[batch.edges] for batch, labels in labelled])
        known = pairs[(pairs >= 0).all(axis=1)]
        return known[:, 0] * self.batches[0].n_classes + known[:, 1]

    def _whiten(self, name: str, features: Sequence[Array], outputs: Array) -> Whitener:
        """Return coordinates for these weights, given the outputs that occur as labels."""
        shape = self.start.weights[name].shape
        counts = np.bincount(outputs, minlength=shape[2])
        # A standardised feature has this curvature, so its weight needs about no rescaling.
        curvature = self.n_variables * UNEXPLAINED_VARIANCE / self.batches[0].n_classes
        return fit_whitener(features, shape, counts, self.settings.l2, curvature)

    def network(self, whitened: Mapping[str, Array]) -> Network:
        """Return the network at these coordinates. Weights that have no whitener are as given."""
        weights = {**self.start.weights, **whitened}
        for name, whitener in self._whiteners.items():
            weights[name] = whitener.weights(whitened[name])
        return self.start._replace(weights=weights)

    def evaluate(
        self,
        whitened: Mapping[str, Array],
        chosen: Sequence[int],
        dropout: Masks | None = None,
    ) -> tuple[float, dict[str, Array]]:
        """Return the `chosen` batches' loss with their share of the penalty, and its gradient."""
        network = self.network(whitened)
        soft = self.settings.soft
        l2 = self.settings.l2 * sum(len(self.labels[i]) for i in chosen) / self.n_variables

        def of_batch(i: int) -> tuple[float, dict[str, Array]]:
            return network.gradient(self.backend, self.batches[i], self.labels[i], soft, dropout)

        value = l2 / 2 * sum(np.square(w).sum() for w in network.weights.values())
        total = {name: l2 * w for name, w in network.weights.items() if name in self.free}
        step = _BATCHES_PER_THREAD * self.backend.n_threads
        for first in range(0, len(chosen), step):
            for loss, gradients in self.backend.map(of_batch, chosen[first : first + step]):
                value += loss
                for name in total:
                    total[name] += gradients[name]
        for name, whitener in self._whiteners.items():
            total[name] = whitener.pull_back(total[name])
        return float(value), total
