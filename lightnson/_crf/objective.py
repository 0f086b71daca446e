"""l2 / 2 · ‖w‖² + Σ loss and its gradient, in the coordinates that the optimizers search."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from lightnson._networks.noise import RandomPool
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .batch import GraphBatch
from .energies import Network
from .whitening import fit_whitener


class CrfSettings(NamedTuple):
    """The estimator's arguments that concern training, checked."""

    l2: float
    hidden: tuple[int, ...]
    soft: bool  # the likelihood, and not the margin
    piecewise: bool | None
    shared: bool
    intercept: bool
    max_iter: int | None
    tol: float


class Objective:
    """The objective, as a function of weights in whitened coordinates."""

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
        self.size = sum(map(len, self.labels))
        k = batches[0].n_classes
        labels = np.concatenate(self.labels)
        pairs = np.concatenate([y[b.edges] for b, y in zip(batches, self.labels, strict=True)])
        pairs = pairs[(pairs >= 0).all(axis=1)] @ [k, 1]
        inputs = {"pairwise": ([batch.edge_features for batch in batches], pairs)}
        # Where the search begins, for the weights that it may change.
        self.free = {"pairwise": start.weights["pairwise"]} if only_pairs else start.weights
        if not settings.hidden and not only_pairs:
            inputs["unary"] = [batch.features for batch in batches], labels[labels >= 0]
        self._whiteners = {}
        for name, (rows, outputs) in inputs.items():
            shape = start.weights[name].shape
            curvature = self.size / 4 / k
            counts = np.bincount(outputs, minlength=shape[2])
            self._whiteners[name] = fit_whitener(rows, shape, counts, settings.l2, curvature)

    def network(self, whitened: Mapping[str, Array]) -> Network:
        """Return the network at these coordinates."""
        changed = {name: w.weights(whitened[name]) for name, w in self._whiteners.items()}
        return self.start._replace(weights={**self.start.weights, **whitened, **changed})

    def evaluate(
        self,
        whitened: Mapping[str, Array],
        chosen: Sequence[int],
        dropout: RandomPool | None = None,
    ) -> tuple[float, dict[str, Array]]:
        """Return these batches' loss with their share of the penalty, and its gradient."""
        network = self.network(whitened)
        soft = self.settings.soft
        l2 = self.settings.l2 * sum(len(self.labels[i]) for i in chosen) / self.size

        def of_batch(i: int) -> tuple[float, dict[str, Array]]:
            return network.gradient(self.backend, self.batches[i], self.labels[i], soft, dropout)

        value = l2 / 2 * sum(np.square(w).sum() for w in network.weights.values())
        total = {name: l2 * w for name, w in network.weights.items() if name in self.free}
        step = 16 * self.backend.n_threads  # so that not all the gradients exist at once
        for first in range(0, len(chosen), step):
            for loss, gradients in self.backend.map(of_batch, chosen[first : first + step]):
                value += loss
                for name in total:
                    total[name] += gradients[name]
        return float(value), total | {n: w.pull_back(total[n]) for n, w in self._whiteners.items()}
