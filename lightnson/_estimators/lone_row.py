"""The short path for one row, whose networks take less time than calling their layers does."""

import threading
from collections.abc import Sequence

from lightnson.backends.arrays import Array
from lightnson.backends.layout import Theta
from lightnson.backends.protocol import Backend

from .member import Member


class LoneRow:
    """Some members' forward passes for one row on the host, recorded once and then repeated."""

    def __init__(
        self, backend: Backend, members: Sequence[Member], inputs: Sequence[tuple[Array, Array]]
    ) -> None:
        self._members = members
        self._inputs = [(features.copy(), anchors.copy()) for features, anchors in inputs]
        self._lock = threading.Lock()  # all threads share the recording's arrays

        def work(recorder: Backend) -> list[Array]:
            pairs = zip(members, self._inputs, strict=True)
            return [part for m, own in pairs for part in m.forward(recorder, *own)[1:]]

        self._repeat = type(backend)(n_threads=1).record(work, [])

    def __call__(self, inputs: Sequence[tuple[Array, Array]]) -> list[Theta]:
        """Return each member's parameters, given its features and its anchors."""
        with self._lock:
            for kept, new in zip(self._inputs, inputs, strict=True):
                kept[0][:], kept[1][:] = new
            found = [part.copy() for part in self._repeat(1)]
        each = zip(self._members, found[::2], found[1::2], strict=True)
        return [Theta(m.weights["head.bias"], predicted, offset) for m, predicted, offset in each]
