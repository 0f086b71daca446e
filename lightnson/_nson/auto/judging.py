"""What held-out rows say of trained members: their weights, and how wide they should be."""

from collections.abc import Sequence

import numpy as np

from lightnson._base.checks import warn
from lightnson._nson.inference.components import draw, ranged
from lightnson._nson.model.member import Member
from lightnson._nson.training.jobs import Outcome
from lightnson._nson.training.rows import Rows
from lightnson._nson.training.validation import Validation
from lightnson._nson.training.widths import fit_width
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

from .stacking import Distances, stacking_weights

LEAST_WEIGHT = 1e-4  # of a member that is kept
_DRAWS = 16
_MOST_DRAWN_CELLS = 8_000  # rows × outputs
_LEAST_DRAWN_ROWS = 200
_MOST_PAIRED_MEMBERS = 16  # the CRPS costs the square of their number, so more go by density


def weigh(
    backend: Backend, members: Sequence[Member], validation: Validation, rng: "np.random.Generator"
) -> Array:
    """Return the weights that the validation rows give the members."""
    if len(members) == 1:
        return np.ones(1)
    densities = backend.map(lambda member: validation.log_density(backend, member), members)
    distances = None
    if len(members) <= _MOST_PAIRED_MEMBERS:
        n_rows = max(_MOST_DRAWN_CELLS // len(validation.z), _LEAST_DRAWN_ROWS)
        draws = [draw(backend, member, validation.x[:n_rows], _DRAWS, rng) for member in members]
        # A distance means nothing without an order, and exact values do not stand for ranges.
        judged = np.array([domain.ordered for domain in members[0].layout.domains])
        judged &= ~ranged(validation.limits, validation.z.shape).any(axis=1)
        if judged.any():
            distances = Distances.of(np.array(draws)[:, judged], validation.z[judged, :n_rows])
    weights = stacking_weights(np.array(densities), validation.weights, rng, distances)
    return np.maximum(weights, LEAST_WEIGHT)


def common_width(
    backend: Backend, members: Sequence[Member], weights: Array, validation: Validation, rows: Rows
) -> float:
    """Return the `log_factor` by which all the members' bandwidths should change.

    A held-out window whose neighbours were trained on is easier than a new one, so such rows may
    widen the members but not narrow them.
    """
    return fit_width(backend, members, weights / weights.sum(), validation, not rows.overlap)


def warn_of_divergence(outcomes: Sequence[Outcome]) -> None:
    """Warn once if any member's training diverged."""
    if any(outcome.history.diverged for outcome in outcomes):
        warn(
            "training diverged, and went back to its last good weights with a tenth of the rate; "
            "a lower learning_rate avoids this"
        )
