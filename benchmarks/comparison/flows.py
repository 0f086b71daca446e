"""zuko's models as peers: one alone, or a weighted mixture of several."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from scipy import special

from benchmarks.comparison.flow_columns import Standardise, TwoViews, YeoJohnson
from benchmarks.comparison.flow_training import tensor, train
from benchmarks.comparison.scoring import Fitted
from benchmarks.tasks import Floats, Split

WEIGHT_ITERATIONS = 200  # of EM, which is ample for a few weights
RETRIES = 10  # a row that fails so often is left to spoil the scores
DRAWS_AT_ONCE = 1_000  # few enough that a pass stays in the cache


def _mixture_weights(log_probs: Floats) -> Floats:
    """Return the weights that give rows the highest likelihood, from (flows, n) log densities."""
    densities = special.softmax(log_probs, axis=0)
    weights = np.full(len(log_probs), 1 / len(log_probs))
    for _ in range(WEIGHT_ITERATIONS):
        weights *= np.mean(densities / (weights @ densities), axis=1)
    return weights


def _draw_once(flow: Any, features: Floats, retries: int = RETRIES) -> Floats:
    """Return one draw for each row. An inverse can overflow, and such a draw is made again."""
    with torch.no_grad():
        parts = [flow(part).sample() for part in tensor(features).split(DRAWS_AT_ONCE)]
    draws = torch.cat(parts).numpy()
    failed = ~np.isfinite(draws).all(axis=1)
    if failed.any() and retries:
        print(f"Drawing {failed.sum()} of {len(draws)} again, which were not finite.")
        draws[failed] = _draw_once(flow, features[failed], retries - 1)
    return draws


class FlowMixture:
    """Flows that share their prepared columns, and are weighed on validation rows.

    Args:
        kinds: Each flow's kind, as `make_flow` names it.
        rows: The rows to learn from, in the task's units.
        budget: Processor seconds for each flow.
        prepare: Whether inputs get two views, and outputs Yeo-Johnson. If not, they are only
            standardised.
    """

    def __init__(self, kinds: Sequence[str], rows: Split, budget: float, prepare: bool) -> None:
        self._inputs = TwoViews(rows.x) if prepare else Standardise(rows.x)
        self._outputs = YeoJohnson(rows.y) if prepare else Standardise(rows.y)
        prepared = Split(
            self._inputs.forward(rows.x),
            self._outputs.forward(rows.y),
            self._inputs.forward(rows.x_validation),
            self._outputs.forward(rows.y_validation),
        )
        trained = [train(kind, prepared, budget) for kind in kinds]
        self._flows = [result.flow for result in trained]
        self.cut_off = any(result.cut_off for result in trained)
        self.weights = _mixture_weights(self._log_probs(rows.x_validation, rows.y_validation))
        # An affine flow now and then draws a value like 1e16, which a careful user would not keep.
        width = np.ptp(rows.y, axis=0)
        self._plausible = rows.y.min(axis=0) - width, rows.y.max(axis=0) + width

    def _log_probs(self, x: Floats, y: Floats) -> Floats:
        """Return each flow's log density in the task's units, (flows, n)."""
        features = tensor(self._inputs.forward(x))
        z = tensor(self._outputs.forward(y))
        with torch.no_grad():
            log_probs = np.array([flow(features).log_prob(z).numpy() for flow in self._flows])
        return log_probs + self._outputs.log_jacobian(y)

    def log_prob(self, x: Floats, y: Floats) -> Floats:
        """Return each row's log density, (n,)."""
        return special.logsumexp(self._log_probs(x, y), axis=0, b=self.weights[:, None])

    def sample(self, x: Floats, count: int) -> Floats:
        """Return draws, (count, n, D). Each comes from a flow chosen by its weight."""
        features = np.tile(self._inputs.forward(x), (count, 1))
        chosen = torch.multinomial(tensor(self.weights), len(features), replacement=True).numpy()
        z = np.empty((len(features), len(self._plausible[0])))
        for index in np.unique(chosen):
            z[chosen == index] = _draw_once(self._flows[index], features[chosen == index])
        with np.errstate(over="ignore"):
            draws = np.clip(self._outputs.inverse(z), *self._plausible)
        return draws.reshape(count, len(x), -1)


def fit_flows(
    rows: Split, seed: int, *, kinds: Sequence[str], budget: float, prepare: bool
) -> Fitted:
    """Fit a `FlowMixture` on one thread."""
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)  # SiLU's tails give such numbers, and they are very slow
    torch.manual_seed(seed)
    mixture = FlowMixture(kinds, rows, budget, prepare)
    validation = float(mixture.log_prob(rows.x_validation, rows.y_validation).mean())
    return Fitted(mixture.sample, mixture.log_prob, mixture.cut_off, validation)
