"""Training with missing outputs.

By Fisher's identity, the gradient of the likelihood of what was observed is the mean of the
ordinary gradient over the posterior of what was not. Each incomplete row keeps one Markov chain
on that posterior, which moves on before every epoch. A range is a missing value with limits.
Where there are any, an output on which no other depends needs no chain, since the backend takes
its probability.
"""

import numpy as np

from lightnson._nson.inference import moves
from lightnson._nson.inference.components import Component, fill, leaves, random_noise
from lightnson._nson.model.member import Member
from lightnson.backends import threads
from lightnson.backends.arrays import Array
from lightnson.backends.protocol import Backend

_FIRST_ROUNDS = 12
_ROUNDS = 2
_ROWS_AT_ONCE = 2048


class Completions:
    """The chains of one block of rows."""

    def __init__(self) -> None:
        self._state: Array | None = None

    @property
    def needed(self) -> bool:
        """Whether the block may lack any output."""
        return self._state is None or self._state.size > 0

    def fill(
        self,
        backend: Backend,
        member: Member,
        x: Array,
        z: Array,
        limits: Array | None,
        rng: "np.random.Generator",
    ) -> None:
        """Replace the NaNs of z (D, n), in place, by the chains' next values."""
        if not self.needed and limits is None:
            return
        missing = np.isnan(z)
        integrated = missing & leaves(member.layout)[:, None] & (limits is not None)
        missing &= (missing & ~integrated).any(axis=0)
        incomplete = np.flatnonzero(missing.any(axis=0))
        if self._state is not None:
            z[missing] = self._state
        for start in range(0, len(incomplete), _ROWS_AT_ONCE):
            rows = incomplete[start : start + _ROWS_AT_ONCE]
            own_limits = None if limits is None else limits.take(rows, axis=2)
            component = Component(member.layout, member.theta(backend, x[rows]), 1.0, own_limits)
            part = z.take(rows, axis=1)[..., None]
            hidden = missing[:, rows]
            chains = moves.Chains(backend, component, ~hidden, np.ones_like(hidden))
            if self._state is None:
                fill(backend, component, part, random_noise(member.layout, part.shape, rng))
            for _ in range(_FIRST_ROUNDS if self._state is None else _ROUNDS):
                threads.checkpoint()
                moves.redraw(backend, component, part, hidden, rng)
                chains.sweep(part, chains.terms(part), rng)
            z[:, rows] = part[..., 0]
        self._state = z[missing]
        z[integrated] = np.nan
