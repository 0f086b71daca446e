"""The shell of `CRF` and `LogLinear`. It is imported at start-up, so it must not need Numba."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from lightnson._base.progress import progress
from lightnson._files.saving import Saved
from lightnson.backends import threads
from lightnson.backends.arrays import Array

if TYPE_CHECKING:
    from .model import Asked


class DiscreteEstimator(Saved):
    """An estimator of labelings, which takes lists of examples and runs on the CPU.

    A subclass reads its arguments, and leaves the rest to its `_model`, which is a `FittedModel`.
    """

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags

        return Tags(None, TargetTags(required=True), input_tags=InputTags(two_d_array=False))

    @contextmanager
    def _training(self) -> Iterator[Callable[[float], object]]:
        """Show progress, and yield the function that is told of each further share of the work."""
        limit = threads.within(self._backend().n_threads)
        with threads.serial_blas(), limit, progress(self.verbose, 100, "fit") as advance:
            yield lambda share: advance(100 * share)
            advance(100)

    def _asked(self, examples: Sequence[Any], known: Sequence[Array] | None) -> "Asked":
        from .model import Asked

        return Asked(self._backend(), examples, known)

    def _pack(self) -> tuple[dict[str, Any], dict[str, Array]]:
        return self._model.pack()

    def _adopt(self, model: Any) -> None:
        """Become fitted. A subclass first sets the attributes that show the model's weights."""
        self.objective_ = model.report.objective
        self.history_ = list(model.report.history)
        self.approximation_ = model.report.approximation
        self._model = model


def count_known(known: Sequence[Array], weights: Array) -> float:
    """Return the weighted number of labels that a score is a share of, given a mask of each."""
    count = weights @ [mask.sum() for mask in known]
    if not count:
        raise ValueError("y has no known label to score")
    return count
