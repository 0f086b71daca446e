"""The base of `CRF` and `LogLinear`. It is imported at start-up, so it must not need Numba."""

from typing import Any

from lightnson._files.saving import Saved
from lightnson.backends import get_backend
from lightnson.backends.protocol import Backend


class DiscreteEstimator(Saved):
    """An estimator of labelings, which takes lists of examples and runs on the CPU."""

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags

        return Tags(None, TargetTags(required=True), input_tags=InputTags(two_d_array=False))

    def _backend(self) -> Backend:
        return get_backend("cpu", self._n_threads())
